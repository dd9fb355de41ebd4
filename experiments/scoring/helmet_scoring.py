"""The scoring rules behind the paper's tables, defects included: HELMET's, and the authors' rule for CLIPPER."""

import re
import string

from experiments.scoring.answer_matching import MatchScores, compute_f1, take_best
from recontext.text.item import Item

_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:an?|the)\b")
_LABELLED_ANSWER = re.compile(r"answer:(.*)", re.IGNORECASE)
_TAGGED_ANSWER = re.compile(r"<answer>(.*?)</answer>", re.IGNORECASE | re.DOTALL)
_REPEATED_LABEL = re.compile(r"^\s*answer:", re.IGNORECASE)


def match_item(output: str, item: Item) -> MatchScores:
    """Score `output` by the published rule for `item.kind`."""
    if item.kind == "claim":
        return MatchScores.from_verdict(parse_claim(output) in item.answers)
    match = take_best([match_text(text, gold) for text in (output, parse_answer(output)) for gold in item.answers])
    if item.kind == "qa":
        return match
    # The gold answers of a choice are "B" and "B. text". Only the second form may occur inside a longer output.
    quotes_option = any(gold.lower() in output.lower() for gold in item.answers if len(gold) > 1)
    accuracy = max(match.exact, float(quotes_option))
    return MatchScores(accuracy, accuracy, match.f1)


def compute_recall(output: str, answers: tuple[str, ...]) -> float:
    """Return the fraction of `answers` that are substrings of `output`, ignoring case. This is the score for RULER."""
    return sum(answer.lower() in output.lower() for answer in answers) / len(answers)


def match_text(output: str, gold: str) -> MatchScores:
    """Compare `output` with the answer `gold`, after normalising both."""
    actual, expected = normalise_text(output), normalise_text(gold)
    return MatchScores(
        float(actual == expected), float(expected in actual), compute_f1(actual.split(), expected.split())
    )


def normalise_text(text: str) -> str:
    """Lower-case `text`, delete ASCII punctuation and English articles, and collapse whitespace."""
    return " ".join(_ARTICLE.sub(" ", text.lower().translate(_DELETE_PUNCTUATION)).split())


def parse_answer(output: str) -> str:
    """Return the rest of the first `Answer:` line of `output`, minus a repeated label; else its first line."""
    labelled = _LABELLED_ANSWER.search(output)
    line = _REPEATED_LABEL.sub("", labelled[1]) if labelled else output.partition("\n")[0]
    return line.strip()


def parse_claim(output: str) -> str | None:
    """Return the first `<answer>` element of `output`, else the only one of true and false that is a substring."""
    if tagged := _TAGGED_ANSWER.search(output):
        return tagged[1].strip().lower()
    verdicts = [verdict for verdict in ("true", "false") if verdict in output.lower()]
    return verdicts[0] if len(verdicts) == 1 else None
