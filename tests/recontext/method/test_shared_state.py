"""State that several selectors, probes or methods share cannot be modified by one of them."""

import copy
import json
import pickle

import numpy as np
import pytest

from recontext import Document, Recipe
from recontext.errors import InputError
from recontext.immutable import FrozenDict, FrozenList, freeze
from tests.helpers import tiny_models

ITEM = tiny_models.make_item()
MUTATIONS = {
    "sentences": lambda query: query.sentences.sort(key=lambda span: -len(span.text)),
    "pool": lambda query: query.pool.append(query.sentences[0]),
    "recipe heads": lambda query: query.heads.reverse(),
    "resolved heads": lambda query: query.document.backbone.heads_for(Recipe(heads=query.heads)).pop(),
    "span indices": lambda query: query.candidates.span_indices.fill(0),
    "token counts": lambda query: query.candidates.token_counts.fill(0),
    "document ids": lambda query: query.document.ids.pop(),
    "prefix ids": lambda query: query.document.prompt.prefix.ids.pop(),
    "offsets": lambda query: query.document.prompt.prefix.offsets.fill(0),
    "document memo": lambda query: query.document.memoize_for_document("key", lambda: np.ones(3)).fill(0),
    "sharing memo": lambda query: query.document.memoize_while_sharing(["key"], lambda _: [[1, 2]])[0].clear(),
    "item tags": lambda query: ITEM.tags.update(depth=0),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_selector_cannot_modify_shared_state(name):
    document = Document(tiny_models.get_backbone(), ITEM.context)
    recipe = Recipe(heads=tiny_models.HEADS)
    expected = document.replay(ITEM.question, recipe)
    with pytest.raises((TypeError, ValueError), match="read-only"):
        document.replay(ITEM.question, Recipe(heads=list(tiny_models.HEADS), selector=MUTATIONS[name]))
    assert document.replay(ITEM.question, recipe) == expected


@pytest.mark.parametrize(
    "modify",
    [
        lambda cache: cache.keys[0][0, 0].mul_(2),
        lambda cache: cache.values.update({1: cache.values[1] * 0}),
    ],
    ids=["view", "replacement"],
)
def test_logits_rejects_a_cache_modified_in_place(modify):
    document = tiny_models.get_backbone().read(ITEM.context)
    document.prefill().keys[0].clone().zero_()
    document.logits("Who?")
    modify(document.prefill())
    with pytest.raises(InputError, match="modified in place"):
        document.logits("Who?")


def test_frozen_containers_support_serialization_copying_and_concatenation():
    frozen = freeze({"ids": [2, 1]})
    ids = frozen["ids"]
    assert isinstance(frozen, FrozenDict) and isinstance(ids, FrozenList)
    assert json.dumps(frozen) == '{"ids": [2, 1]}' and pickle.loads(pickle.dumps(frozen)) == copy.deepcopy(frozen)
    for duplicate in (ids[:], ids.copy(), copy.copy(ids), ids + []):  # noqa: RUF005
        duplicate.sort()
    ids += [3]
    assert ids == [2, 1, 3] and frozen == {"ids": [2, 1]}
