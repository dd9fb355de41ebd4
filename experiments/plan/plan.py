"""A run or a sweep, as a TOML file or the command line describes it. See docs/experiments.md."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from experiments.data.task import FILE_EXTENSIONS, Task
from experiments.execution.job import Job
from experiments.execution.preflight import check_length
from experiments.measuring import format_model_label
from experiments.plan.catalogue import MeasureBuilder, MeasureEntry, Options, reject_unused_recipe_options
from experiments.plan.plugin_loader import get_reference_name
from experiments.plan.recipe_options import RECIPE_KEYS, expand_grid
from experiments.plan.resume_settings import ExistingRun, Settings, build_model_settings, build_task_settings
from experiments.plan.unused_options import reject_unused_task_options
from experiments.runner import run_jobs
from experiments.storage.shards import Shard
from experiments.storage.source_hash import serialize_option
from probes.measure import Measure
from recontext.engine.model.architectures import get_context_length
from recontext.engine.model.loading import load_config
from recontext.engine.model.spec import ModelSpec
from recontext.errors import InputError
from recontext.text.file_io import read_toml
from recontext.text.prompt import Wording, get_named_wording_fields
from recontext.validation import parse_dataclass, reject_unknown_keys

_NameOrTable = str | dict[str, Any]
_INTERNAL_FIELDS = ("recipe_flags", "control_matches", "wording_defaults")


@dataclass(frozen=True)
class Plan:
    """Every method and probe, on every task, with every model.

    The fields up to `data_dir` are the keys of a TOML file. An entry of `models`, `tasks`, `methods` or `probes` is a
    name or a table of options. An option whose value is a list is swept.
    """

    models: list[_NameOrTable] = field(default_factory=lambda: [ModelSpec().model])
    tasks: list[_NameOrTable] = field(default_factory=lambda: [Task().data])
    methods: list[MeasureEntry] = field(default_factory=list)
    probes: list[MeasureEntry] = field(default_factory=list)
    recipe: dict[str, Any] = field(default_factory=dict)
    """Changes to the paper's recipe. A task's `recipe` overrides it, and a method's options override both."""
    wording: _NameOrTable = field(default_factory=dict)
    """The name of a wording, or a table of `Wording` fields."""
    seed: int = 0
    paper_table: int | None = None
    """The number of the paper's table that this run reproduces."""
    data_dir: Path = Path()
    """The base directory of relative `data` paths."""
    recipe_flags: dict[str, Any] = field(default_factory=dict)
    """Recipe options from the command line. They override all others."""
    control_matches: dict[str, str] = field(default_factory=dict)
    """By control label, the method that it matches in the resumed run."""
    wording_defaults: dict[str, str] = field(default_factory=dict)
    """The fields in which the resumed run's default wording differs from this release's."""

    @classmethod
    def load(cls, path: str | Path, data_dir: Path | None = None) -> "Plan":
        """Read a plan from a TOML file.

        Args:
            path: The TOML file.
            data_dir: The base directory of relative data paths. Default: the file's `data_dir` key, which is relative
                to the file's directory.

        Raises:
            InputError: The file cannot be read, is not valid TOML, or has an unknown key or an invalid value.
        """
        content = read_toml(path)
        known_keys = [plan_field.name for plan_field in fields(cls) if plan_field.name not in _INTERNAL_FIELDS]
        reject_unknown_keys(content, known_keys, str(path))
        plan = parse_dataclass(cls, content, str(path))
        return replace(plan, data_dir=data_dir or Path(path).parent / plan.data_dir)

    def run(self, run_directory: str | Path, shard: Shard = (0, 1), cache_dir: Path | None = None) -> None:
        """Start the run, resume it, or extend it with more models, tasks, questions or measures.

        Args:
            run_directory: The directory for run.json and the records.
            shard: `(index, count)`: run only this part of the work. The index starts at 0.
            cache_dir: A directory in which prefills are stored and reused.

        Raises:
            InputError: The plan is invalid, or it conflicts with the results in `run_directory`.
        """
        existing_run = ExistingRun.load(Path(run_directory))
        plan = self._resolve_defaults(existing_run)
        plan.check_lengths()
        settings = plan.build_settings()
        if existing_run is not None:
            settings = existing_run.extend_settings(settings)
        specs, jobs = plan.build_model_specs(), plan.build_jobs()
        run_jobs(run_directory, settings, specs, jobs, shard, cache_dir=cache_dir, extensible_keys=settings.keys())

    def apply_overrides(self, model: Options, task: Options, recipe: Options) -> "Plan":
        """Return a copy with `model` set in every model, `task` in every task, and `recipe` in every measure."""
        models: list[_NameOrTable] = []
        for table in _as_tables(self.models, "model"):
            overridden_table = table | dict(model)
            if overridden_table not in models:
                models.append(overridden_table)
        tasks: list[_NameOrTable] = [table | dict(task) for table in _as_tables(self.tasks, "data")]
        seed = task.get("seed", self.seed)
        return replace(self, models=models, tasks=tasks, seed=seed, recipe_flags=self.recipe_flags | dict(recipe))

    def replace_wording(self, name: str | None) -> "Plan":
        """Return a copy in which every task has the wording `name`, or this plan if `name` is None."""
        if name is None:
            return self
        tasks: list[_NameOrTable] = [table | {"wording": name} for table in _as_tables(self.tasks, "data")]
        return replace(self, tasks=tasks, wording={})

    def replace_methods(self, methods: Sequence[MeasureEntry]) -> "Plan":
        """Return a copy with `methods`, and without the recipe options that only the replaced methods used."""
        plan = replace(self, methods=list(methods))
        task_tables = _as_tables(self.tasks, "data")
        used_options: set[str] = set()
        for table in task_tables:
            _, task_used_options = plan._build_measures(table)
            used_options |= task_used_options
        for table in task_tables:
            if "recipe" in table:
                table["recipe"] = _drop_unused_options(table["recipe"], used_options)
        return replace(plan, tasks=list(task_tables), recipe=_drop_unused_options(self.recipe, used_options))

    def resolve_for_run(self, run_directory: Path | None) -> "Plan":
        """Return the plan as `run` would execute it in `run_directory`."""
        return self._resolve_defaults(ExistingRun.load(run_directory) if run_directory else None)

    def build_model_specs(self) -> list[ModelSpec]:
        """Return one spec for each sweep point of each model."""
        specs: list[ModelSpec] = []
        for table in _as_tables(self.models, "model"):
            specs += [parse_dataclass(ModelSpec, point, "A model") for point in expand_grid(table)]
        labels = [format_model_label(spec) for spec in specs]
        _check_unique_names(labels, "models", "Use a separate run directory for each.")
        return specs

    def build_jobs(self) -> list[Job]:
        """Return one job for each sweep point of each task."""
        return [job for job, _ in self._build_jobs_with_sweep_names()]

    def build_settings(self) -> Settings:
        """Return the `settings` entry of run.json for this plan."""
        tasks = []
        for job, sweep_name in self._build_jobs_with_sweep_names():
            task_settings = build_task_settings(job.task) | {"wording": job.wording}
            if sweep_name != job.task.name:
                task_settings["sweep"] = sweep_name
            tasks.append(task_settings)
        task_recipes = [_get_task_recipe(table) for table in _as_tables(self.tasks, "data")]
        return {
            "command": "eval" if self.methods else "probe",
            "models": [build_model_settings(spec) for spec in self.build_model_specs()],
            "tasks": tasks,
            "methods": _serialize_entry(self.methods),
            "probes": _serialize_entry(self.probes),
            "recipe": self.recipe | self.recipe_flags,
            "task_recipes": [recipe | self.recipe_flags if recipe else {} for recipe in task_recipes],
            "default_wording": Wording().to_dict() | self.wording_defaults,
            "seed": self.seed,
            "paper_table": self.paper_table,
        }

    def check_lengths(self) -> None:
        """Raise InputError, before any weights load, if every task's `length` exceeds every model's window.

        If some tasks fit, the run proceeds and records the others as failures.
        """
        tasks = [job.task for job in self.build_jobs()]
        if not all(task.length for task in tasks):
            return
        errors = []
        for spec in self.build_model_specs():
            try:
                window = get_context_length(load_config(spec))
            except InputError:  # the run reports a model that cannot load
                return
            for task in tasks:
                try:
                    check_length(task, window)
                except InputError as error:
                    errors.append(error)
                else:
                    return
        raise errors[0]

    def _resolve_defaults(self, existing_run: ExistingRun | None) -> "Plan":
        """Return the plan with the defaults of `existing_run`. For a new run, reject unused task options instead."""
        if existing_run is None:
            for job in self.build_jobs():
                reject_unused_task_options(job.task, job.measures)
            return self
        # A stored run has pinned its task options, including unused ones, and must resume with them.
        tasks: list[_NameOrTable] = [existing_run.task_defaults | table for table in _as_tables(self.tasks, "data")]
        return replace(
            self,
            tasks=tasks,
            control_matches=existing_run.get_control_matches(),
            wording_defaults=existing_run.wording_defaults,
        )

    def _build_jobs_with_sweep_names(self) -> list[tuple[Job, str]]:
        """Return each job with its sweep name, which is shared by jobs that differ only in `length` and `depth`."""
        counts = {
            "models": len(self.models),
            "tasks": len(self.tasks),
            "methods or probes": len(self.methods) + len(self.probes),
        }
        for description, count in counts.items():
            if count == 0:
                raise InputError(f"There is nothing to run: the plan has no {description}. Add at least one.")
        jobs: list[tuple[Job, str]] = []
        for table in _as_tables(self.tasks, "data"):
            measures, used_options = self._build_measures(table)
            recipe_options = self.recipe | _get_task_recipe(table) | self.recipe_flags
            reject_unused_recipe_options(recipe_options, used_options, measures)
            jobs += self._expand_task(table, measures)
        _check_unique_names([job.task.name for job, _ in jobs], "tasks", "Give each a different name.")
        return jobs

    def _build_measures(self, task_table: Options) -> tuple[list[Measure], set[str]]:
        """Return the measures for `task_table`, and the names of the recipe options that they use."""
        recipe = self.recipe | _get_task_recipe(task_table)
        builder = MeasureBuilder(recipe, self.recipe_flags, self.seed, self.control_matches)
        return builder.build(self.methods, self.probes), builder.used_options

    def _expand_task(self, task_table: Options, measures: Sequence[Measure]) -> Iterator[tuple[Job, str]]:
        """Yield a job with `measures`, and its sweep name, for each sweep point and wording of `task_table`."""
        options = {key: value for key, value in task_table.items() if key not in ("recipe", "wording")}
        swept_keys = [key for key, value in options.items() if isinstance(value, list) and key not in ("data", "name")]
        wording_fields = _get_wording_fields(self.wording) | _get_wording_fields(task_table.get("wording", {}))
        wordings = [self.wording_defaults | point for point in expand_grid(wording_fields)]
        for point in expand_grid(options):
            task = parse_dataclass(Task, {"seed": self.seed} | point, "A task")
            for wording_number, wording in enumerate(wordings, 1):
                parse_dataclass(Wording, wording, "The wording")
                name_parts = {key: f"{key}={point[key]}" for key in swept_keys}
                if len(wordings) > 1:
                    name_parts["wording"] = f"wording={wording_number}"
                sweep_parts = [part for key, part in name_parts.items() if key not in ("length", "depth")]
                named_task = self._resolve_task_paths(task, name=" ".join([task.label, *name_parts.values()]))
                yield Job(named_task, measures, wording), " ".join([task.label, *sweep_parts])

    def _resolve_task_paths(self, task: Task, name: str) -> Task:
        """Return `task` renamed to `name`, with its paths resolved against `data_dir`."""
        document = task.document and str(self.data_dir / Path(task.document).expanduser())
        filler = task.filler and self._resolve_data_path(task.filler)
        return replace(task, name=name, data=self._resolve_data_path(task.data), document=document, filler=filler)

    def _resolve_data_path(self, data: str) -> str:
        path = self.data_dir / Path(data).expanduser()
        # A name that does not exist and has no data file extension is a built-in task or a Hub dataset.
        return str(path) if path.exists() or path.suffix in FILE_EXTENSIONS else data


def _as_tables(entries: Sequence[_NameOrTable], name_key: str) -> list[dict[str, Any]]:
    """Return copies of `entries` as tables. A name becomes `{name_key: name}`."""
    return [dict(entry) if isinstance(entry, Mapping) else {name_key: str(entry)} for entry in entries]


def _get_task_recipe(task_table: Options) -> dict[str, Any]:
    recipe = task_table.get("recipe", {})
    if not isinstance(recipe, dict):
        raise InputError(f"A task's recipe must be a table, such as {{ top_k = 8 }}, got {recipe!r:.60}.")
    return recipe


def _get_wording_fields(wording: object) -> dict[str, Any]:
    return wording if isinstance(wording, dict) else get_named_wording_fields(wording)


def _drop_unused_options(recipe: Options, used_options: set[str]) -> dict[str, Any]:
    """Return the entries of `recipe` in `used_options`. Unknown keys are retained, so that validation reports them."""
    return {key: value for key, value in recipe.items() if key in used_options or key not in RECIPE_KEYS}


def _serialize_entry(value: Any) -> Any:
    """Convert `value` to JSON data, replacing each function or class with its name."""
    if isinstance(value, list | tuple):
        return [_serialize_entry(element) for element in value]
    if isinstance(value, Mapping):
        return {key: _serialize_entry(element) for key, element in value.items()}
    return get_reference_name(value) if callable(value) else serialize_option(value)


def _check_unique_names(names: Sequence[str], plural_noun: str, hint: str) -> None:
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"Two {plural_noun} are both called {name}. {hint}")
