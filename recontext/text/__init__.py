"""Text processing that needs no model: files, sentences, tokens, prompts and items."""

__all__ = [
    "atomic",
    "bm25",
    "conversation",
    "directory_walk",
    "evidence_copy",
    "file_io",
    "file_segments",
    "item",
    "message_files",
    "messages",
    "passages",
    "prompt",
    "quotes",
    "segmented_text",
    "segments",
    "spans",
    "splitters",
    "template",
    "tokenization",
    "word_segmentation",
]
