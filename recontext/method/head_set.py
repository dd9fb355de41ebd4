"""Head sets, their file format, and the sets that are bundled with the package."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recontext.engine import Head
from recontext.errors import InputError
from recontext.immutable import freeze
from recontext.text.atomic import write_atomically
from recontext.text.file_io import read_text
from recontext.validation import parse_dataclass

if TYPE_CHECKING:
    from recontext.engine import HookedModel

FORMAT_VERSION = 1
BUNDLED_HEAD_SET_DIRECTORY = Path(__file__).parents[1] / "head_sets"


def validate_heads(heads: Sequence[Head], layer_count: float = math.inf, head_count: float = math.inf) -> None:
    """Raise InputError unless `heads` has one or more distinct pairs within `layer_count` and `head_count`."""
    if not len(heads):
        raise InputError("The head set is empty. Pass at least one (layer, head) pair as heads.")
    previous_pairs = set()
    for pair in heads:
        if not (isinstance(pair, Sequence) and len(pair) == 2 and all(isinstance(index, Integral) for index in pair)):
            raise InputError(f"Each of heads must be a pair of integers, (layer, head), not {pair!r}.")
        layer, head = pair
        if not (0 <= layer < layer_count and 0 <= head < head_count):
            raise InputError(
                f"Head {layer}-{head} is out of range: the model has {layer_count} layers of {head_count} heads, "
                "counted from 0."
            )
        if (layer, head) in previous_pairs:
            raise InputError(f"The head set names a head twice: {layer}-{head}. Remove the duplicate.")
        previous_pairs.add((layer, head))


def validate_model_heads(model: "HookedModel", heads: Sequence[Head]) -> None:
    """Raise InputError unless `heads` are distinct attention heads of `model`."""
    validate_heads(heads, model.cfg.n_layers, model.cfg.n_heads)
    model.require_heads_in([layer for layer, _ in heads])


@dataclass(frozen=True)
class HeadSet:
    """The heads that select evidence in one model, with their provenance. docs/probes.md gives the file format."""

    model: str
    """The model's hub name or directory."""
    heads: list[Head]
    """(layer, head) pairs, best first."""
    score: str
    """The name of the score that ranked the heads, such as `qr/last`."""
    data: str
    """The data on which the heads were scored."""
    seed: int | None = None
    fingerprint: str | None = None
    """The fingerprint of the weights. Without one, the model is matched by name."""
    scores: list[list[float]] | None = field(default=None, repr=False)
    """Every head's score, indexed [layer, head]."""
    focused: dict[str, Any] | None = field(default=None, repr=False)
    """Weights in the files of release 0.1. They are preserved on saving, and are otherwise unused."""
    details: dict[str, Any] = field(default_factory=dict, repr=False)
    """Further provenance, such as the number of items."""
    attention_layers: list[int] | None = field(default=None, repr=False)
    """The attention layers of a hybrid model. The other rows of `scores` are zeros."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, freeze(value))

    @classmethod
    def load(cls, path: str | Path) -> "HeadSet":
        """Read a head file.

        Args:
            path: A JSON file from `save` or `recontext heads`.

        Returns:
            The head set.

        Raises:
            InputError: The file is unreadable, is not a valid head file, or has a newer format.
        """
        try:
            content = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise InputError(f"{path} is not a head file: it is not valid JSON at line {error.lineno}.") from error
        version = content.pop("format", None) if isinstance(content, dict) else None
        if not isinstance(version, int | float):
            raise InputError(f"{path} is not a head file: it has no format number.")
        if version > FORMAT_VERSION:
            raise InputError(f"{path} has format {version}, from a later release of recontext-lab. Upgrade to open it.")
        head_set = parse_dataclass(cls, content, f"The head file {path}")
        validate_heads(head_set.heads)
        return head_set

    def save(self, path: str | Path) -> None:
        """Write a head file atomically.

        Args:
            path: The JSON file to create or replace.

        Raises:
            OSError: The file cannot be written.
        """
        content = {"format": FORMAT_VERSION} | {name: value for name, value in vars(self).items() if value is not None}
        lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in content.items())
        write_atomically(Path(path), f"{{\n{lines}\n}}\n")

    def matches_model(self, model: "HookedModel") -> bool:
        """Test whether this set was made for a model.

        Args:
            model: A loaded model, such as a `Backbone`.

        Returns:
            Whether `model` has this set's fingerprint or, if the set has none, its name in any letter case.
        """
        if self.fingerprint:
            return model.has_fingerprint(self.fingerprint)
        return self.model.casefold() == model.spec.model.casefold()

    def validate_model(self, model: "HookedModel") -> None:
        """Check that this set was made for a model.

        Args:
            model: A loaded model, such as a `Backbone`.

        Raises:
            InputError: `matches_model` is false.
        """
        if not self.matches_model(model):
            raise InputError(
                f"This head set was made for the weights of {self.model}, not those of {model.spec.model}. "
                "Profile this model with `recontext heads`."
            )


def find_bundled_head_set(model: "HookedModel") -> HeadSet | None:
    """Return the bundled head set that matches `model`, or None."""
    head_sets = map(HeadSet.load, sorted(BUNDLED_HEAD_SET_DIRECTORY.glob("*.json")))
    return next((head_set for head_set in head_sets if head_set.matches_model(model)), None)
