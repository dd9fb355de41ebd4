"""The cases of one repeat: each runs on the engine and on a peer, whose outputs must agree."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from experiments.bench.peers.floors import Floors
from experiments.bench.peers.llama_cpp_peer import open_llama_cpp
from experiments.bench.peers.nnsight_peer import NNsightPeer
from experiments.bench.timing import time_call
from experiments.bench.workload import Workload
from probes.sweeps import Asked, patch_layers
from recontext.document import Document
from recontext.engine import GenerationState
from recontext.engine.relative_error import compute_relative_error
from recontext.errors import InputError

PREFILL = "prefill"
_STEERING_STRENGTHS = (-4.0, -1.0, 1.0, 4.0)
_STEERED_LAYER_COUNT = 4
_SOURCE_QUESTION = "Who is mentioned first?"
_TOLERANCES = {torch.float32: 0.02, torch.float16: 0.05, torch.bfloat16: 0.2}
"""The largest relative error between a peer's outputs and the engine's, by the engine's dtype."""


class CaseTiming(NamedTuple):
    """The seconds of one case in one repeat, and how the two outputs compare."""

    name: str
    seconds: float
    peer_seconds: float
    floor_seconds: float
    error: float | None = None
    """The relative error of the peer's logits or effects."""
    equal_answers: float | None = None
    """The fraction of the answers whose tokens are all equal."""


def _time_result[T](function: Callable[[], T]) -> tuple[float, T]:
    results = []
    return time_call(lambda: results.append(function())), results[0]


@dataclass(frozen=True)
class PeerCases:
    """The prefilled document of one repeat, on which each peer is compared with the engine."""

    workload: Workload
    document: Document
    prefill_seconds: float
    floors: Floors

    @classmethod
    def from_workload(cls, workload: Workload, floors: Floors) -> "PeerCases":
        """Prefill the document of `workload`, and time that."""
        document = workload.build_document()
        return cls(workload, document, time_call(document.prefill), floors)

    def time_llama_cpp(self) -> Iterator[CaseTiming]:
        """Time the prefill and the answers. Decoding is the time of the answers minus that of their first tokens."""
        document, step_count = self.document, self.workload.new_tokens
        length = len(document.ids)
        all_suffixes = [document.build_suffix(item.question).ids for item in self.workload.items]
        capacity = length + sum(len(suffix) + step_count for suffix in all_suffixes)
        with open_llama_cpp(document.model.model, capacity, len(all_suffixes)) as peer:
            yield self._time_prefill(peer.prefill)
            for count in sorted({1, len(all_suffixes)}):
                suffixes = all_suffixes[:count]
                first_seconds, logits = _time_result(partial(self._compute_first_logits, suffixes))
                peer_first_seconds = time_call(partial(peer.generate_answers, suffixes, 1))
                seconds, token_ids = _time_result(partial(self._generate_answers, suffixes, step_count + 1))
                peer_seconds, answers = _time_result(partial(peer.generate_answers, suffixes, step_count + 1))

                name = "one answer" if count == 1 else f"{count} answers"
                error = self._check_agreement(name, torch.from_numpy(answers.first_logits), logits)
                equal_answers = sum(map(list.__eq__, token_ids, answers.token_ids)) / count
                floor_seconds = step_count * self.floors.estimate_pass(length, count, count)
                decoding_seconds = seconds - first_seconds, peer_seconds - peer_first_seconds
                yield CaseTiming(f"decoding {name}", *decoding_seconds, floor_seconds, error, equal_answers)

    def time_nnsight(self) -> Iterator[CaseTiming]:
        """Time the prefill, a sweep of steering vectors over layers and strengths, and one of patches over layers."""
        document, item = self.document, self.workload.items[0]
        length = len(document.ids)
        suffix, answer = document.build_suffix(item.question).ids, document.prompt.answer_ids(item.answers[0])
        baseline = document.compute_logprobs([suffix], [answer])
        peer = NNsightPeer(self.workload.backbone)
        yield self._time_prefill(peer.prefill)

        cells = self._build_steering_cells()
        seconds, logprobs = _time_result(partial(self._sweep_steering, suffix, answer, cells))
        peer_seconds, peer_logprobs = _time_result(partial(peer.sweep_steering, suffix, answer, cells))
        name, token_count = f"steering sweep of {len(cells)}", len(suffix) + len(answer) - 1
        floor_seconds = self.floors.estimate_pass(length, len(cells) * token_count, len(cells) * len(answer))
        error = self._check_agreement(name, peer_logprobs - baseline, logprobs - baseline)
        yield CaseTiming(name, seconds, peer_seconds, floor_seconds, error)

        prompts = Asked(document, item.question), Asked(document, _SOURCE_QUESTION)
        source_suffix = document.build_suffix(_SOURCE_QUESTION).ids
        seconds, sweep = _time_result(partial(patch_layers, *prompts, item.answers[0], last=1))
        peer_seconds, peer_logprobs = _time_result(partial(peer.sweep_patching, suffix, source_suffix, answer))
        name, output_count = f"patching sweep of {len(sweep.effects)}", len(sweep.effects) * len(answer)
        floor_seconds = self.floors.estimate_pass(length, token_count + len(source_suffix) + output_count, output_count)
        error = self._check_agreement(name, peer_logprobs - baseline, torch.tensor(sweep.effects))
        yield CaseTiming(name, seconds, peer_seconds, floor_seconds, error)

    def _time_prefill(self, prefill: Callable[[Sequence[int]], None]) -> CaseTiming:
        ids = list(self.document.ids)
        return CaseTiming(
            PREFILL, self.prefill_seconds, time_call(partial(prefill, ids)), self.floors.estimate_prefill(len(ids))
        )

    def _compute_first_logits(self, suffixes: Sequence[list[int]]) -> Tensor:
        observations = self.document.observe_suffixes(suffixes)
        return self.document.model.unembed(torch.cat([observation.states for observation in observations])).detach()

    def _generate_answers(self, suffixes: Sequence[list[int]], token_count: int) -> list[list[int]]:
        replies = [GenerationState(self.document.model.tokens, token_count) for _ in suffixes]
        self.document.generate_replies(suffixes, replies)
        return [reply.ids for reply in replies]

    def _build_steering_cells(self) -> list[tuple[int, Tensor]]:
        """Return the layer and the vector of each cell: a seeded direction at several strengths and depths."""
        model = self.document.model
        direction = torch.randn(model.cfg.d_model, generator=torch.Generator().manual_seed(0)).to(model.model.dtype)
        layers = sorted({index * model.cfg.n_layers // _STEERED_LAYER_COUNT for index in range(_STEERED_LAYER_COUNT)})
        return [(layer, strength * direction) for layer in layers for strength in _STEERING_STRENGTHS]

    def _sweep_steering(self, suffix: list[int], answer: list[int], cells: Sequence[tuple[int, Tensor]]) -> Tensor:
        def add_vectors(residual: Tensor, hook: Any) -> Tensor:
            vectors = torch.stack([vector * (layer == hook.layer()) for layer, vector in cells])
            return residual + vectors[hook.ctx["sequence"]]

        hooks = [(f"blocks.{layer}.hook_resid_post", add_vectors) for layer in {layer for layer, _ in cells}]
        with self.document.model.hooks(fwd_hooks=hooks, batched=True):
            return self.document.compute_logprobs([suffix] * len(cells), [answer] * len(cells))

    def _check_agreement(self, name: str, peer_output: Tensor, output: Tensor) -> float:
        """Return the relative error of `peer_output`, or raise InputError if the two computed different things."""
        error, tolerance = compute_relative_error(peer_output, output), _TOLERANCES[self.document.model.model.dtype]
        if not error <= tolerance:
            raise InputError(
                f"In the case {name!r}, the peer's output has a relative error of {error:.3g}, over {tolerance}, so "
                "the times are not comparable. Use --dtype float32, or another --model."
            )
        return error
