"""The claims, under the ids that docs/theory.md uses. H1 says that the answer has the unique top score."""

from collections.abc import Iterable
from functools import partial

import numpy as np

from toy_memory import settings
from toy_memory.model.case import Case
from toy_memory.model.dynamics import Dynamics
from toy_memory.settings import orthonormal, setting
from toy_memory.validation import ToyInputError
from toy_memory.verification import conditions, premise_samplers, slot_conditions
from toy_memory.verification.bonus_claims import BONUS_CLAIMS
from toy_memory.verification.claim import Claim

_PAPER = setting(orthonormal)
_ANY_BETA = setting(orthonormal, any_beta=True)

_PAPER_MODEL = [
    Claim(
        "printed-hypothesis",
        "Some query meets both printed hypotheses, H1 and H2.",
        "refuted",
        _PAPER,
        conditions.measure_answer_lead,
        conditions.measure_printed_h2,
        premise_samplers.sample_any_gaps,
        existential=True,
    ),
    Claim(
        "relevance-only",
        "H1 alone makes every step improve.",
        "refuted",
        _PAPER,
        conditions.measure_answer_lead,
        conditions.measure_min_gain,
        premise_samplers.sample_any_gaps,
        Case([2, 0], steps=3),
    ),
    Claim(
        "repaired",
        "H1 and d_i < ln 2 + D_i(0) for all i make every step improve.",
        "holds",
        _PAPER,
        conditions.measure_inside_boundary,
        conditions.measure_min_gain,
        premise_samplers.sample_inside_boundary,
    ),
    Claim(
        "eventual",
        "H1 alone makes every step from the third on improve.",
        "holds",
        _PAPER,
        conditions.measure_answer_lead,
        conditions.measure_min_gain_from_step_three,
        premise_samplers.sample_any_gaps,
    ),
    Claim(
        "fixed-query",
        "If every step attends with the query, H1 alone makes every step improve.",
        "holds",
        setting(orthonormal, "query", any_beta=True),
        conditions.measure_answer_lead,
        conditions.measure_min_gain,
        partial(premise_samplers.sample_any_gaps, any_beta=True, cue="query"),
    ),
    Claim(
        "lock-in",
        "A distractor with the unique top score is copied for ever, and cos < 1/(j+1) at step j.",
        "holds",
        setting(orthonormal, None, any_beta=True),
        conditions.measure_distractor_lead,
        conditions.measure_lock_in,
        premise_samplers.sample_leading_distractor,
    ),
    Claim(
        "rate",
        "Under H1, the tangent to the answer at step j is between sqrt(n-1)/(e(j+1)) and sqrt(n-1)/(j+1).",
        "holds",
        _PAPER,
        conditions.measure_answer_lead,
        conditions.measure_rate_bounds,
        premise_samplers.sample_any_gaps,
    ),
    Claim(
        "first-step",
        "Under H1, if step 1 improves then every step does.",
        "holds",
        _PAPER,
        conditions.measure_lead_and_first_gain,
        conditions.measure_min_gain,
        premise_samplers.sample_first_step_gain,
    ),
]

_TEMPERATURE_AND_EMBEDDINGS = [
    Claim(
        "repaired-scaled",
        "With orthogonal traces of any norms and any beta, the repaired condition on leads makes every step improve.",
        "holds",
        setting(settings.orthogonal, any_beta=True),
        conditions.measure_inside_boundary,
        conditions.measure_min_gain,
        lambda reader: premise_samplers.sample_inside_boundary(
            reader, any_beta=True, norms=bool(reader.read_integer(0, 1))
        ),
    ),
    Claim(
        "shared-direction",
        "If all cosines equal mu, H1 and beta d_i < ln 2 + beta (1 - mu) D_i(0) make every step improve.",
        "holds",
        setting(settings.shared_direction, any_beta=True),
        conditions.measure_inside_boundary,
        conditions.measure_min_gain,
        partial(premise_samplers.sample_inside_boundary, any_beta=True, shared=True),
    ),
    Claim(
        "sharp-boundary",
        "With equal gaps the shared-direction condition is sharp: beyond it, step 1 lowers the cosine.",
        "holds",
        setting(settings.equal_gaps, any_beta=True),
        conditions.measure_outside_boundary,
        conditions.measure_first_step_loss,
        premise_samplers.sample_outside_boundary,
    ),
    Claim(
        "coherent-query",
        "With the query as cue, H1 makes every step improve for any traces, unless h(0) is parallel to the answer.",
        "holds",
        setting(settings.anything, "query", any_beta=True),
        conditions.measure_lead_and_nonparallel,
        conditions.measure_min_gain,
        premise_samplers.sample_gaussian_traces,
    ),
    Claim(
        "coherent-hidden",
        "Unit traces with gaps in (0, ln 2) and coherence below (1 - exp(-min gap))/(4n) improve at every step.",
        "holds",
        setting(settings.unit),
        conditions.measure_safe_coherence,
        conditions.measure_min_gain,
        premise_samplers.sample_safe_coherence,
    ),
    Claim(
        "small-coherence",
        "Unit traces with gaps in (0, ln 2) and coherence at most 0.05 improve at every step.",
        "refuted",
        setting(settings.nearly_orthogonal),
        conditions.measure_small_gaps,
        conditions.measure_min_gain,
        premise_samplers.sample_small_coherence,
        Case([0.05, 0, 0], steps=3, gram=[[1, -0.05, -0.05], [-0.05, 1, 0.05], [-0.05, 0.05, 1]]),
    ),
    Claim(
        "unequal-norms",
        "Orthogonal traces with gaps in (0, ln 2) and norms within 5% of 1 improve at every step.",
        "refuted",
        setting(settings.nearly_unit),
        conditions.measure_small_gaps,
        conditions.measure_min_gain,
        premise_samplers.sample_unequal_norms,
        Case([0.05, 0], steps=3, gram=np.diag([1, 1.1])),
    ),
    Claim(
        "eventual-any-beta",
        "At any temperature, H1 makes every step from the third on improve.",
        "refuted",
        _ANY_BETA,
        conditions.measure_answer_lead,
        conditions.measure_min_gain_from_step_three,
        partial(premise_samplers.sample_any_gaps, any_beta=True),
        Case([2] + [0] * 27, Dynamics(beta=4), 3),
    ),
    Claim(
        "first-step-any-beta",
        "At any temperature, under H1, if step 1 improves then every step does.",
        "refuted",
        _ANY_BETA,
        conditions.measure_lead_and_first_gain,
        conditions.measure_min_gain,
        partial(premise_samplers.sample_first_step_gain, any_beta=True),
        Case([2, 1.9] + [0] * 15, Dynamics(beta=3), 3),
    ),
    Claim(
        "first-step-shared",
        "If all cosines equal mu, under H1, if step 1 improves then every step does.",
        "holds",
        setting(settings.shared_direction),
        conditions.measure_lead_and_first_gain,
        conditions.measure_min_gain,
        partial(premise_samplers.sample_first_step_gain, shared=True),
    ),
]

_POOLS = [
    Claim(
        "top-k",
        "With the query as cue and no dedup, each step improves if the answer is in the top K, and dilutes if not.",
        "holds",
        setting(orthonormal, "query", any_beta=True, pool=settings.repeating),
        conditions.accept_any_case,
        conditions.measure_gain_sign_by_rank,
        premise_samplers.sample_top_k,
        unique_top=False,
    ),
    Claim(
        "top-k-hidden",
        "With the hidden cue and no dedup, gaps in (0, ln 2) make every step improve for any K below n.",
        "refuted",
        setting(orthonormal, pool=settings.repeating),
        conditions.measure_small_gaps,
        conditions.measure_min_gain,
        partial(premise_samplers.sample_top_k_with_h1, backfill=False),
        Case([0.6, 0, 0], Dynamics(top_k=2), 3),
    ),
    Claim(
        "dedup-stalls",
        "With dedup and no back-fill, no round after the first copies anything, under either cue.",
        "holds",
        setting(orthonormal, None, any_beta=True, pool=settings.not_backfilled),
        conditions.accept_any_case,
        conditions.measure_dedup_stall,
        partial(premise_samplers.sample_top_k, cue=None, dedup=True),
        unique_top=False,
    ),
    Claim(
        "backfill",
        "With the query as cue and back-fill, a round that copies the answer improves; any other copying dilutes.",
        "holds",
        setting(orthonormal, "query", any_beta=True, pool=settings.backfilled),
        conditions.accept_any_case,
        conditions.measure_gain_sign_by_rank,
        partial(premise_samplers.sample_top_k, dedup=True, backfill=True),
        unique_top=False,
    ),
    Claim(
        "dedup-ceiling",
        "With the query as cue and dedup, no number of rounds doubles the cosine.",
        "holds",
        setting(orthonormal, "query", any_beta=True, pool=settings.deduplicated),
        conditions.accept_any_case,
        conditions.measure_dedup_ceiling,
        partial(premise_samplers.sample_top_k, dedup=True, backfill=None),
        unique_top=False,
    ),
    Claim(
        "two-hop",
        "With the hidden cue and dedup, round 2 copies an answer behind a bridge if and only if their link suffices.",
        "holds",
        setting(settings.one_link, any_beta=True, pool=settings.allows_second_hop),
        conditions.measure_hop_premise,
        conditions.measure_hop_prediction,
        premise_samplers.sample_two_hop,
    ),
    Claim(
        "backfill-hidden",
        "With the hidden cue and back-fill, under H1, round 2 lowers the cosine.",
        "holds",
        setting(orthonormal, pool=settings.backfilled),
        conditions.measure_answer_lead,
        conditions.measure_second_step_loss,
        partial(premise_samplers.sample_top_k_with_h1, backfill=True),
    ),
]

_SLOT_MODEL = [
    Claim(
        "slot-gain",
        "In the slot model a hit changes ln a_gold by ln(1 - share + share/a_E), and a miss by ln(1 - share).",
        "holds",
        settings.has_slot,
        slot_conditions.measure_proper_pool,
        slot_conditions.measure_gain_formula,
        unique_top=False,
    ),
    Claim(
        "slot-break-even",
        "In the slot model replay pays exactly if the hit rate passes the break-even, which is at least a_E.",
        "holds",
        settings.has_slot,
        slot_conditions.measure_proper_pool,
        slot_conditions.measure_break_even,
        unique_top=False,
    ),
    Claim(
        "slot-calibrated",
        "In the slot model the expected gain is KL(p, a) - KL(p, a'), so no pool helps if the belief p is a.",
        "holds",
        settings.has_slot,
        conditions.accept_any_case,
        slot_conditions.measure_divergence_identity,
        unique_top=False,
    ),
    Claim(
        "slot-best-pool",
        "In the slot model a best pool is a prefix of the sentences by belief over attention.",
        "holds",
        settings.has_enumerable_pools,
        conditions.accept_any_case,
        slot_conditions.measure_prefix_optimality,
        unique_top=False,
    ),
]

CLAIMS = {
    claim.id: claim for claim in (*_PAPER_MODEL, *_TEMPERATURE_AND_EMBEDDINGS, *_POOLS, *BONUS_CLAIMS, *_SLOT_MODEL)
}


def get_claims(ids: Iterable[str]) -> list[Claim]:
    """Look up the claims with these `ids`."""
    try:
        return [CLAIMS[claim_id] for claim_id in ids]
    except KeyError as error:
        raise ToyInputError(f"unknown claim id {error}. Choose from {', '.join(CLAIMS)}.") from None
