"""Find a model's chat template, and derive the structure of a reply from what the template renders."""

import json
import re
import uuid
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from recontext.errors import InputError

_FIXED_DATE = datetime(2024, 7, 26)
"""The date in every prompt whose template asks for one. It is the default of Llama 3.1's."""
_SYSTEM, _USER, _THOUGHT, _ANSWER, _NEXT_USER = (uuid.uuid4().hex for _ in range(5))
"""Placeholders that locate each message in the rendered text."""
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PROCESSOR_FILES = ("processor_config.json", "chat_template.json")
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]|◁[^◁▷\s]+▷"
_CLOSING_TAG = re.compile(r"/|(?<![a-z])end|^<[^|].*\|>$", re.IGNORECASE)
_THOUGHT_NAME = re.compile(r"think|thought|reason", re.IGNORECASE)


@dataclass(frozen=True)
class ThoughtDelimiters:
    """The text that opens and closes a thought."""

    start: str
    """Empty if the template shows only how a thought ends."""
    end: str
    """All the text between a thought and its answer, without surrounding whitespace."""

    def is_opened_by(self, prompt: str) -> bool:
        """Return whether `prompt` ends inside a thought that it has just opened."""
        return bool(self.start) and prompt.rstrip().endswith(self.start)


@dataclass(frozen=True)
class ReplyFormat:
    """The structure of the model's turn."""

    answer_prompt: str = "\n"
    """The text from the end of the user's message to the first character of an answer that has no thought."""
    answer_header: str = ""
    """The end of `answer_prompt` that the generation prompt lacks, such as gpt-oss's final channel."""
    thought: ThoughtDelimiters | None = None
    always_thinks: bool = False
    can_think: bool = False
    stop_tokens: tuple[str, ...] = ()
    """The control tokens that end a turn."""
    stop_text: str = ""
    """Plain text that ends a turn, in a template that has no control token directly after an answer."""


def read_processor_template(model_name: str, revision: str | None = None) -> str | None:
    """Return the template that a multimodal model stores for its processor, which `AutoTokenizer` does not read."""
    from transformers.utils import cached_file  # deferred: importing transformers takes seconds

    if not model_name:
        return None
    for filename in _PROCESSOR_FILES:
        try:
            path = cached_file(model_name, filename, revision=revision)
        except (OSError, ValueError):  # the file does not exist, or the name no longer locates the tokenizer
            continue
        try:
            if path and (template := json.loads(Path(path).read_bytes()).get("chat_template")):
                return template
        except ValueError as error:
            raise InputError(f"{path} is not valid JSON ({error}). Repair it or download it again.") from error
    return None


def _build_date_macro() -> str:
    """Return a Jinja macro that replaces `strftime_now`, with which templates read the date."""
    codes = [f"%{letter}" for letter in "aAbBcdHIjmMpSwxXyY"]
    filters = "".join(f" | replace({code!r}, {_FIXED_DATE.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _get_tag_name(tag: str) -> str:
    """Return the part that an opening and a closing tag share: `think` for `</think>` or `<|start_think|>`."""
    return re.sub(r"start|begin|end|[\W_]", "", tag.lower())


class ChatTemplate:
    """Render short conversations with placeholders, and extract the delimiters from the results."""

    def __init__(self, tokenizer: Any, source: str, model_name: str, control_tokens: Collection[str]) -> None:
        self._tokenizer, self._source, self._control_tokens = tokenizer, source, control_tokens
        cause = "it omits the message"
        for self._content_as_parts in (False, True):  # a processor's template may accept only a list of parts
            try:
                if _USER in self._render([], thinking=False):
                    return
            except (TemplateError, TypeError) as error:
                cause = str(error)
        raise InputError(
            f"The chat template of {model_name} cannot render a user's message: {cause}. "
            "Set tokenizer.chat_template to one that can."
        )

    def render_prompt(self, thinking: bool) -> tuple[str, str]:
        """Return the text before and after a user's message, with the generation prompt."""
        before, _, after = self._render([], thinking).partition(_USER)
        return before, after

    def render_system_start(self, thinking: bool) -> list[str] | None:
        """Return the text before a user's message, split where it has the system message. None if it has none."""
        try:
            text = self._render([], thinking, has_system=True)
        except (TemplateError, TypeError):
            return None
        parts = text.partition(_USER)[0].split(_SYSTEM)
        return parts if len(parts) > 1 else None

    def render_separators(self, turn_count: int, thinking: bool, has_system: bool) -> list[str] | None:
        """Return the text after each message of `turn_count` finished turns. None if the template omits a message."""
        turn = [{"role": "assistant", "content": _ANSWER}, {"role": "user", "content": _NEXT_USER}]
        try:
            text = self._render(turn * turn_count, thinking, has_system).partition(_USER)[2]
        except (TemplateError, TypeError):
            return None
        if _SYSTEM in text:  # Mistral's moves it to the last message, but the cached prefix already has it.
            return self.render_separators(turn_count, thinking, has_system=False)
        separators = re.split(f"{_ANSWER}|{_NEXT_USER}", text)[:-1]
        return separators if len(separators) == 2 * turn_count else None

    def derive_reply_format(self) -> ReplyFormat:
        """Find where the template starts an answer, delimits a thought and ends a turn."""
        prompt = self.render_prompt(thinking=False)[1]
        rendered_thought = self._find_rendered_thought()
        thought = rendered_thought or self._find_stripped_thought() or self._find_prompted_thought()
        thought = thought or self._find_named_thought()
        always_thinks = thought is not None and thought.is_opened_by(prompt)

        header = ""
        if thought and always_thinks:
            prompt += f"\n{thought.end}\n\n"
        elif self._answer_prefix.startswith(prompt):
            header = self._answer_prefix.removeprefix(prompt)
            if thought and thought.start and thought.start in header:
                header = ""  # an empty thought that only the conversation's history has
        has_switch = "enable_thinking" in self._source
        has_thought_channel = rendered_thought is not None and bool(header.strip())
        can_think = always_thinks or has_switch or has_thought_channel
        return ReplyFormat(prompt + header, header, thought, always_thinks, can_think, *self._find_turn_ends())

    def _render(self, later_messages: list[dict[str, str]], thinking: bool, has_system: bool = False) -> str:
        """Render a user's message and `later_messages`, or the generation prompt if there are none."""
        messages: list[dict[str, Any]] = [{"role": "user", "content": _USER}, *later_messages]
        if has_system:
            messages.insert(0, {"role": "system", "content": _SYSTEM})
        if self._content_as_parts:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        return self._tokenizer.apply_chat_template(
            messages,
            tokenize=False,
            add_generation_prompt=not later_messages,
            enable_thinking=thinking,
            chat_template=_build_date_macro() + self._source,
            date_string=_FIXED_DATE.strftime("%d %b %Y"),
        )

    def _render_reply(
        self, fields: dict[str, str] | None = None, thinking: bool = False, in_history: bool = False
    ) -> str:
        """Return the text after the user's message, or "" if the template rejects or omits the reply."""
        messages = [{"role": "assistant", "content": _ANSWER} | (fields or {})]
        if in_history:
            messages.append({"role": "user", "content": _NEXT_USER})
        try:
            text = self._render(messages, thinking).partition(_USER)[2].partition(_NEXT_USER)[0]
        except (TemplateError, TypeError):
            return ""
        return text if _ANSWER in text else ""

    @cached_property
    def _answer_prefix(self) -> str:
        """Return the text between the user's message and a finished answer."""
        return self._render_reply().partition(_ANSWER)[0]

    def _find_control_tokens(self, text: str) -> list[str]:
        """Return the distinct control tokens in `text`, by first occurrence."""
        tokens = [token for token in self._control_tokens if token.strip() and token in text]
        return sorted(tokens, key=lambda token: (text.index(token), -len(token)))

    def _find_tags(self, text: str) -> list[str]:
        """Return the control tokens and other markup in `text`, in order. Some models spell `<think>` as plain text."""
        tokens = sorted(self._find_control_tokens(text), key=len, reverse=True)
        return re.findall("|".join([*map(re.escape, tokens), _TAG]), text)

    def _get_last_tag_onward(self, text: str) -> str:
        tags = self._find_tags(text)
        return text[text.rindex(tags[-1]) :].strip() if tags else ""

    @cached_property
    def _tag_pairs(self) -> list[ThoughtDelimiters]:
        """Return opening tags with their closing tags: first the template's, then those only in the vocabulary."""
        tags = list(dict.fromkeys([*self._find_tags(self._source), *self._control_tokens]))
        closing_tags = {_get_tag_name(tag): tag for tag in reversed(tags) if _CLOSING_TAG.search(tag)}
        pairs = []
        for tag in tags:
            xml_closing_tag = f"</{tag[1:]}" if re.fullmatch(r"<[\w:]+>", tag) else None
            closing_tag = closing_tags.get(_get_tag_name(tag), xml_closing_tag)
            if closing_tag and not _CLOSING_TAG.search(tag):
                pairs.append(ThoughtDelimiters(tag, closing_tag))
        return pairs

    def _get_opening_tag(self, closing_tag: str) -> str:
        return next((pair.start for pair in self._tag_pairs if pair.end == closing_tag), "")

    def _find_rendered_thought(self) -> ThoughtDelimiters | None:
        """Return the text around a message's reasoning field, if the template renders one."""
        text = self._render_reply(dict.fromkeys(_REASONING_FIELDS, _THOUGHT), thinking=True)
        before, _, end = text.partition(_ANSWER)[0].partition(_THOUGHT)
        if not end.strip():
            return None
        prompt = self.render_prompt(thinking=True)[1]
        start = before.removeprefix(prompt).strip() if before.startswith(prompt) else ""
        return ThoughtDelimiters(start or self._get_last_tag_onward(before), end.strip())

    def _find_stripped_thought(self) -> ThoughtDelimiters | None:
        """Return the tags whose content the template removes from an earlier reply."""
        for end in dict.fromkeys(self._find_tags(self._source)):
            start = self._get_opening_tag(end)
            text = self._render_reply({"content": f"{start}{_THOUGHT}{end}{_ANSWER}"}, in_history=True)
            if text and _THOUGHT not in text:
                named_start = start and re.search(re.escape(start) + r"\w+", self._source)  # <|channel>thought
                return ThoughtDelimiters(named_start[0] if named_start else start, end)
        return None

    def _find_prompted_thought(self) -> ThoughtDelimiters | None:
        """Return the tags that the generation prompt opens to start a thought, or closes to skip one."""
        direct_prompt, thinking_prompt = (self.render_prompt(thinking)[1].rstrip() for thinking in (False, True))
        prefix = self._answer_prefix.rstrip()
        extends_prefix = bool(prefix) and thinking_prompt.startswith(prefix) and thinking_prompt != prefix
        for pair in self._tag_pairs:
            if pair.is_opened_by(thinking_prompt) and (extends_prefix or not pair.is_opened_by(direct_prompt)):
                return pair
        end = self._get_last_tag_onward(direct_prompt)
        if not end or end in thinking_prompt:
            return None
        empty_thought = direct_prompt.removeprefix(thinking_prompt) if direct_prompt.startswith(thinking_prompt) else ""
        return ThoughtDelimiters(empty_thought.removesuffix(end).strip() or self._get_opening_tag(end), end)

    def _find_named_thought(self) -> ThoughtDelimiters | None:
        """Return the tags that are named for a thought, for a template whose output does not show any."""
        return next((pair for pair in self._tag_pairs if _THOUGHT_NAME.search(pair.start)), None)

    def _find_turn_ends(self) -> tuple[tuple[str, ...], str]:
        """Return `stop_tokens` and `stop_text`. A final reply and one in the history may end differently."""
        endings = [self._render_reply(in_history=in_history).partition(_ANSWER)[2] for in_history in (True, False)]
        stop_tokens, stop_text = [], ""
        for ending in endings:
            if tokens := self._find_control_tokens(ending):
                stop_tokens.append(tokens[0])
                ending = ending.partition(tokens[0])[0]
            if not stop_text and (match := re.search(r"\n?[^\S\n]*\S.*", ending)):
                stop_text = match[0].rstrip()
        return tuple(dict.fromkeys(stop_tokens)), stop_text
