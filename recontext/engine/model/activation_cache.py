"""Construction of TransformerLens's `ActivationCache`, with a guard against decompositions that do not add up."""

from typing import Any, NoReturn

from torch import Tensor
from transformer_lens import ActivationCache

from recontext.engine.model.hooked_model import HookedModel
from recontext.errors import InputError


class _Float32ActivationCache(ActivationCache):
    def _ensure_head_results(self) -> bool:
        """Compute each missing `hook_result` in float32, as a pass does. The base class would use the model's dtype."""
        layers = [layer for layer in self.model.attention_layers if f"blocks.{layer}.attn.hook_result" not in self]
        for layer in layers:
            head_results = self.model.layers[layer].attn.project_heads(self["z", layer])
            self.cache_dict[f"blocks.{layer}.attn.hook_result"] = head_results * self.model.parts.residual_multiplier
        return super()._ensure_head_results() and not layers


class _NonAdditiveActivationCache(_Float32ActivationCache):
    def _reject_decomposition(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            f"The residual stream of {self.model.spec.model} is not a sum of heads and MLPs: its blocks rescale it, "
            "and add their own inputs. Use patching or attribution."
        )

    decompose_resid = _reject_decomposition
    stack_head_results = _reject_decomposition
    stack_neuron_results = _reject_decomposition
    get_full_resid_decomposition = _reject_decomposition


def build_activation_cache(
    activations: dict[str, Tensor], model: HookedModel, has_batch_dim: bool = True
) -> ActivationCache:
    """Wrap `activations`. Unless the residual stream of `model` is additive, decomposing it raises InputError."""
    cache_class = _Float32ActivationCache if model.parts.architecture.is_additive else _NonAdditiveActivationCache
    return cache_class(activations, model, has_batch_dim)
