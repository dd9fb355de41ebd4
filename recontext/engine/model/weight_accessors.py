"""The weights of all layers, stacked under TransformerLens's names. No norm or multiplier is folded in."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from transformer_lens import FactoredMatrix

from recontext.engine.model.hooked_model import HookedModel
from recontext.engine.model.projections import get_parameter_tensor
from recontext.errors import InputError


def _make_stacked_property(path: str, shape: str) -> Any:
    return property(lambda accessor: accessor.stack_weights(path), doc=shape)


class WeightAccessor:
    """Reads a model's weights. `Backbone` exposes these names, and `blocks[layer].attn.W_Q` gives one layer's."""

    def __init__(self, model: HookedModel) -> None:
        self._model = model

    W_Q = _make_stacked_property("attn.W_Q", "[layer, head, d_model, d_head]")
    W_K = _make_stacked_property("attn.W_K", "[layer, key/value head, d_model, d_head]")
    W_V = _make_stacked_property("attn.W_V", "[layer, key/value head, d_model, d_head]")
    W_O = _make_stacked_property("attn.W_O", "[layer, head, d_head, d_model]")
    W_in = _make_stacked_property("mlp.W_in", "[layer, d_model, d_mlp]")
    W_gate = _make_stacked_property("mlp.W_gate", "[layer, d_model, d_mlp]")
    W_out = _make_stacked_property("mlp.W_out", "[layer, d_mlp, d_model]")
    b_Q = _make_stacked_property("attn.b_Q", "[layer, head, d_head]")
    b_K = _make_stacked_property("attn.b_K", "[layer, key/value head, d_head]")
    b_V = _make_stacked_property("attn.b_V", "[layer, key/value head, d_head]")
    b_O = _make_stacked_property("attn.b_O", "[layer, d_model]")
    b_in = _make_stacked_property("mlp.b_in", "[layer, d_mlp]")
    b_out = _make_stacked_property("mlp.b_out", "[layer, d_model]")

    def stack_weights(self, path: str) -> Tensor:
        """Return a copy of the weight at `path` in every block, such as "attn.W_Q", as [layer, ...]."""
        model = self._model
        if model.is_hybrid and path.startswith("attn."):
            example = f"backbone.blocks[{model.attention_layers[0]}].{path}"
            raise InputError(f"Only the layers in backbone.attention_layers have {path}. Read one: {example}.")
        weights = [attrgetter(path)(block) for block in model.layers]
        if any(weight is None for weight in weights):
            raise InputError(f"{model.spec.model} has no {path}.")
        if len({weight.shape for weight in weights}) > 1:
            raise InputError(f"The shape of {path} differs between layers. Read one: backbone.blocks[0].{path}.")
        return torch.stack([weight.to(model.device) for weight in weights])

    @property
    def W_pos(self) -> Tensor:
        """The learned position embedding, [position, d_model]."""
        embedding: Any = self._model.parts.position_embedding
        if not hasattr(embedding, "weight"):
            raise InputError(f"{self._model.spec.model} has no learned position embedding, and so no W_pos.")
        return get_parameter_tensor(embedding, "weight")[getattr(embedding, "offset", 0) :]

    @property
    def b_U(self) -> Tensor:
        """The bias of the unembedding, [vocabulary]. It is zero if the model has none."""
        bias = get_parameter_tensor(self._model.model.get_output_embeddings(), "bias")
        return self._model.W_U.new_zeros(self._model.cfg.d_vocab) if bias is None else bias

    @property
    def QK(self) -> FactoredMatrix:
        """The query-key circuit, [layer, head, d_model, d_model], without RoPE or any norm on queries and keys."""
        return FactoredMatrix(self.W_Q, self._repeat_kv_heads(self.W_K).mT)

    @property
    def OV(self) -> FactoredMatrix:
        """The output-value circuit, [layer, head, d_model, d_model]."""
        return FactoredMatrix(self._repeat_kv_heads(self.W_V), self.W_O)

    def _repeat_kv_heads(self, weight: Tensor) -> Tensor:
        return weight.repeat_interleave(self._model.cfg.n_heads // weight.shape[1], dim=1)

    def accumulated_bias(self, layer: int, mlp_input: bool = False, include_mlp_biases: bool = True) -> Tensor:
        """Sum the output biases that the residual stream holds before a layer.

        Args:
            layer: The layer's index.
            mlp_input: Whether to read the stream before the layer's MLP, and so include its attention's bias.
            include_mlp_biases: Whether to include the earlier MLPs' biases.

        Returns:
            Float32 [d_model].
        """
        model = self._model
        biases = [block.output_bias for block in model.layers[:layer]]
        if include_mlp_biases:
            biases += [block.mlp.b_out for block in model.layers[:layer]]
        if mlp_input and model.layers[layer].mlp_input_includes_attn:
            biases.append(model.layers[layer].output_bias)
        total = torch.zeros(model.cfg.d_model, device=model.device)
        for bias in biases:
            if bias is not None:
                total += bias.to(total)
        return total * model.parts.residual_multiplier
