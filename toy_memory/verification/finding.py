"""`Finding`: the result of a search for counterexamples."""

from dataclasses import dataclass
from typing import Any

from toy_memory.model.case import Case
from toy_memory.verification.claim import Claim, Status


@dataclass(frozen=True)
class Finding:
    """The result of `check` for one claim.

    Attributes
    ----------
    verdict
        A search proves nothing, so `holds` means that the claim has a proof and that no case refuted it.
    cases
        Number of small cases that met the hypotheses, and whose conclusion was therefore checked.
    independent
        Number of those that the claim's sampler did not build.
    large_cases
        Number of further cases, with many traces or steps, that met the hypotheses and were checked.
    near_ties
        Number of checked cases that mpmath decided.
    undecided
        Number of near-ties that were too large for mpmath. They are in no other count.
    margin
        The smallest margin of the conclusion; for an existential claim, the largest. None if no case was checked.
    searched
        The (minimum, maximum) over the checked cases of `traces`, `steps`, `beta` and `top_k`, and of
        `copy_bonus` and `nonorthonormal_traces` if any case had a bonus or a Gram matrix. A claim about RoPE has
        `frequencies` and `distance` instead. Empty if no case was checked.
    """

    claim: Claim
    verdict: Status
    cases: int
    independent: int
    large_cases: int
    near_ties: int
    undecided: int
    margin: float | None
    searched: dict[str, tuple[float, float]]
    counterexample: Case | None = None

    def as_dict(self) -> dict[str, Any]:
        """Convert the finding to JSON-compatible data."""
        return {
            "id": self.claim.id,
            "statement": self.claim.statement,
            "verdict": self.verdict,
            "expected": self.claim.expected,
            "cases": self.cases,
            "independent": self.independent,
            "large_cases": self.large_cases,
            "near_ties": self.near_ties,
            "undecided": self.undecided,
            "margin": self.margin,
            "searched": {name: list(bounds) for name, bounds in self.searched.items()},
            "counterexample": self.counterexample and self.counterexample.as_dict(),
        }
