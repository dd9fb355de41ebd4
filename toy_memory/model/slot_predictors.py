"""The slot model and three baselines, as predictors of a pool's effect in a language model. See docs/theory.md."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from toy_memory.model.slot_model import compute_hit_advantage
from toy_memory.validation import ToyInputError

OUTCOMES = ("pool_log_odds", "attention_gain", "gain")
"""The copies' share of attention, the change in the log of gold's, and the change in the answer's log-probability."""
MODELS = ("slot", "recency", "toy", "constant")
_KINDS = ("miss", "hit")

Parameters = Mapping[str, float]


class Pools(NamedTuple):
    """For each pool, the log of its sentences' share of attention before replay, and whether it contains gold."""

    log_attention: np.ndarray
    hit: np.ndarray


def fit_parameters(model: str, pools: Pools, outcomes: np.ndarray) -> dict[str, float]:
    """Fit `model` to the measured `outcomes`, (pool, outcome), of `pools`, and return its parameters by name.

    Least squares fits first the pool's log-odds, and then gamma, the gain per unit of attention_gain.
    """
    if pools.hit.all() or not pools.hit.any():
        raise ToyInputError(
            f"a fit needs pools with gold and pools without, got {pools.hit.sum()} of {len(pools.hit)} with gold"
        )
    log_odds, _, gain = outcomes.T
    match model:
        case "constant":
            means = {kind: outcomes[pools.hit == is_hit].mean(0) for is_hit, kind in enumerate(_KINDS)}
            return {f"{kind} {name}": float(means[kind][i]) for kind in _KINDS for i, name in enumerate(OUTCOMES)}
        case "slot":
            parameters = {"share": float(expit(log_odds.mean()))}
        case "recency":
            parameters = {"bonus": float((log_odds - pools.log_attention).mean())}
        case _:
            parameters = {}
    attention_gain = predict_outcomes(model, parameters | {"gamma": 1.0}, pools)[:, 1]
    return parameters | {"gamma": float(attention_gain @ gain / (attention_gain @ attention_gain))}


def predict_outcomes(model: str, parameters: Parameters, pools: Pools) -> np.ndarray:
    """Predict the `OUTCOMES` of `pools` from the fitted `parameters` of `model`, as an array (pool, outcome).

    Except for `constant`, the models differ only in the share that they assign to the pool.
    """
    match model:
        case "constant":
            means = np.array([[parameters[f"{kind} {name}"] for name in OUTCOMES] for kind in _KINDS])
            return means[pools.hit.astype(int)]
        case "slot":
            log_odds = np.full(len(pools.hit), np.log(parameters["share"] / (1 - parameters["share"])))
        case "recency":
            log_odds = pools.log_attention + parameters["bonus"]
        case "toy":
            log_odds = pools.log_attention
        case _:
            raise ToyInputError(f"model must be one of {', '.join(MODELS)}, got {model!r}")
    share = expit(log_odds)
    attention_gain = np.log1p(-share) + pools.hit * compute_hit_advantage(np.exp(pools.log_attention), share)
    return np.stack([log_odds, attention_gain, parameters["gamma"] * attention_gain], axis=1)


def fit_dilution_exponent(lengths: np.ndarray, log_attention: np.ndarray) -> float:
    """Fit alpha in attention = c * length ** -alpha to each pool's context length and `log_attention`."""
    if len(np.unique(lengths)) < 2:
        raise ToyInputError(f"a fit needs contexts of at least two lengths, got {np.unique(lengths).tolist()}")
    return float(-np.polyfit(np.log(lengths), log_attention, 1)[0])


def extrapolate_pools(pools: Pools, lengths: np.ndarray, length: float, exponent: float) -> Pools:
    """Rescale the attention of `pools`, measured at `lengths`, to `length` with the dilution `exponent`."""
    return Pools(np.minimum(pools.log_attention - exponent * np.log(length / lengths), 0), pools.hit)


def compute_break_even(hit_gain: float, miss_gain: float) -> float | None:
    """Compute the hit rate at which the mean gain is 0, or None unless `hit_gain` > `miss_gain`. It may be negative."""
    return -miss_gain / (hit_gain - miss_gain) if hit_gain > miss_gain else None
