"""The unembedding of half-precision weights."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from recontext.engine.hardware import upcast_matmul

ROW_COUNT, WIDTH = 20 * 1024 + 7, 64


class AllocationCounter(TorchDispatchMode):
    """Counts the elements of all allocated tensors, including freed ones."""

    element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and function._schema.returns[0].alias_info is None:
            self.element_count += result.numel()
        return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(WIDTH,), (2, 3, WIDTH)])
def test_upcast_matmul_matches_float32_product_and_gradient(dtype, shape):
    torch.manual_seed(0)
    matrix, inputs = torch.randn(ROW_COUNT, WIDTH).to(dtype), torch.randn(shape, requires_grad=True)
    actual = upcast_matmul.multiply_in_float32(inputs, matrix)
    expected = inputs @ matrix.float().T
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(output.logsumexp(-1).sum(), inputs) for output in (actual, expected))
    torch.testing.assert_close(*gradients)


def test_upcast_matmul_allocates_no_matrix_copy_forward_or_backward():
    matrix, inputs = torch.ones(ROW_COUNT, WIDTH, dtype=torch.bfloat16), torch.ones(1, WIDTH, requires_grad=True)
    with AllocationCounter() as counter:
        upcast_matmul.multiply_in_float32(inputs, matrix).sum().backward()
    assert ROW_COUNT < counter.element_count < matrix.numel() / 4
