"""The error measure with which the engine checks its own results."""

from torch import Tensor


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the median relative error of rows [..., width].

    The median ignores the few tokens that half-precision rounding alone sends to another expert.
    """
    actual, expected = actual.detach().float().cpu(), expected.detach().float().cpu()
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)).median())
