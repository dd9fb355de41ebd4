"""The copy bonus from RoPE, against Hugging Face's rotary embedding."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, PhiConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb
from transformers.models.phi.modeling_phi import PhiRotaryEmbedding

from toy_memory import ToyInputError, compute_rope_bonus

HEAD_DIM = 32
SIZES = {"hidden_size": HEAD_DIM, "num_attention_heads": 1, "max_position_embeddings": 32_768}
SCALED = {"rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 4096}
ROPE_PARAMETERS = {
    "default": {"rope_type": "default", "rope_theta": 1e4},
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED},
    "yarn": {"rope_type": "yarn", **SCALED},
}


def build_embedding(name):
    if name == "partial":
        return PhiRotaryEmbedding(PhiConfig(**SIZES, partial_rotary_factor=0.5))
    return LlamaRotaryEmbedding(LlamaConfig(**SIZES, rope_parameters=dict(ROPE_PARAMETERS[name])))


def rotate_vectors(embedding, vectors, positions):
    vectors = torch.tensor(vectors)[None, None]
    cos, sin = embedding(vectors, torch.tensor(positions)[None])
    rotary_part, rest = vectors.tensor_split([cos.shape[-1]], dim=-1)
    rotated, _ = apply_rotary_pos_emb(rotary_part, rotary_part, cos, sin)
    return torch.cat([rotated, rest], dim=-1)[0, 0].numpy()


@pytest.mark.parametrize("name", [*ROPE_PARAMETERS, "partial"])
@pytest.mark.parametrize(("query_position", "tolerance"), [(100, 2e-5), (30_000, 5e-3)])  # its angles are float32
def test_bonus_matches_hugging_face(name, query_position, tolerance):
    rng, embedding = np.random.default_rng(0), build_embedding(name)
    queries, keys = rng.normal(size=(2, 200, HEAD_DIM))
    queries /= np.sqrt(HEAD_DIM)
    distances, new_distances = rng.integers(query_position, size=(2, 200))
    rotated_queries = rotate_vectors(embedding, queries, np.full(200, query_position))
    old_keys, new_keys = (
        rotate_vectors(embedding, keys, query_position - values) for values in (distances, new_distances)
    )
    expected = (rotated_queries * (new_keys - old_keys)).sum(axis=1)

    scaled_queries = queries * embedding.attention_scaling**2
    actual = compute_rope_bonus(scaled_queries, keys, embedding.inv_freq.numpy(), distances, new_distances)

    assert expected.std() > 0.3
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("frequencies", [[], [0, 0]])
def test_bonus_is_zero_without_rope(frequencies):
    assert compute_rope_bonus([1, 2, 3, 4], [4, 3, 2, 1], frequencies, 30_000, [1, 10]).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 0], [1, 0, 0], [1], 2, 1), "query and key must have shape"),
        (([1, 0], [1, 0], [1, 1], 2, 1), "at most d_head / 2 = 1"),
        (([1, 0], [1, 0], [1], [2, 3], [1, 2, 3]), "must broadcast"),
        (([1, 0], [1, 0], [1], np.nan, 1), "distance must be finite"),
    ],
)
def test_invalid_input_error_names_parameter(arguments, message):
    with pytest.raises(ToyInputError, match=message):
        compute_rope_bonus(*arguments)
