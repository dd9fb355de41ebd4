"""`HookManager`: TransformerLens's methods for adding hooks, with validated names, batching and a gradient mode."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from transformer_lens import HookedRootModule
from transformer_lens.utilities import Slice

from recontext.engine.model.hook_names import NamesFilter, select_hook_names
from recontext.engine.model.hook_points import SizedHookPoint
from recontext.engine.model.lens_config import LensConfig
from recontext.errors import InputError
from recontext.immutable import FrozenList


class HookManager(HookedRootModule):
    """Tracks the active hooks. A subclass adds the hook points, and sets `cfg` and `attention_layers`."""

    cfg: LensConfig
    attention_layers: FrozenList[int]

    def __init__(self) -> None:
        super().__init__()
        self._hooks_suspended = False
        self._gradients_enabled = False
        self._batched_hook_ids: set[int] = set()

    def get_hooked_points(self) -> set[str]:
        """Return the names of the hook points that have active forward or backward hooks."""
        if self._hooks_suspended:
            return set()
        return {name for name, point in self.hook_dict.items() if point._forward_hooks or point._backward_hooks}

    def needs_gradients(self) -> bool:
        """Return whether passes must record gradients, for `gradients()`, a backward hook or `fit_das`."""
        if self._hooks_suspended:
            return False
        points = self.hook_dict.values()
        if self._gradients_enabled or any(point._backward_hooks for point in points):
            return True
        return torch.is_grad_enabled() and any(point.has_interchange_hook() for point in points if point.fwd_hooks)

    @contextmanager
    def hooks(self, *args: Any, batched: bool = False, **options: Any) -> Iterator[Self]:
        """Add TransformerLens hooks for the calls inside this context.

        Args:
            *args: As in TransformerLens.
            batched: Whether sequences may share their passes. An activation is then [1, token, ...] over all of
                them, and `hook.ctx["sequence"]` and `hook.ctx["positions"]` give each token's sequence and position.
            **options: As in TransformerLens: `fwd_hooks` and `bwd_hooks` are lists of (name or filter, hook).

        Raises:
            InputError: If a name or filter matches no hook point, or `batched` is not a bool.
        """
        if not isinstance(batched, bool):
            raise InputError(f"batched must be True or False, got {batched!r}.")
        existing_ids = self._list_hook_ids()
        with super().hooks(*args, **options):
            if batched:  # The ids outlive this context, as the hooks do with `reset_hooks_end=False`.
                self._batched_hook_ids = self._list_hook_ids() - (existing_ids - self._batched_hook_ids)
            yield self

    def run_with_hooks(
        self,
        *args: Any,
        fwd_hooks: Sequence[tuple[Any, Any]] = (),
        bwd_hooks: Sequence[tuple[Any, Any]] = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
        batched: bool = False,
        **options: Any,
    ) -> Any:
        """Return `forward(*args, **options)`, called inside `hooks` with the other arguments."""
        if bwd_hooks and reset_hooks_end:
            logging.warning("bwd_hooks are removed before a backward pass can run. Pass reset_hooks_end=False.")
        with self.hooks(fwd_hooks, bwd_hooks, reset_hooks_end, clear_contexts, batched=batched):
            return self.forward(*args, **options)

    def without_hooks(self) -> AbstractContextManager[None]:
        """Return a context in which passes ignore hooks and score biases, and record no gradients."""
        return self._override_attribute("_hooks_suspended", True)

    def gradients(self) -> AbstractContextManager[None]:
        """Return a context in which logits and log-probabilities are differentiable. The weights stay frozen."""
        return self._override_attribute("_gradients_enabled", True)

    def _is_batched(self, name: str) -> bool:
        return self.hook_dict[name]._forward_hooks.keys() <= self._batched_hook_ids

    def _list_hook_ids(self) -> set[int]:
        return {hook_id for point in self.hook_dict.values() for hook_id in point._forward_hooks}

    @contextmanager
    def _override_attribute(self, name: str, value: Any) -> Iterator[None]:
        previous_value = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, previous_value)

    # TransformerLens's hook methods, which here reject a name that matches no hook point

    def resolve_hook_names(self, names_filter: NamesFilter) -> list[str]:
        """Return the hook points that a name, a list or a predicate selects. Raise InputError if one does not exist."""
        return select_hook_names(names_filter, self.hook_dict, self.cfg, self.attention_layers)

    def add_hook(self, name: Any, *args: Any, **options: Any) -> None:
        """Add a hook to the hook points that `name` selects, as in TransformerLens."""
        for hook_name in self.resolve_hook_names(name):
            super().add_hook(hook_name, *args, **options)

    def _enable_hook(self, name: Any, hook: Any, dir: Any) -> None:
        for hook_name in self.resolve_hook_names(name):
            super()._enable_hook(hook_name, hook, dir)

    def add_caching_hooks(self, names_filter: Any = None, *args: Any, **options: Any) -> Any:
        """Add hooks that store the activations that `names_filter` selects, and return the dict that they fill."""
        return super().add_caching_hooks(self.resolve_hook_names(names_filter), *args, **options)

    def get_caching_hooks(
        self,
        names_filter: Any = None,
        incl_bwd: bool = False,
        device: Any = None,
        remove_batch_dim: bool = False,
        cache: dict[str, Tensor] | None = None,
        pos_slice: Any = None,
    ) -> Any:
        """Return a cache dict, and the forward and backward hooks that fill it, as in TransformerLens."""

        # TransformerLens infers the position axis from a hook's name, and would slice the heads of `hook_rot_q`.
        def save_slice(save: Any, activation: Tensor, hook: SizedHookPoint) -> None:
            save(Slice.unwrap(pos_slice).apply(activation, dim=hook.position_dim), hook=hook)

        def wrap_hooks(hooks: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
            return [(name, partial(save_slice, save)) for name, save in hooks]

        names = self.resolve_hook_names(names_filter)
        cache, fwd_hooks, bwd_hooks = super().get_caching_hooks(names, incl_bwd, device, remove_batch_dim, cache)
        return cache, wrap_hooks(fwd_hooks), wrap_hooks(bwd_hooks)

    def set_use_attn_result(self, use_attn_result: bool) -> None:
        """Set whether a cache with no `names_filter` includes `hook_result`. The hook point always exists."""
        self.cfg.use_attn_result = use_attn_result

    def set_use_split_qkv_input(self, use_split_qkv_input: bool) -> None:
        """Set whether filters select `hook_q_input`, `hook_k_input` and `hook_v_input`. Their names always do."""
        self.cfg.use_split_qkv_input = use_split_qkv_input

    def set_use_hook_mlp_in(self, use_hook_mlp_in: bool) -> None:
        """Set whether filters select `hook_mlp_in`. Its name always does."""
        self.cfg.use_hook_mlp_in = use_hook_mlp_in
