"""Tiny models on a CUDA device."""

import torch

from recontext import Backbone
from tests.helpers import tiny_models


def build_gpu_backbone(family, dtype=torch.float32):
    """Build a backbone with weights in `dtype`. Buffers, such as the RoPE frequencies, stay in float32."""
    model = tiny_models.build_model(family).cuda()
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return Backbone(model, tiny_models.build_tokenizer())
