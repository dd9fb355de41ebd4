"""`HookedModel`: TransformerLens hook points and one unembedding around a Hugging Face model."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from recontext.engine.hardware import upcast_matmul
from recontext.engine.hardware.devices import require_memory
from recontext.engine.model.adapters import reject_activated_lora, unwrap_model
from recontext.engine.model.architectures import make_unsupported_model_error, validate_architecture
from recontext.engine.model.dimensions import ModelDimensions
from recontext.engine.model.fingerprint import Identity
from recontext.engine.model.fingerprint_format1 import compare_format1_identity, is_format1, matches_earlier_fingerprint
from recontext.engine.model.hook_digest import digest_hook_point, digest_hooks
from recontext.engine.model.hook_manager import HookManager
from recontext.engine.model.hook_points import SCORE_POINTS, HookedBlock, HookedNorm, SizedHookPoint
from recontext.engine.model.identity_tracker import IdentityTracker
from recontext.engine.model.lens_config import LensConfig
from recontext.engine.model.projections import get_parameter_tensor
from recontext.engine.model.score_bias import ScoreBias
from recontext.engine.model.spec import Head, ModelSpec
from recontext.engine.model.state_snapshot import ModelStateSnapshot
from recontext.engine.model.submodules import find_submodules
from recontext.errors import InputError
from recontext.immutable import FrozenList
from recontext.text.tokenization import PromptTokenizer


class HookedModel(HookManager):
    """A Hugging Face model under TransformerLens's names. `model` is that model, which is never modified."""

    def __init__(self, model: Any, tokenizer: Any, spec: ModelSpec | None = None) -> None:
        super().__init__()
        model = unwrap_model(model)
        spec = spec or ModelSpec(model.name_or_path or model.config.model_type)
        validate_architecture(model.config, spec.model)
        reject_activated_lora(model)
        try:
            self.parts = find_submodules(model)
        except LookupError as error:
            raise make_unsupported_model_error(spec.model, model.config, str(error)) from error
        self.dimensions = ModelDimensions.from_model(model)
        self.attention_layers = FrozenList(layer for layer, block in enumerate(self.parts.blocks) if block.heads)
        """The layers that have heads. The other layers of a hybrid are recurrent."""
        self._add_hook_points(model, spec.model)
        self.model = model  # Assigned after `setup`, which would write a name into each of its modules.
        self.eval()
        self.adapter = SimpleNamespace(apply_output_logits_transform=self._scale_and_cap_logits)
        """TransformerLens's logit lens reads the transform that follows the unembedding from here."""
        self.tokenizer = tokenizer
        eos_token_id = model.generation_config.eos_token_id
        self.tokens = PromptTokenizer(tokenizer, spec.model, spec.thinking, eos_token_id, spec.revision)
        self.spec = replace(spec, thinking=self.tokens.thinking)
        self.token_layer_count = 0
        """Tokens times layers computed so far: a measure of work that does not depend on the machine."""
        self.requested_flops = 0.0
        """The estimated FLOPs of all calls so far, if none shared tokens with another or read a stored prefill."""
        self._identity_tracker = IdentityTracker(model)
        self._score_biases: tuple[ScoreBias, ...] = ()

    def _add_hook_points(self, model: Any, model_name: str) -> None:
        parts = self.parts
        d_model = model.config.get_text_config().hidden_size
        final_norm = HookedNorm(parts.final_norm, parts.architecture, d_model)
        self.cfg = LensConfig.from_model(model, parts, model_name, final_norm.centres)
        self.hook_embed = SizedHookPoint(d_model)
        if parts.position_embedding is not None:
            self.hook_pos_embed = SizedHookPoint(d_model)
        self.layers = [HookedBlock(block_parts, parts, self.cfg) for block_parts in parts.blocks]
        self.blocks = nn.ModuleList(self.layers)
        self.ln_final = final_norm
        block_modules = (module for block in parts.blocks for module in block.block.modules())
        self.block_norms = [module for module in block_modules if type(module) is type(parts.final_norm)]
        self.setup()

    # Layers and heads

    @property
    def device(self) -> torch.device:
        """The device on which the first layer computes."""
        return self.layers[0].device

    @property
    def all_heads(self) -> list[Head]:
        """Every (layer, head) pair, in order."""
        return [(layer, head) for layer in self.attention_layers for head in range(self.cfg.n_heads)]

    @property
    def all_head_labels(self) -> list[str]:
        """TransformerLens's labels for `all_heads`, such as "L0H1"."""
        return [f"L{layer}H{head}" for layer, head in self.all_heads]

    @property
    def is_hybrid(self) -> bool:
        """Whether any layer is recurrent."""
        return len(self.attention_layers) < self.cfg.n_layers

    @property
    def cache_bytes_per_token(self) -> int:
        """The size of one token's keys and values in all layers."""
        return self.dimensions.cache_values_per_token * self.model.dtype.itemsize

    def reshape_by_layer(self, values: np.ndarray) -> np.ndarray:
        """Reshape `values` [head, ...], ordered as `all_heads`, to [layer, head, ...]. Recurrent layers get zeros."""
        table = np.zeros((self.cfg.n_layers, self.cfg.n_heads, *values.shape[1:]), values.dtype)
        table[self.attention_layers] = values.reshape(-1, *table.shape[1:])
        return table

    def require_heads_in(self, layers: Collection[int]) -> None:
        """Raise InputError if any of `layers` is recurrent."""
        if recurrent_layers := set(layers) - set(self.attention_layers):
            raise InputError(
                f"Layer {min(recurrent_layers)} is recurrent, and has no heads. "
                f"These have attention: {', '.join(map(str, self.attention_layers))}."
            )

    # Identity

    def get_state_snapshot(self) -> ModelStateSnapshot:
        """Return a snapshot of the Hugging Face model, which is the same object until the model changes."""
        return self._identity_tracker.get_snapshot()

    @property
    def identity(self) -> Identity:
        """Everything about the model that changes its output. Runs and saved documents are keyed by it."""
        hook_digests = self.describe_hooks()
        if self.score_biases:
            hook_digests["score biases"] = digest_hooks(list(self.score_biases), self)
        return self._identity_tracker.build_identity(self.tokens, self, hook_digests)

    def compare_identity(self, stored: Mapping[str, Any], identity: Identity | None = None) -> list[str]:
        """Compare a stored identity of any format with this model's.

        Args:
            stored: The JSON form of an identity. Unknown keys are ignored.
            identity: `self.identity`, if the caller already has it.

        Returns:
            The names of the fields that differ. Format 1 recorded less, so a match with it is proof only if
            `identity.has_extra_state` is false.
        """
        identity = identity or self.identity
        if is_format1(stored):
            return compare_format1_identity(stored, identity, self.model.config, self.get_hooked_points())
        return identity.diff_fields(Identity(**{name: stored[name] for name in vars(identity)}))

    @property
    def fingerprint(self) -> str:
        """A digest of all weights, saved buffers and adapters. It does not depend on the dtype they were loaded in."""
        return self.get_state_snapshot().fingerprint

    def has_fingerprint(self, stored: str) -> bool:
        """Return whether `stored`, a fingerprint from this or an earlier release, is this model's."""
        snapshot = self.get_state_snapshot()
        output_weights = (self.layers[layer].attn.W_O for layer in self.attention_layers)
        return matches_earlier_fingerprint(stored, snapshot, output_weights) or stored == snapshot.fingerprint

    # Active hooks

    def describe_hooks(self) -> dict[str, str]:
        """Return, for each hook point with active hooks, a digest of their source and of the values that they read."""
        return {name: digest_hook_point(self.hook_dict[name], self) for name in sorted(self.get_hooked_points())}

    @property
    def score_biases(self) -> tuple[ScoreBias, ...]:
        """The active biases from `apply_score_bias`."""
        return () if self._hooks_suspended else self._score_biases

    def has_user_hooks(self) -> bool:
        """Return whether hooks, score biases or gradients are active. Passes then reuse and retain no results."""
        return bool(self.get_hooked_points() or self.score_biases) or self.needs_gradients()

    def needs_single_sequence(self) -> bool:
        """Return whether each pass must hold one whole prompt, rather than a batch of suffixes."""
        if self.score_biases or self.needs_gradients():
            return True
        return any(name.endswith(SCORE_POINTS) or not self._is_batched(name) for name in self.get_hooked_points())

    def apply_score_bias(self, bias: ScoreBias) -> AbstractContextManager[None]:
        """Return a context in which `bias` acts on the tokens after a document."""
        layer_count = self.cfg.n_layers
        if unknown_layers := set(bias.layers) - set(range(layer_count)):
            raise InputError(f"There is no layer {min(unknown_layers)}: the model has {layer_count}, counted from 0.")
        if set(bias.layers).isdisjoint(self.attention_layers):
            self.require_heads_in(bias.layers)
        return self._override_attribute("_score_biases", (*self._score_biases, bias))

    def check_cache_memory(self, names: Collection[str], passes: Collection[tuple[int, int]]) -> None:
        """Raise InputError unless the activations at `names` fit in memory. A pass is (token count, key count)."""
        byte_count = sum(
            self.hook_dict[name].count_bytes(token_count, key_count, self.model.dtype)
            for name in names
            for token_count, key_count in passes
        )
        remedy = (
            "Keep fewer with names_filter, such as lambda name: name.endswith('hook_resid_post'), or one layer's "
            "'blocks.0.attn.hook_pattern': scores, patterns and hook_result are the largest."
        )
        require_memory(byte_count, self.device, f"The activations of {len(names)} hook points", remedy)

    # Embedding and unembedding

    def unembed(self, normalized: Tensor) -> Tensor:
        """Compute logits, with the model's bias, multiplier and soft cap.

        Args:
            normalized: The output of the final norm, [..., d_model].

        Returns:
            Float32 logits [..., vocabulary].
        """
        lm_head = self.model.get_output_embeddings()
        weight, bias = get_parameter_tensor(lm_head, "weight"), get_parameter_tensor(lm_head, "bias")
        logits = upcast_matmul.multiply_in_float32(normalized.to(weight.device, torch.float32), weight)
        if bias is not None:
            logits = logits + bias.float()
        return self._scale_and_cap_logits(logits)

    def _scale_and_cap_logits(self, logits: Tensor) -> Tensor:
        if self.parts.logit_multiplier != 1:
            logits = logits * self.parts.logit_multiplier
        cap = self.parts.logit_cap
        return logits if cap is None else cap * torch.tanh(logits / cap)

    def get_logit_directions(self, tokens: int | Tensor) -> Tensor:
        """Return float32 [..., d_model]: the unembeddings of `tokens`, times the final norm's weight and multiplier."""
        directions = self.W_U.T[tokens].float()
        return directions * self.ln_final.w.to(directions.device) * self.parts.logit_multiplier

    @property
    def W_E(self) -> Tensor:
        """The embedding, [vocabulary, d_model]."""
        return get_parameter_tensor(self.model.get_input_embeddings(), "weight")

    @property
    def W_U(self) -> Tensor:
        """The unembedding, [d_model, vocabulary], without the final norm's weight or the logit multiplier."""
        return get_parameter_tensor(self.model.get_output_embeddings(), "weight").T
