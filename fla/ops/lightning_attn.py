"""Lightning attention: `simple_gla` in which head h of H has the log decay -8 (1 - layer_idx / num_layers) h / H."""

from typing import Any

from torch import Tensor

from fla.ops.core.arguments import head_numbers
from fla.ops.core.recurrence import Recurrence
from fla.ops.simple_gla import chunk_simple_gla, fused_recurrent_simple_gla
from fla.utils.checks import check_counts

__all__ = ["LIGHTNING_ATTN", "chunk_lightning_attn", "fused_recurrent_lightning_attn"]


def chunk_lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes lightning attention, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        layer_idx: The index of this layer. Later layers decay more slowly.
        num_layers: The depth of the model.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    decay = _decay(v, layer_idx, num_layers)
    return chunk_simple_gla(
        q, k, v, None, decay, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens, **kwargs
    )


def fused_recurrent_lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Computes lightning attention, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        layer_idx: The index of this layer. Later layers decay more slowly.
        num_layers: The depth of the model.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    decay = _decay(v, layer_idx, num_layers)
    return fused_recurrent_simple_gla(
        q,
        k,
        v,
        None,
        decay,
        scale,
        initial_state,
        output_final_state,
        reverse,
        cu_seqlens=cu_seqlens,
        out=out,
        **kwargs,
    )


def _decay(v: Tensor, layer_idx: int, num_layers: int) -> Tensor:
    check_counts(num_layers=num_layers)
    check_counts(0, layer_idx=layer_idx)
    if layer_idx > num_layers:  # the state would grow at every token
        raise ValueError(f"`layer_idx` must not exceed `num_layers`, got {layer_idx} and {num_layers}")
    return head_numbers(v) * (-8 / v.shape[2] * (1 - layer_idx / num_layers))


LIGHTNING_ATTN = Recurrence(
    chunk_lightning_attn, recurrent=fused_recurrent_lightning_attn, context_parallel=chunk_lightning_attn
)
