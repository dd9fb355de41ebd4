"""Eager Hugging Face with an edited cache: the reference for interventions."""

from contextlib import ExitStack

import torch
from transformers import DynamicCache


class EditedReference:
    """Feeds token ids to a Hugging Face model piece by piece, with edits to its cache and its mask in between."""

    def __init__(self, backbone, token_ids, first_position=0):
        self.backbone, self.length, self.first_position = backbone, 0, first_position
        self.cache = DynamicCache(config=backbone.model.config) if backbone.is_hybrid else DynamicCache()
        self.score_biases = []
        """Entries of (positions, bias, heads or None)."""
        self.feed_tokens(token_ids)

    def feed_tokens(self, token_ids):
        """Append `token_ids`, and return the model's output for them."""
        positions = torch.arange(self.length, self.length + len(token_ids)) + self.first_position
        self.length += len(token_ids)
        with ExitStack() as hooks, torch.no_grad():
            for layer in self.backbone.attention_layers if self.score_biases else ():
                attention = self.backbone.parts.blocks[layer].mixer
                hooks.enter_context(attention.register_forward_pre_hook(self._make_mask_hook(layer), with_kwargs=True))
            return self.backbone.model(
                torch.tensor([list(map(int, token_ids))]),
                position_ids=positions[None],
                past_key_values=self.cache,
                use_cache=True,
                output_attentions=True,
            )

    def overwrite_cache(self, name, start, source, positions):
        """Overwrite the `keys` or `values` from the slot `start` on with those of `source` at `positions`."""
        for layer, source_layer in zip(self.cache.layers, source.cache.layers, strict=True):
            if getattr(layer, name, None) is not None:
                replacement = getattr(source_layer, name)[:, :, positions.start : positions.stop].clone()
                getattr(layer, name)[:, :, start : start + len(positions)] = replacement

    def _make_mask_hook(self, layer):
        def add_biases(module, args, kwargs):
            mask = kwargs["attention_mask"].repeat(1, self.backbone.cfg.n_heads, 1, 1)
            for positions, bias, heads in self.score_biases:
                for head in range(self.backbone.cfg.n_heads):
                    if heads is None or (layer, head) in heads:
                        mask[0, head, :, positions.start : positions.stop] += bias
            return args, kwargs | {"attention_mask": mask}

        return add_biases
