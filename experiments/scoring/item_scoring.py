"""Scores an output by the rule set and the kind of question that its item specifies."""

from typing import get_args

from experiments.scoring import helmet_scoring
from experiments.scoring.answer_matching import WORD_PATTERN, MatchScores, match_strictly, take_best
from experiments.scoring.answer_parsing import parse_answer, parse_choice, parse_claim
from experiments.scoring.custom_scorer import apply_scorer
from experiments.scoring.list_matching import match_list
from recontext.errors import InputError
from recontext.text.item import Item, Scoring


def score(output: str, item: Item, rules: Scoring | None = None) -> dict[str, float]:
    """Score a model's output against an item's gold answers.

    Args:
        output: The generated text.
        item: The question, with its gold answers.
        rules: "strict" or "helmet". The default is `item.scorer` if there is one, else `item.scoring`.

    Returns:
        `exact_match`, `substring_match` and `f1`, each the maximum over the gold answers and over the raw and the
        parsed output; and `answer_words`, the word count of the parsed output. If the item has `required_answers`,
        a match needs all of them, in any order.

    Raises:
        InputError: If `rules` is unknown, or the scorer returns an invalid value.
    """
    if rules is None and item.scorer is not None:
        return score(output, item, item.scoring) | apply_scorer(output, item)
    rules = rules or item.scoring
    if rules not in get_args(Scoring):
        raise InputError(f"rules must be {' or '.join(get_args(Scoring))}, got {rules!r}.")
    if item.required_answers:
        answer = parse_answer(" ".join(output.splitlines()))  # A list may have a line for each answer.
        scores = take_best([match_list(text, item) for text in {output, answer, parse_answer(output)}])
        if rules == "helmet":
            scores = scores._replace(substring=helmet_scoring.compute_recall(output, item.required_answers))
    elif rules == "helmet":
        answer = helmet_scoring.parse_answer(output)
        scores = helmet_scoring.match_item(output, item)
    else:
        answer = parse_answer(output)
        scores = _match_item_strictly(output, item)
    words = [word for word in WORD_PATTERN.findall(answer) if any(map(str.isalnum, word))]
    return {
        "exact_match": scores.exact,
        "substring_match": scores.substring,
        "f1": scores.f1,
        "answer_words": float(len(words)),
    }


def _match_item_strictly(output: str, item: Item) -> MatchScores:
    if item.kind == "choice":
        return MatchScores.from_verdict(parse_choice(output, item.question) in item.answers)
    if item.kind == "claim":
        return MatchScores.from_verdict(parse_claim(output) in item.answers)
    texts = {output, parse_answer(output)}
    return take_best(
        [match_strictly(text, gold, item.question, item.context) for text in texts for gold in item.answers]
    )


def starts_with_answer(output: str, item: Item) -> float | None:
    """Return 1 if the first words of `output` exactly match an answer of `item`, else 0; None if `output` is wrong.

    Log-probabilities and probes are measured at the reply's first token. If the mean of this metric is low, they
    measure the reply's phrasing, and not its answer.
    """
    if not score(output, item, item.scoring)["substring_match"]:
        return None
    if item.kind != "qa":
        first_word = WORD_PATTERN.search(output)
        return score(first_word[0] if first_word else "", item, item.scoring)["exact_match"]

    def is_exact(prefix: str, gold: str) -> float:
        if item.scoring == "helmet":
            return helmet_scoring.match_text(prefix, gold).exact
        return match_strictly(prefix, gold, item.question, item.context).exact

    prefixes = [output[: word.end()] for word in WORD_PATTERN.finditer(output)]
    return float(any(is_exact(prefix, gold) for prefix in prefixes for gold in item.required_answers or item.answers))
