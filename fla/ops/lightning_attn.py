"""Lightning attention: `simple_gla` in which head h of H has the log decay -8 (1 - layer_idx / num_layers) h / H."""

from typing import Any

from torch import Tensor

from fla.ops.core.arguments import head_numbers
from fla.ops.simple_gla import chunk_simple_gla, fused_recurrent_simple_gla
from fla.utils.checks import check_counts

__all__ = ["chunk_lightning_attn", "fused_recurrent_lightning_attn"]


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
    """The form for training and prompts. Returns `(o, final_state)`, the second None unless asked for."""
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
    **kwargs: Any,
) -> tuple[Any, ...]:
    """The form for a few tokens."""
    decay = _decay(v, layer_idx, num_layers)
    return fused_recurrent_simple_gla(
        q, k, v, None, decay, scale, initial_state, output_final_state, reverse, cu_seqlens=cu_seqlens, **kwargs
    )


def _decay(v: Tensor, layer_idx: int, num_layers: int) -> Tensor:
    check_counts(num_layers=num_layers)
    check_counts(0, layer_idx=layer_idx)
    if layer_idx > num_layers:  # the state would grow at every token
        raise ValueError(f"`layer_idx` must not exceed `num_layers`, got {layer_idx} and {num_layers}")
    return head_numbers(v) * (-8 / v.shape[2] * (1 - layer_idx / num_layers))
