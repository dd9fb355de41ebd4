"""An external retriever as a selector: a cross-encoder ranks BM25's shortlist."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from experiments.methods.cost import count_encoder_flops
from recontext.engine import HookedModel
from recontext.errors import InputError
from recontext.method import control_selectors
from recontext.method.document_context import DocumentContext
from recontext.method.selector_query import Query
from recontext.text.spans import Span

_PAIRS_PER_BATCH = 32


def _check_pair_length(token_count: int, tokenizer: Any, config: Any) -> None:
    """Raise InputError if a question and a sentence of `token_count` tokens in total exceed the reranker's window."""
    window = min(tokenizer.model_max_length, config.max_position_embeddings)
    if token_count > window:
        raise InputError(
            f"The question and a sentence have {token_count} of the reranker's tokens, and its window is {window}. "
            "Lower span_tokens, or shorten the question."
        )


@dataclass(frozen=True)
class CrossEncoder:
    """A sequence classifier with one output. It runs on the CPU, leaving device memory to the document's cache."""

    tokenizer: Any
    model: Any

    def score_texts(self, question: str, texts: Sequence[str], backbone: HookedModel | None = None) -> np.ndarray:
        """Score the relevance of `texts` to `question`, [text], and add the FLOPs to the counter of `backbone`."""
        scores = []
        for batch in itertools.batched(texts, _PAIRS_PER_BATCH):
            questions = [question] * len(batch)
            pairs = self.tokenizer(questions, list(batch), padding=True, return_tensors="pt", verbose=False)
            _check_pair_length(pairs.input_ids.shape[1], self.tokenizer, self.model.config)
            count_encoder_flops(backbone, self.model, int(pairs.attention_mask.sum()))
            with torch.no_grad():
                scores.append(self.model(**pairs).logits[:, 0].float().numpy())
        return np.concatenate(scores)


@contextmanager
def _explain_load_error(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the reranker {name}: {str(error).splitlines()[0]}") from error


@cache
def _load_tokenizer_and_config(name: str) -> tuple[Any, Any]:
    with _explain_load_error(name):
        return AutoTokenizer.from_pretrained(name, split_special_tokens=True), AutoConfig.from_pretrained(name)


@cache
def load_cross_encoder(name: str) -> CrossEncoder:
    """Load the model `name`, or raise InputError if it is missing or is not a cross-encoder."""
    tokenizer, _ = _load_tokenizer_and_config(name)
    with _explain_load_error(name):
        model, loading_info = AutoModelForSequenceClassification.from_pretrained(name, output_loading_info=True)
    if loading_info["missing_keys"] or model.config.num_labels != 1:
        raise InputError(
            f"{name} is not a cross-encoder: it has no trained classification head with one output. "
            "Set reranker to a model that has one."
        )
    return CrossEncoder(tokenizer, model)


@dataclass(frozen=True)
class Reranker:
    """A selector that ranks BM25's top `shortlist` sentences with the cross-encoder `model`."""

    reads_document: ClassVar[bool] = False

    model: str
    shortlist: int

    def load_encoder(self) -> CrossEncoder:
        """Return the cross-encoder, which is loaded once per process."""
        return load_cross_encoder(self.model)

    def check_question(self, document: DocumentContext, question: str, span_tokens: int) -> None:
        """Raise InputError if `question` and a shortlisted sentence exceed the reranker's window. Loads no weights."""
        tokenizer, config = _load_tokenizer_and_config(self.model)
        shortlisted = control_selectors.rank_by_bm25(document, question, span_tokens)[: self.shortlist]
        pairs = tokenizer([question] * len(shortlisted), [span.labelled_text for span in shortlisted], verbose=False)
        _check_pair_length(max(map(len, pairs.input_ids)), tokenizer, config)

    def __call__(self, query: Query) -> list[Span]:
        """Return the shortlisted sentences, highest score first."""
        shortlisted = control_selectors.select_by_bm25(query)[: self.shortlist]
        texts = [span.labelled_text for span in shortlisted]
        scores = self.load_encoder().score_texts(query.question, texts, backbone=query.document.model)
        return [shortlisted[index] for index in np.argsort(-scores, kind="stable")]
