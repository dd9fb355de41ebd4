"""Opening of the files that `Document.save` writes, in every format."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from recontext.document import Document
from recontext.engine.cache import serialization
from recontext.engine.forward.prefill import reproduces_cache
from recontext.engine.model.fingerprint import hash_json
from recontext.engine.model.fingerprint_format1 import NO_TEMPLATE_DIGEST, is_format1
from recontext.engine.model.hooked_model import HookedModel
from recontext.errors import InputError
from recontext.text.prompt import Wording
from recontext.text.segmented_text import restore_extents

_UNKNOWN_HOOKS = {"unknown": "unknown"}
"""A value of `Document.prefill_hooks` that no active hooks match."""


def load_document(backbone: Any, path: Path) -> Document:
    """Open the saved document at `path` for `backbone`. Raise InputError if it is damaged or from another model."""
    if _lacks_chat_template(backbone, serialization.read_identity(path)):
        return _read_text_again(backbone, path)
    stored = serialization.load_cache(path, backbone, backbone.identity)
    text, wording = _get_text_and_wording(stored, path)
    document = Document(backbone, text, wording, cache=stored.cache)
    if hash_json(document.ids) != stored.notes["ids"]:
        raise InputError(f"{path} holds another prompt than this release builds from its text. Read the text again.")
    if is_format1(stored.identity):
        document.prefill_hooks = _infer_format1_hooks(backbone, document, path)
    else:
        document.prefill_hooks = stored.identity["hooks"]
    return document


def _get_text_and_wording(stored: serialization.StoredCache, path: Path) -> tuple[str, Wording]:
    if "text" not in stored.notes:
        raise InputError(f"{path} is one chunk of a cache directory. Pass the directory to `read` as cache_dir.")
    return restore_extents(stored.notes["text"], stored.notes), Wording(**stored.notes["wording"])


def _lacks_chat_template(model: HookedModel, stored_identity: dict[str, Any]) -> bool:
    """Return whether a file has format 1, whose release did not read a template from chat_template.json."""
    has_no_template = is_format1(stored_identity) and stored_identity.get("template") == NO_TEMPLATE_DIGEST
    return has_no_template and model.tokens.uses_processor_template


def _read_text_again(backbone: Any, path: Path) -> Document:
    """Validate a file that was saved without its chat template, and prefill its text with the template."""
    stored = serialization.load_cache(path, backbone, replace(backbone.identity, template=NO_TEMPLATE_DIGEST))
    text, wording = _get_text_and_wording(stored, path)
    # The stack level is that of the caller of `Backbone.open`.
    warnings.warn(f"{path} was saved without its model's chat template, so its text is read again.", stacklevel=4)
    with backbone.without_hooks():
        return backbone.read(text, wording)


def _infer_format1_hooks(model: HookedModel, document: Document, path: Path) -> dict[str, str]:
    """Return `prefill_hooks` for a document of format 1, which recorded neither hooks nor buffers."""
    if reproduces_cache(model, document.ids, document.prefill()):
        return {}
    with model.without_hooks():
        may_be_another_model = model.identity.has_extra_state
    if may_be_another_model:
        raise InputError(
            f"{path} was saved by another model than this {model.spec.model}, or under hooks: the weights match, "
            "but the keys and values do not. Use the same buffers and torch hooks, or read the text again."
        )
    return dict(_UNKNOWN_HOOKS)
