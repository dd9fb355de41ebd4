"""The keys and values of finished turns, so that a follow-up computes only its own tokens."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from recontext.engine import Context, PathStore, insert_paths
from recontext.text.conversation import Turn, get_history

_TurnKey = tuple[tuple[Turn, ...], str]
"""The turns before a user's message, and that message."""


def _iterate_turn_keys(history: tuple[Turn, ...]) -> Iterator[_TurnKey]:
    """Yield the key of each turn of `history`, from the last to the first."""
    for index in reversed(range(len(history))):
        yield history[:index], history[index].user


class TurnCache:
    """Keeps the most recent turns of one document: up to `token_limit` tokens, and always the last turn.

    It never copies the document's cache. A turn that it lacks is computed again, with the same result up to rounding.
    """

    def __init__(self, token_limit: int) -> None:
        self._store = PathStore(token_limit)

    @contextmanager
    def restore_turns(self, context: Context, questions: Sequence[str]) -> Iterator[None]:
        """Share suffixes in `context` inside this block, starting with the stored turns before `questions`."""
        if not _can_reuse_tokens(context):
            yield
            return
        found_paths = (self._store.find_path(_iterate_turn_keys(get_history(question))) for question in questions)
        paths = list({id(path): path for path in found_paths if path is not None}.values())
        token_limit = 2 * context.batch_token_limit + sum(path.cache.length for path in paths)
        with context.suffix_runner.share_tree(token_limit):
            assert context.suffix_runner.shared_tree is not None
            insert_paths(context.suffix_runner.shared_tree, paths)
            yield

    def store_turn(self, context: Context, question: str, message: str, suffix_ids: Sequence[int]) -> None:
        """Inside `restore_turns`, keep `suffix_ids`, which end with `message`, the user's message for `question`."""
        tree = context.suffix_runner.shared_tree
        if tree is not None and _can_reuse_tokens(context):
            self._store.store_path((get_history(question), message), tree, suffix_ids)


def _can_reuse_tokens(context: Context) -> bool:
    """Return whether stored tokens are valid: interventions change them, and a recurrent state cannot branch."""
    return not context.has_interventions and not context.model.is_hybrid
