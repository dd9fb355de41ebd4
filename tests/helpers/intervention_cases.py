"""A document of three passages, and the models on which interventions are compared with eager Hugging Face."""

from functools import cache

from recontext import Backbone, Span
from tests.helpers import tiny_models

TEXT = (
    "The river is cold. It runs past the town.\n\n"
    "The mill is old. Greta Norby built it in 1871. It ground rye.\n\n"
    "The harbour is small. Her brother ran the ferry."
)
QUESTION, ANSWER = "Who built the mill?", "Greta Norby"
RIVER, MILL, FERRY = (
    Span.of(TEXT, TEXT.index(sentence), TEXT.index(sentence) + len(sentence))
    for sentence in ("The river is cold.", "Greta Norby built it in 1871.", "Her brother ran the ferry.")
)
ROTARY_FAMILIES = [family for family in tiny_models.ALL_FAMILIES if family not in ("gpt2", "opt")]


@cache
def read_document():
    """Return `TEXT` as a document that all tests share."""
    return tiny_models.get_backbone().read(TEXT)


def load_rotary_backbone(family):
    """The reference rotates keys by shifting all positions, so Ministral 3's position-dependent scale is disabled."""
    if family != "ministral3":
        return tiny_models.get_backbone(family)
    rope = tiny_models.build_config(family).rope_parameters | {"llama_4_scaling_beta": 0.0}
    return Backbone(tiny_models.build_model(family, rope_parameters=rope), tiny_models.build_tokenizer())
