"""`hooks(batched=True)`: when sequences share a pass, and what a hook then receives."""

from functools import cache

import pytest
import torch

from recontext import InputError, Recipe
from recontext.engine import GenerationState
from tests.helpers import tiny_models
from tests.helpers.tiny_models import assert_close

POINT = "blocks.1.hook_resid_post"
QUESTIONS = ["Who built the mill?", "Where is it?", "Who built the mill?"]
SUFFIXES = [[10, 11, 12], [10, 11], [10, 11, 12]]
VECTORS = 3 * torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
TEXT = "The mill stands by the river. Greta Norby built it in 1871."


@cache
def get_document(family):
    return tiny_models.get_backbone(family).read(TEXT)


def steer_by_sequence(activation, hook):
    return activation + VECTORS[hook.ctx["sequence"]]


def ignore_activation(activation, hook):
    pass


class SequenceRecorder:
    """A hook that records the distinct sequences of each pass."""

    def __init__(self):
        self.passes = []

    def __call__(self, activation, hook):
        self.passes.append(hook.ctx["sequence"].unique().tolist())

    def observe_passes(self, family="llama"):
        self.passes = []
        get_document(family).observe_suffixes(SUFFIXES)
        return self.passes


SHARED, SEPARATE = [[0, 1, 2]], [[0], [1], [2]]


@pytest.fixture
def backbone():
    backbone = get_document("llama").backbone
    yield backbone
    backbone.reset_hooks()


def test_sequences_share_pass_only_if_all_nested_hooks_are_batched(backbone):
    recorder, other_hooks = SequenceRecorder(), [(POINT, ignore_activation)]
    with backbone.hooks(fwd_hooks=[(POINT, recorder)], batched=True):
        with backbone.hooks(fwd_hooks=other_hooks, batched=True):
            assert recorder.observe_passes() == SHARED
        with pytest.raises(KeyError), backbone.hooks(fwd_hooks=other_hooks):
            assert recorder.observe_passes() == SEPARATE
            raise KeyError
        assert recorder.observe_passes() == SHARED
    with backbone.hooks(fwd_hooks=[(POINT, recorder)]), backbone.hooks(fwd_hooks=other_hooks, batched=True):
        assert recorder.observe_passes() == SEPARATE


def test_exception_in_hook_leaves_document_usable(backbone):
    expected = get_document("llama").logprob("Who?", "Greta")
    with pytest.raises(ZeroDivisionError), backbone.hooks(fwd_hooks=[(POINT, lambda x, hook: 1 / 0)], batched=True):
        get_document("llama").ask_many(QUESTIONS, Recipe(heads=tiny_models.HEADS), 2)
    assert not backbone.has_user_hooks()
    assert get_document("llama").logprob("Who?", "Greta") == expected


def test_hook_stays_batched_without_reset_hooks_end(backbone):
    recorder = SequenceRecorder()
    with backbone.hooks(fwd_hooks=[(POINT, recorder)], reset_hooks_end=False, batched=True):
        pass
    assert recorder.observe_passes() == SHARED


@pytest.mark.parametrize(
    ("family", "other_hooks", "expected"),
    [
        ("lfm2", {}, SHARED),
        ("llama", {"fwd_hooks": [("blocks.0.attn.hook_pattern", ignore_activation)]}, SEPARATE),
        ("llama", {"bwd_hooks": [(POINT, ignore_activation)]}, SEPARATE),
    ],
)
def test_shared_and_separate_passes_keep_sequence_indices(family, other_hooks, expected):
    backbone, recorder = get_document(family).backbone, SequenceRecorder()
    with backbone.hooks(fwd_hooks=[(POINT, recorder)], batched=True), backbone.hooks(**other_hooks, batched=True):
        assert recorder.observe_passes(family) == expected


def test_backward_hook_gets_context_of_its_own_pass(backbone):
    contexts = set()

    def record_context(gradient, hook):
        contexts.add((int(hook.ctx["sequence"][0]), len(hook.ctx["positions"]), gradient.shape[1]))

    with backbone.hooks(bwd_hooks=[(POINT, record_context)], batched=True):
        get_document("llama").compute_logprobs(SUFFIXES, [[20]] * 3).sum().backward()
    assert contexts == {(0, 3, 3), (1, 2, 2), (2, 3, 3)}


def test_document_is_sequence_zero_during_read(backbone):
    with backbone.hooks(fwd_hooks=[(POINT, steer_by_sequence)], batched=True):
        actual = backbone.read(TEXT)
    with backbone.hooks(fwd_hooks=[(POINT, lambda x, hook: x + VECTORS[0])]):
        expected = backbone.read(TEXT)
    assert actual.logprob("Who?", "Greta") == expected.logprob("Who?", "Greta")
    assert actual.logprob("Who?", "Greta") != get_document("llama").logprob("Who?", "Greta")


def test_plain_pass_gives_each_row_its_sequence(backbone):
    ids = torch.tensor([SUFFIXES[0]] * 3)
    actual = backbone.run_with_hooks(ids, fwd_hooks=[(POINT, steer_by_sequence)], batched=True)
    assert_close(actual, backbone.run_with_hooks(ids, fwd_hooks=[(POINT, lambda x, hook: x + VECTORS[:, None])]))


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_sequence_is_index_of_question_in_ask_many(family):
    document, recipe = get_document(family), Recipe(heads=[(1, 0), (1, 3)], rounds=1)
    with document.backbone.hooks(fwd_hooks=[(POINT, steer_by_sequence)], batched=True):
        actual = [result.answer for result in document.ask_many(QUESTIONS, recipe, 4)]
    expected = []
    for question, vector in zip(QUESTIONS, VECTORS, strict=True):
        with document.backbone.hooks(fwd_hooks=[(POINT, lambda x, hook, vector=vector: x + vector)]):
            expected.append(document.ask(question, recipe, 4).answer)
    assert actual == expected
    assert actual[0] != actual[2]


def test_gold_answers_repeat_positions_within_sequence(backbone):
    positions, document = [], get_document("llama")
    with backbone.hooks(fwd_hooks=[(POINT, lambda _, hook: positions.append(hook.ctx["positions"]))], batched=True):
        document.generate_replies([[10, 11]], [GenerationState.from_model(backbone, 1)], [[[20, 21], [22, 23]]])
    assert (torch.cat(positions) - len(document.ids)).tolist() == [0, 1, 2, 2]


def test_batched_must_be_bool(backbone):
    with pytest.raises(InputError, match="batched must be True or False, got 'no'"), backbone.hooks(batched="no"):
        pass
