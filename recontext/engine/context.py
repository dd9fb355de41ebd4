"""`Context`, the entry point of the engine: a prefilled prefix, over which batches of suffixes are computed."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor

from recontext.engine.attention.readout import Readout
from recontext.engine.cache.annotated_tokens import annotate_sequence
from recontext.engine.cache.distance_compression import DistanceCompression
from recontext.engine.cache.prefix_tree import PrefixTree, TokenIds, group_suffixes
from recontext.engine.forward.cursor import DecodingCursor
from recontext.engine.forward.decoding import append_forced_answer, compute_mean_logprobs
from recontext.engine.forward.forward_pass import PassConfig, has_score_points
from recontext.engine.forward.generation import GenerationRequest, generate_batch
from recontext.engine.forward.generation_state import GenerationState
from recontext.engine.forward.suffix_pass import Observation, compute_suffixes
from recontext.engine.hardware.batch_limits import MAX_RECURRENT_SEQUENCES
from recontext.engine.hardware.devices import has_flash
from recontext.engine.model.architectures import get_longrope_threshold
from recontext.engine.prefix_state import PrefixState
from recontext.errors import InputError


class Context(PrefixState):
    """Computes batches of suffixes, which are lists of token ids that follow the prefix.

    Every call raises `InputError` for a suffix that is empty or exceeds the window. See `PrefixState` for the
    parameters.
    """

    def create_empty_context(self) -> "Context":
        """Create a context with no prefix, in the current round and sequence. Its suffixes are whole prompts."""
        self.reject_span_edits("A prompt without the document, such as the reread of focused,")
        context = Context(self.model, [])
        context._round, context._sequence = self._round, self._sequence
        return context

    def observe_suffixes(
        self,
        suffixes: Sequence[TokenIds],
        output_counts: int | Sequence[int] = 1,
        hook_names: Collection[str] = (),
        readouts: Sequence[Readout] | None = None,
    ) -> list[Observation]:
        """Compute the logits and activations at the last tokens of each suffix.

        Args:
            suffixes: The token ids after the prefix.
            output_counts: The number of last tokens to return outputs for, in all suffixes or in each.
            hook_names: The hook points whose activations to return.
            readouts: The attention to read, for each suffix.

        Returns:
            An `Observation` for each suffix.
        """
        suffixes = self._mark_sequences(suffixes)
        self._count_flops(map(len, suffixes))
        counts = [output_counts] * len(suffixes) if isinstance(output_counts, int) else output_counts
        hook_names = self.model.resolve_hook_names(hook_names) if hook_names else []
        observations: dict[int, Observation] = {}
        for config, indices in self._plan_batches(suffixes, one_per_batch=has_score_points(hook_names)):
            batch_readouts = _select_entries(readouts, indices) if readouts else []
            batch_suffixes, batch_counts = _select_entries(suffixes, indices), _select_entries(counts, indices)
            batch = self.suffix_runner.run(config, batch_suffixes, batch_counts, "answer", batch_readouts, hook_names)
            observations.update(zip(indices, batch.observations, strict=True))
        return [observations[index] for index in range(len(suffixes))]

    def read_attention(
        self,
        suffixes: Sequence[TokenIds],
        readouts: Sequence[Readout],
        keep_cache: bool = False,
        compression: float = 1,
    ) -> list[Tensor]:
        """Compute the attention of each suffix, skipping the layers after the deepest head.

        Args:
            suffixes: The token ids after the prefix.
            readouts: The attention to read, for each suffix.
            keep_cache: Inside `share_kv_cache`, compute all layers, so that later calls can reuse the tokens.
            compression: The divisor of the prefix's distances beyond 256 tokens. Unless 1, no token is reused or kept.

        Returns:
            The result of each readout, on the CPU.
        """
        suffixes = self._mark_sequences(suffixes)
        for suffix, readout in zip(suffixes, readouts, strict=True):
            self._count_flops([len(suffix)], readout.last_layer)
        attention: dict[int, Tensor] = {}
        distance_compression = self._build_compression(compression)
        for batch_config, indices in self._plan_batches(suffixes):
            config = replace(batch_config, compression=distance_compression)
            batch_suffixes, batch_readouts = _select_entries(suffixes, indices), _select_entries(readouts, indices)
            needs_all_layers = keep_cache and self.suffix_runner.is_sharing and distance_compression is None
            last_layer = None if needs_all_layers else max(readout.last_layer for readout in batch_readouts)
            counts = [0] * len(indices)
            batch = self.suffix_runner.run(config, batch_suffixes, counts, "readout", batch_readouts, (), last_layer)
            for index, observation in zip(indices, batch.observations, strict=True):
                assert observation.attention is not None
                attention[index] = observation.attention.cpu()
        return [attention[index] for index in range(len(suffixes))]

    def compute_logprobs(self, suffixes: Sequence[TokenIds], answers: Sequence[TokenIds]) -> Tensor:
        """Compute float32 [suffix]: the mean log-probability of the tokens of each of `answers` after its suffix."""
        forced_suffixes = [append_forced_answer(*pair) for pair in zip(suffixes, answers, strict=True)]
        observations = self.observe_suffixes(forced_suffixes, [len(answer) for answer in answers])
        return compute_mean_logprobs(self.model, observations, answers)

    def generate_replies(
        self,
        suffixes: Sequence[TokenIds],
        replies: Sequence[GenerationState],
        gold: Sequence[Sequence[TokenIds]] | None = None,
        rounds: Sequence[int] | None = None,
    ) -> None:
        """Decode a reply after each suffix, in place.

        Args:
            suffixes: The token ids after the prefix.
            replies: The state that receives each suffix's reply.
            gold: The token ids of each suffix's gold answers. A reply's `logprob` is set to that of the best one.
            rounds: Each suffix's number of completed replay rounds, for hooks. By default, the current round.
        """
        suffixes, gold = self._mark_sequences(suffixes), gold or [[] for _ in suffixes]
        requests = [GenerationRequest(*fields) for fields in zip(suffixes, replies, gold, strict=True)]
        for suffix, reply, answers in requests:
            self.check_context_length(len(suffix), answer_tokens=max([reply.token_budget, *map(len, answers)]))
        if not requests:
            return
        # Only hooks can distinguish rounds, and each pass has one round number.
        round_numbers = rounds if rounds and self.model.get_hooked_points() else [self._round] * len(requests)
        for round_number in dict.fromkeys(round_numbers):
            indices = [index for index, number in enumerate(round_numbers) if number == round_number]
            generate = self._generate_singly if self.model.needs_single_sequence() else self._generate_in_batches
            with self.use_round(round_number):
                generate(_select_entries(requests, indices))
        self._count_flops(len(suffix) + len(reply.ids) for suffix, reply, _ in requests)

    def create_cursor(self, suffix: TokenIds, readout: Readout) -> tuple[DecodingCursor, Tensor]:
        """Compute `suffix`, and return a cursor at its end and the result of `readout`, on the device."""
        self.check_context_length(len(suffix))
        config = self.build_pass_config()
        batch = compute_suffixes(config, PrefixTree(), self._mark_sequences([suffix]), [1], "readout", [readout])
        (observation,), (nodes,) = batch.observations, batch.nodes
        assert observation.attention is not None
        cache, _ = batch.tree.cache.select_paths([nodes.path])
        return DecodingCursor(config, cache, observation.states, nodes.sequence), observation.attention

    def _count_flops(self, token_counts: Iterable[int], last_layer: int | None = None) -> None:
        estimate_flops = self.model.dimensions.estimate_suffix_flops
        self.model.requested_flops += sum(estimate_flops(len(self.ids), count, last_layer) for count in token_counts)

    def _mark_sequences(self, suffixes: Sequence[TokenIds]) -> Sequence[TokenIds]:
        if not self.separates_sequences:
            return suffixes
        return [annotate_sequence(suffix, self.resolve_sequence(index)) for index, suffix in enumerate(suffixes)]

    def _plan_batches(
        self,
        suffixes: Sequence[TokenIds],
        extra_token_counts: Sequence[int] = (),
        branch_counts: Sequence[int] = (),
        one_per_batch: bool = False,
    ) -> Iterator[tuple[PassConfig, list[int]]]:
        """Validate `suffixes`, and yield the config and the suffix indices of each pass. See `group_suffixes`."""
        if not suffixes:
            return
        if not all(suffixes):
            raise InputError("A suffix needs at least one token, got an empty one.")
        max_length = max(map(len, suffixes))
        self.check_context_length(max_length)
        config = self.build_pass_config()
        # LongRoPE selects its factors once per pass, so whole prompts on both sides of its threshold cannot share one.
        threshold = None if self.ids else get_longrope_threshold(self.model.model.config)
        if one_per_batch or self.model.needs_single_sequence() or (threshold and max_length > threshold):
            yield from ((config, [index]) for index in range(len(suffixes)))
            return
        extra_token_counts = extra_token_counts or [0] * len(suffixes)
        branch_counts = branch_counts or [1] * len(suffixes)
        token_limit, pads_copies = self.batch_token_limit, has_flash(self.model.device)
        suffix_limit = MAX_RECURRENT_SEQUENCES if self.model.is_hybrid else len(suffixes)
        for indices in group_suffixes(
            suffixes, extra_token_counts, branch_counts, token_limit, suffix_limit, pads_copies
        ):
            yield config, indices

    def _build_compression(self, factor: float) -> DistanceCompression | None:
        if factor == 1:
            return None
        self.check_rotation_support()
        if any(edit.shift is not None for edit in self._span_edits):
            raise InputError(
                f"readout_compression={factor} and move_span both set the positions of keys. Use only one of them."
            )
        return DistanceCompression(self.get_rotary_layouts(), len(self.ids), factor)

    def _generate_singly(self, requests: Sequence[GenerationRequest]) -> None:
        """Generate one sequence per pass. Gold answers cannot branch from the prompt then, so each needs a pass too."""
        for suffix, reply, answers in requests:
            if answers:
                reply.logprob = float(self.compute_logprobs([suffix] * len(answers), answers).detach().max().cpu())
            if not reply.done:
                config = replace(self.build_pass_config(), records_gradients=False)
                generate_batch(self.suffix_runner, config, [GenerationRequest(suffix, reply, [])])

    def _generate_in_batches(self, requests: Sequence[GenerationRequest]) -> None:
        suffixes = [request.suffix for request in requests]
        extra_token_counts = [reply.token_budget + sum(map(len, answers)) for _, reply, answers in requests]
        branch_counts = [1 + len(request.gold_answers) for request in requests]
        for config, indices in self._plan_batches(suffixes, extra_token_counts, branch_counts):
            generate_batch(self.suffix_runner, config, _select_entries(requests, indices))


def _select_entries[T](values: Sequence[T], indices: Sequence[int]) -> list[T]:
    return [values[index] for index in indices]
