"""`--dry-run`: list a plan's jobs and estimate their memory and time, without loading weights."""

from collections.abc import Sequence
from dataclasses import dataclass

from experiments.bench.cost_model import CostModel, describe_machine, measure_matmul_rate
from experiments.bench.model_configs import SHAPES, build_shape_config
from experiments.bench.window_check import check_windows
from experiments.data import Dataset, open_task
from experiments.execution.job import Job
from experiments.measuring import format_model_label
from experiments.plan.plan import Plan
from experiments.report.table_formats import Cell, Table, render_tables
from recontext.engine.hardware.batch_limits import get_batch_limits
from recontext.engine.hardware.devices import resolve_device, resolve_dtype
from recontext.engine.model.loading import load_config
from recontext.engine.model.spec import ModelSpec

SUFFIX_TOKENS = 550
"""The assumed tokens per record after the document: two replay rounds, a generated answer and the gold answer."""
_MATMUL_UTILISATION = 0.5
_SAMPLED_DOCUMENTS = 20
_METHODS_WITH_PREFILL_PER_DOCUMENT = ("attnsharp", "dac")
_METHODS_WITH_PREFILL_PER_ITEM = ("selfelicit",)


def _estimate_token_count(text: str) -> int:
    return len(text.encode(errors="surrogatepass")) // 4


@dataclass(frozen=True)
class JobSize:
    """The counts that determine a job's cost."""

    item_count: int
    document_count: int
    document_tokens: int
    """The length of the longest document."""
    measure_names: Sequence[str]
    """The name of the method or probe for each record of an item."""

    @classmethod
    def from_job(cls, job: Job, dataset: Dataset) -> "JobSize":
        """Estimate the size of `job` from the first documents of its `dataset`."""
        groups = dataset.groups(_estimate_token_count)
        sample = dataset.items(_estimate_token_count, [group[0] for group in groups[:_SAMPLED_DOCUMENTS]])
        document_tokens = job.task.length or max(_estimate_token_count(item.context) for item in sample)
        return cls(len(dataset), len(groups), document_tokens, [series.name for series in job.series])

    @property
    def record_count(self) -> int:
        """The number of records that the job writes for one model."""
        return self.item_count * len(self.measure_names)

    def estimate_flops(self, costs: CostModel) -> float:
        """Return the FLOPs of all prefills and suffixes, for the model of `costs`."""
        prefill_count = self.document_count + self._count_extra_prefills()
        prefill_flops = prefill_count * costs.shape.estimate_prefill_flops(self.document_tokens)
        suffix_flops = self.record_count * SUFFIX_TOKENS * costs.shape.estimate_token_flops(self.document_tokens)
        return prefill_flops + suffix_flops

    def estimate_memory(self, costs: CostModel) -> tuple[float, float, float]:
        """Return the bytes of the weights, the KV caches and the activations, for the model of `costs`."""
        cache_count = 2 if self._count_extra_prefills() else 1
        cache_bytes = cache_count * costs.compute_cache_bytes(self.document_tokens)
        batch_size = min(self.item_count // self.document_count, get_batch_limits(costs.device).question_count)
        suffix_tokens = batch_size * len(self.measure_names) * SUFFIX_TOKENS
        return costs.weight_bytes, cache_bytes, costs.estimate_activation_bytes(self.document_tokens, suffix_tokens)

    def _count_extra_prefills(self) -> int:
        per_document = sum(name in _METHODS_WITH_PREFILL_PER_DOCUMENT for name in self.measure_names)
        per_item = sum(name in _METHODS_WITH_PREFILL_PER_ITEM for name in self.measure_names)
        return per_document * self.document_count + per_item * self.item_count


def build_cost_model(spec: ModelSpec) -> CostModel:
    """Build the cost model for `spec`. The paper's models need no download."""
    config = build_shape_config(spec.model, spec) if spec.model in SHAPES else load_config(spec)
    device = resolve_device(spec.device)
    return CostModel.from_config(config, device, resolve_dtype(spec.dtype, device))


def describe_plan(plan: Plan) -> str:
    """Return the jobs and cost estimates of `plan` as text, or raise InputError if any record is known to fail."""
    jobs = plan.build_jobs()
    specs = plan.build_model_specs()
    datasets = {task: open_task(task) for task in dict.fromkeys(job.task for job in jobs)}
    report = check_windows(specs, [(job, datasets[job.task]) for job in jobs])
    report.raise_failures()

    sizes = [JobSize.from_job(job, datasets[job.task]) for job in jobs]
    job_rows: list[list[Cell]] = [
        [job.task.name, size.item_count, size.document_count, size.document_tokens, ", ".join(job.labels)]
        for job, size in zip(jobs, sizes, strict=True)
    ]
    estimate_columns = ["model", "weights", "cache", "activations", "total", "TFLOP", "minutes", "on"]
    estimate_rows = [_build_estimate_row(spec, sizes) for spec in specs]
    tables = [
        Table("Jobs for each model", ["task", "items", "documents", "length", "methods and probes"], job_rows),
        Table("Estimated memory in GiB, and time", estimate_columns, estimate_rows),
    ]
    record_count = len(specs) * sum(size.record_count for size in sizes)
    notes = [
        f"The data is valid. The run has {record_count} records.",
        *report.notes,
        f"The estimates assume 4 bytes of text per token, {SUFFIX_TOKENS} tokens per record after the document, and "
        f"{_MATMUL_UTILISATION:.0%} of this device's matrix rate. They exclude A-MEM's notes and thinking.",
    ]
    return render_tables(tables, notes, "table", None)


def _build_estimate_row(spec: ModelSpec, sizes: Sequence[JobSize]) -> list[Cell]:
    costs = build_cost_model(spec)
    peak_bytes = max((size.estimate_memory(costs) for size in sizes), key=sum)
    flops = sum(size.estimate_flops(costs) for size in sizes)
    rate = _MATMUL_UTILISATION * measure_matmul_rate(costs.device, resolve_dtype(spec.dtype, costs.device))
    return [
        format_model_label(spec),
        *(f"{byte_count / 2**30:.1f}" for byte_count in (*peak_bytes, sum(peak_bytes))),
        f"{flops / 1e12:,.1f}",
        f"{flops / rate / 60:,.1f}",
        describe_machine(costs.device)["hardware"],
    ]
