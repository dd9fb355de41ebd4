"""Wrap a user's function in a measure class whose options are its keyword parameters. See docs/extending.md."""

import inspect
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, make_dataclass, replace
from inspect import Parameter
from typing import Any, ClassVar

from experiments.measuring import seed_generators, to_numeric_array
from experiments.methods.outcome import generate_and_score
from experiments.methods.replay_methods import SELECTOR_OPTIONS, ReplayMethod
from experiments.methods.steering import AnswerRequest, SteeringMethod
from probes.measure import IMPLICIT_OPTIONS, RECIPE_OPTIONS, Measure, Probe, Series
from probes.measurement import Measurement
from recontext.document import Document
from recontext.errors import InputError
from recontext.immutable import freeze
from recontext.method.recipe import Recipe
from recontext.method.selector_query import Query
from recontext.text.item import Item
from recontext.text.spans import Span

_INJECTED_PARAMETERS = ("recipe", "seed")
"""Parameters whose values the run supplies. They are not options."""
_SCALAR_TYPES = (bool, int, float, str)
_POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


# The public attributes of these classes are names that a user's function cannot have as options.
@dataclass(frozen=True, kw_only=True)
class _FunctionMeasure(Measure):
    """A measure that calls `function`, passing its attributes named in `keywords`."""

    function: ClassVar[Callable[..., Any]]
    keywords: ClassVar[Sequence[str]]

    def _call_function(self, *arguments: object) -> Any:
        keyword_arguments = {name: freeze(getattr(self, name)) for name in self.keywords}
        return type(self).function(*arguments, **keyword_arguments)

    @property
    def series(self) -> Sequence[Series]:
        """The base class's series, pinned to the code of `function`."""
        return [replace(series, code=type(self).function) for series in super().series]


@dataclass(frozen=True, kw_only=True)
class _FunctionProbe(_FunctionMeasure, Probe):
    """Wraps `function(document, item)`, which returns a dict of tags, metrics and arrays."""

    def __call__(self, document: Document, item: Item) -> Iterator[Measurement]:
        values = self._call_function(document, item)
        if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
            raise InputError(f"{self.name} must return a dict of named numbers and arrays, got {values!r:.60}.")
        measurement = Measurement(self.label)
        for name, value in values.items():
            if isinstance(value, str):
                measurement.tags[name] = value
            elif value is None or to_numeric_array(f"The value of {name}", value).ndim == 0:
                measurement.metrics[name] = value
            else:
                measurement.arrays[name] = value
        yield measurement


@dataclass(frozen=True, kw_only=True)
class _SteeringMethod(_FunctionMeasure, SteeringMethod):
    """Wraps `function(document, item)` or, if `batched`, `function(document, items)`. It returns a context manager."""

    def answer_requests(self, document: Document, requests: Sequence[AnswerRequest]) -> None:
        """Fill the replies inside the function's context manager. A request's index is its sequence index."""
        items = [request.item for request in requests]
        # An isolated copy is computed here, so that it does not depend on the steering.
        suffixes = document.build_suffixes([(request.item.question, request.pool) for request in requests])
        steering = self._call_function(document, items if self.batched else items[0])
        if not isinstance(steering, AbstractContextManager):
            raise InputError(
                f"{self.name} must return a context manager, such as backbone.hooks(...), got {steering!r:.60}. "
                "If it is a probe, list it under probes."
            )
        with steering:
            generate_and_score(document, [suffix.ids for suffix in suffixes], [request.reply for request in requests])


@dataclass(frozen=True, kw_only=True)
class _SelectorMethod(_FunctionMeasure, ReplayMethod):
    """Wraps `function(query)`, which returns ranked spans."""

    def build_full_recipe(self) -> Recipe:
        """Return the recipe with the function as its selector."""
        return replace(self.recipe, selector=self._select_spans)

    def _select_spans(self, query: Query) -> list[Span]:
        # The selector runs in a batch with other methods, so its seed must not depend on its index in the batch.
        seed_generators(zlib.crc32(f"{self.seed}/{len(query.pool)}/{query.question}".encode(errors="replace")))
        spans = self._call_function(query)
        if spans is None or isinstance(spans, str | Mapping):
            raise InputError(f"{self.name} must return spans of the document, best first, got {spans!r:.60}.")
        return spans


def build_measure_class(function: Callable[..., Any], role: str, name: str) -> type[Measure]:
    """Build a probe, selector or steering class for `function`, by `role` and signature. Errors cite `name`."""
    parameters = list(_get_signature(function).parameters.values())
    base_class, argument_count = _choose_base_class(parameters, role, name)
    keywords = [parameter for parameter in parameters[argument_count:] if parameter.kind not in _VARIADIC_KINDS]
    keyword_names = [parameter.name for parameter in keywords]
    recipe_options: Sequence[str] = ()
    if "recipe" in keyword_names:
        recipe_options = RECIPE_OPTIONS
    elif base_class is _SelectorMethod:
        recipe_options = SELECTOR_OPTIONS
    # A parameter of the function takes precedence over a recipe option that stored runs predate.
    recipe_options = [option for option in recipe_options if option not in IMPLICIT_OPTIONS.keys() & keyword_names]

    options = [parameter for parameter in keywords if parameter.name not in _INJECTED_PARAMETERS]
    for option in options:
        if hasattr(base_class, option.name) or option.name in ("function", "keywords", *recipe_options):
            raise InputError(f"{name} cannot have an option called {option.name}, which is reserved. Rename it.")
    namespace = {
        "function": function,
        "keywords": keyword_names,
        "recipe_options": recipe_options,
        "metrics": getattr(function, "metrics", base_class.metrics),
        "axes": getattr(function, "axes", {}),
        "batched": base_class is _SteeringMethod and bool(getattr(function, "batched", False)),
    }
    fields = [_build_option_field(option) for option in options]
    return make_dataclass("Function", fields, bases=(base_class,), namespace=namespace, frozen=True, kw_only=True)


def _get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, whose annotations may name types imported only under TYPE_CHECKING."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def _choose_base_class(parameters: Sequence[Parameter], role: str, name: str) -> tuple[type[Measure], int]:
    """Return the adapter class for a function with `parameters`, and the number of positional arguments it passes."""
    positional = [parameter for parameter in parameters if parameter.kind in _POSITIONAL_KINDS]
    required_names = [
        parameter.name
        for parameter in positional
        if parameter.default is Parameter.empty and parameter.name not in _INJECTED_PARAMETERS
    ]
    if len(required_names) >= 2:
        return (_FunctionProbe if role == "probe" else _SteeringMethod), 2
    if role == "probe":
        raise InputError(
            f"The probe {name} must take (document, item), but takes ({', '.join(required_names)}). "
            "If it is a selector, list it under methods."
        )
    if not required_names:
        raise InputError(f"The method {name} must take (query) to select, or (document, item) to steer.")
    return _SelectorMethod, 1


def _build_option_field(parameter: Parameter) -> tuple[str, Any, Any]:
    """Return the `make_dataclass` field for `parameter`, typed by its annotation, else by its default, else as Any."""
    default = parameter.default
    field_type: Any = Any
    if parameter.annotation in _SCALAR_TYPES:
        field_type = parameter.annotation
    elif isinstance(default, list | tuple) or str(parameter.annotation).startswith(("list", "tuple")):
        field_type = Sequence[Any]
    elif type(default) in _SCALAR_TYPES:
        field_type = int | float if type(default) is int else type(default)
    if default is Parameter.empty:
        return parameter.name, field_type, field()
    return parameter.name, field_type, field(default_factory=lambda: default)
