"""Greedy answers by llama.cpp, whose sequences share one copy of the document's keys and values."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from experiments.bench.peers.gguf_export import write_gguf
from recontext.errors import InputError


class _BatchToken(NamedTuple):
    token_id: int
    position: int
    sequence: int
    needs_logits: bool


class Answers(NamedTuple):
    """The replies to a batch of suffixes."""

    token_ids: list[list[int]]
    first_logits: np.ndarray
    """The logits of each reply's first token, [reply, vocabulary]."""


class LlamaCppPeer:
    """A llama.cpp context. Sequence 0 holds the document, and each suffix gets another sequence that shares it.

    Args:
        library: The module `llama_cpp`.
        context: The native context.
        batch: A native batch that holds as many tokens as `context`.
        vocabulary_size: The number of logits for each token.
    """

    def __init__(self, library: Any, context: Any, batch: Any, vocabulary_size: int) -> None:
        self._library = library
        self._context = context
        self._batch = batch
        self._vocabulary_size = vocabulary_size
        self._memory = library.llama_get_memory(context)
        self._prefix_length = 0

    def prefill(self, token_ids: Sequence[int]) -> None:
        """Compute the keys and values of the document's `token_ids`."""
        self._prefix_length = len(token_ids)
        self._decode(
            [_BatchToken(token, index, 0, index == len(token_ids) - 1) for index, token in enumerate(token_ids)]
        )

    def generate_answers(self, suffixes: Sequence[Sequence[int]], token_count: int) -> Answers:
        """Decode `token_count` tokens after each of `suffixes` in lockstep, and then remove them from the cache."""
        sequences = range(1, len(suffixes) + 1)
        prompt_tokens = []
        for sequence, suffix in zip(sequences, suffixes, strict=True):
            self._library.llama_memory_seq_cp(self._memory, 0, sequence, -1, -1)
            for depth, token_id in enumerate(suffix):
                prompt_tokens.append(
                    _BatchToken(token_id, self._prefix_length + depth, sequence, depth == len(suffix) - 1)
                )
        first_logits = self._decode(prompt_tokens)

        steps = [first_logits.argmax(-1).tolist()]
        for step in range(token_count - 1):
            positions = [self._prefix_length + len(suffix) + step for suffix in suffixes]
            tokens = [_BatchToken(*fields, True) for fields in zip(steps[-1], positions, sequences, strict=True)]
            steps.append(self._decode(tokens).argmax(-1).tolist())
        for sequence in sequences:
            self._library.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        return Answers(np.transpose(steps).tolist(), first_logits)

    def _decode(self, tokens: Sequence[_BatchToken]) -> np.ndarray:
        """Run `tokens` as one batch, and return the logits [token, vocabulary] of those that need them."""
        batch = self._batch
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index], batch.seq_id[index][0], batch.logits[index] = token
            batch.n_seq_id[index] = 1
        if status := self._library.llama_decode(self._context, batch):
            raise InputError(f"llama_decode returned {status} for {len(tokens)} tokens. Lower --tokens or --questions.")
        shape = sum(token.needs_logits for token in tokens), self._vocabulary_size
        return np.ctypeslib.as_array(self._library.llama_get_logits(self._context), shape).copy()


@contextmanager
def open_llama_cpp(model: Any, token_capacity: int, sequence_count: int) -> Iterator[LlamaCppPeer]:
    """Load the Hugging Face `model` into llama.cpp on the CPU, with flash attention and torch's number of threads."""
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    llama_cpp.llama_backend_init()
    with ExitStack() as cleanup:
        path = Path(cleanup.enter_context(tempfile.TemporaryDirectory())) / "model.gguf"
        write_gguf(model, path)
        model_parameters = llama_cpp.llama_model_default_params()
        model_parameters.n_gpu_layers = 0
        native_model = llama_cpp.llama_model_load_from_file(bytes(path), model_parameters)
        if not native_model:
            raise InputError(
                f"llama.cpp cannot load the exported {model.config.model_type} model. Use another --model."
            )
        cleanup.callback(llama_cpp.llama_model_free, native_model)

        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = token_capacity
        parameters.n_seq_max, parameters.kv_unified = sequence_count + 1, True
        parameters.n_threads = parameters.n_threads_batch = torch.get_num_threads()
        parameters.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
        context = llama_cpp.llama_init_from_model(native_model, parameters)
        if not context:
            raise InputError(f"llama.cpp has no context for {sequence_count} sequences. Lower --questions or --tokens.")
        cleanup.callback(llama_cpp.llama_free, context)
        batch = llama_cpp.llama_batch_init(token_capacity, 0, 1)
        cleanup.callback(llama_cpp.llama_batch_free, batch)
        yield LlamaCppPeer(llama_cpp, context, batch, model.config.vocab_size)
