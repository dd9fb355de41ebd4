"""Shards of a run, and the lock files that show which shards are being written."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from recontext.errors import InputError

Shard = tuple[int, int]
"""A shard's index, from 0, and the number of shards."""

_FILENAME_PATTERN = re.compile(r"(\d+)-of-([1-9]\d*)\.")


def parse_shard(text: str) -> Shard:
    """Parse `text` of the form `i/n`, where i counts from 0."""
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"shard must be i/n with i from 0 to n-1, such as 0/4, got {text!r}.")
    return int(match[1]), int(match[2])


def format_shard_name(shard: Shard) -> str:
    """Return `i-of-n`, which names the files of `shard`."""
    return f"{shard[0]}-of-{shard[1]}"


def is_in_shard(index: int, shard: Shard) -> bool:
    """Return whether the element at `index` belongs to `shard`."""
    shard_index, shard_count = shard
    return index % shard_count == shard_index


def has_overlap(first: Shard, second: Shard) -> bool:
    """Return whether some index belongs to both shards, by the Chinese remainder theorem."""
    return (first[0] - second[0]) % math.gcd(first[1], second[1]) == 0


def parse_shard_filename(path: Path) -> Shard | None:
    """Return the shard in the name of `path`, if there is one."""
    match = _FILENAME_PATTERN.search(path.name)
    return (int(match[1]), int(match[2])) if match else None


def has_missing_shards(paths: Iterable[Path]) -> bool:
    """Return whether some index belongs to none of the shards of `paths`, the record files of one run."""
    shards = [shard for shard in map(parse_shard_filename, paths) if shard]
    if not shards:
        return False
    period = math.lcm(*(shard_count for _, shard_count in shards))
    covered = {index for shard_index, shard_count in shards for index in range(shard_index, period, shard_count)}
    return len(covered) < period


def find_active_shards(lock_directory: Path) -> list[Shard]:
    """Return the shards whose lock file in `lock_directory` is held by a writer."""
    shards = []
    for path in lock_directory.glob("*-of-*.lock"):
        try:
            with FileLock(path, timeout=0):
                pass
        except Timeout:
            shards.append(parse_shard_filename(path))
    return [shard for shard in shards if shard]
