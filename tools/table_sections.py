"""The shipped runs that docs/tables.md shows, and the comparisons of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple


class Comparison(NamedTuple):
    """The paired difference `label` minus `baseline`, which is in `baseline_run` if that is set."""

    label: str
    baseline: str
    baseline_run: str | None = None


@dataclass(frozen=True)
class Section:
    """The tables of one shipped run.

    Attributes:
        run: The name of the run's directory.
        description: A sentence of Markdown that introduces the tables.
        planned: The comparisons that were listed before the run, most of them in studies/long/README.md.
        exploratory: Other comparisons.
        pool_tasks: False if the tasks are conditions, such as lengths, whose mean has no meaning.
        probe_metric_pattern: A regular expression that selects the probes' metrics.
        subgroups: For a probe's label, a boolean tag. Further rows show the items on which it is true.
    """

    run: str
    description: str
    planned: Sequence[Comparison] = ()
    exploratory: Sequence[Comparison] = ()
    pool_tasks: bool = True
    probe_metric_pattern: str = ""
    subgroups: Mapping[str, str] = field(default_factory=dict)


def _compare(labels: Sequence[str], baselines: Sequence[str], baseline_run: str | None = None) -> list[Comparison]:
    return [Comparison(label, baseline, baseline_run) for label, baseline in product(labels, baselines)]


_RUN_2K, _RUN_8K, _RUN_30K = "granite-350M-2K", "granite-350M-8K", "granite-350M-30K"
_RANDOM = "random match=recontext"
_NO_PREFILL = "focused without=question alone=True"
_GAINS = _compare(["gold", "recontext", "focused"], ["vanilla"]) + _compare(["focused"], ["recontext", "bm25"])
_MAIN = [*_GAINS, Comparison("recontext", _RANDOM)]
_ALIGNMENT = _compare(["alignment recontext", "alignment gold"], ["alignment random"])
_SHORT_CONTEXT = [Comparison("gold", "vanilla"), *_compare(["recontext"], ["vanilla", _RANDOM, "bm25 match=recontext"])]
_LENGTH_COSTS = [Comparison(label, label, _RUN_2K) for label in ("vanilla", "recontext", "bm25", "focused", "gold")]
_DILUTION_METRICS = "^(gain|logprob|gold_on_top|log_gold_share|top_share|pool_share)$"
_HEAD_METRICS = "/16$|^all/"


def _build_baseline_section(run: str, description: str, labels: Sequence[str]) -> Section:
    return Section(
        run,
        f"{description}, on the NQ questions of `{_RUN_30K}`.",
        planned=_compare(labels, ["vanilla", "recontext"], _RUN_30K),
        exploratory=_compare(labels, ["focused"], _RUN_30K),
    )


SECTIONS = (
    Section(
        _RUN_30K,
        "The main run: NQ, HotpotQA and XQuAD, each packed into one document of 30K tokens.",
        planned=[*_MAIN, *_compare(["recontext"], ["recontext R=1", "recontext alone=True"])],
        exploratory=[Comparison(_RANDOM, "vanilla"), *_LENGTH_COSTS],
    ),
    Section(_RUN_8K, "The same questions, packed to 8K tokens.", _MAIN),
    Section(_RUN_2K, "The same questions, packed to 2K tokens.", _MAIN),
    Section("granite-350M-stories", "Whole FairytaleQA stories. The intervals cover the choice of stories.", _MAIN),
    Section("SmolLM3-3B-30K", "A larger model, on NQ packed to 30K tokens.", _MAIN),
    Section(
        "granite-1B-128K",
        "NQ packed to 128K tokens. `random` replays as many tokens as `focused`.",
        [*_GAINS, Comparison("focused", "random")],
    ),
    Section(
        "no-prefill-30K",
        "`focused` with no prefill: it reranks BM25's best 16 sentences, and answers from the best two alone.",
        exploratory=_compare([_NO_PREFILL], ["vanilla", "recontext", "focused"], _RUN_30K),
    ),
    Section(
        "controls-30K",
        "Ablations of `focused` and other settings of the paper's recipe, on the NQ questions of the main run. "
        "`random` replays as many tokens as `focused`.",
        planned=[
            *_compare(["gold", "recontext", "focused"], ["vanilla"]),
            Comparison("focused", "random"),
            *_compare(["header", "closed_book", "rerank", "focused without=attention"], ["vanilla", "focused"]),
            *_compare(["recontext R=1 K=32", "recontext K=2", "gold match=recontext"], ["vanilla", "recontext"]),
        ],
        exploratory=[Comparison("gold", "gold match=recontext")],
    ),
    Section(
        "two-hops-8K",
        "The authors' setting for HotpotQA, at 8K tokens.",
        _compare(["recontext R=3 backfill=True"], ["vanilla", "recontext"], _RUN_8K),
    ),
    _build_baseline_section("reweighting-30K", "AttnSharp and DySCO", ["attnsharp", "dysco"]),
    _build_baseline_section("dac-30K", "DAC", ["dac"]),
    _build_baseline_section("amem-30K", "A-MEM", ["amem"]),
    Section(
        "chat",
        "[Labelled replay on chats](data.md#labelled-replay-on-chats). Its plan is in `studies/small/chat.toml`.",
        [
            *_compare(["recontext labelled"], ["vanilla", "recontext unlabelled", "random labelled"]),
            Comparison("recontext unlabelled", "vanilla"),
            *_compare(["gold labelled"], ["vanilla", "gold unlabelled"]),
        ],
    ),
    Section("alignment-30K", "The `alignment` probe, on NQ at 30K tokens.", _ALIGNMENT),
    Section("causal-30K", "The `causal` probe with gold replayed, on NQ at 30K tokens."),
    Section("heads-30K", "Held-out recall of heads profiled on NQ at 30K tokens.", probe_metric_pattern=_HEAD_METRICS),
    Section("recall-30K", "Evidence recall of the heads profiled at 30K tokens, and at 1K (`standing`)."),
    Section(
        "relevance-128K",
        "The `concentration` probe in float32, on the first questions of `granite-1B-128K`.",
        exploratory=[Comparison(label, label, "granite-1B-128K") for label in ("vanilla", "gold")],
    ),
    Section(
        "controls",
        "The `theorem`, `assumptions` and `concentration` probes, on NQ at 1K tokens. "
        "`gold_on_top` marks the questions that meet the theorem's hypothesis.",
        exploratory=_compare(["theorem gold", "theorem weighted"], ["theorem random"]),
        subgroups=dict.fromkeys(["theorem gold", "theorem weighted", "theorem random"], "gold_on_top"),
    ),
    *(
        Section(run, description, pool_tasks=False, probe_metric_pattern=_DILUTION_METRICS)
        for run, description in {
            "dilution-short": "The `dilution` probe, on the same NQ questions at three lengths.",
            "dilution-long": "The `dilution` probe, on other NQ questions at two lengths.",
            "dilution-pools": "The `dilution` probe with more distractors in the pool, at 2K tokens.",
        }.items()
    ),
    Section("attribution", "The `attribution` probe, at 2K tokens."),
    Section(
        "main-135M",
        "HotpotQA and NQ at 1,400 tokens, with the `paper` wording.",
        exploratory=[*_SHORT_CONTEXT, *_compare(["recontext"], ["recontext R=1", "recontext R=1 K=16"]), *_ALIGNMENT],
    ),
    Section("main-360M", "The same questions and wording.", exploratory=_SHORT_CONTEXT),
    Section("main-1.7B", "Fewer questions, at 700 tokens, with no generated answers.", exploratory=_SHORT_CONTEXT),
    Section("copies", "The answer's sentence replayed 1 to 8 times, in the setting of `main-135M`."),
    Section("causal", "The `causal` probe with gold replayed, in the setting of `main-135M`."),
    Section("heads-granite", "Held-out recall of heads profiled at 1K tokens.", probe_metric_pattern=_HEAD_METRICS),
    Section("wording", "The default wording, on questions that were used once, after it was chosen."),
    Section("wording-choice", "The first four candidates for the default wording.", pool_tasks=False),
    Section("wording-heads", "One round of the paper's recipe under two wordings.", pool_tasks=False),
)
