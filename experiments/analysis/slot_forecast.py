"""Fit the slot model and its baselines to a run of the `dilution` probe, and forecast other context lengths.

See docs/theory.md.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from experiments.record import Record
from paper_figs.plots.dilution import HIT_POOL, MISS_POOL, get_pool_name
from recontext.errors import InputError
from recontext.text.file_io import read_text
from recontext.validation import parse_dataclass
from toy_memory import ToyInputError
from toy_memory.model import slot_predictors
from toy_memory.model.slot_predictors import MODELS, OUTCOMES, Pools

_JSON_DECIMALS = 6


@dataclass(frozen=True)
class ReplayRecords:
    """Records of the `dilution` probe in which a pool was replayed, with array views of their fields."""

    records: Sequence[Record]

    @classmethod
    def from_records(cls, records: Iterable[Record]) -> "ReplayRecords":
        """Select the `records` that replayed a pool at a requested length, sorted by key."""
        replay_records = [
            record
            for record in records
            if record.name == "dilution" and "pool_log_odds" in record.metrics and "length" in record.tags
        ]
        return cls(sorted(replay_records, key=lambda record: record.key))

    def select_subset(self, length: int | None = None, pool: str | None = None) -> "ReplayRecords":
        """Select the records with this `length` and `pool` name. None matches any value."""
        records = [record for record in self.records if length in (None, record.tags["length"])]
        return ReplayRecords([record for record in records if pool in (None, get_pool_name(record))])

    @property
    def pool_names(self) -> list[str]:
        """Return the distinct pool names, sorted."""
        return sorted({get_pool_name(record) for record in self.records})

    @property
    def lengths(self) -> np.ndarray:
        """Return the requested context lengths, [record]."""
        return np.array([record.tags["length"] for record in self.records])

    @property
    def distinct_lengths(self) -> list[int]:
        """Return the distinct context lengths, sorted."""
        return np.unique(self.lengths).tolist()

    @property
    def clusters(self) -> list[str]:
        """Return the cluster of each record."""
        return [record.cluster for record in self.records]

    @property
    def pools(self) -> Pools:
        """Return each pool's log attention before replay, and whether it contains gold."""
        log_attention = np.array([record.metrics["log_pool_before"] for record in self.records])
        contains_gold = np.array([record.arm == "hit" for record in self.records])
        return Pools(log_attention, contains_gold)

    @property
    def outcomes(self) -> np.ndarray:
        """Return the measured `OUTCOMES`, [record, outcome]."""
        return np.array([[record.metrics[name] for name in OUTCOMES] for record in self.records])


@dataclass(frozen=True)
class Forecast:
    """The means that one predictor forecasts for one pool at one context length."""

    model: str
    length: int
    pool: str
    log_pool_before: float
    pool_log_odds: float
    attention_gain: float
    gain: float


@dataclass(frozen=True)
class Predictions:
    """The content of a predictions file. The field names are its JSON keys."""

    language_model: str
    fitted_lengths: list[int]
    questions: int
    lengths: list[int]
    """The held-out lengths. `forecasts` also covers the fitted ones."""
    exponents: dict[str, float]
    """For each pool, the power-law exponent with which its attention falls with length."""
    parameters: dict[str, dict[str, float]]
    forecasts: list[Forecast]

    def get_forecast(self, model: str, length: int, pool: str) -> Forecast | None:
        """Return the forecast of the predictor `model` for `pool` at `length`, or None if there is none."""
        for forecast in self.forecasts:
            if (forecast.model, forecast.length, forecast.pool) == (model, length, pool):
                return forecast
        return None

    def compute_break_even(self, model: str, length: int) -> float | None:
        """Compute the hit rate at which `model` forecasts zero gain at `length`, or None if it is undefined.

        A hit replays gold, and a miss the most attended distractor.
        """
        hit = self.get_forecast(model, length, HIT_POOL)
        miss = self.get_forecast(model, length, MISS_POOL)
        return slot_predictors.compute_break_even(hit.gain, miss.gain) if hit and miss else None

    def to_json(self) -> str:
        """Serialise to JSON, with rounded floats and one forecast per line."""
        content = json.loads(json.dumps(asdict(self)), parse_float=lambda text: round(float(text), _JSON_DECIMALS))
        forecast_lines = ",\n".join(f"  {json.dumps(forecast)}" for forecast in content.pop("forecasts"))
        entries = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
        entries.append(f' "forecasts": [\n{forecast_lines}\n ]')
        return "{\n" + ",\n".join(entries) + "\n}\n"

    @classmethod
    def load(cls, path: Path) -> "Predictions":
        """Read the predictions file `path`. Raise InputError if it is invalid."""
        hint = "`recontext predict` writes one."
        try:
            content = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise InputError(f"{path} is not a predictions file: it is not JSON. {hint}") from error
        if not isinstance(content, dict) or "forecasts" not in content:
            raise InputError(f"{path} is not a predictions file: it has no key 'forecasts'. {hint}")
        predictions = parse_dataclass(cls, content, f"The predictions file {path}")
        example_pools = Pools(np.zeros(1), np.ones(1, dtype=bool))
        for model in MODELS:
            try:
                slot_predictors.predict_outcomes(model, predictions.parameters[model], example_pools)
            except (KeyError, ZeroDivisionError) as error:
                raise InputError(
                    f"{path} is damaged: parameters.{model} is incomplete or out of range, got "
                    f"{predictions.parameters.get(model)}. Write it again with `recontext predict`."
                ) from error
        return predictions


def fit_predictions(records: Iterable[Record], lengths: Sequence[int], pool_names: Sequence[str] = ()) -> Predictions:
    """Fit every predictor to `records`, and forecast by extrapolating each question to each length.

    Args:
        records: Records of the `dilution` probe on one language model, at two or more lengths.
        lengths: The context lengths to forecast, none of which may occur in `records`.
        pool_names: The pools to fit on. Empty means all.

    Returns:
        The fitted parameters, and forecasts for the fitted lengths and for `lengths`.

    Raises:
        InputError: If an argument is invalid, or the records do not determine the parameters.
    """
    replays = _select_pools(ReplayRecords.from_records(records), pool_names)
    language_models = {record.model for record in replays.records}
    if len(language_models) != 1:
        raise InputError(
            "A fit requires records of the dilution probe with a task length, from one model; "
            f"got {len(language_models)} models."
        )
    fitted_lengths = replays.distinct_lengths
    if not lengths or min(lengths) < 1 or set(lengths) & set(fitted_lengths):
        raise InputError(
            f"lengths must be above 0 and other than those of the run, {fitted_lengths}; got {list(lengths)}."
        )
    replays_by_pool = {name: replays.select_subset(pool=name) for name in replays.pool_names}
    try:
        parameters = {model: slot_predictors.fit_parameters(model, replays.pools, replays.outcomes) for model in MODELS}
        exponents = {
            name: slot_predictors.fit_dilution_exponent(subset.lengths, subset.pools.log_attention)
            for name, subset in replays_by_pool.items()
        }
    except ToyInputError as error:
        raise InputError(f"This run cannot be fitted: {error}.") from error
    forecasts: list[Forecast] = []
    for length in sorted({*fitted_lengths, *lengths}):
        for name, subset in replays_by_pool.items():
            pools = slot_predictors.extrapolate_pools(subset.pools, subset.lengths, length, exponents[name])
            forecasts += _iter_forecasts(parameters, length, name, pools)
    return Predictions(
        language_model=language_models.pop(),
        fitted_lengths=fitted_lengths,
        questions=len({record.item for record in replays.records}),
        lengths=sorted(set(lengths)),
        exponents=exponents,
        parameters=parameters,
        forecasts=forecasts,
    )


def _select_pools(replays: ReplayRecords, pool_names: Sequence[str]) -> ReplayRecords:
    if not pool_names:
        return replays
    if unknown_names := sorted(set(pool_names) - set(replays.pool_names)):
        choices = ", ".join(replays.pool_names) or "none"
        raise InputError(f"This run has no pool {unknown_names[0]!r}. It has: {choices}.")
    return ReplayRecords([record for record in replays.records if get_pool_name(record) in pool_names])


def _iter_forecasts(
    parameters: dict[str, dict[str, float]], length: int, pool_name: str, pools: Pools
) -> Iterator[Forecast]:
    for model in MODELS:
        mean_outcomes = slot_predictors.predict_outcomes(model, parameters[model], pools).mean(0)
        yield Forecast(model, length, pool_name, float(pools.log_attention.mean()), *mean_outcomes.tolist())
