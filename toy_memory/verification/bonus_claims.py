"""The claims about the copy bonus, under the ids that docs/theory.md uses. b is exp(beta * copy_bonus)."""

from functools import partial

from toy_memory import settings
from toy_memory.model.case import Case
from toy_memory.model.dynamics import Dynamics
from toy_memory.model.rotary import KeyMove
from toy_memory.settings import orthonormal, setting
from toy_memory.verification import bonus_conditions, conditions, premise_samplers
from toy_memory.verification.claim import Claim

_PAPER_WITH_BONUS = setting(orthonormal, bonus=True)
_sample_any_gaps = partial(premise_samplers.sample_any_gaps, bonus=True)

BONUS_CLAIMS = [
    Claim(
        "bonus-relevance-only",
        "With a copy bonus, H1 alone makes every step improve.",
        "refuted",
        _PAPER_WITH_BONUS,
        conditions.measure_answer_lead,
        conditions.measure_min_gain,
        _sample_any_gaps,
        Case([4, 0], Dynamics(copy_bonus=2), 3),
    ),
    Claim(
        "bonus-repaired",
        "With b = exp(beta copy_bonus), shared-direction's condition with ln(1 + b) for ln 2 makes each step improve.",
        "holds",
        setting(settings.shared_direction, any_beta=True, bonus=True),
        conditions.measure_inside_boundary,
        conditions.measure_min_gain,
        lambda reader: premise_samplers.sample_inside_boundary(
            reader, any_beta=True, shared=bool(reader.read_integer(0, 1)), bonus=True
        ),
    ),
    Claim(
        "bonus-sharp",
        "With equal gaps the bonus-repaired condition is sharp: beyond it, step 1 lowers the cosine.",
        "holds",
        setting(settings.equal_gaps, any_beta=True, bonus=True),
        conditions.measure_outside_boundary,
        conditions.measure_first_step_loss,
        partial(premise_samplers.sample_outside_boundary, bonus=True),
    ),
    Claim(
        "bonus-eventual",
        "With a copy bonus, H1 alone makes every step from the third on improve.",
        "holds",
        _PAPER_WITH_BONUS,
        conditions.measure_answer_lead,
        conditions.measure_min_gain_from_step_three,
        _sample_any_gaps,
    ),
    Claim(
        "bonus-returns",
        "With the query as cue, under H1, copy 1 adds ln(1 + b) to the answer's log-odds and copy j under ln(j/(j-1)).",
        "holds",
        setting(orthonormal, "query", any_beta=True, bonus=True),
        conditions.measure_answer_lead,
        bonus_conditions.measure_diminishing_returns,
        partial(_sample_any_gaps, any_beta=True, cue="query"),
    ),
    Claim(
        "bonus-returns-hidden",
        "With the hidden cue, under H1, the second copy adds less than ln 2 to the answer's log-odds.",
        "refuted",
        _PAPER_WITH_BONUS,
        conditions.measure_answer_lead,
        bonus_conditions.measure_small_second_copy,
        _sample_any_gaps,
        Case([1, 0], Dynamics(copy_bonus=2), 3),
    ),
    Claim(
        "bonus-break-even",
        "With the query as cue, a pool of attention a breaks even at the hit rate ln(1 + ab) / ln(1 + b), above a.",
        "holds",
        setting(orthonormal, "query", any_beta=True, pool=settings.repeating, bonus=True),
        bonus_conditions.measure_trace_outside_pool,
        bonus_conditions.measure_break_even_hit_rate,
        unique_top=False,
    ),
    Claim(
        "rope-bonus",
        "Moving a key from distance x to x' adds the sum of A_f [cos(theta_f x' + phi_f) - cos(theta_f x + phi_f)].",
        "holds",
        settings.has_key_move,
        conditions.accept_any_case,
        bonus_conditions.measure_rope_formula,
    ),
    Claim(
        "rope-bound",
        "That bonus is at most the sum of A_f min(2, theta_f |x - x'|) in size, and so 0 with no RoPE.",
        "holds",
        settings.has_key_move,
        conditions.accept_any_case,
        bonus_conditions.measure_rope_bound,
    ),
    Claim(
        "rope-nearer",
        "A key that equals the query never loses score by moving nearer.",
        "refuted",
        settings.has_key_move,
        bonus_conditions.measure_nearer_matching_key,
        bonus_conditions.measure_nonnegative_bonus,
        counterexample=Case([1, 0], steps=3, key_move=KeyMove([1, 0], [1, 0], [1], distance=6, new_distance=3)),
    ),
]
