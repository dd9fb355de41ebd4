"""The report's section on Theorem 1: whether it stands, its symbols, and the table of claims."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from experiments.report.table_formats import Cell, Table
from toy_memory import CLAIMS

Verdict = Mapping[str, Any]
"""An entry of `toy_memory.verdicts()`."""

_CONCLUSIONS = {
    "printed-hypothesis": (
        "refuted",
        "No query meets both of its hypotheses, H1 and H2, so it is true only vacuously.",
    ),
    "relevance-only": ("refuted", "Without H2 it is false: a copy of the answer can lower the cosine."),
    "repaired": ("holds", "A corrected theorem holds: every step improves under H1 if every d_i < ln 2 + D_i(0)."),
    "eventual": ("holds", "Under H1 alone, every step from the third on improves."),
}
"""By claim id: a verdict, and what that verdict means for Theorem 1."""

SYMBOLS = {
    "trace, c_i, n": "One of the memory's n vectors, which stands for a sentence. The answer y is c_1, and the others "
    "are distractors. They are orthonormal unless a claim says otherwise.",
    "s_i, d_i": "The query's score for trace i, and the gap s_1 − s_i by which the answer leads it.",
    "h(j), cos": "The hidden state after step j, which is the attention-weighted mean of the traces and their copies, "
    "and its cosine to y.",
    "step, improves": "A step appends a copy of the most attended trace. It improves if it raises the cosine.",
    "D_i(j)": "The answer's lead in the hidden state, ⟨y − c_i, h(j)⟩.",
    "H1": "The answer has the unique top score: every d_i > 0.",
    "H2": "The paper's second hypothesis: every d_i / D_i(0) < 1.",
}
"""The terms of Theorem 1."""

CLAIM_SYMBOLS = {
    "cue": "The vector that a step attends with: the previous hidden state, as in the paper, or the query.",
    "beta, mu": "The inverse temperature of attention, and the coherence: the largest cosine between two traces.",
    "K, dedup, back-fill": "The traces that a step selects; skipping those already copied; and replacing them with "
    "the next best.",
    "copy_bonus, b": "What a copy adds to its original's score, and the resulting factor on its weight.",
    "A_f, theta_f, phi_f": "The amplitude, RoPE frequency and phase of one term of a head's score.",
    "a, a', a_E, share, p": "The sentences' attention before and after replay; that of the pool's sentences before it; "
    "the fixed share that the slot model gives the pool; and a selector's belief about which sentence is gold.",
}
"""The further terms of the claims' statements."""


def describe_theorem_status(verdicts: Sequence[Verdict] = ()) -> list[str]:
    """Return whether Theorem 1 stands, then the reasons. A claim that `verdicts` lacks has its registered status."""
    statuses = {claim_id: CLAIMS[claim_id].expected for claim_id in _CONCLUSIONS}
    statuses |= {claim["id"]: claim["verdict"] for claim in verdicts if claim["id"] in _CONCLUSIONS}
    reasons = []
    is_confirmed = True
    for claim_id, (status, conclusion) in _CONCLUSIONS.items():
        if statuses[claim_id] == status:
            reasons.append(conclusion)
        else:
            is_confirmed = False
            reasons.append(f"This check gave {claim_id} the verdict {statuses[claim_id]}, but {status} was expected.")
    if is_confirmed:
        return ["It does not stand as printed, but a corrected version does.", *reasons]
    return ["This check did not confirm the status of Theorem 1.", *reasons]


def format_verdict_counts(verdicts: Sequence[Verdict]) -> str:
    """Count the proved, refuted and open claims among `verdicts`."""
    return "{holds} proved, {refuted} refuted and {open} open".format_map(Counter(v["verdict"] for v in verdicts))


def build_claims_table(verdicts: Sequence[Verdict]) -> Table:
    """Build a table with one row for each of `verdicts`."""
    rows: list[list[Cell]] = []
    for claim in verdicts:
        verdict = claim["verdict"]
        if verdict != claim["expected"]:
            verdict += f" (expected: {claim['expected']})"
        margin = None if claim["margin"] is None else f"{claim['margin']:.2g}"
        _, max_traces = claim.get("searched", {}).get("traces", (None, None))
        rows.append([claim["id"], verdict, claim["statement"], claim["cases"], max_traces, margin])
    return Table("", ["claim", "verdict", "statement", "cases", "max traces", "margin"], rows)
