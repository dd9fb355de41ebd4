"""Claims about the toy models, and a seeded search for counterexamples to them."""

from toy_memory.verification.claim import Claim
from toy_memory.verification.claim_registry import CLAIMS, get_claims
from toy_memory.verification.counterexample_search import check, verdicts
from toy_memory.verification.finding import Finding

__all__ = ["CLAIMS", "Claim", "Finding", "check", "get_claims", "verdicts"]
