"""The figures of the `mechanism` probe: what a copy's gain consists of, and where the answer's direction carries it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from paper_figs.arm_table import ARM_DESCRIPTIONS, ArmTable, list_arm_tables
from paper_figs.figure_data import FigureSources, Observation, compute_mean_points, format_sources, get_array
from paper_figs.item_scores import Record
from paper_figs.rendering.chart import Chart, Panel, Point, drop_empty_panels

_GAIN = "Δ answer log-prob. (nats)"
_ARMS_CAPTION = (
    "Each arm changes how the question reads the gold sentences, and is measured against no replay. A cached copy has "
    "the keys and values of the prefill: in place it is the duplicate of Theorem 1, and near it is rotated to stand "
    "before the question. An isolated copy is computed from its own passage. Log-odds are those of the head set's "
    "attention on gold, at the position that predicts the answer. Numbers mark the arms at the greatest length."
)
_INTERVALS_CAPTION = "95% intervals over documents where there are 30, else over clusters of questions; none under 30."
_LAYERS_CAPTION = (
    "The cosine is between the answer position's residual stream and the centred unembedding of the answer's first "
    "token, against no replay. A patch adds the text copy's change of that stream, or a part of it, to the prompt with "
    "no replay after one layer. The control steps as far along a wrong answer's direction."
)
_ALIGNMENT_SERIES = {"text": "one copy", "text_twice": "two copies", "wrong": "a wrong sentence"}
_PATCH_SERIES = {
    "whole": "the whole change",
    "along": "along the answer",
    "orthogonal": "the remainder",
    "wrong": "along a wrong answer",
}


def plot_arms(sources: FigureSources) -> Iterator[Chart]:
    """Yield one chart for each model, with a series for each run and length."""
    tables_by_model: dict[str, list[ArmTable]] = defaultdict(list)
    for results in sources.model_results:
        tables_by_model[results.display_name] += list_arm_tables(results)
    for model, tables in tables_by_model.items():
        gains: list[Point] = []
        gains_by_log_odds: list[Point] = []
        for series, table in _name_series(tables):
            for number, (arm, description) in enumerate(ARM_DESCRIPTIONS.items(), 1):
                gain = table.estimate_difference(arm, "vanilla")
                rise = table.estimate_difference(arm, "vanilla", "gold_log_odds")
                if gain and rise:
                    gains.append(Point(series, f"{number}. {description}", *gain.interval, gain.n))
                    gains_by_log_odds.append(Point(series, rise.interval.estimate, *gain.interval, gain.n, str(number)))
        panels = [
            Panel("forest", "Gain by arm", "arm", _GAIN, gains, reference=0),
            Panel(
                "scatter", "Gain against attention", "Δ log-odds on gold", _GAIN, gains_by_log_odds, "arm", reference=0
            ),
        ]
        yield Chart(
            name=f"mechanism {model}",
            title="What the gain of a copy consists of",
            caption=_ARMS_CAPTION,
            panels=panels,
            source=format_sources(table.results for table in tables),
            intervals=_INTERVALS_CAPTION,
            column_count=2,
        )


def _name_series(tables: Sequence[ArmTable]) -> list[tuple[str, ArmTable]]:
    """Name each of `tables` by its length, with a number where that is ambiguous. The shortest is first."""
    sorted_tables = sorted(tables, key=lambda table: table.length)
    names = [f"{float(f'{table.length:.2g}'):,.0f} tokens" for table in sorted_tables]
    named_tables = list(zip(names, sorted_tables, strict=True))
    if len(set(names)) == len(names):
        return named_tables
    return [(f"{index + 1}: {name}, {table.results.run}", table) for index, (name, table) in enumerate(named_tables)]


def plot_by_layer(sources: FigureSources) -> Iterator[Chart]:
    """Yield a chart of alignment and patching by layer, for each run and length."""
    for results in sources.model_results:
        for table in list_arm_tables(results):
            alignment = [point for arm in _ALIGNMENT_SERIES for point in _estimate_alignment(table, arm)]
            patching = compute_mean_points(table.records.get("patched", {}).values(), _read_patches)
            panels = [
                Panel("lines", "Alignment with the answer", "layer", "Δ cosine", alignment, reference=0),
                Panel("lines", "Patching", "layer", "Δ first-token log-prob. (nats)", patching, reference=0),
            ]
            yield Chart(
                name=f"mechanism by layer {results.name}",
                title="Where replay moves the state toward the answer",
                caption=_LAYERS_CAPTION,
                panels=drop_empty_panels(panels),
                source=f"{results.source}, {table.length:,} tokens",
                column_count=2,
            )


def _estimate_alignment(table: ArmTable, arm: str) -> list[Point]:
    (records, _), _ = table.align_records(arm, "vanilla")

    def read_cosine_gains(record: Record) -> Iterator[Observation]:
        vanilla_cosines = get_array(table.records["vanilla"][record.task, record.item], "cosine")
        for layer, (cosine, vanilla_cosine) in enumerate(
            zip(get_array(record, "cosine"), vanilla_cosines, strict=True)
        ):
            yield _ALIGNMENT_SERIES[arm], layer, cosine - vanilla_cosine

    return compute_mean_points(records, read_cosine_gains)


def _read_patches(record: Record) -> Iterator[Observation]:
    for part, series in _PATCH_SERIES.items():
        for layer, gain in zip(get_array(record, "patch_layers"), get_array(record, f"{part}_gain"), strict=True):
            yield series, layer, gain
