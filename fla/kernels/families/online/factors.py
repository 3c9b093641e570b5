"""What the kernels of one chunk share: where it lies, and its per-token factors."""

import triton
import triton.language as tl

from fla.kernels.common.varlen import locate_chunk

# Rows of a chunk's factors, and of their gradients. Each of the first three is for S, and the row after it for U.
READ = tl.constexpr(0)  # how a query sees the entering state
PROBE = tl.constexpr(2)  # what a probe adds of it to the error
WRITE = tl.constexpr(4)  # how an error reaches the leaving state
CARRY = tl.constexpr(6)  # three numbers: from S to S, from U to S, and from U to U
FACTORS = tl.constexpr(7)


@triton.jit
def locate_cell(cu_seqlens, cell, sequences, length, H: tl.constexpr, SPAN: tl.constexpr):
    """The index of the chunk's first token and head among all [tokens, H], and its number of tokens."""
    _, start, _, tokens = locate_chunk(cu_seqlens, cell // H, sequences, length, SPAN)
    return start * H + cell % H, tl.minimum(tokens, SPAN)


@triton.jit
def factor_start(factors, cell, ROW: tl.constexpr, CHUNK: tl.constexpr):
    return factors + (cell.to(tl.int64) * FACTORS + ROW) * CHUNK


@triton.jit
def factor_row(factors, cell, ROW: tl.constexpr, CHUNK: tl.constexpr):
    return factor_start(factors, cell, ROW, CHUNK) + tl.arange(0, CHUNK)


@triton.jit
def load_factors(factors, cell, ROW: tl.constexpr, CHUNK: tl.constexpr, wanted=True):
    """That row for S, and for U."""
    row = factor_row(factors, cell, ROW, CHUNK)
    return tl.load(row, wanted, 0), tl.load(row + CHUNK, wanted, 0)


@triton.jit
def store_factors(factors, cell, ROW: tl.constexpr, for_s, for_u):
    row = factor_row(factors, cell, ROW, for_s.shape[0])
    tl.store(row, for_s)
    tl.store(row + for_s.shape[0], for_u)


@triton.jit
def load_carries(factors, cell, CHUNK: tl.constexpr, wanted=True):
    row = factor_start(factors, cell, CARRY, CHUNK)
    return tl.load(row, wanted, 0), tl.load(row + 1, wanted, 0), tl.load(row + 2, wanted, 0)


@triton.jit
def store_carries(factors, cell, s_to_s, u_to_s, u_to_u, CHUNK: tl.constexpr):
    row = factor_start(factors, cell, CARRY, CHUNK)
    tl.store(row, s_to_s)
    tl.store(row + 1, u_to_s)
    tl.store(row + 2, u_to_u)


@triton.jit
def query_scores(products, scale, RULE: tl.constexpr):
    """The bias of `ttt` acts as one more channel, which is 1 in every query and key."""
    return scale * products + (1 if RULE == "ttt" else 0)
