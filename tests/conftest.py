import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _isolated_head_cache(tmp_path_factory):
    """Cache profiled head sets in a temporary directory, without moving the cache of downloaded models."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_model_directory(tmp_path_factory):
    from tests.helpers import tiny_models

    return tiny_models.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def smol():
    from recontext import Backbone

    return Backbone.load(SMOL, dtype="float32", device="cpu")


@pytest.fixture
def deep_backbone(monkeypatch):
    """Make `Backbone.load` return a tiny model with enough layers and heads for the indices in the docs."""
    from recontext import Backbone
    from tests.helpers import tiny_models

    backbone = Backbone(
        tiny_models.build_model(num_hidden_layers=22, num_attention_heads=16), tiny_models.build_tokenizer()
    )
    monkeypatch.setattr("recontext.backbone._PROFILED_ITEMS", 2)
    monkeypatch.setattr(Backbone, "load", lambda *_, **__: backbone)
    return backbone


@pytest.fixture
def cli(capsys):
    """Return a function that runs the command in this process and returns its stdout."""
    from experiments.cli import main

    def run_command(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run_command
