"""Generates the built-in chat task: first-person statements whose speaker and date decide the answer."""

import datetime
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from recontext import tasks


class _Topic(NamedTuple):
    statement: str
    current_question: str
    past_question: str
    values: str
    """Separated by spaces. There are two for each speaker, so that a value identifies one statement."""


_TOPICS = (
    _Topic(
        "I live in {value} now.",
        "In which city does {speaker} live now?",
        "In which city did {speaker} live on {date}?",
        "Athens Berlin Cairo Dublin Geneva Lima Madrid Oslo Porto Vienna",
    ),
    _Topic(
        "I work as a {value} these days.",
        "What is {speaker}'s job now?",
        "What was {speaker}'s job on {date}?",
        "baker carpenter dentist driver florist gardener nurse pilot plumber teacher",
    ),
    _Topic(
        "I am learning {value} at the moment.",
        "Which language is {speaker} learning now?",
        "Which language was {speaker} learning on {date}?",
        "Arabic Czech Dutch Finnish Hindi Japanese Korean Polish Swahili Turkish",
    ),
    _Topic(
        "My favourite sport is {value} right now.",
        "What is {speaker}'s favourite sport now?",
        "What was {speaker}'s favourite sport on {date}?",
        "archery boxing cricket fencing golf hockey judo rowing rugby tennis",
    ),
    _Topic(
        "The instrument that I play is the {value}.",
        "Which instrument does {speaker} play now?",
        "Which instrument did {speaker} play on {date}?",
        "banjo cello clarinet flute guitar harp oboe piano trumpet violin",
    ),
)
_SPEAKER_COUNT = 5
QUESTIONS_PER_GROUP = _SPEAKER_COUNT * len(_TOPICS)

# For each type of question: how many statements the speaker makes on the topic, and the index of the gold one.
_QUESTION_TYPES = ((1, 0), (2, 1), (2, 0))
_DATE_COUNT = 10
_FIRST_DATE = datetime.date(2025, 1, 1)
_DAYS_PER_YEAR = 365
# `strftime` would follow the locale.
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_ACTIONS = ("cleaned", "photographed", "repaired", "painted", "moved", "finally sold", "measured", "looked for")
_OBJECTS = ("the kitchen table", "my old lamp", "the garden fence", "a bookshelf", "the blue chair", "my bicycle")
_TIMES = ("this morning", "last night", "after lunch", "over the weekend", "before breakfast", "yesterday")


@dataclass(frozen=True, order=True)
class Message:
    """One message. Messages sort chronologically."""

    date: datetime.date
    time: float
    """Orders the messages of one date."""
    speaker: str
    text: str

    @property
    def label(self) -> str:
        """The speaker and the date."""
        return f"{self.speaker}, {_format_date(self.date)}"


@dataclass(frozen=True)
class ChatQuestion:
    """A question about one speaker and topic."""

    text: str
    answer: str
    message: Message
    statement: str
    """The gold sentence, which is part of `message`."""
    earlier_statements: int
    """The number of the speaker's statements on the topic before the gold one."""
    later_statements: int


@dataclass(frozen=True)
class SpeakerGroup:
    """Five speakers, the messages with their statements, and a question for each speaker and topic."""

    messages: list[Message]
    questions: list[ChatQuestion]


def generate_group(index: int, seed: int, *, has_surname: bool) -> SpeakerGroup:
    """Generate the group with the number `index`. With `has_surname`, no other group has any of its speakers' names."""
    rng = random.Random(f"chat/{seed}/{index}")
    surname = next(tasks.generate_unique_names(index, rng))
    speakers = [f"{name} {surname}" if has_surname else name for name in rng.sample(tasks.FORENAMES, _SPEAKER_COUNT)]
    dates = [_FIRST_DATE + datetime.timedelta(day) for day in rng.sample(range(_DAYS_PER_YEAR), _DATE_COUNT)]
    messages: list[Message] = []
    questions: list[ChatQuestion] = []
    for topic in _TOPICS:
        unused_values = rng.sample(topic.values.split(), 2 * _SPEAKER_COUNT)
        for speaker in speakers:
            statement_count, gold_index = _QUESTION_TYPES[(index + len(questions)) % len(_QUESTION_TYPES)]
            values = [unused_values.pop() for _ in range(statement_count)]
            statements = [topic.statement.format(value=value) for value in values]
            topic_messages = [
                _create_message(rng, date, speaker, [statement])
                for date, statement in zip(sorted(rng.sample(dates, statement_count)), statements, strict=True)
            ]
            later_count = statement_count - 1 - gold_index
            gold_message = topic_messages[gold_index]
            template = topic.past_question if later_count else topic.current_question
            text = template.format(speaker=speaker, date=_format_date(gold_message.date))
            questions.append(
                ChatQuestion(text, values[gold_index], gold_message, statements[gold_index], gold_index, later_count)
            )
            messages += topic_messages
    rng.shuffle(questions)  # so that a `limit` samples all topics
    return SpeakerGroup(messages, questions)


def generate_filler(messages: Sequence[Message], rng: random.Random) -> Iterator[Message]:
    """Yield an endless sequence of messages that answer no question, with the speakers and dates of `messages`."""
    while True:
        yield _create_message(rng, rng.choice(messages).date, rng.choice(messages).speaker, [])


def _create_message(rng: random.Random, date: datetime.date, speaker: str, statements: list[str]) -> Message:
    """Create a message of two sentences in random order: `statements`, and filler for the rest."""
    sentences = list(statements)
    while len(sentences) < 2:
        sentences.append(f"I {rng.choice(_ACTIONS)} {rng.choice(_OBJECTS)} {rng.choice(_TIMES)}.")
    rng.shuffle(sentences)
    return Message(date, rng.random(), speaker, " ".join(sentences))


def _format_date(date: datetime.date) -> str:
    return f"{date.day} {_MONTHS[date.month - 1]}"
