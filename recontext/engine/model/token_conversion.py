"""TransformerLens's conversions between text and tokens. Text is never encoded as a control token."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from recontext.engine.model.hooked_model import HookedModel
from recontext.errors import InputError

Text = str | Sequence[str]


def is_text(value: Any) -> bool:
    """Return whether `value` is a string or a list of strings, rather than token ids."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], str)
    return isinstance(value, str)


class TokenConverter:
    """Converts between text and the token ids of a model. `Backbone` exposes the methods of TransformerLens."""

    def __init__(self, model: HookedModel) -> None:
        self._model = model

    def to_tokens(
        self,
        input: Text,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        move_to_device: bool = True,
        truncate: bool = True,
    ) -> Tensor:
        """Encode one text or a list of texts.

        Args:
            input: The text or texts.
            prepend_bos: Whether to start with a BOS token. By default, as the tokenizer does for plain text.
            padding_side: None or "right".
            move_to_device: Whether to put the result on the model's device.
            truncate: Ignored. Nothing is truncated; the model rejects an input that is too long.

        Returns:
            Token ids [batch, position], padded on the right.

        Raises:
            InputError: If `padding_side` is "left", or `prepend_bos` is true and there is no BOS token.
        """
        if padding_side not in (None, "right"):
            raise InputError(f"padding_side must be 'right', got {padding_side!r}. Passes take no attention mask.")
        bos_ids = self._get_bos_ids(prepend_bos)
        texts = [input] if isinstance(input, str) else input
        rows = [bos_ids + self._model.tokens.encode(text).ids for text in texts]
        max_length = max(map(len, rows), default=0)
        pad_id = self._get_pad_id()
        ids = torch.tensor([row + [pad_id] * (max_length - len(row)) for row in rows], dtype=torch.long)
        return ids.to(self._model.device) if move_to_device else ids

    def to_string(self, tokens: Any) -> str | list[str]:
        """Decode `tokens` [position] to a string, or [batch, position] to a list of strings."""
        ids = torch.atleast_1d(torch.as_tensor(tokens))
        if ids.ndim > 1:
            return [self._model.tokens.decode(row, special=True) for row in ids.tolist()]
        return self._model.tokens.decode(ids.tolist(), special=True)

    def to_str_tokens(self, input: Any, prepend_bos: bool | None = None) -> list[Any]:
        """Return the text of each token of `input`, a text or a row of ids. A list of these gives a list of lists."""
        if isinstance(input, list) and not all(isinstance(element, int) for element in input):
            return [self.to_str_tokens(row, prepend_bos) for row in input]
        return [self._model.tokens.decode_token(token_id) for token_id in self._encode_row(input, prepend_bos)]

    def to_single_token(self, text: str) -> int:
        """Return the id of `text`, or raise InputError unless it is exactly one token."""
        ids = self._model.tokens.encode(text).ids
        if len(ids) != 1:
            raise InputError(f"text must be one token, but {text!r} is {len(ids)} tokens. Use to_tokens.")
        return ids[0]

    def to_single_str_token(self, token: int) -> str:
        """Return the text of the id `token`."""
        return self._model.tokens.decode_token(int(token))

    def get_token_position(
        self, single_token: Any, input: Any, mode: Literal["first", "last"] = "first", prepend_bos: bool | None = None
    ) -> int:
        """Find a token in a text or a row of ids.

        Args:
            single_token: The token, as text or as an id.
            input: A text, or token ids [position].
            mode: Whether to return the first or the last occurrence.
            prepend_bos: As in `to_tokens`.

        Returns:
            The token's position.

        Raises:
            InputError: If `mode` is invalid, or the token does not occur.
        """
        if mode not in ("first", "last"):
            raise InputError(f"mode must be 'first' or 'last', got {mode!r}.")
        target_id = self.to_single_token(single_token) if isinstance(single_token, str) else int(single_token)
        ids = self._encode_row(input, prepend_bos)
        positions = [position for position, token_id in enumerate(ids) if token_id == target_id]
        if not positions:
            raise InputError(f"single_token {single_token!r} does not occur in the input. See to_str_tokens(input).")
        return positions[0] if mode == "first" else positions[-1]

    def tokens_to_residual_directions(self, tokens: str | int | Tensor) -> Tensor:
        """Return [..., d_model]: for each token, the vector whose product with a normalized residual is its logit."""
        return self._model.get_logit_directions(self.to_single_token(tokens) if isinstance(tokens, str) else tokens)

    def prepare_input_ids(self, tokens: Any, prepend_bos: bool | None = None) -> Tensor:
        """Return `tokens`, text or ids, as [batch, position]. Raise InputError if the model cannot run them."""
        if is_text(tokens):
            tokens = self.to_tokens(tokens, prepend_bos, move_to_device=False)
        ids = torch.atleast_2d(torch.as_tensor(tokens, dtype=torch.long))
        cfg = self._model.cfg
        if not 0 < ids.shape[1] <= cfg.n_ctx:
            raise InputError(f"The input has {ids.shape[1]} tokens; the model takes 1 to {cfg.n_ctx}.")
        if ids.min() < 0 or ids.max() >= cfg.d_vocab:
            raise InputError(
                f"Token ids must lie between 0 and {cfg.d_vocab - 1}, got {int(ids.min())} to {int(ids.max())}. "
                "Encode the text with this model's to_tokens."
            )
        return ids

    def _get_bos_ids(self, prepend_bos: bool | None) -> list[int]:
        bos_ids = self._model.tokens.bos_ids if prepend_bos in (None, True) else []
        if bos_ids or not prepend_bos:
            return bos_ids
        if self._model.tokenizer.bos_token_id is None:
            raise InputError("prepend_bos is True, but this tokenizer has no BOS token. Leave prepend_bos out.")
        return [self._model.tokenizer.bos_token_id]

    def _get_pad_id(self) -> int:
        tokenizer = self._model.tokenizer
        if tokenizer.pad_token_id is not None:
            return tokenizer.pad_token_id
        return tokenizer.eos_token_id or 0

    def _encode_row(self, input: Any, prepend_bos: bool | None) -> list[int]:
        ids = self.to_tokens(input, prepend_bos) if isinstance(input, str) else torch.as_tensor(input)
        if ids.ndim > 1 and ids.numel() != ids.shape[-1]:
            raise InputError(f"input must be one row of tokens, got shape {tuple(ids.shape)}. Pass each row alone.")
        return ids.flatten().tolist()
