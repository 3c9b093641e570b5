"""Matches the documents that `position_ids` mark in a call to the sequences of a filled cache."""

from itertools import accumulate
from typing import NamedTuple

from fla.state.batch import Batch


class Continuation(NamedTuple):
    """For each sequence of a call: the cached sequence that it continues, unless it is new."""

    sources: list[int]
    is_new: list[bool]


def match_documents(batch: Batch, held: int, held_per_row: tuple[int, ...] | None) -> Continuation | None:
    """Returns None if sequence n simply continues cached sequence n.

    A document at position 0 is new. If that is true of all but each row's first, the rows are streams of documents
    that were cut anywhere, and a row's first document continues its last cached one.

    Args:
        batch: The call's layout.
        held: The sequences in the cache.
        held_per_row: How many of them each row of the last call had, if `position_ids` gave any row several.
    """
    if batch.restarts is None:
        return None
    is_new = list(batch.restarts)
    per_row, held_per_row = batch.documents_per_row or (1,) * batch.rows, held_per_row or (1,) * held
    if held == len(is_new) and not any(is_new):
        return None
    ends = list(accumulate(per_row))
    is_stream = all(all(is_new[end - count + 1 : end]) for end, count in zip(ends, per_row, strict=True))
    if is_stream and len(held_per_row) == batch.rows:
        lasts = zip(accumulate(held_per_row), per_row, strict=True)
        return Continuation([end - 1 for end, count in lasts for _ in range(count)], is_new)
    return Continuation(list(range(held)), is_new) if held == len(is_new) else None
