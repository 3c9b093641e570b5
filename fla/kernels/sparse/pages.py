"""Finds keys that are listed by position, in any layout."""

import triton
import triton.language as tl


@triton.jit
def key_places(page_table, entry, column, key, is_read, table_stride, pages, page_size, columns):
    """For each position in `key`: its batch entry or page, its place in that, and whether the pool lacks its page."""
    if page_table is None:
        holder, place, is_lost = entry, column + key, tl.zeros(key.shape, tl.int1)
    else:
        page = tl.load(page_table + entry * table_stride + tl.minimum(key // page_size, columns - 1), is_read, 0)
        holder, place = tl.minimum(tl.maximum(page, 0), pages - 1).to(tl.int64), (key % page_size).to(tl.int64)
        is_lost = holder != page
    return holder, place, is_lost
