"""The flags of `recontext ask` for a system prompt, follow-up turns and sampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from experiments.cli.arguments import Switch

if TYPE_CHECKING:
    from recontext import Document, Recipe
    from recontext.view import Result


@dataclass(frozen=True)
class ChatOptions:
    """The conversation and sampling options of `Document.ask`. `--top-p` and `--top-k` belong to the recipe."""

    system: str | None = None
    """The system prompt."""
    follow_up: Switch = False
    """Ask the questions as the turns of one conversation."""
    temperature: float | None = None
    """Sample answers at this temperature. Default: greedy."""
    sample_top_p: float | None = None
    """Sample from the fewest tokens whose probabilities sum to this."""
    sample_top_k: int | None = None
    """Sample from this many likeliest tokens."""
    seed: int = 0
    """The seed of the sampling."""

    def ask_questions(
        self, document: "Document", questions: Sequence[str], recipe: "Recipe", max_new_tokens: int
    ) -> list["Result"]:
        """Answer `questions`: independently in one batch, or with `follow_up` each after the previous one."""
        sampling = {"temperature": self.temperature, "top_p": self.sample_top_p, "top_k": self.sample_top_k}
        options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "seed": self.seed, **sampling}
        if not self.follow_up:
            return document.ask_many(questions, recipe, **options)
        results: list[Result] = []
        for question in questions:
            results.append(document.ask(question, recipe, after=results[-1] if results else None, **options))
        return results


ChatFlags = Annotated[ChatOptions | None, Parameter(name="*", group="Conversation and sampling")]
