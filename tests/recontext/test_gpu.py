"""The CUDA path on a GPU, skipped without one. `selfcheck` covers each method and probe in each dtype."""

import pytest
import torch
from accelerate import dispatch_model

from experiments.bench.model_configs import build_random_backbone
from experiments.bench.workload import Workload, generate_document_text
from experiments.plan.catalogue import PROBES
from recontext import Backbone, InputError, Recipe
from recontext.engine import Context, GenerationState
from recontext.engine.model.spec import ModelSpec
from recontext.engine.relative_error import compute_relative_error
from tests.helpers import tiny_models
from tests.helpers.gpu_models import build_gpu_backbone

pytestmark = pytest.mark.gpu
TOKEN_IDS = [3 + 7 * index % 600 for index in range(1500)]


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_suffix_logits_and_decoding_match_eager_cpu_reference(family, dtype, tolerance):
    backbone = build_gpu_backbone(family, dtype)
    context = Context(backbone, TOKEN_IDS[:1400])
    suffixes = [TOKEN_IDS[1400:], TOKEN_IDS[:50]]
    replies = [GenerationState.from_model(backbone, 6) for _ in suffixes]
    context.generate_replies(suffixes, replies)
    expected = tiny_models.run_eager_reference(tiny_models.get_backbone(family), TOKEN_IDS + replies[0].ids).logits[0]
    actual = context.observe_suffixes(suffixes, [100, 50])[0].logits
    assert compute_relative_error(actual, expected[1400:1500]) < tolerance
    for logits, token in zip(expected[1499:], replies[0].ids, strict=False):
        assert logits.max() - logits[token] <= 5 * tolerance * logits.std()


def test_hook_points_match_cpu_and_accept_edits():
    backbone = build_gpu_backbone("llama")
    logits, activations = backbone.run_with_cache(TOKEN_IDS[:50])
    _, expected_activations = tiny_models.get_backbone().run_with_cache(TOKEN_IDS[:50])
    for name, activation in activations.items():
        tiny_models.assert_close(activation.cpu(), expected_activations[name], 1e-3)
        edited_logits = backbone.run_with_hooks(TOKEN_IDS[:50], fwd_hooks=[(name, lambda x, hook: 2 * x)])
        assert not torch.allclose(edited_logits, logits), name


def test_two_device_model_matches_single_device_answers():
    second_device = 1 if torch.cuda.device_count() > 1 else "cpu"
    device_map = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
    device_map |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm", "lm_head"], second_device)
    sharded_model = dispatch_model(tiny_models.build_model(), device_map, main_device=second_device)
    sharded_backbone = Backbone(sharded_model, tiny_models.build_tokenizer())
    assert len({block.device for block in sharded_backbone.layers}) == 2
    item, recipe = tiny_models.make_item(), Recipe(heads=tiny_models.HEADS)
    actual, expected = (
        backbone.read(item.context).ask_many([item.question, "Who?"], recipe, 4)
        for backbone in (sharded_backbone, tiny_models.get_backbone())
    )
    assert actual == expected


def test_probes_and_baselines_fit_in_memory_at_128k():
    if torch.cuda.get_device_properties(0).total_memory < 70e9:
        pytest.skip("this needs an 80 GB GPU")
    backbone = build_random_backbone(ModelSpec("Qwen3-4B", "cuda", "bfloat16"))
    workload = Workload.build(backbone, generate_document_text(backbone, 124_000), 1, new_tokens=4)
    document = backbone.read(workload.text)
    methods = ["dysco", "reread", "attnsharp"]
    records = workload.run_measures(document, workload.items, methods=methods, probes=list(PROBES))
    assert {record.name for record in records} == {*methods, *PROBES}
    assert all(record.metrics or record.arrays for record in records)
    with pytest.raises(InputError, match="names_filter"):
        document.run_with_cache(workload.items[0].question, max_new_tokens=1)
    assert torch.cuda.max_memory_allocated() < 72e9
