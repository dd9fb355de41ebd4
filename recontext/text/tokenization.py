"""Tokenization in which only the chat template can produce a control token."""

import json
import re
import uuid
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from tokenizers import AddedToken, Tokenizer

from recontext.errors import InputError
from recontext.immutable import FrozenList
from recontext.text.conversation import Turn
from recontext.text.template import ChatTemplate, ReplyFormat, read_processor_template

_NEUTRAL_CONTEXTS = ("\n", "0", "\ue000")
"""Contexts that rarely merge with the next character. The last is a private-use code point."""


@dataclass(frozen=True)
class EncodedText:
    """Token ids with their character offsets."""

    ids: list[int]
    offsets: np.ndarray
    """[token, 2]: each token's start and end. The tokens of one split character share its offsets."""

    def find_tokens(self, start: int, end: int) -> range:
        """Return the indices of the tokens that overlap the characters from `start` to `end`."""
        return range(self.offsets[:, 1].searchsorted(start, "right"), self.offsets[:, 0].searchsorted(end))


def _is_control_token(token: dict[str, Any]) -> bool:
    # Markers such as </think> are often not flagged special. Runs of whitespace are added tokens too, but are text.
    return token["special"] or re.fullmatch(r"<.+>|\[.+\]", token["content"]) is not None


def _find_bos_ids(tokenizer: Any) -> list[int]:
    text_ids = tokenizer.encode("a", add_special_tokens=False)
    all_ids = tokenizer.encode("a", add_special_tokens=True)
    return all_ids[: all_ids.index(text_ids[0])] if text_ids else []


def _find_template_source(tokenizer: Any, revision: str | None) -> str | None:
    """Return the tokenizer's chat template, or else the processor's. An empty `chat_template` disables both."""
    if tokenizer.chat_template is None:
        return read_processor_template(tokenizer.name_or_path, revision)
    return tokenizer.get_chat_template() if tokenizer.chat_template else None


def _validate_thinking_support(reply_format: ReplyFormat, model_name: str) -> None:
    if not reply_format.can_think:
        raise InputError(f"The chat template of {model_name} has no thinking switch. Use thinking=False.")
    if reply_format.thought is None:
        raise InputError(f"The chat template of {model_name} does not show where a thought ends. Use thinking=False.")


class PromptTokenizer:
    """Wrap a tokenizer so that users' text never produces a control token.

    In a copy of the tokenizer, control tokens match only random aliases, which only the template's text contains.
    A prompt is then tokenized in one call, with the same merges as in the Hugging Face tokenizer.

    Args:
        tokenizer: A Hugging Face fast tokenizer.
        name: The model's name, for error messages.
        thinking: Whether replies should start with a thought.
        eos: The EOS token ids of the model's generation config.
        revision: The hub revision from which to read a processor's chat template.

    Raises:
        InputError: The tokenizer is not fast, or its template is unusable or does not support `thinking`.
    """

    def __init__(
        self,
        tokenizer: Any,
        name: str,
        thinking: bool = False,
        eos: int | list[int] | None = None,
        revision: str | None = None,
    ) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(f"{name} has no fast tokenizer, so its tokens have no character offsets in the document.")
        self._hf_tokenizer = tokenizer
        self._aliases: dict[str, str] = {}
        self._control_ids_by_alias_id: dict[int | None, int] = {}
        self._decoded_tokens: dict[int, str] = {}
        self._copy_backend_tokenizer()

        self.bos_ids: list[int] = FrozenList(_find_bos_ids(tokenizer))
        """The tokens that the tokenizer prepends to text: its BOS, or none."""
        config_eos_ids = eos if isinstance(eos, list) else [eos]
        self.eos_ids = frozenset({*config_eos_ids, tokenizer.eos_token_id} - {None})
        """The EOS tokens that the generation config and the tokenizer declare."""
        self._load_chat_template(_find_template_source(tokenizer, revision), name, thinking)

    def _copy_backend_tokenizer(self) -> None:
        """Create the copy that tokenizes the text of control tokens as ordinary text."""
        definition = json.loads(self._hf_tokenizer.backend_tokenizer.to_str())
        definition |= {"truncation": None, "padding": None, "post_processor": None}
        self._control_tokens = [token for token in definition["added_tokens"] if _is_control_token(token)]
        for token in self._control_tokens:
            token["special"] = True
        self.control_ids = frozenset(token["id"] for token in self._control_tokens)
        serialized_definition = json.dumps(definition)
        self.definition_digest = xxhash.xxh3_128_hexdigest(serialized_definition.encode())
        """A hash of the vocabulary and the tokenization rules."""
        self._backend = Tokenizer.from_str(serialized_definition)
        self._backend.encode_special_tokens = True

    def _load_chat_template(self, source: str | None, model_name: str, thinking: bool) -> None:
        """Derive the turn delimiters and stop tokens from the template `source`, which is None for a base model."""
        self.has_template = bool(source)
        self.uses_processor_template = self.has_template and not self._hf_tokenizer.chat_template
        ids_by_text = {token["content"]: token["id"] for token in self._control_tokens}
        template = ChatTemplate(self._hf_tokenizer, source, model_name, ids_by_text) if source else None
        self._chat_template = template
        self._separators: dict[tuple[int, bool, bool], list[str]] = {}
        self.reply_format = template.derive_reply_format() if template else ReplyFormat()
        self.stop_ids: Set[int] = self.eos_ids | {ids_by_text[token] for token in self.reply_format.stop_tokens}
        """The tokens that end a reply: the EOS tokens, and those with which the template ends a turn."""
        if thinking:
            _validate_thinking_support(self.reply_format, model_name)
        self.thinking = thinking or self.reply_format.always_thinks
        """Whether a reply starts with a thought."""
        self.template = template.render_prompt(thinking) if template else ("", "\n")
        """The template's text before and after the user's message, with the generation prompt."""
        turn_start = template.render_prompt(thinking=False)[0] if template else ""
        self._turn_delimiters = {
            False: (self._apply_aliases(turn_start), self._apply_aliases(self.reply_format.answer_prompt)),
            True: (self._apply_aliases(self.template[0]), self._apply_aliases(self.template[1])),
        }

    def get_turn_delimiters(self, thinking: bool, system: str = "") -> tuple[str, str]:
        """Return the text to encode before and after the user's message, for a reply with or without `thinking`.

        If the template has no system message, or there is no template, `system` starts the user's message.
        """
        turn_start, turn_end = self._turn_delimiters[thinking]
        if not system:
            return turn_start, turn_end
        parts = self._chat_template.render_system_start(thinking) if self._chat_template else None
        if parts is None:
            return f"{turn_start}{system}\n\n", turn_end
        return system.join(map(self._apply_aliases, parts)), turn_end

    def format_history(self, history: Sequence[Turn], thinking: bool, has_system: bool) -> str:
        """Return the text to encode from the first user's message in `history` up to the message that follows it."""
        if not history:
            return ""
        key = len(history), thinking, has_system
        if key not in self._separators:
            self._separators[key] = self._render_separators(*key)
        messages = (message for turn in history for message in turn)
        return "".join(message + end for message, end in zip(messages, self._separators[key], strict=True))

    def _render_separators(self, turn_count: int, thinking: bool, has_system: bool) -> list[str]:
        if self._chat_template is None:
            return ["\n", "\n\n"] * turn_count
        has_system = has_system and self._chat_template.render_system_start(thinking) is not None
        separators = self._chat_template.render_separators(turn_count, thinking, has_system)
        if separators is None:
            raise InputError(
                f"The chat template cannot render {turn_count + 1} turns, so this model takes no follow-up. "
                "Set tokenizer.chat_template to one that renders every message."
            )
        aliased = {separator: self._apply_aliases(separator) for separator in dict.fromkeys(separators)}
        return [aliased[separator] for separator in separators]

    def _apply_aliases(self, template_text: str) -> str:
        """Replace each control token in `template_text` with its alias, longest first."""
        for token in sorted(self._control_tokens, key=lambda token: -len(token["content"])):
            content = token["content"]
            if content not in template_text:
                continue
            if content not in self._aliases:
                self._register_alias(token)
            template_text = template_text.replace(content, self._aliases[content])
        return template_text

    def _register_alias(self, token: dict[str, Any]) -> None:
        alias = uuid.uuid4().hex
        flags = {flag: token[flag] for flag in ("lstrip", "rstrip", "normalized")}
        self._backend.add_tokens([AddedToken(alias, **flags)])
        self._aliases[token["content"]] = alias
        self._control_ids_by_alias_id[self._backend.token_to_id(alias)] = token["id"]

    def encode(self, text: str, after: str = "") -> EncodedText:
        """Tokenize `text` as a continuation of `after`. The tokens cover `text` and no character of `after`.

        If the tokenizer would merge across the boundary, as in ` "$`, a neutral context replaces `after`. An empty
        context is no alternative, because SentencePiece then prepends a space.
        """
        try:
            (after + text).encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The text is not valid Unicode at character {error.start - len(after)}.") from error
        for context in (after, *_NEUTRAL_CONTEXTS):
            encoded = self._encode_in_context(text, context)
            if not encoded.ids or encoded.offsets[0, 0] >= 0:
                return encoded
        raise InputError(f"The tokenizer cannot start a token at {text[:20]!r}: it merges with any preceding text.")

    def _encode_in_context(self, text: str, context: str) -> EncodedText:
        """Return the tokens of `context + text` that overlap `text`, with offsets relative to `text`."""
        encoding = self._backend.encode(context + text, add_special_tokens=False)
        offsets = np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2) - len(context)
        offsets[:, 1] = np.maximum(offsets[:, 1], offsets[:, 0] + 1)
        first_index = int((offsets[:, 1] <= 0).sum())
        ids = [self._control_ids_by_alias_id.get(token_id, token_id) for token_id in encoding.ids[first_index:]]
        return EncodedText(ids, np.asfortranarray(offsets[first_index:]))

    def count(self, text: str) -> int:
        """Count the tokens of `text`, with no BOS."""
        return len(self._backend.encode(text, add_special_tokens=False))

    def decode(self, ids: list[int], special: bool = False) -> str:
        """Return the text of `ids`. Special tokens are included only if `special` is true."""
        return self._hf_tokenizer.decode(ids, skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def decode_token(self, token_id: int) -> str:
        """Return the text of `token_id`, even if it is a special token. The result is cached."""
        if token_id not in self._decoded_tokens:
            self._decoded_tokens[token_id] = self.decode([token_id], special=True)
        return self._decoded_tokens[token_id]
