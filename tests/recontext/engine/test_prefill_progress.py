"""The progress bar of a prefill advances inside each chunk."""

from contextlib import nullcontext

import pytest

from recontext.engine.forward import prefill
from tests.helpers import tiny_models


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_progress_rises_with_each_layer_to_total(family, monkeypatch):
    backbone, updates = tiny_models.get_backbone(family), []
    monkeypatch.setattr(prefill, "report_progress", lambda *_: nullcontext(updates.append))
    prefill.prefill_prefix(backbone, range(3, 43), chunk_size=20)
    assert updates == sorted(updates) and len(set(updates)) >= 2 * backbone.cfg.n_layers
    assert updates[-1] == backbone.dimensions.estimate_prefill_flops(40)
