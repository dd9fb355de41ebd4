"""`ModelSpec`: the model to load, and the options for loading it."""

from dataclasses import dataclass
from typing import Literal

from recontext.errors import InputError

Head = tuple[int, int]
"""A layer and a query head, both counted from 0."""

DEFAULT_MODEL = "ibm-granite/granite-4.0-350m"


@dataclass(frozen=True)
class ModelSpec:
    """The options of `Backbone.load`, and of every command that loads a model."""

    model: str = DEFAULT_MODEL
    """A Hugging Face hub name, or a directory."""
    device: str = "auto"
    """A torch device. `auto` takes CUDA, then MPS, then the CPU."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` takes bfloat16 where the hardware has it, else float32."""
    device_map: str | None = None
    """Spread the model over several devices, as in transformers: for example `auto`."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    yarn_factor: float | None = None
    """Extend the window by this factor with YaRN."""
    yarn_original: int | None = None
    """The length that YaRN extends. Default: the model's window."""
    thinking: bool = False
    """Let the model think before it answers, if its chat template can."""
    thinking_tokens: int = 4096
    """Tokens allowed for thinking, on top of the answer's."""

    def __post_init__(self) -> None:
        if self.dtype not in ("auto", "float32", "bfloat16", "float16"):
            raise InputError(f"dtype must be auto, float32, bfloat16 or float16, got {self.dtype!r}.")
        if self.yarn_factor is None and self.yarn_original is not None:
            raise InputError(f"yarn_original needs a yarn_factor, got only yarn_original={self.yarn_original}.")
        if self.yarn_factor is not None and not self.yarn_factor >= 1:
            raise InputError(f"yarn_factor must be at least 1, got {self.yarn_factor}.")
        if self.thinking_tokens < 1:
            raise InputError(f"thinking_tokens must be at least 1, got {self.thinking_tokens}.")
