"""References of the recurrences that add k v^T to a decaying state."""

from typing import Any

from torch import Tensor

from fla import ops
from fla._compat.upstream.references.exact import heads_first, in_pytorch, off_kernels, time_first
from fla.ops.softmax.varlen import resolved_scale
from fla.utils.checks import check_counts


def naive_recurrent_gla(
    q: Tensor, k: Tensor, v: Tensor, gk: Tensor, initial_state: Tensor | None = None, output_final_state: bool = False
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gla`."""
    return in_pytorch(ops.chunk_gla, v, q, k, v, gk, None, initial_state, output_final_state)


def naive_recurrent_hgrn(
    x: Tensor, g: Tensor, initial_state: Tensor | None = None, output_final_state: bool = False
) -> tuple[Tensor, Tensor | None]:
    """`chunk_hgrn`."""
    return in_pytorch(ops.chunk_hgrn, x, x, g, initial_state, output_final_state)


def naive_chunk_hgrn(
    x: Tensor, g: Tensor, initial_state: Tensor | None = None, output_final_state: bool = False, chunk_size: int = 64
) -> tuple[Tensor, Tensor | None]:
    """`chunk_hgrn`."""
    check_counts(chunk_size=chunk_size)
    return naive_recurrent_hgrn(x, g, initial_state, output_final_state)


def naive_recurrent_gsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Any]:
    """`chunk_gsa`. The state is `[X, Y]`, or None."""
    o, state = in_pytorch(ops.chunk_gsa, v, q, k, v, s, g, scale, initial_state, output_final_state)
    return o, state[:2] if output_final_state else None


def naive_recurrent_abc(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    s: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Any]:
    """`naive_recurrent_gsa` with heads before time."""
    q, k, v, s, g = time_first(q=q, k=k, v=v, s=s, g=g)
    o, state = naive_recurrent_gsa(q, k, v, s, g, scale, initial_state, output_final_state)
    return heads_first(o), state


def naive_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_simple_gla`."""
    return in_pytorch(ops.chunk_simple_gla, v, q, k, v, g, None, scale, initial_state, output_final_state)


def naive_chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    chunk_size: int = 64,
    scale: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_simple_gla`."""
    check_counts(chunk_size=chunk_size)
    return naive_recurrent_simple_gla(q, k, v, g, scale, initial_state, output_final_state)


def naive_parallel_simple_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """`parallel_simple_gla` with its weights [B, H, T, T]."""
    return in_pytorch(ops.parallel_simple_gla, v, q, k, v, g, scale, output_attentions=True)


def naive_recurrent_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    normalize: bool = False,
) -> tuple[Tensor, Any]:
    """`chunk_linear_attn`. The state is None unless `output_final_state`, with `normalize` too."""
    o, state = in_pytorch(ops.chunk_linear_attn, v, q, k, v, scale, initial_state, output_final_state, normalize)
    return o, state if output_final_state else None


def naive_chunk_linear_attn(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, normalize: bool = False
) -> Tensor:
    """The output of `chunk_linear_attn`."""
    return naive_recurrent_linear_attn(q, k, v, scale, normalize=normalize)[0]


def naive_parallel_based(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, use_norm: bool = True) -> Tensor:
    """`parallel_based` with heads before time."""
    return heads_first(in_pytorch(ops.parallel_based, v, *time_first(q=q, k=k, v=v), scale, use_norm))


def naive_parallel_rebased(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, use_norm: bool = True
) -> Tensor:
    """`parallel_rebased` with heads before time, and an `eps` of 1e-6."""
    q, k, v = time_first(q=q, k=k, v=v)
    q = off_kernels(q) * resolved_scale(scale, q)
    return heads_first(in_pytorch(ops.parallel_rebased, v, q, k, v, 1e-6, use_scale=False, use_normalize=use_norm))


def naive_retention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The output of `chunk_retention`, with heads before time."""
    return heads_first(in_pytorch(ops.chunk_retention, v, *time_first(q=q, k=k, v=v))[0])


def naive_recurrent_rwkv6(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    u: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_rwkv6` with heads before time."""
    o, state = in_pytorch(
        ops.chunk_rwkv6, v, *time_first(q=q, k=k, v=v, w=w), u, scale, initial_state, output_final_state
    )
    return heads_first(o), state


def naive_log_linear_attn(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, level_scales: Tensor, scale: float = 1.0
) -> Tensor:
    """The output of `chunk_log_linear_attn`."""
    return in_pytorch(ops.chunk_log_linear_attn, v, q, k, v, g, level_scales, scale=scale)[0]
