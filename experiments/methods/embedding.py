"""Text embeddings from a sentence-transformers model, and the retriever that ranks sentences by them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np

from experiments.methods.cost import charge_to_document, count_encoder_flops
from recontext.engine import HookedModel
from recontext.errors import InputError
from recontext.method.document_context import DocumentContext
from recontext.method.selector_query import Query
from recontext.text.passages import PassageIndex
from recontext.text.spans import Span

DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_PREFERRED_WINDOW = 512
"""The default embedder is configured for 256 tokens, which would split an A-MEM note."""


@dataclass(frozen=True)
class Embedder:
    """A sentence-transformers model. It runs on the CPU, leaving device memory to the document's cache."""

    model: Any

    def encode(self, texts: Sequence[str], backbone: HookedModel | None = None) -> np.ndarray:
        """Return unit vectors [text, dimension], and add their FLOPs to the counter of `backbone`.

        A text that exceeds the window has the mean of its chunks' vectors, weighted by their token counts.
        """
        chunks = [(index, *chunk) for index, text in enumerate(texts) for chunk in self._split_text(text)]
        text_indices, chunk_texts, token_counts = map(list, zip(*chunks, strict=True))
        chunk_vectors = self.model.encode(chunk_texts, normalize_embeddings=True, show_progress_bar=False)
        count_encoder_flops(backbone, self.model.transformers_model, sum(token_counts))
        vectors = np.zeros((len(texts), chunk_vectors.shape[1]), dtype=np.float32)
        np.add.at(vectors, text_indices, chunk_vectors * np.maximum(token_counts, 1)[:, None])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def _split_text(self, text: str) -> list[tuple[str, int]]:
        """Split `text` into chunks that fit the window, and return each with its token count."""
        tokenizer = self.model.tokenizer
        offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False).offset_mapping
        window = self.model.max_seq_length - tokenizer.num_special_tokens_to_add()
        if len(offsets) <= window:
            return [(text, len(offsets))]
        chunk_tokens = window // 2  # A chunk that starts inside a word can have more tokens when it is encoded alone.
        chunk_offsets = [offsets[start : start + chunk_tokens] for start in range(0, len(offsets), chunk_tokens)]
        return [(text[chunk[0][0] : chunk[-1][1]], len(chunk)) for chunk in chunk_offsets]


@cache
def load_embedder(name: str) -> Embedder:
    """Load the sentence-transformers model `name` once per process, or raise InputError."""
    try:
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(name, device="cpu")
    except ImportError as error:
        raise InputError(
            f'The embedder {name} needs the amem extra: in the checkout, run pip install ".[amem]".'
        ) from error
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the embedder {name}: {str(error).splitlines()[0]}") from error
    position_count = getattr(model.transformers_model.config, "max_position_embeddings", _PREFERRED_WINDOW)
    model.max_seq_length = max(model.max_seq_length, min(_PREFERRED_WINDOW, position_count))
    model.tokenizer.split_special_tokens = True
    return Embedder(model)


@dataclass(frozen=True)
class EmbeddingScorer:
    """Scores sentences, each with its passage's heading, by their cosine to the question under `embedder`."""

    embedder: str

    def load_encoder(self) -> Embedder:
        """Return the embedder."""
        return load_embedder(self.embedder)

    def embed_sentences(self, document: DocumentContext, span_tokens: int) -> np.ndarray:
        """Return [sentence, dimension] for `document`, which is embedded once."""

        def compute_vectors() -> np.ndarray:
            passages = PassageIndex.from_sentences(document.text, document.prompt.candidates(span_tokens).spans)
            return self.load_encoder().encode(passages.get_texts_with_headings(), backbone=document.model)

        key = "embeddings", self.embedder, span_tokens
        with charge_to_document(document, key):
            return document.memoize_for_document(key, compute_vectors)

    def __call__(self, query: Query) -> np.ndarray:
        """Return scores [sentence] for the question of `query`."""
        (question_vector,) = self.load_encoder().encode([query.question], backbone=query.document.model)
        return self.embed_sentences(query.document, query.span_tokens) @ question_vector


@dataclass(frozen=True)
class EmbeddingSelector:
    """A selector that ranks sentences by `score_sentences`."""

    reads_document: ClassVar[bool] = False

    score_sentences: EmbeddingScorer

    def __call__(self, query: Query) -> list[Span]:
        """Return the sentences, highest score first."""
        return query.ranked(self.score_sentences(query))
