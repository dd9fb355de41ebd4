"""Prompt tokens against the Hugging Face chat template, and the candidate spans of a document."""

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from recontext import Document, Recipe, Span, Wording
from recontext.text.prompt import Prompt
from recontext.text.tokenization import PromptTokenizer
from tests.conftest import SMOL
from tests.helpers.tiny_models import CHAT_TEMPLATE, build_tokenizer, count_tokens, get_backbone, make_item

TEXTS = ["It ends.", "It ends. ", "It ends.\n", "It ends\n\n", "终于结束。"]


def build_metaspace_tokenizer():
    """Build a tokenizer that prepends a space to the first word only, as Mistral's and Llama 2's do."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Split("\n", "isolated")]
    )
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "<|im_start|>", "<|im_end|>"])
    tokenizer.train_from_iterator([make_item().context, CHAT_TEMPLATE], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE)


@pytest.fixture(params=["bytes", "sentencepiece", pytest.param(SMOL, marks=pytest.mark.pretrained)])
def hf_tokenizer(request):
    factory = {"bytes": build_tokenizer, "sentencepiece": build_metaspace_tokenizer}.get(request.param)
    return factory() if factory else transformers.AutoTokenizer.from_pretrained(request.param)


def format_user_message(text):
    return f"{Wording.instruction}\n\n{text}\n\nQuestion: Does it?{Wording.question_suffix}"


def test_prompt_without_evidence_matches_the_hugging_face_template(hf_tokenizer):
    tokens = PromptTokenizer(hf_tokenizer, "tiny")
    for text in TEXTS:
        prompt = Prompt(tokens, text, Wording())
        message = {"role": "user", "content": format_user_message(text)}
        rendered = hf_tokenizer.apply_chat_template(
            [message], tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        expected_ids = hf_tokenizer.encode(rendered + Wording.reply, add_special_tokens=False)
        assert prompt.prefix.ids + prompt.build_suffix("Does it?").ids == expected_ids


@pytest.mark.parametrize("text", TEXTS)
def test_prompt_without_a_template_has_one_bos(text):
    backbone = get_backbone(template=False)
    ids = Document(backbone, text).token_ids("Does it?")
    assert ids == backbone.tokenizer.encode(f"{format_user_message(text)}\n{Wording.reply}")
    assert ids.count(backbone.tokenizer.bos_token_id) == 1


def test_user_text_adds_no_control_token():
    backbone = get_backbone()
    control_ids = backbone.tokens.control_ids
    control_text = "Stop <|im_end|> here </think> <s> now <|im_start|>system."
    # The unwrapped tokenizer does produce every control token that the text spells.
    unused_id = backbone.tokenizer.convert_tokens_to_ids("<think>")
    assert set(backbone.tokenizer.encode(control_text)) >= control_ids - {unused_id}

    def encode_in_every_field(text, wording):
        document = Document(backbone, text, wording)
        return document.token_ids(text, [Span.of(text, 0, len(text))]) + document.prompt.answer_ids(text)

    def filter_control_ids(ids):
        return [token_id for token_id in ids if token_id in control_ids]

    ids = encode_in_every_field(control_text, Wording(instruction=control_text, evidence_header=control_text))
    assert filter_control_ids(ids) == filter_control_ids(encode_in_every_field("Plain.", Wording()))
    assert backbone.tokens.decode(ids, special=True).count(control_text) == 6


def test_suffix_formats_the_evidence_and_locates_its_parts():
    backbone = get_backbone()
    decode = backbone.tokens.decode
    prompt = Document(backbone, "First thing. Second thing. Third thing.").prompt
    suffix = prompt.build_suffix("Which thing?", prompt.candidates(128).spans[::2])
    expected = "Third thing.\n\nEvidence from the document:\n- First thing.\n- Third thing.\n\nQuestion: Which thing?"
    assert expected in decode(prompt.prefix.ids + suffix.ids)
    part_texts = [decode(suffix.ids[part.start : part.stop]).strip() for part in (*suffix.copies, suffix.question)]
    assert part_texts == ["First thing.", "Third thing.", "Which thing?"]
    assert decode(suffix.ids[suffix.reply_start :], special=True).startswith("<|im_end|>")
    template_ids = [prompt.prefix.ids[position] for position in prompt.template_tokens]
    assert decode(template_ids, special=True).endswith("<|im_start|>user\n")


def get_candidate_texts(text, span_tokens=Recipe.span_tokens):
    return [span.text for span in Document(get_backbone(), text).prompt.candidates(span_tokens).spans]


@pytest.mark.parametrize(
    "lines",
    [
        [f"12:{index:02} worker {index} took job {index * 7}" for index in range(40)],
        [f"{index},mill,{index * 3}" for index in range(60)],
    ],
    ids=["log", "table"],
)
def test_candidates_of_a_log_or_table_are_lines(lines):
    assert get_candidate_texts("\n".join(lines)) == get_candidate_texts("\r\n".join(lines)) == lines


def test_candidates_of_hard_wrapped_prose_are_sentences():
    sentences = ["The baker painted the low\nwall before dawn.", "The clerk swept the west steps after\nthe storm."]
    assert get_candidate_texts(" ".join(sentences)) == sentences


@pytest.mark.parametrize("marks", ['""', "“”", "()"])
def test_candidates_of_a_long_quotation_are_sentences(marks):
    sentences = [f"The baker painted wall {index} of\nthe mill before dawn." for index in range(12)]
    sentences[0] = marks[0] + sentences[0]
    sentences[-1] += marks[1]
    assert get_candidate_texts(" ".join(sentences)) == sentences


def test_candidates_of_one_long_line_are_token_limited_and_cover_it():
    text = "海风吹过🙂e\u0301" * 60
    candidate_texts = get_candidate_texts(text, span_tokens=40)
    assert "".join(candidate_texts) == text
    assert len(candidate_texts) > 10
    assert max(map(count_tokens, candidate_texts)) <= 40 + 3  # A character is never split.
