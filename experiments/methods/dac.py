"""DAC: compresses the context independently of the question, by each token's received attention and surprisal."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from experiments.methods.cost import charge_to_document, prefill_shared_variant
from experiments.methods.method import Method
from experiments.methods.outcome import ScoredReply, generate_and_score
from recontext.document import Document
from recontext.engine import Context, HookedModel, Readout, compute_token_logprobs
from recontext.errors import InputError
from recontext.text.item import Item

_ATTENTION_WEIGHT = 0.8
_CHUNKS_PER_BATCH = 16
_TOKENS_PER_STAGE = 100
_MAX_STAGES = 15


def _normalise_min_max(values: Tensor) -> Tensor:
    return (values - values.min()) / (values.max() - values.min()).clamp(min=1e-12)


def compute_token_importance(model: HookedModel, chunks: Sequence[list[int]]) -> list[Tensor]:
    """Compute DAC's score z for each chunk's tokens but the first, which has no surprisal and is always retained."""
    readouts = [Readout(model.all_heads, [dict.fromkeys(range(-len(ids), 0), 1.0)], mean=True) for ids in chunks]
    observations = Context(model, []).observe_suffixes(chunks, [len(ids) for ids in chunks], readouts=readouts)
    scores = []
    for ids, observation in zip(chunks, observations, strict=True):
        assert observation.attention is not None
        surprisal = -compute_token_logprobs(model, observation.states[:-1], ids[1:])
        received_attention = observation.attention[0, 1:].to(surprisal.device)
        attention_term = _ATTENTION_WEIGHT * _normalise_min_max(received_attention)
        surprisal_term = (1 - _ATTENTION_WEIGHT) * _normalise_min_max(surprisal)
        scores.append(attention_term + surprisal_term)
    return list(torch.cat(scores).cpu().split([len(ids) - 1 for ids in chunks]))


@dataclass(frozen=True, kw_only=True)
class DAC(Method):
    """Answers from a compressed document, whose chunks lose their least important tokens in stages."""

    name: str = "dac"
    shares_prefill = False

    keep: float = 0.5
    """The fraction of tokens to retain."""
    chunk_tokens: int = 1024

    def check_options(self) -> None:
        """Raise InputError if `keep` or `chunk_tokens` is out of range."""
        if not 0 < self.keep <= 1:
            raise InputError(f"keep must be above 0 and at most 1, got {self.keep}.")
        if not self.chunk_tokens > 1:
            raise InputError(f"chunk_tokens must be above 1, got {self.chunk_tokens}.")

    def answer(self, document: Document, item: Item, reply: ScoredReply) -> None:
        """Fill `reply` from the compressed prefix, which is computed once per document."""
        cache_key = ("dac", self.keep, self.chunk_tokens)
        with charge_to_document(document, cache_key):
            prefix_ids = document.memoize_for_document(cache_key, lambda: self._compress_prefix(document))
        compressed_context = prefill_shared_variant(document, prefix_ids)
        generate_and_score(compressed_context, [document.prompt.build_suffix(item.question).ids], [reply])

    def compress_chunks(self, model: HookedModel, chunks: Sequence[list[int]]) -> list[int]:
        """Return the retained token ids of `chunks`, concatenated. Each stage processes the chunks as one batch."""
        retained = list(chunks)
        stage_lengths = [self._compute_stage_lengths(len(ids)) for ids in chunks]
        for stage in range(max(map(len, stage_lengths))):
            active_indices = [index for index, lengths in enumerate(stage_lengths) if stage < len(lengths)]
            importances = compute_token_importance(model, [retained[index] for index in active_indices])
            for index, importance in zip(active_indices, importances, strict=True):
                first_id, *scored_ids = retained[index]
                top_positions = importance.topk(stage_lengths[index][stage] - 1).indices.sort().values.tolist()
                retained[index] = [first_id, *(scored_ids[position] for position in top_positions)]
        return list(itertools.chain.from_iterable(retained))

    def _compute_stage_lengths(self, length: int) -> list[int]:
        """Compute the length of a chunk of `length` tokens after each stage that deletes any."""
        stage_count = min(max(1, length // _TOKENS_PER_STAGE), _MAX_STAGES)
        lengths = {max(1, round(length * self.keep ** (stage / stage_count))) for stage in range(1, stage_count + 1)}
        return sorted(lengths - {length}, reverse=True)

    def _compress_prefix(self, document: Document) -> list[int]:
        """Compress the document's tokens, and retain the template and instruction around them."""
        ids = document.ids
        positions = document.prompt.document_tokens
        chunks = [
            ids[start : min(start + self.chunk_tokens, positions.stop)] for start in positions[:: self.chunk_tokens]
        ]
        retained_ids = []
        for batch in itertools.batched(chunks, _CHUNKS_PER_BATCH):
            retained_ids += self.compress_chunks(document.model, batch)
        return ids[: positions.start] + retained_ids + ids[positions.stop :]
