"""The oneDNN attention kernel: the layout of its operands, and its fallback."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from recontext.engine import Context
from recontext.engine.attention import kernels, onednn
from tests.helpers import tiny_models
from tests.helpers.tiny_models import assert_close

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
TOKEN_IDS = [3 + 7 * index % 600 for index in range(200)]


class OperandLayoutRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.is_dense = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "_linear_pointwise" in str(function):
            self.is_dense.extend(matrix.is_contiguous() or matrix.T.is_contiguous() for matrix in args[:2])
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("suffix_length", [100, 1])
def test_onednn_receives_only_dense_matrices(family, suffix_length, monkeypatch):
    monkeypatch.setattr(onednn, "IS_PREFERRED", True)
    monkeypatch.setattr(onednn, "_MIN_KEY_COUNT", 200)
    with OperandLayoutRecorder() as recorder:
        Context(tiny_models.get_backbone(family), TOKEN_IDS).observe_suffixes([TOKEN_IDS[:suffix_length]])
    assert recorder.is_dense and all(recorder.is_dense)


@pytest.mark.parametrize(
    ("peak", "offset", "uses_onednn"), [(0, 0, True), (25, 0, True), (20, -900, True), (45, 0, False), (300, 0, False)]
)
@pytest.mark.parametrize("row_count", [700, 5])
def test_onednn_is_exact_or_falls_back_for_extreme_scores(peak, offset, uses_onednn, row_count, monkeypatch):
    monkeypatch.setattr(onednn, "IS_PREFERRED", True)
    monkeypatch.setattr(onednn, "_MIN_KEY_COUNT", 3000)
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(1, 1, count, 16, generator=generator) / 2 for count in (row_count, 3000, 3000))
    query[..., 0], key[..., 0] = 1, offset
    key[0, 0, 1500, 0] += peak
    assert (onednn.attend_head(query[0, 0], key[0, 0], value[0, 0]) is not None) == uses_onednn
    scores = query.double() @ key.double().mT
    attention = kernels.compute_attention(query, key, value, 1.0)
    assert_close(attention.z, scores.softmax(-1) @ value.double(), 1e-5 * (1 - offset / 30))
    assert_close(attention.log_mass, scores.logsumexp(-1), 1e-5)
