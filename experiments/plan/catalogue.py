"""Build measures from the names and options of methods and probes. See docs/extending.md."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, get_args, get_origin, get_type_hints

from experiments.methods.replay_methods import Control, Focused, ReplayMethod, Rerank
from experiments.methods.replays import Arm, Replays
from experiments.methods.retrieval_methods import Embedding
from experiments.methods.steering import SteeringMethod
from experiments.module_loader import import_reference
from experiments.plan.function_adapters import build_measure_class
from experiments.plan.plugin_loader import discover_measures, get_reference_name, is_measure_class
from experiments.plan.recipe_options import RECIPE_KEYS, apply_recipe_options, expand_grid
from experiments.storage.source_hash import serialize_option
from probes.measure import Measure
from recontext.errors import InputError
from recontext.method.recipe import Recipe
from recontext.validation import parse_field_values, reject_unknown_keys

METHODS = discover_measures("experiments.methods")
PROBES = discover_measures("probes")

Options = Mapping[str, Any]
MeasureEntry = str | dict[str, Any] | Callable[..., Any]
"""A name, `module:name`, a function or a class; or a table of options with one of those as its `name`."""

_LABEL_SYMBOLS = {"rounds": "R", "top_k": "K"}
_OPTIONS_OMITTED_FROM_LABELS = ("generate", "evidence_only", "arms", "distractors", "controls")
_TOKEN_SELECTION_OPTIONS = ("rounds", "top_k", "order")
"""In a shared recipe these configure the paper's selector, which counts tokens. `focused`, `rerank` and `embedding`
count sentences, so they do not inherit them."""


def build_measures(
    methods: Sequence[MeasureEntry] = (),
    probes: Sequence[MeasureEntry] = (),
    recipe: Options | None = None,
    seed: int = 0,
) -> list[Measure]:
    """Build the measures of a job from the values that a TOML file would contain.

    Args:
        methods: Built-in names, `module:name` references, functions or `Method` subclasses; or dicts with one of
            those as `name`, and options. An option that is a list is swept.
        probes: The same, for probes.
        recipe: Recipe options for every measure that accepts them.
        seed: The seed of every measure.

    Returns:
        One `Replays` for all methods that have a pool, if there are any, then the other methods, then the probes.

    Raises:
        InputError: A name or an option is unknown, a value is invalid, or an option would have no effect.
    """
    builder = MeasureBuilder(recipe or {}, seed=seed)
    measures = builder.build(methods, probes)
    reject_unused_recipe_options(builder.recipe, builder.used_options, measures)
    return measures


def build_recipe(name: str, options: Options) -> Recipe:
    """Return the recipe of the replay method `name` with `options`, or raise InputError if one has no effect."""
    return MeasureBuilder({}).build_replay_method(name, options).build_full_recipe()


def reject_unused_recipe_options(options: Options, used_options: set[str], measures: Sequence[Measure]) -> None:
    """Raise InputError if a key of `options` is not in `used_options`, the keys that `measures` read."""
    unused_options = sorted(options.keys() - used_options)
    if not unused_options:
        return
    option = unused_options[0]
    accepting_names = [name for name, built_in in (METHODS | PROBES).items() if option in built_in.recipe_options]
    labels = [label for measure in measures for label in measure.labels]
    raise InputError(
        f"{option} would change nothing in {', '.join(labels)}, got {options[option]!r}. "
        f"Remove it, or set it as an option of one of: {', '.join(accepting_names)}."
    )


def resolve_measure_class(definition: object, role: str) -> tuple[str, type[Measure]]:
    """Return the name and class for `definition`: a name, a function or a class. `role` is "method" or "probe"."""
    if isinstance(definition, str) and ":" not in definition:
        built_ins = METHODS if role == "method" else PROBES
        name = definition.casefold()
        if name not in built_ins:
            raise InputError(
                f"There is no {role} {definition!r}. Choose from {', '.join(built_ins)}, or write module:name."
            )
        return name, built_ins[name]
    name = definition if isinstance(definition, str) else get_reference_name(definition)
    target = import_reference(definition) if isinstance(definition, str) else definition
    if is_measure_class(target):
        if target.role != role:
            raise InputError(f"{name} is a {target.role}. List it under {target.role}s.")
        return name, target
    if not callable(target) or isinstance(target, type):
        raise InputError(f"A {role} must be a name, a function, or a subclass of {role.title()}, got {target!r:.60}.")
    return name, build_measure_class(target, role, name)


@dataclass
class MeasureBuilder:
    """Builds one job's measures, and records which shared recipe options they use."""

    recipe: Options
    """Shared recipe options. The options of a measure's entry override them."""
    overrides: Options = field(default_factory=dict)
    """Recipe options from the command line. They override the options of a measure's entry."""
    seed: int = 0
    control_matches: Mapping[str, str] = field(default_factory=dict)
    """By control label, the method that it matches in the run that is being extended."""
    used_options: set[str] = field(default_factory=set)
    """The keys of `recipe` and `overrides` that the measures built so far use."""

    def build(self, methods: Sequence[MeasureEntry], probes: Sequence[MeasureEntry]) -> list[Measure]:
        """Build the measures for `methods` and `probes`, with all methods that have a pool combined into the first."""
        for shared_options in (self.recipe, self.overrides):
            reject_unknown_keys(shared_options, RECIPE_KEYS, "The recipe")
        all_methods = self._build_entries(methods, "method")
        arm_methods = [method for method in all_methods if _is_arm(method)]
        other_methods = [method for method in all_methods if not _is_arm(method)]
        replays = [self._combine_arms(arm_methods)] if arm_methods else []
        return [*replays, *other_methods, *self._build_entries(probes, "probe")]

    def build_replay_method(self, name: str, entry_options: Options) -> ReplayMethod:
        """Build the built-in replay method `name` with `entry_options`."""
        method = self.build_measure(name, METHODS[name], entry_options)
        assert isinstance(method, ReplayMethod)
        return method

    def build_measure(self, name: str, measure_class: type[Measure], entry_options: Options) -> Measure:
        """Instantiate `measure_class` as `name`, or raise InputError if one of `entry_options` is invalid or unused."""
        subject = f"The {measure_class.role} {name}"
        field_names = measure_class.list_option_fields()
        known_options = dict.fromkeys([*field_names, *measure_class.recipe_options, "label"])
        reject_unknown_keys(entry_options, known_options, subject)

        inherited_options = self._select_inherited_options(measure_class)
        overrides = {key: value for key, value in self.overrides.items() if key in measure_class.recipe_options}
        options = {**inherited_options, **entry_options, **overrides}
        label = str(options.pop("label", "") or _format_label(measure_class.label or name, entry_options, options))
        if issubclass(measure_class, Control) and label in self.control_matches:
            options.setdefault("match", self.control_matches[label])

        field_options = {key: options.pop(key) for key in field_names if key in options}
        field_values = parse_field_values(measure_class, field_options, subject)
        _check_required_fields(measure_class, field_values, subject)
        recipe = apply_recipe_options(measure_class.default_recipe, options, subject)
        measure = measure_class(name=name, label=label, recipe=recipe, seed=self.seed, **field_values)

        if unused_options := sorted(entry_options.keys() - measure.options.keys() - {"label"}):
            option = unused_options[0]
            raise InputError(
                f"{subject} does not use {option} with its other options, got {entry_options[option]!r}. Remove it."
            )
        self.used_options |= (inherited_options.keys() | overrides.keys()) & measure.options.keys()
        return measure

    def _select_inherited_options(self, measure_class: type[Measure]) -> dict[str, Any]:
        inherited_keys = set(measure_class.recipe_options)
        if issubclass(measure_class, Focused | Rerank | Embedding):
            inherited_keys.difference_update(_TOKEN_SELECTION_OPTIONS)
        return {key: value for key, value in self.recipe.items() if key in inherited_keys}

    def _build_entries(self, entries: Sequence[MeasureEntry], role: str) -> list[Measure]:
        measures = []
        options_by_labels: dict[tuple[str, ...], dict[str, Any]] = {}
        for name, measure_class, options in _expand_entries(entries, role):
            measure = self.build_measure(name, measure_class, options)
            first_options = options_by_labels.setdefault(tuple(measure.labels), options)
            # A flag that overrides a swept option makes several sweep points identical. Only the first is run.
            is_equal_with_overrides = {**first_options, **self.overrides} == {**options, **self.overrides}
            if first_options == options or not is_equal_with_overrides:
                measures.append(measure)
        return measures

    def _combine_arms(self, methods: Sequence[Measure]) -> Measure:
        """Return one measure in which `methods` share their readouts and generate their answers in one batch."""
        listed = {method.label: method for method in methods if isinstance(method, ReplayMethod)}
        arms = []
        for method in methods:
            if isinstance(method, ReplayMethod):
                arms.append(self._build_arm(method, listed))
            else:
                assert isinstance(method, SteeringMethod)
                arms.append(self._build_arm(self._find_pool_method(method, listed), listed).attach_steering(method))
        return Replays(arms, seed=self.seed)

    def _build_arm(self, method: ReplayMethod, listed: Mapping[str, ReplayMethod]) -> Arm:
        match_targets = {label: peer for label, peer in listed.items() if _can_be_matched(peer)}
        if isinstance(method, Control):
            # A control can match `recontext`, or the `focused` of a stored run, even if that method is not listed.
            name = method.get_matched_label(match_targets)
            is_available = name == "recontext" or (name == "focused" and name in self.control_matches.values())
            if name and is_available and name not in match_targets:
                match_targets[name] = self.build_replay_method(name, {})
        return method.build_arm(match_targets)

    def _find_pool_method(self, method: SteeringMethod, listed: Mapping[str, ReplayMethod]) -> ReplayMethod:
        """Return the method that `method.pool_from` names: one of `listed`, or else a built-in one."""
        label = str(method.pool_from)
        if label in listed:
            return listed[label]
        built_in_names = [name for name, built_in in METHODS.items() if issubclass(built_in, ReplayMethod)]
        if label not in built_in_names:
            raise InputError(
                f"{method.label} has pool_from={label!r}, which is no replay method. "
                f"Set it to one of: {', '.join(dict.fromkeys([*listed, *built_in_names]))}."
            )
        return self.build_replay_method(label, {})


def _is_arm(method: Measure) -> bool:
    return isinstance(method, ReplayMethod) or (isinstance(method, SteeringMethod) and method.pool_from is not None)


def _can_be_matched(method: ReplayMethod) -> bool:
    return not isinstance(method, Control) and method.build_full_recipe().rounds > 0


def _check_required_fields(measure_class: type[Measure], field_values: Options, subject: str) -> None:
    for class_field in fields(measure_class):
        is_required = class_field.default is MISSING and class_field.default_factory is MISSING
        if is_required and class_field.name not in field_values:
            raise InputError(
                f"{subject} needs a value for {class_field.name}. Set it in a TOML file, or give it a default."
            )


def _expand_entries(entries: Sequence[MeasureEntry], role: str) -> Iterator[tuple[str, type[Measure], dict[str, Any]]]:
    """Yield the name, class and options for each sweep point of each of `entries`."""
    for entry in entries:
        table: dict[str, Any] = dict(entry) if isinstance(entry, Mapping) else {"name": entry}
        if "name" not in table:
            raise InputError(f"A {role} needs a name, got {table!r:.60}. Write {{ name = ... }}.")
        for name_point in expand_grid({"name": table.pop("name")}):
            name, measure_class = resolve_measure_class(name_point["name"], role)
            type_hints = get_type_hints(measure_class)
            list_options = [key for key in measure_class.list_option_fields() if _is_list_type(type_hints[key])]
            for options in expand_grid(table, list_options):
                yield name, measure_class, options


def _is_list_type(type_hint: Any) -> bool:
    candidates = (type_hint, *get_args(type_hint))
    return any((get_origin(candidate) or candidate) in (Sequence, list, tuple) for candidate in candidates)


def _format_label(name: str, entry_options: Options, effective_options: Options) -> str:
    """Return `name`, followed by the keys of `entry_options` with their values in `effective_options`."""
    keys = [key for key in entry_options if key in effective_options and key not in _OPTIONS_OMITTED_FROM_LABELS]
    assignments = [f"{_LABEL_SYMBOLS.get(key, key)}={serialize_option(effective_options[key])}" for key in keys]
    return " ".join([name, *assignments])
