"""The blocking test of `causal`, which runs as one batch, against one pass for each block."""

from contextlib import nullcontext

import pytest

from probes.causal import measure_blocking
from probes.common.answer_position import AnswerPosition
from probes.interventions import block_attention
from tests.helpers import tiny_models

ITEM = tiny_models.make_item(length=120)


@pytest.mark.parametrize(
    ("family", "is_hooked"), [("llama", False), ("llama", True), ("gemma2", False), ("lfm2", False)]
)
def test_batched_blocking_matches_separate_passes(family, is_hooked):
    backbone = tiny_models.get_backbone(family)
    document, pool = backbone.read(ITEM.context), list(ITEM.evidence)
    target = AnswerPosition.from_item(document, ITEM)
    copy_end = document.build_suffix(ITEM.question, pool).copies[-1].stop
    length, layer_count = len(target.build_suffix(pool)), backbone.cfg.n_layers
    positions_by_test = {
        "block_copy": [position for copy in document.get_copy_positions(ITEM.question, pool) for position in copy],
        "block_original": [position for span in pool for position in document.positions(span)],
    }
    hooks = [("blocks.1.attn.hook_pattern", lambda pattern, hook: 2 * pattern)]
    with backbone.hooks(fwd_hooks=hooks) if is_hooked else nullcontext():
        initial_count = backbone.token_layer_count
        arrays = measure_blocking(target, pool)
        token_count = (backbone.token_layer_count - initial_count) // layer_count
        for name, positions in positions_by_test.items():
            expected = []
            for first, last in arrays["bands"]:
                with block_attention(backbone, range(first, last + 1), positions, length - copy_end):
                    expected.append(target.compute_logprob(pool))
            assert arrays[name] == pytest.approx(expected, abs=2e-5)
    assert max(arrays["block_original"]) - min(arrays["block_original"]) > 1e-3
    assert is_hooked or token_count == copy_end + (2 * len(arrays["bands"]) + 1) * (length - copy_end)
