"""Generate a method's reply, score the gold and wrong answers with it, and convert it to a `Measurement`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from experiments.methods.cost import MethodCost
from experiments.methods.depth_recall import compute_recall_by_depth
from experiments.scoring import score, starts_with_answer
from experiments.scoring.answer_matching import WORD_PATTERN
from paper_figs.metric_names import COST_METRICS, DEPTH_RECALL_METRICS
from probes.common.negative_answers import sample_wrong_answers
from probes.measure import derive_item_seed
from probes.measurement import Measurement
from recontext.document import Document
from recontext.engine import Context, GenerationState
from recontext.text.evidence_chain import compute_complete_chain
from recontext.text.evidence_copy import PoolEntry
from recontext.text.item import Item, compute_evidence_precision, compute_evidence_recall
from recontext.text.prompt import Prompt, Wording
from recontext.text.spans import Span

METRICS = (
    *("answer_logprob", "answer_margin", "exact_match", "substring_match", "f1", "answer_words", "cut_off"),
    *(
        "starts_with_answer",
        "evidence_recall",
        "evidence_precision",
        "complete_chain",
        "replay_tokens",
    ),
    *DEPTH_RECALL_METRICS,
    *COST_METRICS,
)
"""The metrics that a method's record can have."""

_MAX_WRONG_ANSWERS = 4
_WRONG_ANSWER_WORD_LIMIT = 12
"""No wrong answer is added once the total reaches this many words, so scoring them costs no more than a reply."""

AliasIds = list[list[int]]
"""The token ids of each alias of one answer."""


@dataclass(frozen=True)
class ScoredAnswers:
    """The answers to one question whose log-probabilities are computed. Both lists are empty in thinking mode."""

    gold: AliasIds = field(default_factory=list)
    wrong: list[AliasIds] = field(default_factory=list)

    @classmethod
    def from_item(cls, prompt: Prompt, item: Item, seed: int) -> "ScoredAnswers":
        """Encode the gold answers of `item`, and wrong answers sampled with the run's `seed`."""
        gold = prompt.encode_scorable_answers(item.answers)
        if not gold:
            return cls()
        wrong = []
        word_count = 0
        for aliases in sample_wrong_answers(item, derive_item_seed(item, seed))[:_MAX_WRONG_ANSWERS]:
            if word_count < _WRONG_ANSWER_WORD_LIMIT or item.kind == "choice":
                wrong.append(prompt.encode_scorable_answers(aliases))
            word_count += len(WORD_PATTERN.findall(aliases[0]))
        return cls(gold, wrong)

    def filter_wrong_answers(self, available_tokens: int) -> list[AliasIds]:
        """Return the wrong answers that fit `available_tokens`, so that the margin fails no item that fits."""
        return [aliases for aliases in self.wrong if max(map(len, aliases)) <= available_tokens]


@dataclass
class ScoredReply(GenerationState):
    """A reply, with the answers that are scored under the same prompt."""

    answers: ScoredAnswers = field(default_factory=ScoredAnswers)
    wrong_logprobs: list[float] = field(default_factory=list)
    over_budget: int = 0
    """The number of selected sentences that did not fit the prompt."""

    @property
    def margin(self) -> float | None:
        """Return the gold answer's log-probability minus the mean of the wrong answers', if both were computed."""
        if self.logprob is None or not self.wrong_logprobs:
            return None
        return self.logprob - fmean(self.wrong_logprobs)


def create_reply(
    document: Document, item: Item, seed: int, answers: ScoredAnswers, generate: bool = True
) -> ScoredReply:
    """Create an empty reply to `item`. If `generate` is False, it only scores `answers`."""
    max_new_tokens = item.max_new_tokens if generate else 0
    reply = ScoredReply.from_model(
        document.model, max_new_tokens, item.stop_at_newline, derive_item_seed(item, seed), document.prompt.closing_mark
    )
    assert isinstance(reply, ScoredReply)
    reply.answers = answers
    return reply


def estimate_reply_flops(context: Context, suffix: Sequence[int], reply: ScoredReply) -> float:
    """Estimate the FLOPs of `suffix` and its finished `reply` after the prefix of `context`."""
    return context.model.dimensions.estimate_suffix_flops(len(context.ids), len(suffix) + len(reply.ids))


def generate_and_score(
    context: Context, suffixes: Sequence[list[int]], replies: Sequence[ScoredReply], rounds: Sequence[int] | None = None
) -> None:
    """Generate each suffix's reply in place, and score its gold and wrong answers in the same pass.

    `rounds` is each suffix's number of replay rounds. A wrong answer is submitted as the gold answer of an empty reply
    to the same suffix, whose tokens the engine computes once. For hooks and span edits, a suffix, its reply and all of
    its answers are one sequence, whose index is that of the suffix in `suffixes`.
    """
    marked_suffixes = [context.mark_sequence(suffix, index) for index, suffix in enumerate(suffixes)]
    reply_indices = []
    wrong_answers = []
    for index, (suffix, reply) in enumerate(zip(suffixes, replies, strict=True)):
        available_tokens = context.model.cfg.n_ctx - len(context.ids) - len(suffix)
        for aliases in reply.answers.filter_wrong_answers(available_tokens):
            reply_indices.append(index)
            wrong_answers.append(aliases)

    empty_replies = [GenerationState(context.model.tokens, 0) for _ in wrong_answers]
    suffix_indices = [*range(len(suffixes)), *reply_indices]
    start_flops = context.model.requested_flops
    context.generate_replies(
        [marked_suffixes[index] for index in suffix_indices],
        [*replies, *empty_replies],
        [*(reply.answers.gold for reply in replies), *wrong_answers],
        rounds and [rounds[index] for index in suffix_indices],
    )
    # Scoring the gold and wrong answers belongs to the evaluation, so the method is charged only for its replies.
    context.model.requested_flops = start_flops + sum(
        estimate_reply_flops(context, suffix, reply) for suffix, reply in zip(suffixes, replies, strict=True)
    )

    for reply in replies:
        reply.wrong_logprobs = []
    for index, empty_reply in zip(reply_indices, empty_replies, strict=True):
        assert empty_reply.logprob is not None
        replies[index].wrong_logprobs.append(empty_reply.logprob)


def answer_in(document: Document, question: str, reply: ScoredReply, pool: Sequence[PoolEntry] = ()) -> None:
    """Answer `question` from `document`, and score the gold and wrong answers.

    Args:
        document: The document to answer from.
        question: The question's text.
        reply: The reply that `Method.answer` received. It is filled in place.
        pool: The spans or copies to replay before the question.

    Raises:
        InputError: If the prompt and the reply exceed the model's window.
    """
    generate_and_score(document, [document.build_suffix(question, pool).ids], [reply])


def answer_from_text(document: Document, text: str, wording: Wording, item: Item, reply: ScoredReply) -> None:
    """Fill `reply` with the answer to `item` from `text`, which is prefilled with `wording` instead of `document`."""
    prompt = Prompt(document.model.tokens, text, wording, document.model.spec.thinking)
    context = document.prefill_variant(prompt.prefix.ids)
    generate_and_score(context, [prompt.build_suffix(item.question).ids], [reply])


def build_measurement(
    label: str, item: Item, reply: ScoredReply, cost: MethodCost, evidence: Sequence[Span] | None
) -> Measurement:
    """Score a finished `reply` against `item`. `evidence` is None for a method that selects none."""
    metrics = {"answer_logprob": reply.logprob, "answer_margin": reply.margin, **cost.build_metrics()}
    measurement = Measurement(label, metrics)
    if reply.over_budget:
        measurement.tags["over_budget"] = reply.over_budget
    if reply.max_new_tokens:
        measurement.output = reply.answer
        measurement.metrics |= score(reply.answer, item)
        measurement.metrics["cut_off"] = float(reply.cut_off)
        measurement.metrics["starts_with_answer"] = starts_with_answer(reply.answer, item)
    if evidence is not None:
        measurement.metrics["evidence_recall"] = compute_evidence_recall(evidence, item.evidence)
        measurement.metrics["evidence_precision"] = compute_evidence_precision(evidence, item.evidence)
        if (complete_chain := compute_complete_chain(evidence, item)) is not None:
            measurement.metrics["complete_chain"] = complete_chain
        measurement.metrics |= compute_recall_by_depth(evidence, item)
    return measurement
