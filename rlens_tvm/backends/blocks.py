"""Arithmetic for cutting work into blocks, and for listing the ways to do it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any


def combinations(**options: Sequence[int]) -> Iterator[dict[str, Any]]:
    for values in itertools.product(*(dict.fromkeys(values) for values in options.values())):
        yield dict(zip(options, values, strict=True))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def even_block(total: int, most: int, multiple: int = 1) -> int:
    """The block size that cuts `total` into the fewest near-equal blocks of about `most`."""
    return round_up(ceil_div(total, ceil_div(total, max(1, most))), multiple)


def imbalance(tasks: int, threads: int) -> float:
    """The busiest thread's fraction of the tasks."""
    return ceil_div(tasks, threads) / tasks


def pieces(total: int, step: int) -> list[tuple[int, int]]:
    """The size and the count of the whole steps, and then of the edge, where there are any."""
    return [piece for piece in ((step, total // step), (total % step, 1)) if all(piece)]


def even_pieces(total: int, most: int) -> list[tuple[int, int]]:
    """The same for the fewest pieces of up to `most`, whose sizes differ by one at most."""
    count = ceil_div(total, most)
    size, larger = divmod(total, max(1, count))
    return [piece for piece in ((size + 1, larger), (size, count - larger)) if all(piece)]
