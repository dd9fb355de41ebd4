"""Every listed family against eager Hugging Face, past its window, with its norms randomised."""

import pytest
import torch
import transformers

from recontext import Backbone, InputError, Recipe
from recontext.engine.attention.readout import Readout
from recontext.engine.context import Context
from recontext.engine.forward.generation_state import GenerationState
from recontext.engine.forward.prefill import prefill_prefix
from recontext.engine.model.architectures import ARCHITECTURES
from recontext.engine.model.hook_points import SCORE_POINTS
from tests.helpers import tiny_models
from tests.helpers.tiny_models import assert_close, run_eager_reference

families = pytest.mark.parametrize("family", tiny_models.ALL_FAMILIES)
IDS = torch.randint(3, tiny_models.VOCABULARY_SIZE, (150,), generator=torch.Generator().manual_seed(0)).tolist()


def test_architecture_table_is_fully_tested():
    assert {model_type for model_type, _ in tiny_models.ALL_FAMILIES.values()} == ARCHITECTURES.keys()


@families
def test_logits_attention_and_answers_match_eager(family):
    backbone = tiny_models.get_backbone(family)
    context = Context(backbone, IDS[:100], cache=prefill_prefix(backbone, IDS[:100], chunk_size=30))
    reference = run_eager_reference(backbone, IDS)
    suffixes = [IDS[100:], IDS[100:110] + IDS[:9]]
    assert_close(backbone(IDS), reference.logits)
    assert_close(context.observe_suffixes(suffixes, [50, 1])[0].logits, reference.logits[0, 100:])
    heads = [(backbone.attention_layers[index], head) for index, head in tiny_models.HEADS]
    (rows,) = context.read_attention(suffixes[:1], [Readout(heads, [{-40: 1.0}, {-1: 1.0}])])
    assert_close(
        rows, torch.stack([reference.attentions[index][0, head, [110, 149]] for index, head in tiny_models.HEADS]), 1e-5
    )
    replies = [GenerationState.from_model(backbone, 3) for _ in suffixes]
    context.generate_replies(suffixes, replies)
    for suffix, reply in zip(suffixes, replies, strict=True):
        logits = run_eager_reference(backbone, IDS[:100] + suffix + reply.ids).logits
        assert reply.ids == logits[0, 99 + len(suffix) : -1].argmax(-1).tolist()
    assert any(reply.ids for reply in replies)


@families
def test_hook_point_activations_match_definitions(family):
    backbone = tiny_models.get_backbone(family)
    reference = run_eager_reference(backbone, IDS[:40])
    logits, cache = backbone.run_with_cache(IDS[:40])
    fused_logits, _ = backbone.run_with_cache(IDS[:40], lambda name: not name.endswith(SCORE_POINTS))
    assert torch.equal(fused_logits, backbone(IDS[:40]))  # Read-only hooks leave the logits bit-identical.
    for name, activation in cache.items():
        assert activation.nbytes == backbone.hook_dict[name].count_bytes(40, 40, torch.float32), name
    for layer, block in enumerate(backbone.blocks):
        resid_pre = cache["resid_pre", layer]
        resid_mid = resid_pre if backbone.cfg.parallel_attn_mlp else cache["resid_mid", layer]
        if not backbone.cfg.parallel_attn_mlp:
            assert_close(resid_mid, resid_pre + cache["attn_out", layer])
        for role, norm_input in (("ln1", resid_pre), ("ln2", resid_mid)):
            if role in block.parts.norms:
                norm = getattr(block, role)
                assert_close(cache["normalized", layer, role] * norm.w + norm.b, norm.hf_module(norm_input).detach())
        mlp_norm = getattr(block, "ln2", block.ln1 if block.parts.parallel else torch.nn.Identity())
        assert_close(cache[f"blocks.{layer}.mlp.hook_in"], mlp_norm(resid_mid))
        if backbone.parts.architecture.is_additive:
            mlp_output = getattr(block, "ln2_post", torch.nn.Identity())(cache[f"blocks.{layer}.mlp.hook_out"])
            assert_close(mlp_output * backbone.parts.residual_multiplier, cache["mlp_out", layer])
    for layer, pattern in zip(backbone.attention_layers, reference.attentions, strict=True):
        block, resid_pre = backbone.blocks[layer], cache["resid_pre", layer]
        assert_close(cache["pattern", layer], pattern, 1e-5)
        attention_in = block.ln1(resid_pre) if hasattr(block, "ln1") else resid_pre
        for letter in block.attn.parts.qkv:
            weight, bias = getattr(block.attn, f"W_{letter.upper()}"), getattr(block.attn, f"b_{letter.upper()}")
            assert_close(cache[letter, layer], torch.einsum("bpm,hmd->bphd", attention_in, weight) + bias)
        if not family.startswith(("gemma4", "qwen3.5", "qwen3-next")) and family != "olmo":  # these change v or z
            values = cache["v", layer].repeat_interleave(4 // block.attn.parts.kv_head_count, dim=2)
            assert_close(cache["z", layer], torch.einsum("bhqk,bkhd->bqhd", cache["pattern", layer], values))
    if backbone.parts.architecture.is_additive:
        is_dense = all(block.parts.neurons for block in backbone.blocks)
        assert_close(cache.get_full_resid_decomposition(expand_neurons=is_dense).sum(0), cache["resid_post", -1])
    assert_close(cache.logit_lens().values[-1], logits[:, -1])


@families
def test_in_place_edit_of_mlp_input_changes_only_mlp(family):
    backbone = tiny_models.get_backbone(family)
    _, clean = backbone.run_with_cache(IDS[:8])
    for name in sorted({"blocks.1.mlp.hook_in", "blocks.1.hook_mlp_in"} & backbone.hook_dict.keys()):
        with backbone.hooks(fwd_hooks=[(name, lambda x, hook: x.add_(torch.linspace(-1, 1, 32)))]):
            _, edited = backbone.run_with_cache(IDS[:8])
        mlp_change = edited["mlp_out", 1] - clean["mlp_out", 1]
        assert mlp_change.abs().max() > 1e-3, name
        if backbone.parts.architecture.is_additive:
            assert_close(edited["resid_post", 1] - clean["resid_post", 1], mlp_change)


@families
def test_head_input_edit_equals_residual_edit_for_that_head_only(family):
    backbone, shift = tiny_models.get_backbone(family), torch.linspace(-1, 1, 32)
    layer = backbone.attention_layers[0]

    def record_projections(point, hook):
        with backbone.hooks(fwd_hooks=[(f"blocks.{layer}.{point}", hook)]):
            return backbone.run_with_cache(IDS[:8], lambda name: name.endswith(("hook_q", "hook_k", "hook_v")))[1]

    def shift_first_head(residuals, hook):
        residuals[:, :, 0] += shift

    clean = record_projections("hook_resid_pre", lambda x, hook: x)
    shifted = record_projections("hook_resid_pre", lambda x, hook: x + shift)
    for letter in backbone.blocks[layer].attn.parts.qkv:
        edited = record_projections(f"attn.hook_{letter}_input", shift_first_head)[letter, layer]
        assert_close(edited[:, :, 0], shifted[letter, layer][:, :, 0])
        assert not torch.allclose(edited[:, :, 0], clean[letter, layer][:, :, 0], atol=1e-3)
        assert torch.equal(edited[:, :, 1:], clean[letter, layer][:, :, 1:])


@families
def test_resid_mid_edit_reaches_residual_stream_and_mlp(family):
    backbone, shift = tiny_models.get_backbone(family), torch.linspace(-1, 1, 32)
    if backbone.cfg.parallel_attn_mlp:
        with pytest.raises(InputError, match="no hook point"):
            backbone.run_with_hooks(IDS, fwd_hooks=[("blocks.1.hook_resid_mid", lambda x, hook: x)])
        return
    mid_logits, attn_out_logits = (
        backbone.run_with_hooks(IDS[:20], fwd_hooks=[(f"blocks.1.{point}", lambda x, hook: x + shift)])
        for point in ("hook_resid_mid", "hook_attn_out")
    )
    assert_close(mid_logits, attn_out_logits)
    assert not torch.allclose(mid_logits, backbone(IDS[:20]), atol=1e-3)


def test_non_additive_model_rejects_decomposition():
    _, cache = tiny_models.get_backbone("gemma4-shared").run_with_cache(IDS[:9])
    for decompose in (cache.decompose_resid, cache.stack_head_results, cache.get_full_resid_decomposition):
        with pytest.raises(InputError, match="not a sum of heads and MLPs"):
            decompose()


@pytest.mark.parametrize(
    ("model_type", "family"), [("gemma4", "gemma4-shared"), ("llama4", "llama4"), ("qwen3_5", "qwen3.5")]
)
def test_multimodal_class_matches_eager(model_type, family):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 28, "projector_input_dim": 16, "projector_output_dim": 16, "vision_output_dim": 16}
    vision_configs = {
        "llama4": vision,
        "qwen3_5": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
    }
    config = transformers.AutoConfig.for_model(
        model_type, text_config=tiny_models.build_config(family).to_dict(), vision_config=vision_configs.get(model_type)
    )
    hf_model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    backbone = Backbone(hf_model, tiny_models.build_tokenizer())
    assert_close(backbone(IDS), hf_model(input_ids=torch.tensor([IDS])).logits.detach(), 1e-5)


def test_longrope_matches_eager_and_rejects_crossing_threshold():
    backbone = tiny_models.get_backbone("phi3-longrope")
    for prefix, end in ((20, 32), (32, 33)):
        context = Context(backbone, IDS[:prefix])
        context.prefill()
        expected = run_eager_reference(backbone, IDS[:end]).logits[0, -1:]
        assert_close(context.observe_suffixes([IDS[prefix:end]])[0].logits, expected)
    with pytest.raises(InputError, match="changes its rotary embedding past 32"):
        Context(backbone, IDS[:31]).observe_suffixes([IDS[31:33]])


def test_score_soft_cap_applies_with_default_attention_implementation(tmp_path):
    backbone = Backbone.load(tiny_models.save_model(tmp_path, "gemma2"), dtype="float32", device="cpu")
    assert_close(backbone(IDS), run_eager_reference(tiny_models.get_backbone("gemma2"), IDS).logits)


@pytest.mark.parametrize("family", ["gemma2", "gpt-oss", "llama4", "opt"])
def test_input_longer_than_mlp_batch_matches_eager(family):
    backbone, ids = tiny_models.get_backbone(family), IDS * 8
    assert_close(backbone(ids), run_eager_reference(backbone, ids).logits)
    relevance = backbone.read(tiny_models.make_item().context).relevance(
        "Who?", recipe=Recipe(heads=tiny_models.HEADS, cue="question")
    )
    assert relevance.sum() == pytest.approx(1, abs=1e-5)


def test_unlisted_architecture_has_only_verified_hook_points():
    backbone = tiny_models.build_backbone("bitnet")
    logits, cache = backbone.run_with_cache(IDS)
    assert_close(logits, run_eager_reference(backbone, IDS).logits)
    assert_close(cache["result", 1].sum(-2), cache["attn_out", 1])
    for invalid_access in (lambda: backbone.run_with_cache(IDS, "blocks.0.attn.hook_v"), lambda: backbone.W_V):
        with pytest.raises(InputError):
            invalid_access()
