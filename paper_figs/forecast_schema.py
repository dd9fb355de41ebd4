"""The result of evaluating forecasts on a held-out run, as tables and figures read it."""

from typing import NamedTuple

from paper_figs.stats import Interval

MEASURED = "measured"
BREAK_EVEN = "break_even"


class QuantityMean(NamedTuple):
    """The measured or forecast mean of one quantity, for one pool at one context length."""

    source: str
    """`MEASURED`, or the name of the predictor that made the forecast."""
    quantity: str
    pool: str
    length: int
    value: Interval
    n: int | None = None


class ForecastError(NamedTuple):
    """The errors of one predictor on one outcome, over `n` held-out pools."""

    model: str
    outcome: str
    n: int
    squared: Interval
    """The mean squared error for single pools, given their measured attention before replay."""
    over_slot: Interval | None
    """The paired difference between `squared` and the slot model's squared error. None for the slot model."""
    of_forecasts: float
    """The root mean square error of the forecast means, which use no data of the held-out run."""


class ForecastEvaluation(NamedTuple):
    """One predictions file compared with one held-out run."""

    fitted_lengths: list[int]
    lengths: list[int]
    """The context lengths at which errors were computed."""
    pools: list[str]
    means: list[QuantityMean]
    errors: list[ForecastError]
