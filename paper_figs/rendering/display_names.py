"""Map the labels of a run to display names. Only images and captions use them; the CSV keeps the labels."""

import re

_DISPLAY_NAMES = {
    # Methods, and the arms that are named after them.
    "vanilla": "Vanilla",
    "recontext": "ReContext",
    "focused": "Focused",
    "bm25": "BM25",
    "random": "Random",
    "gold": "Gold",
    "distractor": "Distractors",
    "header": "Header alone",
    "closed_book": "No document",
    "rerank": "Cross-encoder",
    "retrieve_rerank": "Retrieve and rerank",
    "embedding": "Embeddings",
    "reread": "Re-reading",
    "attnsharp": "AttnSharp",
    "dysco": "DySCO",
    "dac": "DAC",
    "amem": "A-MEM",
    "selfelicit": "SelfElicit",
    # Question sets.
    "nq": "NQ",
    "hotpotqa": "HotpotQA",
    "triviaqa": "TriviaQA",
    "popqa": "PopQA",
    "narrativeqa": "NarrativeQA",
    "fairytaleqa": "FairytaleQA",
    "infbench_qa": "InfiniteBench QA",
    "infbench_mc": "InfiniteBench MC",
    "clipper": "CLIPPER",
    "musique": "MuSiQue",
    "xquad": "XQuAD",
    "builtin": "Built-in tasks",
    # Head scores and their cues.
    "in the head set": "in the head set H",
    "qr": "QRScore",
    "qr/last score": "QRScore, cued by the last tokens",
    "qr/question score": "QRScore, cued by the question",
    "recall/last score": "recall, cued by the last tokens",
    "recall/question score": "recall, cued by the question",
    "cue: last": "cued by the last tokens",
    "cue: question": "cued by the question",
}
_LABEL_SEPARATOR = re.compile(r"(\n| − | \+ |, |^Minus )")
_OPTION_SEPARATOR = re.compile(r" (?=\w+=)")


def format_display_name(text: object) -> str:
    """Replace each known label in `text` by its display name. Other text, such as a user's label, is unchanged."""
    return "".join(map(_format_single_label, _LABEL_SEPARATOR.split(str(text))))


def _format_single_label(label: str) -> str:
    name, *options = _OPTION_SEPARATOR.split(label)
    if name not in _DISPLAY_NAMES:
        return label
    if not options:
        return _DISPLAY_NAMES[name]
    return f"{_DISPLAY_NAMES[name]} ({', '.join(_format_option(*option.split('=', 1)) for option in options)})"


def _format_option(name: str, value: str) -> str:
    option_name = name.replace("_", " ")
    if name == "match":
        return f"as long as {_DISPLAY_NAMES.get(value, value)}"
    if name == "length" and value.isdecimal():
        return f"{int(value):,} tokens"
    if name == "without":
        return f"without {value}"
    return {"True": option_name, "False": f"no {option_name}"}.get(value, f"{option_name} = {value}")
