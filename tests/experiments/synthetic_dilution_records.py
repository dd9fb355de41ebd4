"""Synthetic records of the dilution probe that follow one predictor exactly."""

import math

import numpy as np

from experiments.record import Record
from toy_memory import slot

COPY_SHARE_FUNCTIONS = {
    "slot": lambda pool_attention: 0.3,
    "recency": lambda pool_attention: 5 * pool_attention / (1 + 5 * pool_attention),
    "toy": lambda pool_attention: pool_attention / (1 + pool_attention),
}
GAMMA, EXPONENT = 0.6, 0.8


def generate_dilution_records(model, lengths, seed=0, questions=32):
    """Generate records in which sentence 0 is gold and 1 a distractor, whose attention is a power law of `lengths`."""
    records = []
    for index, shares_at_100 in enumerate(np.random.default_rng(seed).uniform(0.01, 0.4, (questions, 2))):
        for length in lengths:
            shares = shares_at_100 * (length / 100) ** -EXPONENT
            attention = np.append(shares, 1 - shares.sum())
            for arm, pool in (("hit", [0]), ("hit", [0, 1]), ("miss", [1])):
                share = COPY_SHARE_FUNCTIONS[model](attention[pool].sum())
                attention_gain = math.log(slot(attention, pool, share)[0] / attention[0])
                record = Record("m", f"t{length}", str(index), f"{arm} {pool}", "probe", "dilution", arm=arm)
                record.options, record.tags, record.cluster = {"distractors": sum(pool)}, {"length": length}, str(index)
                record.metrics = {
                    "log_pool_before": math.log(attention[pool].sum()),
                    "pool_log_odds": math.log(share / (1 - share)),
                    "attention_gain": attention_gain,
                    "gain": GAMMA * attention_gain,
                }
                records.append(record)
    return records
