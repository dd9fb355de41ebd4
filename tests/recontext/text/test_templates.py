"""The chat template decides where an answer starts, and where a thought or a turn ends."""

import json
import re

import pytest
import transformers
from tokenizers import Tokenizer

from recontext import Backbone, InputError, Wording
from recontext.engine.forward.generation_state import GenerationState
from recontext.engine.model.spec import ModelSpec
from recontext.text.prompt import Prompt
from recontext.text.tokenization import PromptTokenizer
from tests.helpers import tiny_models


def build_template(reply="{{ m.content }}<|stop|>", prompt="", user_end="<|stop|>"):
    """Return a template with this body for an assistant's message, and this end for the generation prompt."""
    return (
        "{% for m in messages %}{% if m.role == 'user' %}<|user|>{{ m.content }}" + user_end
        + "{% else %}<|bot|>" + reply + "{% endif %}{% endfor %}"
        + "{% if add_generation_prompt %}<|bot|>" + prompt + "{% endif %}"
    )  # fmt: skip


def build_tokenizer(template):
    """Return a tokenizer whose control tokens are the template's tags that contain a pipe. None of them is an EOS."""
    tokenizer = tiny_models.build_tokenizer(template)
    tokenizer.add_tokens(sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>", template))), special_tokens=True)
    return tokenizer


def feed_reply(template, text, thinking=False, **options):
    tokenizer = build_tokenizer(template)
    tokens = PromptTokenizer(tokenizer, "tiny", thinking)
    reply = GenerationState(tokens, 60, thinking_tokens=80 * tokens.thinking, **options)
    for token in tokenizer.encode(text, add_special_tokens=False):
        if not reply.done:
            reply.append_token(token)
    assert reply.done
    return reply


def decode_suffix(template, wording=None, thinking=False, answer=None):
    """Return the text after the last opening of the model's turn."""
    tokens = PromptTokenizer(build_tokenizer(template), "tiny", thinking)
    prompt = Prompt(tokens, "A note.", wording or Wording(), thinking)
    ids = prompt.build_suffix("Who?").ids + (prompt.answer_ids(answer) if answer else [])
    return tokens.decode(ids, special=True).rpartition("<|bot|>")[2]


EMPTY_THOUGHT = build_template(prompt="{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}")
STRIPPED_THOUGHT = "{% if enable_thinking %}<|deep|>{% endif %}{# <|channel>thought #}" + build_template(
    reply="{{ m.content.split('<channel|>')[-1] }}<|stop|>"
)
CHANNELS = build_template(
    reply="{% if m.thinking %}<|to|>self<|text|>{{ m.thinking }}<|stop|><|bot|>{% endif %}"
    "<|to|>user<|text|>{{ m.content }}{{ '<|done|>' if loop.last else '<|stop|>' }}"
)
THOUGHTS = {
    "empty thought": (EMPTY_THOUGHT, "<|channel>thought\n{}<channel|>"),
    "stripped from the history": (STRIPPED_THOUGHT, "<|channel>thought\n{}<channel|>"),
    "channels": (CHANNELS, "<|to|>self<|text|>{}<|stop|><|bot|><|to|>user<|text|>"),
    "reasoning field": (
        "{# enable_thinking #}"
        + build_template("{% if m.reasoning_content %}⟦{{ m.reasoning_content }}⟧{% endif %}{{ m.content }}<|stop|>"),
        "⟦{}⟧",
    ),
    "opened by the switch": (build_template(prompt="{% if enable_thinking %}<plan>{% endif %}"), "{}</plan>\n"),
    "closed by the switch": (build_template(prompt="{{ '<|muse|>' if enable_thinking else '<|say|>' }}"), "{}<|say|>"),
    "always opened": (build_template(prompt="<|begin_notes|>") + "{# <|end_notes|> #}", "{}<|end_notes|>"),
    "only in the vocabulary": ("{% if enable_thinking %}Reason.{% endif %}" + build_template(), "<think>{}</think>"),
}


@pytest.mark.parametrize(("template", "thought_format"), THOUGHTS.values(), ids=THOUGHTS)
def test_thought_ends_at_the_templates_delimiter(template, thought_format):
    reply = feed_reply(template, thought_format.format("The baker\nsaid so.") + "Oslo<|stop|>Bergen", thinking=True)
    assert (reply.thought, reply.answer, reply.cut_off) == ("The baker\nsaid so.", "Oslo", False)


@pytest.mark.parametrize(
    ("template", "text"), [(EMPTY_THOUGHT, "Oslo<|stop|>"), (CHANNELS, "<|to|>user<|text|>Oslo<|done|>")]
)
def test_model_may_skip_its_thought(template, text):
    reply = feed_reply(template, text, thinking=True)
    assert (reply.thought, reply.answer, reply.cut_off) == ("", "Oslo", False)


@pytest.mark.parametrize(("name", "start"), [("empty thought", "<|channel>thought\n"), ("always opened", "")])
def test_unfinished_thought_is_not_an_answer(name, start):
    reply = feed_reply(THOUGHTS[name][0], start + "The baker<|stop|>", thinking=True)
    assert (reply.thought, reply.answer, reply.cut_off) == ("The baker", "", True)


def test_thinking_is_rejected_without_a_switch_or_a_delimiter():
    with pytest.raises(InputError, match="no thinking switch"):
        PromptTokenizer(build_tokenizer(build_template()), "tiny", thinking=True)
    definition = tiny_models.build_tokenizer().backend_tokenizer.to_str().replace("think>", "other>")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(definition), chat_template=THOUGHTS["only in the vocabulary"][0]
    )
    with pytest.raises(InputError, match="where a thought ends"):
        PromptTokenizer(tokenizer, "tiny", thinking=True)


@pytest.mark.parametrize(
    ("template", "expected_header"),
    [
        (CHANNELS, "<|to|>user<|text|>"),
        (build_template(reply=" {{ m.content }}<|stop|>"), " "),
        (EMPTY_THOUGHT, "<|channel>thought\n<channel|>"),
        (build_template(reply="<think></think>{{ m.content }}<|stop|>"), ""),
        (build_template(reply="{{ raise_exception('Only users may speak.') }}"), ""),
    ],
    ids=["channel", "space", "generation prompt", "empty thought in the history", "no assistant role"],
)
def test_answer_starts_after_the_templates_header(template, expected_header):
    assert decode_suffix(template) == expected_header + Wording.reply
    assert decode_suffix(template, Wording(reply=""), answer="Oslo") == expected_header + "Oslo"


def test_thinking_prompt_leaves_the_channel_to_the_model():
    assert decode_suffix(CHANNELS, thinking=True) == ""


@pytest.mark.parametrize(
    ("template", "turn_end"),
    [
        (build_template(), "<|stop|>"),
        (CHANNELS, "<|done|>"),
        (CHANNELS, "<|stop|>"),
        (build_template(reply="{{ m.content }}", user_end=""), "<|user|>"),
        (build_template(reply="{{ m.content }}</reply>\n"), "</reply>"),
        ("{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n\n{% endfor %}", "\n\n### user:"),
    ],
)
def test_answer_stops_at_a_turn_end_that_is_not_an_eos(template, turn_end):
    reply = feed_reply(template, f"Oslo{turn_end}Bergen<|im_end|>")
    assert (reply.answer, reply.cut_off) == ("Oslo", False)
    assert "Bergen" not in reply.tokens.decode(reply.ids)


def test_turn_end_is_not_a_declared_eos():
    tokenizer = build_tokenizer(build_template())
    tokens = PromptTokenizer(tokenizer, "tiny", eos=0)
    assert tokens.eos_ids == {0, tokenizer.eos_token_id}
    assert tokens.stop_ids == tokens.eos_ids | {tokenizer.convert_tokens_to_ids("<|stop|>")}


@pytest.mark.parametrize(
    ("text", "closing_mark", "expected"),
    [
        ('Dwayne "The Rock" Johnson". More', '"', 'Dwayne "The Rock" Johnson'),
        ('"Hey Jude"". More', '"', '"Hey Jude"'),
        ('Oslo ". More "here"', '"', "Oslo"),
        ('". More', '"', ""),
        ("the “old” mill”. More", "”", "the “old” mill"),
        ('the song "(Just Like) Starting Over"". More', '"', 'the song "(Just Like) Starting Over"'),
        ('5" disk". More', '"', '5" disk'),
        ('8"x10" print". More', '"', '8"x10" print'),
        ('5¼" disk named "Boot"". More', '"', '5¼" disk named "Boot"'),
        ('12"". More "here"', '"', '12"'),
        ('צה"ל". More', '"', 'צה"ל'),
        ('1985". More 5" disks"', '"', "1985"),
        ('1985" as stated.<|im_end|>', '"', "1985"),
        ('1985" as in "built in 1985" or "$5".<|im_end|>', '"', "1985"),
        ('1985"\nMore".', '"', "1985"),
    ],
)
def test_inner_quotation_mark_does_not_end_the_answer(text, closing_mark, expected):
    reply = feed_reply(build_template(), text, closing_mark=closing_mark)
    assert (reply.answer, reply.cut_off) == (expected, False)


PARTS_TEMPLATE = tiny_models.CHAT_TEMPLATE.replace(
    "{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"
)


@pytest.mark.parametrize(
    ("filename", "template"),
    [
        ("chat_template.json", tiny_models.CHAT_TEMPLATE),
        ("processor_config.json", tiny_models.CHAT_TEMPLATE),
        ("chat_template.json", PARTS_TEMPLATE),
    ],
    ids=["chat_template.json", "processor_config.json", "content as parts"],
)
def test_processor_template_gives_chat_turns(tmp_path, filename, template):
    tiny_models.build_model().save_pretrained(tmp_path)
    tiny_models.build_tokenizer(False).save_pretrained(tmp_path)
    (tmp_path / filename).write_text(json.dumps({"chat_template": template}))
    expected_ids = tiny_models.get_backbone().read("A note.").token_ids("Who?")
    loaded = Backbone.load(str(tmp_path), dtype="float32")
    wrapped = Backbone(loaded.model, transformers.AutoTokenizer.from_pretrained(tmp_path), ModelSpec("tiny"))
    for backbone in (loaded, wrapped):
        assert backbone.read("A note.").token_ids("Who?") == expected_ids
    loaded.tokenizer.chat_template = ""
    assert not PromptTokenizer(loaded.tokenizer, "tiny").has_template


def test_unusable_template_is_rejected(tmp_path):
    with pytest.raises(InputError, match="cannot render a user's message"):
        PromptTokenizer(tiny_models.build_tokenizer("Hello."), "tiny")
    tiny_models.build_tokenizer(False).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_text('{"chat_template": ')
    with pytest.raises(InputError, match=r"chat_template\.json is not valid JSON"):
        PromptTokenizer(transformers.AutoTokenizer.from_pretrained(tmp_path), "tiny")
