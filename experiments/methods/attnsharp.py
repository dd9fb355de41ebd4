"""AttnSharp: every attention score is divided by a temperature below 1, including in the prefill."""

from collections.abc import Sequence
from dataclasses import dataclass

from experiments.methods.cost import prefill_shared_variant
from experiments.methods.outcome import generate_and_score
from experiments.methods.steering import AnswerRequest, SteeringMethod
from recontext.document import Document
from recontext.errors import InputError
from recontext.method.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class AttnSharp(SteeringMethod):
    """Answers with attention at the temperature `tau`."""

    name: str = "attnsharp"
    shares_prefill = False

    tau: float = 0.9

    def check_options(self) -> None:
        """Raise InputError unless `tau` is positive."""
        if not self.tau > 0:
            raise InputError(f"tau must be above 0, got {self.tau}.")

    def check_pool_recipe(self, recipe: Recipe) -> None:
        """Raise InputError unless `recipe` replays text, the only copy that is computed at `tau`."""
        if recipe.replay != "text":
            raise InputError(
                f"{self.label} computes all keys and values at tau={self.tau}, so it cannot answer after a pool with "
                f"replay={recipe.replay!r}. Set pool_from to a method with replay='text'."
            )

    def answer_requests(self, document: Document, requests: Sequence[AnswerRequest]) -> None:
        """Fill the replies from a separate prefill of `document` at `tau`."""
        sharpened_context = prefill_shared_variant(document, document.ids, self.tau)
        suffixes = [document.prompt.build_suffix(item.question, pool).ids for item, pool, _ in requests]
        generate_and_score(sharpened_context, suffixes, [request.reply for request in requests])
