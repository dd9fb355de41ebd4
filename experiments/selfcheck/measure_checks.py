"""Checks of each method and probe on the device against the same measure in float32 on the CPU.

The reference runs under a pattern hook, which disables the fused attention kernels.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel

from experiments.bench.model_configs import build_task_tokenizer
from experiments.measuring import measure_items
from experiments.methods.dac import compute_token_importance
from experiments.plan.catalogue import METHODS, PROBES, build_measures
from experiments.record import Record
from experiments.selfcheck.engine_checks import CHECKS, compute_relative_error
from experiments.selfcheck.model_pair import (
    HYBRID,
    PREFIX_LENGTH,
    ModelPair,
    generate_token_ids,
    get_reference_backbone,
)
from probes.head_recall import compute_relevance_by_set
from probes.measure import Measure
from recontext import tasks
from recontext.backbone import Backbone
from recontext.document import Document
from recontext.engine import Context, Readout
from recontext.errors import InputError
from recontext.method.cues import CUES
from recontext.method.head_profiling import profile_heads
from recontext.method.head_set import HeadSet
from recontext.text.evidence_copy import EvidenceCopy
from recontext.text.item import Item

# Rounding can change which of two sentences is selected, so these options select all of them.
_ALL_SENTENCES = {"top_k": 0, "top_p": 1.0, "pool_tokens": 1000}
_OPTIONS: dict[str, dict[str, Any]] = {
    "recontext": _ALL_SENTENCES,
    "focused": {"top_k": 99, "order": "document", "pool_tokens": 1000},
    "rerank": {"top_k": 99, "order": "document", "shortlist": 4},
    "embedding": {"top_k": 99, "order": "document", "pool_tokens": 1000},
    "retrieve_rerank": {"shortlist": 1},  # Its order is fixed, and rounding could change that of two sentences.
    "dysco": {"top_p": 1.0},
    "dac": {"keep": 1.0},
    "selfelicit": {"threshold": 0.0},
    "amem": {"top_k": 99, "field_tokens": 2},
    "attribution": {"blocked": 99},
    "recall": {"top_k": 1000},
    "second_hop": {"sentences": 99},
    "alignment": _ALL_SENTENCES,
}
_EMBEDDING_METHODS = ("amem", "embedding")
_MATCHED_CONTROLS = ("random", "bm25")
_PATTERN_HOOK = (lambda hook_name: hook_name.endswith("hook_pattern"), lambda pattern, hook: None)
"""Makes the engine materialise attention instead of using a fused kernel."""
_FUSED_ONLY_PROBES = ("gain_prediction",)
"""These reject a pattern hook, so their reference differs only in the device and the dtype."""
_COMPARED_TOKENS = 8


def list_checks(scratch_directory: Path) -> Iterator[tuple[str, Callable[[ModelPair], float] | None]]:
    """Yield each check's name and function, or None if its extra is not installed.

    The checks write their encoders to `scratch_directory`.
    """
    for role, names in (("method", METHODS), ("probe", PROBES)):
        for name in names:
            is_extra_missing = name in _EMBEDDING_METHODS and find_spec("sentence_transformers") is None
            yield f"{role} {name}", None if is_extra_missing else partial(_check_measure, name, scratch_directory)
    for replay in ("cached", "isolated"):
        yield f"{replay} replay", partial(_check_replay_mode, replay)
    yield "compressed readout", _check_compressed_readout
    yield "hybrid", _check_hybrid
    yield "dac's token scores", _check_dac_scores
    yield "recall's relevance", _check_recall_relevance


def _check_measure(name: str, scratch_directory: Path, pair: ModelPair) -> float:
    """Return the error of the method or probe `name`.

    For a method it is the largest difference in answer log-probability, in nats. For a probe it is the median relative
    error over its arrays, because some of them are ranks.
    """
    records = _run_measure(name, pair.name, pair.backbone, scratch_directory, force_eager=False)
    expected_records = _run_reference_measure(name, pair.name, scratch_directory)
    if name in METHODS:
        return float(np.abs(_get_answer_logprobs(records) - _get_answer_logprobs(expected_records)).max())
    tensors = _collect_nonzero_tensors(records)
    errors = [
        compute_relative_error(tensors.get(key, 0 * expected), expected)
        for key, expected in _collect_nonzero_tensors(expected_records).items()
    ]
    return float(np.median(errors))


def _check_replay_mode(replay: Literal["cached", "isolated"], pair: ModelPair) -> float:
    """Compare the logits after the gold sentences, replayed with `replay`, with the reference's eager attention."""
    item = _generate_item(pair.backbone)
    pool = [EvidenceCopy(span, keys=replay, values=replay) for span in item.evidence]

    def compute_logits(backbone: Backbone) -> torch.Tensor:
        document = Document(backbone, item.context)
        return document.observe_suffixes([document.build_suffix(item.question, pool).ids], _COMPARED_TOKENS)[0].logits

    reference = get_reference_backbone(pair.name)
    with reference.hooks(fwd_hooks=[_PATTERN_HOOK]):
        expected = compute_logits(reference)
    return compute_relative_error(compute_logits(pair.backbone), expected)


def _check_compressed_readout(pair: ModelPair) -> float:
    """Compare the attention of a readout whose distances are compressed with the reference's eager attention."""
    prefix, suffix = generate_token_ids(PREFIX_LENGTH), generate_token_ids(_COMPARED_TOKENS, 1)

    def read_attention(backbone: Backbone) -> torch.Tensor:
        readout = Readout(backbone.all_heads, [{-1: 1.0}], mean=True)
        return Context(backbone, prefix).read_attention([suffix], [readout], compression=8)[0]

    reference = get_reference_backbone(pair.name)
    with reference.hooks(fwd_hooks=[_PATTERN_HOOK]):
        expected = read_attention(reference)
    return compute_relative_error(read_attention(pair.backbone), expected)


def _check_hybrid(pair: ModelPair) -> float:
    """Compare a batch and its decoding with eager Hugging Face, for a hybrid on the device and dtype of `pair`."""
    hybrid_pair = ModelPair.from_name(HYBRID, pair.backbone.device, pair.backbone.model.dtype)
    return float(np.max([CHECKS[name](hybrid_pair) for name in ("batch", "decoding")]))


def _check_dac_scores(pair: ModelPair) -> float:
    chunks = [generate_token_ids(200), generate_token_ids(90, 1)]
    scores = torch.cat(compute_token_importance(pair.backbone, chunks))
    expected = torch.cat(compute_token_importance(get_reference_backbone(pair.name), chunks))
    return compute_relative_error(scores, expected)


def _check_recall_relevance(pair: ModelPair) -> float:
    """Compare the relevance that the `recall` probe ranks by. Its metrics ignore it if all sentences are selected."""
    item = _generate_item(pair.backbone)
    head_sets = [(_profile_reference_heads(pair.name).heads, cue) for cue in CUES]

    def compute_relevance(backbone: Backbone) -> torch.Tensor:
        rows = compute_relevance_by_set(Document(backbone, item.context), item.question, head_sets)
        return torch.tensor(np.stack(list(rows)))

    relevance = compute_relevance(pair.backbone)
    return compute_relative_error(relevance, compute_relevance(get_reference_backbone(pair.name)))


def _generate_item(backbone: Backbone, seed: int = 0) -> Item:
    item = tasks.generate("twohop", 0, seed=seed, length=300, depth=0.5, count_tokens=backbone.tokens.count)
    return replace(item, max_new_tokens=3)


@cache
def _profile_reference_heads(model_name: str) -> HeadSet:
    reference = get_reference_backbone(model_name)
    return profile_heads(reference, lambda seed: [_generate_item(reference, seed + index) for index in range(2)])


def _save_random_encoder(model_class: Any, model_directory: Path) -> str:
    """Save a random BERT of `model_class` to `model_directory` unless it has one, so that nothing is downloaded."""
    if not (model_directory / "config.json").exists():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
        model_class(BertConfig(vocab_size=2000, num_labels=1, **sizes)).save_pretrained(model_directory)
        tokenizer = build_task_tokenizer()
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
        tokenizer.save_pretrained(model_directory)
    return str(model_directory)


def _build_checked_measures(name: str, scratch_directory: Path) -> list[Measure]:
    entry = {"name": name} | _OPTIONS.get(name, {})
    if name in _EMBEDDING_METHODS:
        entry["embedder"] = _save_random_encoder(BertModel, scratch_directory / name)
    if name == "rerank":
        entry["reranker"] = _save_random_encoder(BertForSequenceClassification, scratch_directory / name)
    if name in METHODS:
        return build_measures([entry], recipe=_ALL_SENTENCES if name in _MATCHED_CONTROLS else None)
    return build_measures(probes=[entry])


def _run_measure(
    name: str, model_name: str, backbone: Backbone, scratch_directory: Path, force_eager: bool
) -> list[Record]:
    measures = _build_checked_measures(name, scratch_directory)
    backbone.head_set = _profile_reference_heads(model_name)
    item = _generate_item(backbone)
    document = Document(backbone, item.context)
    with backbone.hooks(fwd_hooks=[_PATTERN_HOOK] if force_eager else []):
        records = measure_items(document, [item], measures)
    for record in records:
        if record.failed:
            raise InputError(str(record.error))
    return records


@cache
def _run_reference_measure(name: str, model_name: str, scratch_directory: Path) -> list[Record]:
    reference = get_reference_backbone(model_name)
    return _run_measure(name, model_name, reference, scratch_directory, force_eager=name not in _FUSED_ONLY_PROBES)


def _get_answer_logprobs(records: list[Record]) -> np.ndarray:
    return np.array([record.metrics["answer_logprob"] for record in records])


def _collect_nonzero_tensors(records: list[Record]) -> dict[tuple[str, str], torch.Tensor]:
    """Return the flattened arrays of `records` by label and name. A record without arrays gives its metrics."""
    return {
        (record.method, name): torch.tensor(np.ravel(values), dtype=torch.float64)
        for record in records
        for name, values in (record.arrays or record.metrics).items()
        if values is not None and np.any(values)
    }
