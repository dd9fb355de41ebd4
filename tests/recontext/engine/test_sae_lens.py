"""sae-lens's SAEs and transcoders, spliced in over a document, against its own `SAETransformerBridge`."""

import pytest
import torch
from transformer_lens.model_bridge.sources import build_bridge_from_module

from tests.helpers import tiny_models

sae_lens = pytest.importorskip("sae_lens")
TEXT, QUESTION = "The mill stands by the river. Greta Norby built it in 1871.", "Who built the mill?"


def build_sae(input_point, output_point):
    metadata = sae_lens.saes.sae.SAEMetadata(hook_name=input_point, hook_name_out=output_point)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if output_point is None:
            return sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=32, d_sae=64, metadata=metadata))
        sizes = {"d_in": 32, "d_sae": 64, "d_out": 32}
        return sae_lens.Transcoder(sae_lens.TranscoderConfig(**sizes, apply_b_dec_to_input=False, metadata=metadata))


def build_splice_hooks(sae):
    inputs, metadata = {}, sae.cfg.metadata
    return [
        (metadata.hook_name, lambda x, hook: inputs.update(x=x)),
        (metadata.hook_name_out or metadata.hook_name, lambda _, hook: sae(inputs.pop("x"))),
    ]


def build_sae_bridge(family):
    from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

    hf_model = tiny_models.build_model(family)
    options = {"hf_config": hf_model.config, "tokenizer": tiny_models.build_tokenizer(), "dtype": torch.float32}
    bridge = build_bridge_from_module(hf_model, type(hf_model).__name__, device="cpu", **options)
    return SAETransformerBridge._from_bridge(bridge.eval())


@pytest.mark.parametrize("family", ["llama", "gemma3"])
@pytest.mark.parametrize(
    ("input_point", "output_point"),
    [
        ("blocks.1.hook_resid_post", None),
        ("blocks.1.mlp.hook_in", "blocks.1.hook_mlp_out"),
        ("blocks.1.ln2.hook_normalized", "blocks.1.hook_mlp_out"),
    ],
)
def test_splice_over_document_matches_sae_lens(family, input_point, output_point):
    backbone, sae = tiny_models.get_backbone(family), build_sae(input_point, output_point)
    clean_logits = backbone.read(TEXT).logits(QUESTION)
    with backbone.hooks(fwd_hooks=build_splice_hooks(sae), batched=True):
        document = backbone.read(TEXT)
        actual = document.logits(QUESTION)
    with torch.no_grad():
        expected = build_sae_bridge(family).run_with_saes(torch.tensor([document.token_ids(QUESTION)]), saes=[sae])
    tiny_models.assert_close(actual, expected[:, len(document.ids) :])
    assert not torch.allclose(actual, clean_logits, atol=1e-2)


def test_hook_digest_depends_on_sae_weights_and_not_on_calls():
    backbone, sae = tiny_models.get_backbone(), build_sae("blocks.1.mlp.hook_in", "blocks.1.hook_mlp_out")
    with backbone.hooks(fwd_hooks=build_splice_hooks(sae)):
        digests = backbone.describe_hooks()
        backbone([10, 11])
        assert backbone.describe_hooks() == digests
        sae.W_dec.data[0, 0] += 1
        assert backbone.describe_hooks() != digests
