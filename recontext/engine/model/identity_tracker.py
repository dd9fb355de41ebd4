"""Computation of a model's `Identity`, with digests that are cached for as long as the model is unchanged."""

from dataclasses import replace
from typing import Any

from torch import nn

from recontext.engine.model.adapters import reject_activated_lora
from recontext.engine.model.fingerprint import Identity, hash_json
from recontext.engine.model.hook_digest import digest_hooks
from recontext.engine.model.state_snapshot import ModelStateSnapshot, compute_checksum, find_setting_names
from recontext.engine.model.torch_hooks import group_torch_hooks
from recontext.immutable import freeze
from recontext.text.tokenization import PromptTokenizer


class IdentityTracker:
    """Holds the latest snapshot of a Hugging Face model, and replaces it when the model changes."""

    def __init__(self, hf_model: Any) -> None:
        self._hf_model = hf_model
        self._setting_names = find_setting_names(hf_model)
        self._snapshot = ModelStateSnapshot.capture(hf_model, self._setting_names)
        self._checksum: str | None = None

    def get_snapshot(self) -> ModelStateSnapshot:
        """Return the current snapshot. While the model is unchanged it is one object, which caches its digests."""
        snapshot = ModelStateSnapshot.capture(self._hf_model, self._setting_names)
        if snapshot != self._snapshot:
            reject_activated_lora(self._hf_model)
            self._snapshot = snapshot
            self._checksum = None
        return self._snapshot

    def build_identity(self, tokens: PromptTokenizer, root_module: nn.Module, hook_digests: dict[str, str]) -> Identity:
        """Return the model's identity with the tokenizer `tokens`.

        `root_module` is the hooked model, whose modules count by name where a torch hook refers to them.
        `hook_digests` becomes `Identity.hooks`.
        """
        snapshot = self._get_verified_snapshot()
        config, config_defaults = snapshot.config_values
        torch_hooks = group_torch_hooks(self._hf_model)
        return Identity(
            weights=snapshot.weights_digest,
            buffers=snapshot.buffers_digest,
            attributes=freeze(snapshot.module_edits.attributes),
            config=freeze(config),
            config_defaults=freeze(config_defaults),
            tokenizer=hash_json([tokens.definition_digest, tokens.bos_ids, sorted(tokens.eos_ids)]),
            template=hash_json(tokens.template),
            dtype=snapshot.dtype,
            training=snapshot.training,
            torch_hooks={name: digest_hooks(hooks, root_module) for name, hooks in torch_hooks.items()},
            hooks=hook_digests,
        )

    def _get_verified_snapshot(self) -> ModelStateSnapshot:
        """Return the current snapshot, without its cached digests if an edit through `.data` has invalidated them."""
        snapshot = self.get_snapshot()
        checksum = compute_checksum(self._hf_model)
        if self._checksum not in (None, checksum):
            self._snapshot = replace(snapshot)
        self._checksum = checksum
        return self._snapshot
