"""Expected passages for every interval in the README."""

from tests.docs.expected_numbers import mechanism
from tests.docs.expected_numbers.common import (
    NO_PREFILL_LABEL,
    NO_PREFILL_RUN,
    RUN_30K,
    count_questions,
    format_accuracy,
)


def generate_claims():
    yield from mechanism.generate_readme_claims()
    vanilla, recipe, gold, focused = (
        format_accuracy(RUN_30K, label) for label in ("vanilla", "recontext", "gold", "focused")
    )
    yield f"{vanilla} of answers are right with no replay, {recipe} with the recipe, and {gold} with the evidence"
    yield f"marks (n = {count_questions(RUN_30K)})"
    yield f"reaches {focused}** on those"
    yield f"document reaches {format_accuracy(NO_PREFILL_RUN, NO_PREFILL_LABEL)}"
