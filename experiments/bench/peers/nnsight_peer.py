"""Steering and patching by nnsight, with one trace for each cell over a Hugging Face cache that is reused."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from experiments.bench import hf_baseline
from recontext.backbone import Backbone


def _add_vector(vector: Tensor, residual: Tensor) -> None:
    residual += vector


def _overwrite_residual(values: Tensor, residual: Tensor) -> None:
    residual[:] = values


class NNsightPeer:
    """A copy of the model of `backbone` under nnsight, which modifies the modules that it wraps."""

    def __init__(self, backbone: Backbone) -> None:
        import nnsight

        self._save = nnsight.save
        self._hf_model = copy.deepcopy(backbone.model)
        self._model = nnsight.NNsight(self._hf_model)
        names = {module: name for name, module in backbone.model.named_modules()}
        blocks_path = names[backbone.parts.blocks[0].block].split(".")[:-1]
        self._blocks: Any = reduce(getattr, blocks_path, self._model)
        self._layers = range(backbone.cfg.n_layers)
        self._cache: Any = None

    def prefill(self, token_ids: Sequence[int]) -> None:
        """Compute the keys and values of the document's `token_ids`."""
        self._cache = hf_baseline.prefill_cache(self._hf_model, token_ids)

    def sweep_steering(self, suffix: list[int], answer: list[int], cells: Sequence[tuple[int, Tensor]]) -> Tensor:
        """Return [cell]: the mean log-probability of `answer`, with each cell's vector added to its layer's output."""
        token_ids = suffix + answer[:-1]
        logprobs = [self._trace_edit(token_ids, answer, layer, partial(_add_vector, vector)) for layer, vector in cells]
        return torch.stack(logprobs)

    def sweep_patching(self, suffix: list[int], source_suffix: list[int], answer: list[int]) -> Tensor:
        """Return [layer]: the mean log-probability of `answer`, with each layer's output from `source_suffix`.

        The last prompt token and the answer's tokens are patched. The tokens before them are cached, and run once.
        """
        with self._restore_cache(), self._model.trace(**self._build_inputs(source_suffix + answer[:-1], 1)):
            sources = self._save([])
            for layer in self._layers:
                sources.append(self._blocks[layer].output[:, -len(answer) :])
        with self._restore_cache():
            self._hf_model(**self._build_inputs(suffix[:-1], 1))
            logprobs = [
                self._trace_edit(suffix[-1:] + answer[:-1], answer, layer, partial(_overwrite_residual, sources[layer]))
                for layer in self._layers
            ]
        return torch.stack(logprobs)

    def _trace_edit(
        self, token_ids: list[int], answer: list[int], layer: int, edit: Callable[[Tensor], None]
    ) -> Tensor:
        with self._restore_cache(), self._model.trace(**self._build_inputs(token_ids, len(answer))):
            edit(self._blocks[layer].output)
            logits = self._save(self._model.output.logits)
        return logits[0].float().log_softmax(-1)[range(len(answer)), answer].mean()

    def _build_inputs(self, token_ids: list[int], logit_count: int) -> dict[str, Any]:
        input_ids = torch.tensor([token_ids])
        return {
            "input_ids": input_ids,
            "past_key_values": self._cache,
            "use_cache": True,
            "logits_to_keep": logit_count,
        }

    @contextmanager
    def _restore_cache(self) -> Iterator[None]:
        """Disable gradients, and on exit crop the cache to its current length."""
        length = self._cache.get_seq_length()
        with torch.no_grad():
            yield
        self._cache.crop(length - self._cache.get_seq_length())
