"""The input of every sampler: a point in the unit cube, so that the search and Hypothesis can share samplers.

Coordinates near 0 give the simplest case, and coordinates near 1 approach the boundary of the hypotheses.
"""

from collections.abc import Callable, Iterable

import numpy as np

from toy_memory.model.case import Case
from toy_memory.model.dynamics import Cue

DIMENSIONS = 16


class UnitCubeReader:
    """Maps the coordinates of `point`, in [0, 1]^16, to parameter values. Each read consumes one coordinate.

    The first coordinate seeds `rng`, which supplies arrays. `max_traces` caps `read_trace_count`.
    """

    def __init__(self, point: Iterable[float], max_traces: int | None = None) -> None:
        self._coordinates = iter(point)
        self._max_traces = max_traces
        self.rng = np.random.default_rng(int(self.read_uniform() * 2**32))

    def read_uniform(self, low: float = 0, high: float = 1) -> float:
        return low + (high - low) * float(next(self._coordinates))

    def read_log_uniform(self, start: float, stop: float) -> float:
        return float(start * (stop / start) ** self.read_uniform())

    def read_integer(self, low: int, high: int) -> int:
        return min(int(self.read_uniform(low, high + 1)), high)

    def read_size(self, maximum: int, minimum: int = 2) -> int:
        """Read a log-uniform integer in [minimum, maximum]."""
        return round(self.read_log_uniform(minimum, maximum))

    def read_trace_count(self, maximum: int, minimum: int = 2) -> int:
        """Read a size that is also at most `max_traces`, unless `minimum` exceeds that."""
        return self.read_size(max(minimum, min(maximum, self._max_traces or maximum)), minimum)

    def read_slack(self) -> float:
        """Read a relative distance from a boundary: above 0.1 in half of all draws, a near-tie in 4%."""
        return float(0.9 * 10 ** (-13 * self.read_uniform() ** 4))

    def read_steps(self) -> int:
        return 3 + int(30 * self.read_uniform() ** 20)

    def read_cue(self) -> Cue:
        return "query" if self.read_integer(0, 1) else "hidden"

    def read_beta(self) -> float:
        return self.read_log_uniform(0.25, 8)

    def read_scaled_bonus(self) -> float:
        """Read the product of beta and `copy_bonus`."""
        return self.read_log_uniform(0.05, 10)

    def read_relative_gaps(self, n: int, max_ratio: float = 1000) -> np.ndarray:
        """Read gaps, (n - 1,), with maximum 1: two groups up to `max_ratio` apart, with optional jitter."""
        gaps = np.ones(n - 1)
        gaps[: self.read_size(n - 1, 1)] = 1 / max_ratio ** (self.read_uniform() ** 2)
        gaps *= np.exp(max(0, self.read_uniform(-1, 1)) * self.rng.uniform(-1, 0, n - 1))
        return gaps / gaps.max()


Sampler = Callable[[UnitCubeReader], Case]
