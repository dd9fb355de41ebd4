from toy_memory.verification.case_evaluator import CaseEvaluator


def is_counterexample(claim, case):
    """Return whether `case` refutes `claim` in arbitrary precision."""
    return claim.is_refuted_by(CaseEvaluator(case, exact=True))
