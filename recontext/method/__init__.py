"""Evidence replay: the recipe, the replay loop, its selectors, and the head sets that they read."""

__all__ = [
    "attention_selector",
    "attribution",
    "control_selectors",
    "copy_edits",
    "cues",
    "defaults",
    "document_context",
    "focused",
    "head_profiling",
    "head_resolver",
    "head_set",
    "pool",
    "recipe",
    "relevance",
    "replay",
    "selector_query",
]
