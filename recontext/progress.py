"""Progress bars on standard error. tqdm also reports in notebooks and in a cluster's log files."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

_BAR_FORMAT = "{l_bar}{bar}| {elapsed}, {remaining} left"
_DELAY_SECONDS = 5


def track_progress[T](steps: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `steps` while showing a bar labelled `description`. Pass `total` if `steps` has no length."""
    yield from tqdm(steps, desc=description, total=total, unit="item", mininterval=1, smoothing=0.1)


@contextmanager
def count_progress(description: str, total: int, unit: str) -> Iterator[Callable[[int], object]]:
    """Show a bar of `total` steps named `unit`, and yield a callback that takes a number of newly completed steps."""
    with tqdm(desc=description, total=total, unit=unit, mininterval=1, miniters=1, smoothing=0.1) as bar:
        yield bar.update


@contextmanager
def report_progress(description: str, total: float, done: float) -> Iterator[Callable[[float], object]]:
    """Show the remaining time of one task, if it takes more than a few seconds.

    Args:
        description: The bar's label.
        total: The size of the task, in any unit.
        done: The amount that was complete before this call.

    Yields:
        A callback that takes the cumulative amount completed.
    """
    with tqdm(
        desc=description,
        total=total,
        initial=done,
        bar_format=_BAR_FORMAT,
        delay=_DELAY_SECONDS,
        mininterval=1,
        leave=False,
    ) as bar:
        yield lambda completed: bar.update(completed - bar.n)
