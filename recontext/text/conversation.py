"""The earlier turns of a conversation about a document, and the question that follows them."""

from collections.abc import Sequence
from typing import NamedTuple, Self


class Turn(NamedTuple):
    """A user's message and the reply to it."""

    user: str
    """The evidence and the question. In the first turn, the instruction and the document precede it."""
    assistant: str


class FollowUp(str):
    """A question with the turns before it. `Result.follow_up` creates one.

    It is a string, so every call and selector that takes a question takes it. It equals only a follow-up with the same
    text and history, so that nothing memoized for a question is reused in another conversation.
    """

    history: tuple[Turn, ...]

    def __new__(cls, text: str, history: Sequence[Turn] = ()) -> Self:
        question = super().__new__(cls, text)
        question.history = tuple(history)
        return question

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FollowUp) and (str(self), self.history) == (str(other), other.history)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((str(self), self.history))


def get_history(question: str) -> tuple[Turn, ...]:
    """Return the turns before `question`."""
    return question.history if isinstance(question, FollowUp) else ()


def attach_history(question: str, history: Sequence[Turn]) -> str:
    """Return `question` as a follow-up to `history`, or as a plain string if `history` is empty."""
    return FollowUp(question, history) if history else str(question)


def build_chat_messages(system: str, preamble: str, history: Sequence[Turn], user: str) -> list[dict[str, str]]:
    """Return the messages of a conversation that ends with the message `user`. `preamble` starts its first turn."""
    messages = []
    for turn in history:
        messages += [{"role": "user", "content": turn.user}, {"role": "assistant", "content": turn.assistant}]
    messages.append({"role": "user", "content": user})
    messages[0]["content"] = preamble + messages[0]["content"]
    return [{"role": "system", "content": system}, *messages] if system else messages
