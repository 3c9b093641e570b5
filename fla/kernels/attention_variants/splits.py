"""The grid of the decode kernels: a `part` is one query, one head and one split of the history, newest first."""

import triton
import triton.language as tl

from fla.kernels.attention.indexing import locate_keys

SIZES = ["query_tokens", "key_tokens", "entry_tokens", "pages", "columns", "window", "splits"]


@triton.jit
def locate_split(
    part, lengths, page_table, query_tokens, key_tokens, window, splits, H: tl.constexpr, GRAIN: tl.constexpr,
    OWN: tl.constexpr,
):  # fmt: skip
    """Returns the head, the batch entry, the column of its first key, the query's position, and the split's keys.

    All splits but the oldest have one length, a multiple of `GRAIN`. A short history leaves the last ones empty.
    """
    query = part // splits // H
    entry, column, count = locate_keys(None, lengths, page_table, query // query_tokens, key_tokens)
    own = count - query_tokens + query % query_tokens
    oldest, end = tl.maximum(own - window + 1, 0), own + OWN
    share = tl.cdiv(tl.maximum(end - oldest, 0), splits * GRAIN) * GRAIN
    high = end - part % splits * share
    return part // splits % H, entry, column, own, tl.maximum(high - share, oldest), high


@triton.jit
def _look_up(table, page_number, columns):
    return tl.load(table + tl.maximum(page_number, 0) % columns)


@triton.jit
def locate_cells(
    newest, is_wanted, page_table, entry, column, key_tokens, entry_tokens, pages, columns, SMALL_PAGES: tl.constexpr
):  # fmt: skip
    """The cache's token for each position from `newest` back, and whether to read it: not from outside the pool.

    Unless `SMALL_PAGES`, the tile lies in at most two pages, which saves two divisions for each position.
    """
    back = tl.arange(0, is_wanted.shape[0])
    if page_table is None:
        return entry * entry_tokens + column + newest - back, is_wanted
    else:
        table = page_table + entry * columns
        if SMALL_PAGES:
            page, place = _look_up(table, (newest - back) // key_tokens, columns), (newest - back) % key_tokens
        else:
            number, place = newest // key_tokens, newest % key_tokens - back
            page = tl.where(place < 0, _look_up(table, number - 1, columns), _look_up(table, number, columns))
            place = tl.where(place < 0, place + key_tokens, place)
        return page.to(tl.int64) * entry_tokens + place, is_wanted & (page >= 0) & (page < pages)
