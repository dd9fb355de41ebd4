"""Float32 matrix products with a large half-precision matrix, which is upcast one chunk at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from recontext.engine.hardware.batch_limits import get_batch_limits


def iterate_float32_rows(matrix: Tensor) -> Iterator[Tensor]:
    """Yield the rows of `matrix` as float32 chunks in one buffer, so that each chunk overwrites the previous one.

    With a new tensor per chunk, small results allocated between them would fragment the heap, and every call would
    use the memory of all chunks.
    """
    chunks = matrix.split(get_batch_limits(matrix.device).unembedding_rows)
    buffer = torch.empty_like(chunks[0], dtype=torch.float32)
    for chunk in chunks:
        yield buffer[: len(chunk)].copy_(chunk)


class _UpcastMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, matrix: Tensor) -> Tensor:
        ctx.matrix = matrix
        return torch.cat([inputs @ chunk.T for chunk in iterate_float32_rows(matrix)], dim=-1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_outputs: Tensor) -> tuple[Tensor, None]:
        d_inputs = d_outputs.new_zeros(*d_outputs.shape[:-1], ctx.matrix.shape[1])
        d_output_chunks = d_outputs.split(get_batch_limits(ctx.matrix.device).unembedding_rows, dim=-1)
        for d_output_chunk, chunk in zip(d_output_chunks, iterate_float32_rows(ctx.matrix), strict=True):
            d_inputs += d_output_chunk @ chunk
        return d_inputs, None


def multiply_in_float32(inputs: Tensor, matrix: Tensor) -> Tensor:
    """Compute `inputs @ matrix.T` for float32 `inputs`. A half-precision `matrix` receives no gradient."""
    return inputs @ matrix.T if matrix.dtype == torch.float32 else _UpcastMatmul.apply(inputs, matrix)
