"""The parser for RULER, whose `input` is a complete prompt: an instruction, a context and a question."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from experiments.data.answer_spans import make_gold_passage
from experiments.data.example import Example, Passage
from experiments.data.formats.generic import normalise_unicode, parse_question
from experiments.data.readers.raw_record import RawRecord


def _find_answers(context: str, answers: tuple[str, ...]) -> Passage:
    return make_gold_passage("", context, answers)


def _find_assignments(context: str, answers: tuple[str, ...]) -> Passage:
    """Label the assignment to each variable in `answers`. It has no full stop, so it is only part of a sentence."""
    matches = re.finditer(r"VAR (\w+) = (?:VAR )?\w+", context)
    return Passage("", context, gold=True, labelled=tuple(match.span() for match in matches if match[1] in answers))


def _find_no_evidence(context: str, answers: tuple[str, ...]) -> Passage:
    return Passage("", context)


class _Template(NamedTuple):
    """The prompt of one family of RULER's tasks."""

    instruction: str
    """A pattern for the text that precedes a context, also that of a demonstration."""
    question: str
    """A pattern for the text that follows a context. Its group is the question."""
    max_new_tokens: int
    build_passage: Callable[[str, tuple[str, ...]], Passage]
    needs_all_answers: bool = True


# A question ends before the answer's prefix, and before the chat template's tokens if the file has them.
_END_OF_QUESTION = r"(?=\s*(?:\[/INST\]|<[|｜]|<end_of_turn>|Answer:|\Z))"
_TEMPLATES = (
    _Template(
        r"Answer the question based on [^\n]{,200}?\s+The following are given documents\.",
        rf"Answer the question based on [^\n]{{,200}}?\s+Question:\s*(.{{1,2000}}?){_END_OF_QUESTION}",
        32,
        _find_answers,
        needs_all_answers=False,
    ),
    _Template(
        r"(?:A|Some) special magic \w+ \w+ hidden [^\n]{,200}? afterwards\.",
        r"(What (?:is|are all) the special magic [^?]{1,2000}\?)",
        128,
        _find_answers,
    ),
    _Template(
        r"Memorize and track [^\n]{,200}? following text\.",
        r"Question: (Find all variables [^\n]{,200}? text above\.)",
        30,
        _find_assignments,
    ),
    _Template(
        r"Below is a numbered list [^\n]{,200}? most often\.",
        r"Question: (What are the \d+ most common [^?]{,200}\?)",
        120,
        _find_no_evidence,
    ),
    _Template(
        r"Read the following coded text [^\n]{,200}? coded words\.",
        r"Question: (Do not provide [^?]{,200}\?)",
        50,
        _find_no_evidence,
    ),
)


def parse_ruler(record: RawRecord) -> Iterator[Example]:
    """Split the `input` of `record` into its parts. The instruction and any demonstration become the `demo`."""
    prompt = normalise_unicode(record.get_text("input"))
    search_text = prompt.replace("\N{NO-BREAK SPACE}", " ")
    for template in _TEMPLATES:
        instructions = list(re.finditer(template.instruction, search_text))
        questions = list(re.finditer(template.question, search_text, re.DOTALL)) if instructions else []
        if questions and (context := prompt[instructions[-1].end() : questions[-1].start()].strip()):
            break
    else:
        record.reject_field(
            "input",
            "has the instruction and question of none of RULER's tasks, so its context cannot be located. If the "
            "context is another field, name each field: --fields context=PATH,question=input,answers=outputs",
        )
    fields = {
        "question": questions[-1][1],
        "answers": list(record.get_answers("outputs", context)),
        "demo": prompt[instructions[0].start() : instructions[-1].end()],
    }
    example = parse_question(RawRecord(fields, record.location), (Passage("", context),))
    yield replace(
        example,
        passages=(template.build_passage(context, example.answers),),
        layout="whole",
        max_new_tokens=template.max_new_tokens,
        stop_at_newline=False,
        needs_all_answers=template.needs_all_answers and len(example.answers) > 1,
    )
