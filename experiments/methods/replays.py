"""`Replays`: runs the methods that only choose a pool, sharing their readouts and answering them as one batch."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from experiments.measuring import remove_new_hooks, seed_generators
from experiments.methods.arm import Arm
from experiments.methods.cost import MethodCost, get_prefill_cost, measure_cost
from experiments.methods.outcome import (
    METRICS,
    ScoredAnswers,
    ScoredReply,
    build_measurement,
    create_reply,
    estimate_reply_flops,
    generate_and_score,
)
from experiments.methods.steering import AnswerRequest, SteeringMethod
from experiments.methods.stored_options import apply_stored_options
from probes.measure import Measure, OptionsByLabel, Series, StoredEvidence, derive_item_seed
from probes.measurement import Measurement, create_failure, reraise_termination, skip_without_gold
from recontext.backbone import Backbone
from recontext.document import Document
from recontext.errors import InputError
from recontext.method.recipe import Recipe
from recontext.method.replay import Round, get_final_pool
from recontext.text.evidence_copy import PoolEntry
from recontext.text.item import Item

__all__ = ["Arm", "Replays"]


@dataclass
class _Trial:
    """The state of one arm on one item. It is pending until `measurement` is set."""

    arm: Arm
    item: Item
    answers: ScoredAnswers
    recipe: Recipe
    """The arm's recipe, with the pool budget for this item."""
    rounds: list[Round] = field(default_factory=list)
    cost: MethodCost = field(default_factory=MethodCost)
    measurement: Measurement | None = None

    @property
    def pool(self) -> list[PoolEntry]:
        """Return the pool after the last round."""
        return get_final_pool(self.rounds)


@dataclass(frozen=True)
class Replays(Measure):
    """Several arms as one measure, which takes a document's items in batches.

    Args:
        arms: The methods to run. Each produces one record per item, under its label.
        recorded: Stored evidence by label and item id, which controls reuse instead of selecting it again.
    """

    role = "method"
    metrics = METRICS
    batched = True

    arms: Sequence[Arm]
    recorded: StoredEvidence = field(default_factory=dict)

    @property
    def shares_prefill(self) -> bool:  # type: ignore[override]
        """Return whether any arm reads the document's prefill."""
        return any(arm.needs_prefill for arm in self.arms)

    @property
    def series(self) -> Sequence[Series]:
        """Return one series per arm."""
        return [arm.series for arm in self.arms]

    def list_recipes(self) -> list[Recipe]:
        """List the recipe of each arm, and of each steering method."""
        return [arm.recipe for arm in self.arms] + [arm.steering.recipe for arm in self.arms if arm.steering]

    def prepare(self, backbone: Backbone) -> dict[str, Any]:
        """Load any encoder, and return by label the heads of each arm that selects by attention."""
        heads_by_label: dict[str, Any] = {}
        for arm in self.arms:
            arm.load_encoder()
            if arm.uses_heads:
                heads = backbone.heads_for(arm.recipe)
                heads_by_label[arm.label] = " ".join(f"{layer}-{head}" for layer, head in heads)
            if arm.steering and (steering_heads := arm.steering.prepare(backbone).get(arm.label)):
                heads_by_label[arm.label] = {"pool": heads_by_label.get(arm.label), "steering": steering_heads}
        return heads_by_label

    def find_refusals(self, document: Document, item: Item) -> dict[str, str]:
        """Return the error message of each arm that cannot run on `item`. Runs no model."""
        refusals = {}
        for arm in self.arms:
            measurement = _create_trial(document, arm, item, ScoredAnswers()).measurement
            if measurement and measurement.error:
                refusals[arm.label] = measurement.error
            elif arm.steering:
                refusals |= arm.steering.find_refusals(document, item)
        return refusals

    def list_prefill_labels(self, item: Item) -> list[str]:
        """List the labels of the arms that apply to `item` and read the document's prefill."""
        return [arm.label for arm in self.arms if arm.needs_prefill and not arm.skips_item(item)]

    def exclude_labels(self, labels: Collection[str]) -> Self:
        """Return a copy without the arms that have these `labels`."""
        return replace(self, arms=[arm for arm in self.arms if arm.label not in labels])

    def adopt_stored_options(self, stored: OptionsByLabel) -> Self:
        """Return a copy in which each control that matches a label of `stored` has that label's options."""
        arms = [
            apply_stored_options(arm, stored[arm.matched]) if arm.matched and arm.matched in stored else arm
            for arm in self.arms
        ]
        return replace(self, arms=arms)

    def get_matched_labels(self) -> dict[str, str]:
        """Map each control's label to its matched method's, if the two are known to have the same options.

        That holds if the method is an arm too, or if the control has a `match` option, which the runner validates.
        """
        labels = self.labels
        return {
            arm.label: arm.matched
            for arm in self.arms
            if arm.matched and (arm.matched in labels or arm.series.options.get("match"))
        }

    def attach_stored_evidence(self, evidence: StoredEvidence) -> Self:
        """Return a copy whose controls take their token budgets from `evidence`."""
        return replace(self, recorded=evidence)

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        """Yield one measurement per arm."""
        yield from self.measure_all(document, [item])[0]

    def measure_all(self, document: Document, items: Sequence[Item]) -> list[list[Measurement]]:
        """Return measurements [item, arm]. An arm that fails on an item has an `error`, and fails no other."""
        trials_by_item = []
        for item in items:
            answers = ScoredAnswers.from_item(document.prompt, item, self.seed)
            trials_by_item.append([_create_trial(document, arm, item, answers) for arm in self.arms])
        trials = list(itertools.chain.from_iterable(trials_by_item))
        if prefill_trials := [trial for trial in _filter_pending(trials) if trial.arm.needs_prefill]:
            prefill_cost = get_prefill_cost(document)
            for trial in prefill_trials:
                trial.cost = prefill_cost

        select_pools = partial(self._select_pools, document)
        answer_trials = partial(self._answer_trials, document)
        with document.share_kv_cache():
            for arm_trials in zip(*trials_by_item, strict=True):
                _bisect_failed_batch(select_pools, _filter_pending(arm_trials))
            unanswered_trials = [trial for trial in _filter_pending(trials) if trial.arm.evidence_only]
            _bisect_failed_batch(partial(self._measure_pools, document), unanswered_trials)
            unsteered_trials = [trial for trial in _filter_pending(trials) if not trial.arm.steering]
            _bisect_failed_batch(answer_trials, [trial for trial in unsteered_trials if not trial.arm.alone])
        _bisect_failed_batch(answer_trials, _filter_pending(unsteered_trials))  # the arms with `alone`
        for arm, arm_trials in zip(self.arms, zip(*trials_by_item, strict=True), strict=False):
            if arm.steering:
                batch_size = len(items) if arm.steering.batched else 1
                for batch in itertools.batched(_filter_pending(arm_trials), batch_size):
                    _bisect_failed_batch(answer_trials, list(batch))
        return [[trial.measurement for trial in item_trials if trial.measurement] for item_trials in trials_by_item]

    def _select_pools(self, document: Document, trials: list[_Trial]) -> None:
        """Set the rounds of `trials`, which all belong to one arm."""
        arm = trials[0].arm
        items = [trial.item for trial in trials]
        recipes = [trial.recipe for trial in trials]
        matched_evidence = self.recorded.get(arm.matched or "", {})
        rounds_by_item, cost = arm.select_evidence(document, items, recipes, self.seed, matched_evidence)
        for trial, rounds in zip(trials, rounds_by_item, strict=True):
            trial.rounds = rounds
            trial.cost += cost

    def _answer_trials(self, document: Document, trials: list[_Trial]) -> None:
        """Set the measurements of `trials`, whose arms all have the same `alone` and `steering`.

        The batch's cost is divided among the trials in proportion to their estimated FLOPs.
        """
        arm = trials[0].arm
        replies = [create_reply(document, trial.item, self.seed, trial.answers, trial.arm.generate) for trial in trials]
        context = document.create_empty_context() if arm.alone else document
        with measure_cost(document) as batch_cost:
            suffixes, replay_token_counts = zip(*_build_prompts(document, trials), strict=True)
            if arm.steering:
                _answer_with_steering(document, arm.steering, trials, replies)
            else:
                generate_and_score(context, suffixes, replies, [len(trial.rounds) for trial in trials])

        weights = [estimate_reply_flops(context, *pair) for pair in zip(suffixes, replies, strict=True)]
        total_weight = sum(weights)
        for trial, reply, weight, replay_tokens in zip(trials, replies, weights, replay_token_counts, strict=True):
            trial.cost += batch_cost.scale_question(weight / total_weight)
            trial.measurement = _build_trial_measurement(trial, reply, replay_tokens)

    def _measure_pools(self, document: Document, trials: list[_Trial]) -> None:
        """Set the measurements of `trials` from their pools alone, without running the model."""
        for trial in trials:
            question = trial.item.question
            suffix = document.prompt.build_suffix(question, [] if trial.arm.alone else trial.pool)
            _, replay_tokens = trial.arm.build_token_ids(document, question, trial.pool, suffix.ids)
            empty_reply = create_reply(document, trial.item, self.seed, trial.answers, generate=False)
            trial.measurement = _build_trial_measurement(trial, empty_reply, replay_tokens)


def _create_trial(document: Document, arm: Arm, item: Item, answers: ScoredAnswers) -> _Trial:
    """Create a trial with its resolved recipe, or with its final measurement if `arm` cannot run on `item`."""
    trial = _Trial(arm, item, answers, arm.recipe)
    if arm.skips_item(item):
        trial.measurement = skip_without_gold(arm.label)
        return trial
    # The pool budget reserves tokens for the wrong answers, so that all methods are scored against the same ones.
    reserved_tokens = max((len(ids) for aliases in answers.wrong for ids in aliases), default=0)
    try:
        trial.recipe = arm.resolve_recipe(document, item, reserved_tokens)
    except InputError as error:
        trial.measurement = Measurement(arm.label, error=str(error))
    return trial


def _build_prompts(document: Document, trials: list[_Trial]) -> list[tuple[list[int], int]]:
    """Return `Arm.build_token_ids` for each of `trials`, with their isolated copies computed in one batch."""
    suffixes = document.build_suffixes(
        [(trial.item.question, [] if trial.arm.alone else trial.pool) for trial in trials]
    )
    return [
        trial.arm.build_token_ids(document, trial.item.question, trial.pool, suffix.ids)
        for trial, suffix in zip(trials, suffixes, strict=True)
    ]


def _answer_with_steering(
    document: Document, steering: SteeringMethod, trials: list[_Trial], replies: list[ScoredReply]
) -> None:
    """Fill `replies` by `steering`, which is seeded and isolated from later methods as if it were a measure."""
    seed_generators(derive_item_seed(trials[0].item, steering.seed))
    requests = [AnswerRequest(trial.item, trial.pool, reply) for trial, reply in zip(trials, replies, strict=True)]
    with remove_new_hooks(document.model), document.use_round(len(trials[0].rounds)):
        steering.answer_requests(document, requests)


def _build_trial_measurement(trial: _Trial, reply: ScoredReply, replay_tokens: int) -> Measurement:
    arm = trial.arm
    pool = [span for replay_round in trial.rounds for span in replay_round.evidence] if trial.rounds else None
    measurement = build_measurement(arm.label, trial.item, reply, trial.cost, pool)
    measurement.metrics["replay_tokens"] = replay_tokens
    measurement.evidence = [[(span.start, span.end) for span in replay_round.evidence] for replay_round in trial.rounds]
    if arm.matched and not arm.steering:
        measurement.tags["matched"] = arm.matched
    if over_budget := arm.count_over_budget(trial.item, trial.rounds):
        measurement.tags["over_budget"] = over_budget
    return measurement


def _filter_pending(trials: Iterable[_Trial]) -> list[_Trial]:
    return [trial for trial in trials if trial.measurement is None]


def _bisect_failed_batch(run_batch: Callable[[list[_Trial]], None], trials: list[_Trial]) -> None:
    """Call `run_batch` on `trials`. If it raises, retry each half, until the error is recorded on a single trial."""
    if not trials:
        return
    try:
        return run_batch(trials)
    except Exception as error:
        reraise_termination(error)
        if len(trials) == 1:
            trials[0].measurement = create_failure(trials[0].arm.label, error)
            return
    # Retry outside the handler, so that the tensors that the traceback references are freed first.
    middle = len(trials) // 2
    _bisect_failed_batch(run_batch, trials[:middle])
    _bisect_failed_batch(run_batch, trials[middle:])
