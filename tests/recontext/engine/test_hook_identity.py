"""Hooks in the identity, in saved documents and in head profiles."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from recontext import InputError, Recipe
from tests.helpers import tiny_models

HOOK_NAME = "blocks.1.hook_attn_out"
TEXT = "The baker swept the west steps."


@pytest.fixture
def backbone():
    return tiny_models.build_backbone()


def get_identity(hook):
    with tiny_models.get_backbone().hooks(fwd_hooks=[(HOOK_NAME, hook)]):
        return tiny_models.get_backbone().identity


def scale_activation(x, hook, gain=1.0):
    return gain * x


class Scaler:
    def __init__(self, gain):
        self.gain, self.call_count = gain, 0

    def __call__(self, x, hook):
        self.call_count += 1
        return self.gain * x


def build_closure(value, read=lambda value: value):
    return lambda x, hook: read(value) * x


def build_linear(gain):
    linear = torch.nn.Linear(1, 1, bias=False)
    linear.weight.data.fill_(gain)
    return linear


def build_from_global(gain):
    return eval("lambda x, hook: gain * x", {"gain": gain})


def build_recorder(gain):
    activations, state, call_count = [], {"gain": gain}, 0

    def record(x, hook):
        nonlocal call_count
        call_count += 1
        activations.append(x)
        state["last"] = x
        return state["gain"] * x

    return record


HOOK_BUILDERS = {
    "closure": build_closure,
    "global": build_from_global,
    "default": lambda gain: lambda x, hook, factor=gain: factor * x,
    "partial": lambda gain: partial(scale_activation, gain=gain),
    "tensor": lambda gain: build_closure(torch.full((32,), gain)),
    "namespace": lambda gain: build_closure(SimpleNamespace(gain=gain), lambda options: options.gain),
    "module": lambda gain: build_closure(build_linear(gain), lambda linear: linear.weight),
    "object": Scaler,
    "method": lambda gain: Scaler(gain).__call__,
    "decorated": lambda gain: torch.no_grad()(build_closure(gain)),
    "recorder": build_recorder,
    "source": lambda gain: (lambda x, hook: 2 * x) if gain == 2 else (lambda x, hook: 5 * x),
}


@pytest.mark.parametrize("kind", HOOK_BUILDERS)
def test_identity_depends_on_hook_inputs_not_outputs(kind):
    build_hook = HOOK_BUILDERS[kind]
    used_hook = build_hook(2.0)
    tiny_models.get_backbone().run_with_hooks([5, 6, 7], fwd_hooks=[(HOOK_NAME, used_hook)])
    assert get_identity(used_hook) == get_identity(build_hook(2.0))
    assert get_identity(used_hook).diff_fields(get_identity(build_hook(5.0))) == ["hooks"]


def test_caching_hooks_keep_their_identity_as_the_cache_fills(backbone):
    activations = backbone.add_caching_hooks(HOOK_NAME)
    before = backbone.identity
    backbone([5, 6, 7])
    assert HOOK_NAME in activations and HOOK_NAME in before.hooks and backbone.identity == before


def test_explicit_version_replaces_source_and_values():
    hooks = [build_closure(gain) for gain in (2.0, 5.0, 2.0)]
    hooks[0].version, hooks[1].version, hooks[2].version = 1, 1, 2
    assert get_identity(hooks[0]) == get_identity(hooks[1]) != get_identity(hooks[2])


def add_torch_hook(kind, module, gain):
    if kind == "hook":
        return module.register_forward_hook(lambda _, inputs, output: gain * output).remove
    if kind == "pre-hook":
        return module.register_forward_pre_hook(lambda _, inputs: gain * inputs[0]).remove
    if kind == "global":
        register = torch.nn.modules.module.register_module_forward_hook
        return register(lambda caller, inputs, output: gain * output if caller is module else None).remove
    forward = module.forward
    module.forward = lambda x: gain * forward(x)
    return partial(delattr, module, "forward")


@pytest.mark.parametrize("kind", ["hook", "pre-hook", "global", "forward"])
def test_torch_hook_identity_depends_on_content(kind, backbone):
    clean, identities = backbone.identity, []
    for gain in (2.0, 2.0, 5.0):
        remove_hook = add_torch_hook(kind, backbone.model.model.layers[1].mlp, gain)
        try:
            identities.append(backbone.identity)
        finally:
            remove_hook()
    assert identities[0] == identities[1] and backbone.identity == clean
    assert identities[0].diff_fields(identities[2]) == identities[0].diff_fields(clean) == ["torch_hooks"]


def test_saved_document_records_prefill_hooks(backbone, tmp_path):
    with backbone.hooks(fwd_hooks=[(HOOK_NAME, build_closure(2.0))]):
        live = backbone.read(TEXT)
    live.save(tmp_path / "hooked.safetensors")
    for document in (live, backbone.open(tmp_path / "hooked.safetensors")):
        for hooks in ([], [(HOOK_NAME, build_closure(5.0))]):
            with backbone.hooks(fwd_hooks=hooks), pytest.raises(InputError, match="needs exactly the hooks"):
                document.prefill_variant(document.ids)
        with backbone.hooks(fwd_hooks=[(HOOK_NAME, build_closure(2.0))]):
            assert torch.equal(document.prefill_variant(document.ids).prefill().keys[2], live.prefill().keys[2])


def test_hooks_added_after_the_prefill_are_not_saved(backbone, tmp_path):
    document = backbone.read(TEXT)
    with backbone.hooks(fwd_hooks=[(HOOK_NAME, build_closure(2.0))]):
        document.save(tmp_path / "clean.safetensors")
        assert backbone.open(tmp_path / "clean.safetensors").prefill_hooks == {}


def test_document_saved_under_a_torch_hook_opens_only_under_it(backbone, tmp_path):
    path = tmp_path / "hooked.safetensors"
    remove_hook = add_torch_hook("hook", backbone.model.model.layers[0].mlp, 2.0)
    backbone.read(TEXT).save(path)
    assert backbone.open(path).text == TEXT
    remove_hook()
    with pytest.raises(InputError, match="differ in torch_hooks"):
        backbone.open(path)


@pytest.mark.parametrize("kind", ["hook", "forward"])
def test_head_profiling_ignores_torch_hooks(kind, backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("recontext.backbone._PROFILED_ITEMS", 2)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "clean"))
    expected = tiny_models.build_backbone().head_set
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "hooked"))
    add_torch_hook(kind, backbone.model.model.layers[0].mlp, -9.0)
    document = backbone.read(TEXT)
    logits = document.logits("Who?")
    assert backbone.head_set == expected
    assert torch.equal(document.logits("Who?"), logits)
    new_backbone = tiny_models.build_backbone()
    layer_count = new_backbone.token_layer_count
    assert new_backbone.head_set == expected and new_backbone.token_layer_count == layer_count


def test_damaged_head_cache_is_profiled_again(backbone, tmp_path, monkeypatch):
    monkeypatch.setattr("recontext.backbone._PROFILED_ITEMS", 2)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = backbone.heads_for(Recipe())
    (path,) = tmp_path.rglob("*.json")
    path.write_text("{")
    assert tiny_models.build_backbone().heads_for(Recipe()) == expected
