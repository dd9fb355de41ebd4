"""Batch and chunk sizes. They depend on the device and never on its free memory, so that reruns are identical."""

from dataclasses import dataclass

import torch

from recontext.engine.hardware.devices import get_total_bytes, is_gpu

MAX_RECURRENT_SEQUENCES = 32
"""The distinct prompts in one batch of a hybrid, on any device. Each has recurrent states of tens of megabytes."""


@dataclass(frozen=True)
class BatchLimits:
    """The largest amounts of work that the engine processes at a time on one device."""

    prefill_tokens: int
    """The tokens in one chunk of a prefill."""
    mlp_rows: int
    """The rows in one call of an MLP or a recurrent mixer."""
    unembedding_rows: int
    """The rows of a half-precision unembedding that are upcast to float32 at a time."""
    question_count: int
    """The questions in one batch."""
    suffix_tokens: int
    """The distinct tokens in one batch of suffixes."""
    suffix_bytes: int
    """The size of the keys and values of one batch of suffixes."""
    checkpoint_flops: float
    """The arithmetic after which a run stores its records: about two minutes of one CPU core, or of a GPU."""

    def get_batch_tokens(self, bytes_per_token: int) -> int:
        """Return the token limit of a batch of suffixes whose keys and values take `bytes_per_token`."""
        return min(self.suffix_tokens, self.suffix_bytes // bytes_per_token)


def get_batch_limits(device: torch.device) -> BatchLimits:
    """Return the limits for `device`."""
    if not is_gpu(device):
        return BatchLimits(
            prefill_tokens=2048,
            mlp_rows=2048,
            unembedding_rows=1024,
            question_count=32,
            suffix_tokens=8192,
            suffix_bytes=2**28,
            checkpoint_flops=1e13,
        )
    total_bytes = get_total_bytes(device)
    return BatchLimits(
        # Each chunk has a new shape and needs a new cuDNN plan, so a large GPU prefills 128K tokens in one chunk.
        prefill_tokens=131072 if total_bytes >= 2**36 else 8192,
        mlp_rows=16384,
        unembedding_rows=32768,
        question_count=128,
        suffix_tokens=32768,
        suffix_bytes=min(2**32, total_bytes // 16),
        checkpoint_flops=2e16,
    )
