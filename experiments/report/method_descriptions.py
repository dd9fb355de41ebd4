"""One-sentence definitions of the methods in a run, for a reader who has not seen the manual."""

from collections.abc import Iterable

from experiments.record import Record
from paper_figs.rendering.display_names import format_display_name

DEFINITIONS = {
    "vanilla": "No replay: the model answers from the document and the question.",
    "recontext": "The paper's method: it copies the sentences that the model attends to most, and repeats them "
    "between the document and the question.",
    "focused": "This toolkit's selector: it shortlists sentences, ranks them by attention in a short context, and "
    "replays the best.",
    "retrieve_rerank": "The baseline with no prefill: it retrieves a shortlist of sentences, ranks them by attention "
    "in a short context, and answers from the best.",
    "embedding": "Replays the sentences whose embeddings are nearest to the question's.",
    "rerank": "Replays the sentences that a cross-encoder ranks highest in BM25's shortlist.",
    "bm25": "A control: replays the sentences that best match the question's words, at another method's length.",
    "random": "A control: replays random sentences, at another method's length.",
    "gold": "An oracle: replays the sentences that the data marks as evidence for the answer.",
    "header": "A control: adds the header of the replay, with no sentence under it.",
    "closed_book": "A control: the model answers with no document.",
    "reread": "States the question again.",
    "selfelicit": "Marks the most attended sentences in place, and reads the document again.",
    "attnsharp": "Divides every attention score by a temperature below 1.",
    "dysco": "While decoding, increases the attention on the most relevant tokens.",
    "dac": "Deletes the document's least informative tokens, without seeing the question.",
    "amem": "Turns the document into linked notes, and answers from those that a search retrieves.",
}
"""By the name of each built-in method."""


def list_method_definitions(records: Iterable[Record]) -> list[tuple[str, str]]:
    """Return a display name and a definition for each method in `records`, and for each option that changes one."""
    definitions = {}
    option_definitions = {}
    for record in records:
        definition = DEFINITIONS.get(record.name, "A custom method. Its options are under Settings and versions.")
        name = format_display_name(record.name)
        definitions[name if name.casefold() == record.name.casefold() else f"{name} ({record.name})"] = definition
        if record.options.get("alone") and record.name not in ("closed_book", "retrieve_rerank"):
            option_definitions["alone"] = "With this option, the selected sentences replace the document."
        if record.options.get("pool_from"):
            option_definitions["pool_from"] = "With this option, the method answers after another one's replay."
    return list((definitions | option_definitions).items())
