"""`GenerationState`: stop conditions, token limits and thoughts."""

from recontext import Backbone, Recipe, Wording
from recontext.engine.forward.generation_state import GenerationState
from recontext.engine.model.spec import ModelSpec
from recontext.text.prompt import Prompt
from tests.helpers import tiny_models


def build_thinking_backbone(thinking_tokens=30):
    return Backbone(
        tiny_models.build_model(),
        tiny_models.build_tokenizer(),
        ModelSpec("tiny", thinking=True, thinking_tokens=thinking_tokens),
    )


def feed_text(reply, text):
    for token in tiny_models.build_tokenizer().encode(text, add_special_tokens=False):
        if not reply.done:
            reply.append_token(token)
    assert reply.done
    return reply


def test_newline_stop_matches_text_and_skips_leading_newlines():
    backbone = Backbone(tiny_models.build_model(), tiny_models.build_tokenizer())
    backbone.tokens.decode = lambda ids, special=False: "".join(
        {5: "\n", 6: "Oslo", 7: ".\nMore"}[token] for token in ids
    )
    reply = GenerationState.from_model(backbone, 20, stop_at_newline=True)
    for token in (5, 6, 7):
        assert not reply.done
        reply.append_token(token)
    assert (reply.answer, reply.done, reply.cut_off) == ("Oslo.", True, False)


def test_reply_sets_cut_off_only_at_token_limit():
    assert feed_text(GenerationState.from_model(tiny_models.get_backbone(), 2), "The baker painted").cut_off
    assert not feed_text(GenerationState.from_model(tiny_models.get_backbone(), 9), "The baker<|im_end|>").cut_off


def test_thought_is_excluded_from_answer_and_its_token_limit():
    reply = feed_text(
        GenerationState.from_model(build_thinking_backbone(), 9, stop_at_newline=True),
        "<think>\nThe baker\nor the clerk</think>\n\nThe clerk\n",
    )
    assert (reply.thought, reply.answer, reply.cut_off) == ("The baker\nor the clerk", "The clerk", False)


def test_unclosed_thought_sets_cut_off():
    reply = feed_text(
        GenerationState.from_model(build_thinking_backbone(4), 9), "<think> The baker painted the low wall"
    )
    assert (reply.answer, reply.cut_off) == ("", True) and reply.thought


def test_thought_sampling_depends_on_seed():
    document = build_thinking_backbone().read("A short note.")
    assert document.backbone.tokens.decode(document.prompt.build_suffix("What?").ids, True).endswith("assistant\n")
    thought, same_seed_thought, other_seed_thought = (
        document.ask("What?", Recipe(rounds=0), seed=seed).thought for seed in (1, 1, 2)
    )
    assert thought == same_seed_thought != other_seed_thought


def test_template_that_opens_thought_enables_thinking():
    template = tiny_models.CHAT_TEMPLATE.replace(
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}", "<think>\n"
    )
    backbone = Backbone(tiny_models.build_model(), tiny_models.build_tokenizer(template))
    assert backbone.spec.thinking
    assert backbone.tokens.decode(backbone.read("A note.").token_ids("What?"), True).endswith("assistant\n<think>\n")
    reply = feed_text(GenerationState.from_model(backbone, 9), "The baker</think>\n\nThe clerk<|im_end|>")
    assert (reply.thought, reply.answer) == ("The baker", "The clerk")
    non_thinking_ids = Prompt(backbone.tokens, "A note.", Wording(), thinking=False).build_suffix("What?").ids
    assert backbone.tokens.decode(non_thinking_ids, True).endswith(f"</think>\n\n{Wording.reply}")
