"""`recontext ask`."""

import json as json_module
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from experiments.cli.arguments import Switch
from experiments.cli.ask_input import parse_arguments, read_source
from experiments.cli.chat_flags import ChatFlags, ChatOptions
from experiments.cli.flags import ModelFlags, RecipeFlags, WordingName, get_explicit_flags
from experiments.report.marker import ASK, add_marker, build_marker_check
from experiments.report.table_formats import escape_control_characters
from experiments.storage.overwrite_check import check_output, write_output
from recontext.engine.model.spec import ModelSpec
from recontext.errors import InputError

if TYPE_CHECKING:
    from recontext.text.spans import Span
    from recontext.view import Result

_is_evidence_page = build_marker_check(ASK)


def ask(
    path: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    /,
    *questions: str,
    file: Annotated[list[str] | None, Parameter(negative=())] = None,
    recipe: Literal["recontext", "focused"] = "recontext",
    max_new_tokens: int = 64,
    json: Switch = False,
    html: Path | None = None,
    encoding: str | None = None,
    cache_dir: Path | None = None,
    wording: WordingName = None,
    chat: ChatFlags = None,
    options: RecipeFlags = None,
    spec: ModelFlags = None,
) -> None:
    """Answer questions about files or a chat, over one prefill, and show the evidence by round.

    Parameters
    ----------
    path
        A text file, a directory, a chat in JSON, or - for standard input: at most 32 MiB. Omit it with --file.
    questions
        One or more questions, each in quotes.
    file
        A file or directory whose evidence is labelled with its path and line. Repeat the flag for several.
    recipe
        The paper's recipe, or the focused selector.
    max_new_tokens
        The maximum length of an answer.
    json
        Print one JSON line per question.
    html
        Also write the evidence view to this file.
    encoding
        The encoding of a file that is not Unicode, such as cp1252 or gbk. By default it is detected and printed.
    cache_dir
        Store the prefill in this directory as it proceeds, and reuse a stored one.
    """
    paths, questions = parse_arguments(path, questions, file)
    model_flags = get_explicit_flags(spec)
    model_spec = ModelSpec(**model_flags)
    text = read_source(paths, bool(file), encoding)
    if html:
        _check_html_path(html, paths)

    from experiments.cli.unused_flags import reject_unused_model_flags
    from experiments.plan.catalogue import build_recipe
    from recontext import Backbone, Document, Wording
    from recontext.view import evidence_page

    reject_unused_model_flags([model_spec], model_flags)
    full_recipe = build_recipe(recipe, get_explicit_flags(options))
    backbone = Backbone.load(**asdict(model_spec))
    chat = chat or ChatOptions()
    document = Document(backbone, text, Wording.named(wording or "quoted").with_system(chat.system), cache_dir)
    results = chat.ask_questions(document, questions, full_recipe, max_new_tokens)
    for result in results:
        print(_format_json(result) if json else _format_text(result))
    if html:
        write_output(html, add_marker(evidence_page(results), "html", ASK), _is_evidence_page)


def _check_html_path(html_path: Path, paths: list[str]) -> None:
    is_input_file = html_path.exists() and any(path != "-" and html_path.samefile(path) for path in paths)
    if html_path.is_dir() or is_input_file:
        raise InputError(f"--html {html_path} is a directory or the input file. Choose another name.")
    check_output(html_path, _is_evidence_page)


def _format_json(result: "Result") -> str:
    content = {name: getattr(result, name) for name in ("question", "answer", "replay_tokens", "cut_off", "thought")}
    content["rounds"] = [
        {"evidence": [asdict(span) for span in replay_round.evidence], "over_budget": replay_round.over_budget}
        for replay_round in result.rounds
    ]
    return json_module.dumps(content)


def _format_span(span: "Span") -> str:
    source = span.label or f"{span.start}:{span.end}"
    return f"  [{source}] {' '.join(span.text.split())}"


def _format_text(result: "Result") -> str:
    lines = [f"Question: {result.question}"]
    for round_number, replay_round in enumerate(result.rounds, 1):
        lines.append(f"Round {round_number}:" + ("" if replay_round.evidence else " no new evidence"))
        lines += map(_format_span, replay_round.evidence)
        if replay_round.over_budget:
            lines.append(f"  ({replay_round.over_budget} more did not fit the pool; see --pool-tokens)")
    lines.append(f"Answer: {result.answer}")
    if result.cut_off:
        lines.append("  (cut off by the token budget; see --max-new-tokens and --thinking-tokens)")
    return escape_control_characters("\n".join(lines)) + "\n"
