"""Triadic Kimi Delta Attention: `fla.ops.triadic_gdn` in which row k of slice e decays by exp(g2_e + gk_k).

Both forms run `fla.ops.kda` on keys of E K channels. gk is [B, T, H, K], and g2 [B, T, H, E].
"""

from torch import Tensor

from fla.ops.core.arguments import check_head_first
from fla.ops.core.dispatch import run
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.triadic import as_kda, parse_triads
from fla.utils.checks import check_counts, check_tensor

__all__ = ["TRIADIC_KDA", "naive_chunk_triadic_kda", "naive_recurrent_triadic_kda"]


def naive_chunk_triadic_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k2: Tensor,
    q2: Tensor,
    gk: Tensor,
    g2: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Computes triadic Kimi Delta Attention in float32.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        k2: Second keys [B, T, H, E].
        q2: Second queries [B, T, H, E].
        gk: Log decays [B, T, H, K], one for each key channel.
        g2: Log decays [B, T, H, E], one for each slice of the state.
        beta: Write strengths [B, T, H]. None means 1.
        chunk_size: A hint for other implementations.

    Returns:
        `(o, final_state)`: o is [B, T, H, V], and the state [N, H, E, K, V], or None unless `output_final_state`.
    """
    check_head_first(head_first)
    name = "naive_chunk_triadic_kda"
    x = parse_triads(name, q, k, v, k2, q2, g2, beta, scale, initial_state, cu_seqlens, gate_name="g2")
    check_tensor("gk", gk, k.shape, k.device)
    check_counts(chunk_size=chunk_size)
    return as_kda(run, name, x, output_final_state, gk, cu_seqlens=cu_seqlens)


def naive_recurrent_triadic_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k2: Tensor,
    q2: Tensor,
    gk: Tensor,
    g2: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Another name for `naive_chunk_triadic_kda`."""
    check_head_first(head_first)
    return naive_chunk_triadic_kda(q, k, v, k2, q2, gk, g2, beta, scale, initial_state, output_final_state, cu_seqlens)


TRIADIC_KDA = Recurrence(naive_chunk_triadic_kda)
