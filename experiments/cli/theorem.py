"""`recontext theorem`: check the claims about the toy memory, or trace one memory."""

import json as json_module
import os
import sys
import textwrap
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Group, Parameter

from recontext.errors import InputError

if TYPE_CHECKING:
    from toy_memory import Claim, Dynamics

_MAX_DEFAULT_JOBS = 8
_TRACING = Parameter(group=Group("Tracing your scores"), negative=())
_StringList = Annotated[list[str] | None, Parameter(consume_multiple=True, negative=())]


def theorem(
    *,
    cases: int = 1000,
    seed: int = 0,
    max_traces: int = 131_072,
    jobs: int | None = None,
    claim: _StringList = None,
    json: Annotated[bool, Parameter(negative=())] = False,
    scores: Annotated[_StringList, _TRACING] = None,
    steps: Annotated[int | None, _TRACING] = None,
    cue: Annotated[Literal["hidden", "query"], _TRACING] = "hidden",
    beta: Annotated[float, _TRACING] = 1.0,
    top_k: Annotated[int, _TRACING] = 1,
    dedup: Annotated[bool, _TRACING] = False,
    backfill: Annotated[bool, _TRACING] = False,
    copy_bonus: Annotated[float, _TRACING] = 0.0,
) -> None:
    """Check the claims around the paper's Theorem 1 and its extensions, or trace a memory with your scores.

    Exits with status 1 if a verdict is not the expected one.

    Parameters
    ----------
    cases
        Small memories to check for each claim, all of which meet its hypotheses. Up to 6% more are large.
    seed
        Seed of the search.
    max_traces
        Traces in the largest memory to search.
    jobs
        Processes that share the claims; by default one for each CPU, up to 8. The results do not depend on it.
    claim
        Ids of the claims to check; all of them by default.
    json
        Print one JSON object.
    scores
        Trace these query scores, the answer's first, instead of searching: `--scores 1.5 0 -2`.
    steps
        Steps to trace; 4 by default.
    cue
        What attends after step 0: the hidden state, or the query again.
    beta
        Inverse temperature.
    top_k
        Traces selected at each step.
    dedup
        Never copy a trace twice.
    backfill
        With dedup, select the next best traces instead of duplicates.
    copy_bonus
        Added to the score of each copy; 0 is the paper's toy.
    """
    from toy_memory import CLAIMS, Dynamics, ToyInputError, verdicts
    from toy_memory.verification import get_claims

    try:
        dynamics = Dynamics(cue, beta, top_k, dedup, backfill, copy_bonus)
        if scores is not None:
            result = _trace_memory(
                _parse_scores(scores), 4 if steps is None else steps, dynamics, get_claims(claim or CLAIMS)
            )
            unexpected_rows = [row for row in result["claims"] if row["expected"] == "holds" and not row["conclusion"]]
            text = _format_trace(result)
        elif dynamics != Dynamics() or steps is not None:
            raise InputError(
                "--steps, --cue, --beta, --top-k, --dedup, --backfill and --copy-bonus apply only to tracing: "
                "add --scores"
            )
        else:
            jobs = _get_default_job_count() if jobs is None else jobs
            result = {"seed": seed, "claims": verdicts(cases, seed, claim or CLAIMS, max_traces=max_traces, jobs=jobs)}
            unexpected_rows = [row for row in result["claims"] if row["verdict"] != row["expected"]]
            text = "\n\n".join(map(_format_verdict, result["claims"]))
    except ToyInputError as error:
        raise InputError(str(error)) from error

    print(json_module.dumps(result) if json else text)
    if unexpected_rows:
        print("Unexpected verdict: " + ", ".join(row["id"] for row in unexpected_rows), file=sys.stderr)
        raise SystemExit(1)


def _get_default_job_count() -> int:
    count_cpus = getattr(os, "process_cpu_count", os.cpu_count)  # the former respects affinity, from Python 3.13 on
    return min(count_cpus() or 1, _MAX_DEFAULT_JOBS)


def _parse_scores(arguments: list[str]) -> list[float]:
    try:
        return list(map(float, " ".join(arguments).replace(",", " ").split()))
    except ValueError as error:
        raise InputError(f"--scores takes numbers, as in --scores 1.5 0 -2, got {arguments} ({error})") from None


def _trace_memory(scores: list[float], steps: int, dynamics: "Dynamics", claims: "list[Claim]") -> dict[str, Any]:
    from toy_memory import Case, ToyInputError, replay

    trajectory = replay(scores, steps, dynamics)
    case = Case(scores, dynamics, max(steps, 3))
    applicable, undecided = [], {}
    for claim in claims:
        try:
            if not claim.existential and claim.hypotheses(case):
                applicable.append({"id": claim.id, "expected": claim.expected, "conclusion": claim.conclusion(case)})
        except ToyInputError as error:  # a tie makes a claim undecidable, but the trajectory is still valid
            undecided[claim.id] = str(error)
    return {
        "scores": scores,
        "cosine": trajectory.cosine.tolist(),
        "gains": trajectory.gains.tolist(),
        "answer_weight": trajectory.answer_weight.tolist(),
        "copied": [row[row >= 0].tolist() for row in trajectory.picked],
        "claim_steps": case.steps,
        "claims": applicable,
        "undecided": undecided,
    }


def _format_direction(gain: float) -> str:
    if gain == 0:
        return "flat"
    return "up" if gain > 0 else "down"


def _format_trace(trace: dict[str, Any]) -> str:
    changes = ["", *map(_format_direction, trace["gains"])]
    lines = ["step  cosine    change  answer weight  copied"]
    copies = ["-", *(" ".join(map(str, row)) or "-" for row in trace["copied"])]
    for step, copied in enumerate(copies):
        cosine, weight = trace["cosine"][step], trace["answer_weight"][step]
        lines.append(f"{step:4}  {cosine:.6f}  {changes[step]:6}  {weight:13.6f}  {copied}")
    lines += ["", f"Claims whose hypotheses this memory meets, over {trace['claim_steps']} steps:"]
    for row in trace["claims"]:
        outcome = "true" if row["conclusion"] else "false"
        lines.append(f"  {row['id']:20} conclusion {outcome:5} here; in general: {row['expected']}")
    if not trace["claims"]:
        lines.append("  none")
    for reason in dict.fromkeys(trace["undecided"].values()):
        names = ", ".join(name for name, claim_reason in trace["undecided"].items() if claim_reason == reason)
        lines.append(textwrap.fill(f"Not checked ({reason}): {names}", 100, break_on_hyphens=False))
    return "\n".join(lines)


def _format_search_range(row: dict[str, Any]) -> str:
    ranges = []
    for name, bounds in row["searched"].items():
        values = (f"{bound:,}" if isinstance(bound, int) else f"{bound:.3g}" for bound in dict.fromkeys(bounds))
        ranges.append(f"{name.replace('_', ' ')} {' to '.join(values)}")
    undecided = f" Undecided large near-ties: {row['undecided']}." if row["undecided"] else ""
    return f"Searched: {'; '.join(ranges) or 'no case met the hypotheses'}.{undecided}"


def _format_case(case: dict[str, Any]) -> str:
    if "key_move" in case:
        return ", ".join(f"{name}={value}" for name, value in case["key_move"].items())
    gram = f", inner products {case['gram']}" if case["gram"] else ""
    options = ", ".join(f"{name}={value}" for name, value in case["dynamics"].items() if value)
    return f"scores {case['scores']}{gram}, {options}, {case['steps']} steps"


def _format_verdict(row: dict[str, Any]) -> str:
    margin = "none" if row["margin"] is None else f"{row['margin']:.3g}"
    mismatch = "" if row["verdict"] == row["expected"] else f" (EXPECTED {row['expected']})"
    lines = [row["statement"], _format_search_range(row)]
    if row["counterexample"]:
        lines.append(f"Counterexample: {_format_case(row['counterexample'])}")
    elif row["verdict"] == "refuted":
        lines.append("No case met it, and by proof none can; the margin is that of the closest.")
    heading = f"{row['id']}: {row['verdict']}{mismatch}"
    cases = f"{row['cases']:>5} cases, {row['independent']:>4} independent, {row['large_cases']:>2} large"
    counts = f"{cases}, {row['near_ties']:>3} near-ties, margin {margin}"
    body = (textwrap.fill(line, 100, initial_indent="    ", subsequent_indent="    ") for line in lines)
    return "\n".join([f"{heading:30} {counts}", *body])
