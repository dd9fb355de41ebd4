"""The CUDA code path with real values: on the CPU, with each fused kernel replaced by a reference implementation."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from experiments.selfcheck import engine_checks
from experiments.selfcheck.check_runner import TOLERANCES
from experiments.selfcheck.model_pair import MODELS, ModelPair
from recontext.engine.attention import kernels
from recontext.engine.forward import model_patches
from tests.helpers.meta_device_trace import KERNELS, is_causal_call

aten = torch.ops.aten


def compute_reference_attention(query, key, value, scale, causal, window_left=None):
    """Attend over [..., head, token, d_head]. A causal mask aligns the last row and key, as in FlashAttention 2."""
    heads_per_group = query.shape[-3] // key.shape[-3]
    key, value = (tensor.float().repeat_interleave(heads_per_group, -3) for tensor in (key, value))
    scores = query.float() @ key.mT * scale
    row_count, slot_count = scores.shape[-2:]
    distance = torch.arange(slot_count - row_count, slot_count)[:, None] - torch.arange(slot_count)
    if causal:
        max_distance = slot_count if window_left is None else window_left
        scores = scores.masked_fill((distance < 0) | (distance > max_distance), -torch.inf)
    return (scores.softmax(-1) @ value).to(query.dtype), scores.logsumexp(-1)


def emulate_varlen_kernel(query, key, value, row_starts, key_starts, max_rows, max_length, _, causal, __, **options):
    lengths = options["seqused_k"]
    assert {row_starts.dtype, key_starts.dtype, lengths.dtype} == {torch.int32}
    assert row_starts.diff().max() == max_rows and lengths.max() <= max_length and row_starts[-1] == len(query)
    outputs = []
    for row_start, row_stop, key_start, length in zip(row_starts, row_starts[1:], key_starts, lengths, strict=False):
        slots = slice(key_start, key_start + length)
        inputs = (tensor.transpose(0, 1) for tensor in (query[row_start:row_stop], key[slots], value[slots]))
        outputs.append(compute_reference_attention(*inputs, options["scale"], causal, options.get("window_size_left")))
    z, log_mass = (torch.cat(tensors, dim=1) for tensors in zip(*outputs, strict=True))
    return z.transpose(0, 1), log_mass


class CudaKernelEmulator(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.call_counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is aten.bmm.dtype:
            return args[0].float() @ args[1].float()
        kernel = KERNELS.get(function, "explicit")
        if kernel == "explicit":
            return function(*args, **kwargs)
        self.call_counts[kernel] += 1
        assert all(tensor.stride(-1) == 1 and tensor.dtype == torch.bfloat16 for tensor in args[:3])
        unused = torch.empty(0)
        if kernel == "flash by segment":
            return *emulate_varlen_kernel(*args, **kwargs), unused, unused, unused
        z, log_mass = compute_reference_attention(*args[:3], kwargs["scale"], is_causal_call(kernel, args))
        return z, log_mass, unused, unused, 0, 0, unused, unused, unused


@pytest.mark.parametrize("model_name", MODELS)
def test_cuda_branches_match_hf_model(model_name, monkeypatch):
    for module in (kernels, model_patches):
        monkeypatch.setattr(module, "has_flash", lambda device: True)
    monkeypatch.setattr(kernels, "prefers_cudnn", lambda device: True)
    monkeypatch.setattr(kernels, "_CUDNN_MIN_FLOPS", 1e8)
    with CudaKernelEmulator() as emulator:
        model_pair = ModelPair.from_name(model_name, torch.device("cpu"), torch.bfloat16)
        for name in ("plain pass", "prefill", "tail", "batch", "decoding", "readouts", "blocked attention"):
            assert engine_checks.CHECKS[name](model_pair) < TOLERANCES["bfloat16"], name
    assert emulator.call_counts["flash by segment"] > 40
    assert (emulator.call_counts["cudnn"] > 0) == (model_name == "full attention")
