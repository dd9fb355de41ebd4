"""Extracts the answer, the chosen option or the verdict from a model's output, by the strict rules."""

import re
from collections.abc import Iterator, Mapping

from experiments.scoring.answer_matching import match_strictly, split_words

_LABELLED_ANSWER = re.compile(r"answer[*_]*[:：](?:[\s*_`#>]*\n)?(.*)", re.IGNORECASE)
_BOXED = re.compile(r"\\boxed\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}")
_LATEX_STYLE = re.compile(r"\\(?:boxed|text[a-z]*|math[a-z]*)\b")
_NEXT_QUESTION = re.compile(r"\n\W*Question:.*", re.DOTALL)

_OPTION = re.compile(r"^([A-Z])\. (.*)$", re.MULTILINE)
_OPTION_NOUN = r"(?i:option|choice|letter)"
_SEVERAL_LETTERS = rf"[A-Z][^\w.]*?(?:[,/]|\bor\b|\band\b)\W*(?:{_OPTION_NOUN}\W+)?[A-H]\b(?!\W*(?:is|was|would)\b)"
_INITIALS = r"[A-Z]\.[A-Z]\."
_REJECTED = r"[A-Z][^\w.]+(?:is|was|are) (?:not|wrong|incorrect|false|a distractor)\b|[A-Z]\W+(?:isn|can|doesn)['’]t"
# In lower case, or with a word after it, a letter may be the article or the pronoun.
_LETTER = (
    rf"(?!{_SEVERAL_LETTERS}|{_INITIALS}|{_REJECTED})"
    r"(?:([A-Za-z])[\W_]*$|([A-Z])(?:[^\w\s'’]|\s+[^\w\s])|([B-HJ-Z])\s|(A) (?:is|because|since|as|and)\b)"
)
_LEADING_LETTER = re.compile(rf"[\W_]*(?:{_OPTION_NOUN}\W+)?{_LETTER}")
_MENTIONED_LETTER = re.compile(rf"(?<!not )\b(?i:option|choice|answer)[\W_]+{_LETTER}", re.MULTILINE)
_ONLY_LETTER = re.compile(r"[\W_]*[A-Z][\W_]*")

# Each of these captures the text that names the option. The lookahead lets one line contain several statements.
_COPULA = r"[*_]*(?:\s+(?:is|(?:would|must|should) be)\b|[:：>])"
_FINAL_STATEMENT = re.compile(rf"\bfinal answer{_COPULA}(?=[\s:*_]*(.*))", re.IGNORECASE)
_STATEMENT = re.compile(
    rf"(?P<negated>\b(?:wrong|incorrect|tempting|another|other|if)(?: \w+)? )?"
    rf"\b(?:(?:answer|option|choice){_COPULA}|I(?: would| will|'d|'ll)? (?:choose|pick|select|go with))"
    r"(?=[\s:*_]*(?P<text>.*))",
    re.IGNORECASE,
)
_CHINESE_STATEMENT = re.compile(r"(?:答案|正确选项)[是为為：:]+\s*(?:选项)?(.*)")
_WEAK_STATEMENT = re.compile(r"\b(?i:it(?: is|['’]s| must be)) (?=(.*))")
_ENDORSEMENT = re.compile(r"(?<!or )\b(?P<text>[A-Z])[)*]* is (?:the )?(?:correct|right|best|answer)\b")

_VERDICT = r"(not\s+)?(true|false)\b(?!\W+(?:or\W+)?(?:true|false)\b)"
_STATED_VERDICT = re.compile(rf"\banswer(?: is)?[\W_]+{_VERDICT}", re.IGNORECASE)
_LEADING_VERDICT = re.compile(rf"^[\W_]*{_VERDICT}", re.IGNORECASE)
_ANY_VERDICT = re.compile(r"\b(not\s+)?(true|false)\b", re.IGNORECASE)


def parse_answer(output: str) -> str:
    """Return the last LaTeX box of `output`, else the line that follows its first `Answer:`, else its first line."""
    if boxes := _BOXED.findall(output):
        return _LATEX_STYLE.sub("", boxes[-1]).strip()
    labelled = _LABELLED_ANSWER.search(output)
    return (labelled[1] if labelled else output.strip().partition("\n")[0]).strip()


def parse_choice(output: str, question: str) -> str | None:
    """Return the letter of the option of `question` that `output` chooses, or None if it chooses none or several."""
    options = dict(_OPTION.findall(question))
    output = _NEXT_QUESTION.sub("", output.strip())
    for statement in _iterate_statements(output):
        if letter := _resolve_option(_LATEX_STYLE.sub("", statement), options):
            return letter
    mentioned_letters = {_get_letter(match) for match in _MENTIONED_LETTER.finditer(output)}
    return mentioned_letters.pop() if len(mentioned_letters) == 1 else None


def _iterate_statements(output: str) -> Iterator[str]:
    """Yield the parts of `output` that may start with the chosen option, from the most explicit to the least."""
    for line in reversed(output.splitlines()):
        if boxes := _BOXED.findall(line):
            yield " or ".join(dict.fromkeys(boxes))
    yield from reversed(_FINAL_STATEMENT.findall(output))
    if labelled := _LABELLED_ANSWER.search(output):
        yield labelled[1]
    yield from reversed([match["text"] for match in _STATEMENT.finditer(output) if not match["negated"]])
    yield from reversed(_CHINESE_STATEMENT.findall(output))
    yield from reversed(_ENDORSEMENT.findall(output))
    yield output.partition("\n")[0]
    if _ONLY_LETTER.fullmatch(last_line := output.rpartition("\n")[2]):
        yield last_line
    yield from filter(_ONLY_LETTER.fullmatch, _WEAK_STATEMENT.findall(output))


def _resolve_option(text: str, options: Mapping[str, str]) -> str | None:
    """Return the letter that `text` starts with, or that of the option whose text it repeats."""
    words = split_words(text)
    matching_letters = [letter for letter, option in options.items() if words and split_words(option) == words]
    if len(matching_letters) == 1 and len(words) > 1:  # An option such as "C. S. Lewis" starts like a letter.
        return matching_letters[0]
    if (match := _LEADING_LETTER.match(text)) and (not options or _get_letter(match) in options):
        return _get_letter(match)
    if not matching_letters:
        matching_letters = [letter for letter, option in options.items() if match_strictly(text, option).exact]
    return matching_letters[0] if len(matching_letters) == 1 else None


def _get_letter(match: re.Match[str]) -> str:
    return "".join(filter(None, match.groups())).upper()


def parse_claim(output: str) -> str | None:
    """Return the last verdict that `output` boxes or states as its answer, else its leading one, else its only one."""
    output = _LATEX_STYLE.sub("", _BOXED.sub(r"answer: \1", output))
    matches = _STATED_VERDICT.findall(output)[-1:] or _LEADING_VERDICT.findall(output) or _ANY_VERDICT.findall(output)
    verdicts = {(word.lower() == "true") != bool(negation) for negation, word in matches}
    return str(verdicts.pop()).lower() if len(verdicts) == 1 else None
