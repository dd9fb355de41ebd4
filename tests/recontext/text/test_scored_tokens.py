"""The scored tokens decode to exactly the prompt and the answer, for any tokenizer, wording and answer."""

import random
import string
from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from experiments.methods.outcome import ScoredAnswers
from experiments.plan.catalogue import build_measures
from probes.common.answer_position import AnswerPosition
from probes.head_scores import score_heads
from recontext import Backbone, Document, HeadSet, Span, Wording
from recontext.engine.context import Context
from recontext.text.item import Item
from recontext.text.prompt import Prompt
from recontext.text.tokenization import PromptTokenizer
from tests.conftest import SMOL
from tests.helpers import tiny_models

FIRST_CHARACTERS = [*string.punctuation, *"aZ07é£€−“‘«„「（¿…—北ह🙂\u0301", " ", "\n", "\u00a0", "\t$"]
ANSWER_BODIES = ["5 million", "8", "Oslo", "s", "京", "x) and y.", "🙂 ok", " two\nlines"]
WORDINGS = [  # each with the text that separates its reply from an answer
    (Wording(), ""),
    (Wording.named("paper"), " "),
    (Wording.named("long"), " "),
    *((Wording(reply=f"It is {mark}"), "") for mark in ("“", "«", "「", "(", "[", "'", "\\boxed{")),
    (Wording(reply="Answer: "), " "),
    (Wording(reply="Answer:\n"), ""),
    (Wording(reply=""), ""),
    (Wording(instruction="", evidence_header="/", question_prefix="", question_suffix=""), ""),
]
TEXT = "The mill cost $5 million. Greta Norby sold it for 7 crowns to Hugo Lind!"
SPECIAL_TOKENS = ["<s>", "<|im_start|>", "<|im_end|>"]


@cache
def train_tokenizer(kind):
    """Return a BPE tokenizer whose merges cross the boundaries between the parts of a prompt."""
    corpus = [f'is "{first}{body}' for first in '$-"(.北' for body in ANSWER_BODIES] * 4
    corpus += [f"{end}\n\n{start}" for end in ".!" for start in ("Q", "Question", "Evidence", "/")] * 20
    tokenizer = Tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if kind.startswith("bytes"):
        byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "bytes")
        tokenizer.pre_tokenizer, tokenizer.decoder = byte_level, decoders.ByteLevel()
    else:
        wordings = "".join("".join(vars(wording).values()) for wording, _ in WORDINGS)
        alphabet = sorted({*string.printable, *wordings, *"".join(FIRST_CHARACTERS + ANSWER_BODIES)} - {" "})
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        if kind == "metaspace":
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:  # Llama 2's original: a space is prepended to every segment between control tokens
            steps = [normalizers.Prepend("▁"), normalizers.Replace(Regex(" "), "▁")]
            tokenizer.normalizer = normalizers.Sequence(steps)
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=tiny_models.CHAT_TEMPLATE
    )


TRAINED = ["bytes", "bytes, unsplit", "metaspace", "prepend"]
PRETRAINED = [pytest.param(name, marks=pytest.mark.pretrained) for name in (SMOL, "ibm-granite/granite-4.0-350m")]


@cache
def render_prompt(tokenizer, wording, question, pool):
    evidence = "".join(f"\n{wording.bullet}{span.text}" for span in pool)
    question_text = wording.question_prefix + question + wording.question_suffix
    parts = [wording.instruction, TEXT, evidence and wording.evidence_header + evidence, question_text]
    message = {"role": "user", "content": "\n\n".join(filter(None, parts))}
    turn = tokenizer.apply_chat_template([message], tokenize=False, add_generation_prompt=True, enable_thinking=False)
    return turn + wording.reply.rstrip(" ")


@pytest.mark.parametrize("name", [*TRAINED, *PRETRAINED])
def test_scored_tokens_decode_to_the_prompt_and_the_answer(name):
    tokenizer = train_tokenizer(name) if name in TRAINED else transformers.AutoTokenizer.from_pretrained(name)
    tokens, rng = PromptTokenizer(tokenizer, name), random.Random(0)
    merged_count = unmerged_count = 0
    for wording, separator in WORDINGS:
        prompt = Prompt(tokens, TEXT, wording)
        for first_character in FIRST_CHARACTERS:
            answer = first_character + rng.choice(ANSWER_BODIES)
            question, pool = rng.choice(["What?", "/usr?", "$5?"]), rng.choice([(), (Span.of(TEXT, 0, 25),)])
            prompt_text, answer_text = render_prompt(tokenizer, wording, question, pool), answer.strip()
            if not separator and answer_text[0] == wording.reply[-1:]:
                answer_text = answer_text[1:].strip()  # the reply's mark is the answer's
            prompt_ids, answer_ids = (
                prompt.prefix.ids + prompt.build_suffix(question, pool).ids,
                prompt.answer_ids(answer),
            )

            joint_ids = tokenizer.encode(prompt_text + separator + answer_text, add_special_tokens=False)
            assert tokens.decode(prompt_ids + answer_ids, True) == tokens.decode(joint_ids, True), (wording, answer)
            hf_prompt_ids = tokenizer.encode(prompt_text, add_special_tokens=False)
            assert tokens.decode(prompt_ids, True) == tokens.decode(hf_prompt_ids, True), (wording, question)
            if joint_ids[: len(hf_prompt_ids)] != hf_prompt_ids:
                merged_count += 1
            elif wording.reply:  # with no merge, the answer has the tokens that the tokenizer gives it in context
                assert answer_ids == joint_ids[len(hf_prompt_ids) :], (wording, answer)
                unmerged_count += 1
    assert merged_count >= 4 and unmerged_count >= 400


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        ('is "', '"Hey Jude"', 'is "Hey Jude'),
        ('is "', '"Help" and "Rain"', 'is "Help" and "Rain"'),
        ('is "', 'the song "Help"', 'is "the song "Help"'),
        ('is "', '"', 'is ""'),
        ("is “", "“Help”", "is “Help"),
        ("is (", "(b)", "is (b)"),
        ("is", '"Hey Jude"', 'is "Hey Jude"'),
    ],
)
def test_quoted_answer_has_one_opening_mark(reply, answer, expected):
    tokens = PromptTokenizer(train_tokenizer("bytes"), "bytes")
    prompt = Prompt(tokens, TEXT, Wording(reply=reply))
    assert tokens.decode(prompt.build_suffix("What?").ids + prompt.answer_ids(answer)).endswith("\n" + expected)


@pytest.fixture(scope="module")
def document():
    backbone = Backbone(tiny_models.build_model(), train_tokenizer("bytes"))
    backbone.head_set = HeadSet("tiny", tiny_models.HEADS, "qr", "none", fingerprint=backbone.fingerprint)
    return Document(backbone, TEXT)


@pytest.fixture(params=["$5 million", "-8", '"Oslo"', "北京"])
def item(request):
    evidence = (Span.of(TEXT, 0, 25),)
    return replace(Item("id", TEXT, "What?", (request.param,)), evidence=evidence, max_new_tokens=1)


def encode_answer(item):
    """Return the expected tokens: a byte-level tokenizer encodes an answer with no context."""
    return train_tokenizer("bytes").encode(item.answers[0].strip('"'), add_special_tokens=False)


def compute_eager_logprob(document, item):
    prompt_ids, answer_ids = document.token_ids(item.question), encode_answer(item)
    output = tiny_models.run_eager_reference(document.backbone, prompt_ids + answer_ids)
    logits = output.logits[0, len(prompt_ids) - 1 : -1]
    return logits.log_softmax(-1)[torch.arange(len(answer_ids)), answer_ids].mean()


def test_document_scores_the_answer_alone(document, item):
    expected = compute_eager_logprob(document, item)
    tiny_models.assert_close(document.logprob(item.question, item.answers[0]), expected)
    tiny_models.assert_close(document.attribution(item.question, item.answers[0]).logprob, expected)


@pytest.mark.parametrize(
    "method",
    ["vanilla", {"name": "attnsharp", "tau": 1.0}, {"name": "dysco", "boost": 1.0}],
    ids=["vanilla", "attnsharp", "dysco"],
)
def test_method_at_its_neutral_setting_scores_the_answer_alone(document, item, method):
    ((measurement,),) = (list(measure(document, item)) for measure in build_measures([method]))
    tiny_models.assert_close(measurement.metrics["answer_logprob"], compute_eager_logprob(document, item))


@pytest.mark.parametrize("method", ["recontext", "gold", "dac"])
def test_method_with_another_prompt_scores_the_answer_alone(document, item, method, monkeypatch):
    scored = []
    generate_replies = Context.generate_replies

    def record_gold(context, suffixes, replies, gold=None, rounds=None):
        scored.extend(zip(suffixes, gold or [], strict=False))
        generate_replies(context, suffixes, replies, gold, rounds)

    monkeypatch.setattr(Context, "generate_replies", record_gold)
    for measure in build_measures([method]):
        list(measure(document, item))
    suffix_ids, gold_ids = scored[0]
    assert document.backbone.tokens.decode(suffix_ids).endswith(Wording.reply)
    assert gold_ids == [encode_answer(item)]


def test_probes_target_the_answer_alone(document, item, monkeypatch):
    target = AnswerPosition.from_item(document, item)
    assert target.leading_ids + target.answer_ids == encode_answer(item)
    observe_suffixes = Mock(wraps=document.observe_suffixes)
    monkeypatch.setattr(document, "observe_suffixes", observe_suffixes)
    score_heads(document, item, causal=False)
    first_batch = observe_suffixes.call_args_list[0].args[0]
    assert first_batch[0] == document.prompt.build_suffix(item.question).ids + encode_answer(item)[:-1]


def test_wrong_answers_are_scored_as_written(document):
    item = Item("id", TEXT, "How much?", ("$5 million",))
    answers = ScoredAnswers.from_item(document.prompt, item, seed=0)
    assert answers.gold == [encode_answer(item)]
    assert [document.backbone.tokens.decode(ids) for (ids,) in answers.wrong] == ["7 crowns"]
