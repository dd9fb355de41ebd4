"""Seeded synthetic tasks with gold spans: a needle, a needle among look-alikes, a two-hop chain, and variables."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from recontext.errors import InputError
from recontext.text.item import Item, Tags
from recontext.text.spans import Span

KINDS = ("needle", "lookalike", "twohop")
"""The kinds with a single answer, which the task `builtin` mixes."""
ALL_KINDS = (*KINDS, "variables")

_SYLLABLES = ("bar", "cal", "dor", "fen", "gil", "har", "kel", "lor", "mar", "nor", "pel", "ros", "tam", "vin", "wes")
_ENDINGS = ("by", "ford", "ham", "ley", "mont", "ton", "wick", "worth")
_LANDMARKS = ("bridge", "chapel", "granary", "harbour", "library", "lighthouse", "mill", "museum", "school", "tower")
FORENAMES = ("Ada", "Boris", "Clara", "Dmitri", "Elena", "Farid", "Greta", "Hugo", "Ines", "Jonas", "Lena", "Omar")
_CITIES = ("Athens", "Berlin", "Cairo", "Dublin", "Geneva", "Lima", "Lisbon", "Madrid", "Oslo", "Prague", "Vienna")
_SUBJECTS = ("A carter", "The baker", "An old ferryman", "The night watch", "A surveyor", "The clerk", "Two shepherds")
_ACTIONS = ("mended", "painted", "measured", "inspected", "walked past", "argued about", "sketched", "swept")
_OBJECTS = ("the low wall", "a wooden gate", "the market stalls", "the river path", "a rusty pump", "the west steps")
_TIMES = ("before dawn", "after the storm", "late in autumn", "on market day", "during the thaw", "all afternoon")
# Each entry has the templates of a fact, its question and its answer.
_FACT_TEMPLATES = (
    ("The {landmark} was built in {year}.", "In which year was the {landmark} built?", "{year}"),
    ("The key to the {landmark} is kept by {person}.", "Who keeps the key to the {landmark}?", "{person}"),
    ("The bell of the {landmark} came from {city}.", "Where did the bell of the {landmark} come from?", "{city}"),
)
_YEARS = range(1600, 1990)
_ENTITY_COUNT = 6
"""The entities of a problem: the target and five look-alikes."""
_SENTENCES_PER_PARAGRAPH = 5
_CHAIN_COUNT = 4
_CHAIN_LENGTH = 3
_VARIABLE_LETTERS = "BCDFGHJKLMNPQRSTVWXZ"  # without vowels, so that no name is a word
_VARIABLE_NAME_LENGTH = 4
_VARIABLE_VALUES = range(10_000, 100_000)
_SERIAL_MULTIPLIER = 48_271
"""Coprime to the numbers of names and of values, so that consecutive serial numbers give distinct ones."""
LIST_ANSWER_TOKENS = 32
"""The token limit of an answer that lists a chain's variables."""


@dataclass(frozen=True)
class Problem:
    """A question with its facts, before they are inserted into a document."""

    question: str
    answer: str
    gold: list[str]
    """The sentences that answer the question. The last contains the answer."""
    decoys: list[str]
    """Sentences of the same form about other landmarks or variables."""
    required_answers: tuple[str, ...] = ()
    """The parts of `answer`, if it is a list."""


def _sample_name(rng: random.Random) -> str:
    return (rng.choice(_SYLLABLES) + rng.choice(_ENDINGS)).capitalize()


def generate_unique_names(first_serial: int, rng: random.Random) -> Iterator[str]:
    """Yield names that encode consecutive serial numbers in two or more syllables, so that each is unique."""
    for serial in itertools.count(first_serial + len(_SYLLABLES)):
        stem = ""
        while serial:
            serial, digit = divmod(serial, len(_SYLLABLES))
            stem += _SYLLABLES[digit]
        yield (stem + rng.choice(_ENDINGS)).capitalize()


def filler(rng: random.Random) -> str:
    """Sample from `rng` a sentence that answers no question."""
    location = rng.choice(("", f" near {_sample_name(rng)}"))
    return f"{rng.choice(_SUBJECTS)} {rng.choice(_ACTIONS)} {rng.choice(_OBJECTS)}{location} {rng.choice(_TIMES)}."


def _build_chain(serial: int) -> tuple[int, list[str], list[str]]:
    """Return the value, the variable names and the sentences of the chain with the number `serial`."""
    value = _VARIABLE_VALUES[serial * _SERIAL_MULTIPLIER % len(_VARIABLE_VALUES)]
    base = len(_VARIABLE_LETTERS)
    names = []
    for name_serial in range(serial * _CHAIN_LENGTH, (serial + 1) * _CHAIN_LENGTH):
        code = name_serial * _SERIAL_MULTIPLIER
        names.append("".join(_VARIABLE_LETTERS[code // base**power % base] for power in range(_VARIABLE_NAME_LENGTH)))
    sentences = [f"The variable {names[0]} has the value {value}."]
    sentences += [f"The variable {name} has the same value as {source}." for source, name in itertools.pairwise(names)]
    return value, names, sentences


def _build_variables_problem(index: int, seed: int) -> Problem:
    """Build a problem whose names and values are shared with none of the next 10,000 indices."""
    first_serial = random.Random(f"variables/{seed}").getrandbits(32) + index * _CHAIN_COUNT
    (value, names, gold), *other_chains = map(_build_chain, range(first_serial, first_serial + _CHAIN_COUNT))
    decoys = [sentence for _, _, sentences in other_chains for sentence in sentences]
    return Problem(f"Which variables have the value {value}?", ", ".join(names), gold, decoys, tuple(names))


def _sample_problem(kind: str, rng: random.Random, generate_name: Callable[[], str]) -> Problem:
    if kind not in KINDS:
        raise InputError(f"There is no built-in task {kind!r}. Choose from {', '.join(ALL_KINDS)}.")
    columns = [rng.sample(values, _ENTITY_COUNT) for values in (_LANDMARKS, FORENAMES, _CITIES, _YEARS)]
    target, *lookalikes = (
        {
            "landmark": f"{generate_name()} {landmark}",
            "person": f"{forename} {generate_name()}",
            "city": city,
            "year": year,
        }
        for landmark, forename, city, year in zip(*columns, strict=True)
    )
    if kind == "twohop":
        fact_templates = ["The {landmark} was designed by {person}.", "{person} was born in {city}."]
        question = "In which city was the designer of the {landmark} born?"
        answer = "{city}"
    else:
        fact_template, question, answer = rng.choice(_FACT_TEMPLATES)
        fact_templates = [fact_template]
    gold = [template.format(**target) for template in fact_templates]
    decoys = [template.format(**entity) for entity in lookalikes for template in fact_templates]
    return Problem(question.format(**target), answer.format(**target), gold, [] if kind == "needle" else decoys)


def packable(kind: str, index: int, *, seed: int) -> Problem:
    """Generate a problem whose names are unique to its index, so that many can share one document.

    Args:
        kind: `needle`, `lookalike`, `twohop` or `variables`.
        index: The problem's number, from 0.
        seed: The task's random seed.

    Returns:
        The question, its answer, and its gold and decoy sentences.

    Raises:
        InputError: `kind` is unknown.
    """
    if kind == "variables":
        return _build_variables_problem(index, seed)
    rng = random.Random(f"{kind}/{seed}/{index}")
    names = generate_unique_names(index * 2 * _ENTITY_COUNT, rng)  # Each entity has two names.
    return _sample_problem(kind, rng, names.__next__)


def _build_context(sentences: list[str], needle: str, depth: float) -> str:
    """Insert `needle` into `sentences` at the fraction `depth`, and join them into paragraphs."""
    needle_index = round(depth * len(sentences))
    ordered = [*sentences[:needle_index], needle, *sentences[needle_index:]]
    paragraphs = itertools.batched(ordered, _SENTENCES_PER_PARAGRAPH)
    return "\n\n".join(" ".join(paragraph) for paragraph in paragraphs)


def generate(
    kind: str, index: int, *, seed: int, length: int, depth: float | None, count_tokens: Callable[[str], int]
) -> Item:
    """Generate one item of a synthetic task.

    The question and its facts do not depend on `length` or `depth`, so items can be paired across both.

    Args:
        kind: `needle`, `lookalike`, `twohop` or `variables`.
        index: The item's number, from 0.
        seed: The task's random seed.
        length: The maximum number of tokens in the context, which is padded with filler to about this length.
        depth: The position of the answer's sentence, from 0 (first) to 1 (last). None samples it.
        count_tokens: Counts the tokens of a text, such as `backbone.tokens.count`.

    Returns:
        The item, with its gold sentences as `evidence`.

    Raises:
        InputError: `kind` is unknown, or the facts alone exceed `length`.
    """
    rng = random.Random(f"{kind}/{seed}/{index}")
    if kind == "variables":
        problem = _build_variables_problem(index, seed)
    else:
        problem = _sample_problem(kind, rng, lambda: _sample_name(rng))
    sampled_depth = rng.random()  # Always drawn, so that later draws do not depend on `depth`.
    depth = sampled_depth if depth is None else depth
    fact_sentences = [*problem.gold, *problem.decoys]
    token_count = sum(count_tokens(" " + sentence) for sentence in fact_sentences)
    if token_count > length:
        raise InputError(f"The {kind} task needs {token_count} tokens for its facts alone; the length is {length}.")

    *supporting_sentences, needle = problem.gold
    sentences = [*supporting_sentences, *problem.decoys]
    while True:
        sentence = filler(rng)
        starts_paragraph = len(sentences) % _SENTENCES_PER_PARAGRAPH == 0
        token_count += count_tokens(" " + sentence) + 2 * starts_paragraph
        if token_count > length:
            break
        sentences.append(sentence)
    rng.shuffle(sentences)

    # Sentences were counted individually, and joining them can add a few tokens.
    filler_sentences = [sentence for sentence in sentences if sentence not in fact_sentences]
    context = _build_context(sentences, needle, depth)
    while filler_sentences and count_tokens(context) > length:
        sentences.remove(filler_sentences.pop())
        context = _build_context(sentences, needle, depth)

    evidence = sorted(Span.of(context, context.index(fact), context.index(fact) + len(fact)) for fact in problem.gold)
    item_id = f"{kind}-{seed}-{index}"
    tags: Tags = {"depth": round(depth, 3), "length": length}
    item = Item(item_id, context, problem.question, (problem.answer,), tuple(evidence), cluster=item_id, tags=tags)
    if not problem.required_answers:
        return item
    return replace(
        item, required_answers=problem.required_answers, max_new_tokens=LIST_ANSWER_TOKENS, stop_at_newline=False
    )
