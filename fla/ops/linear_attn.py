"""Linear attention with no decay. For one head, with a K x V state:

    S <- S + k v^T;    o = scale S^T q

With `normalize`, z <- z + k and o is divided by scale q^T z + 1e-10. The state is then the pair (S, z), with z as
[N, 1, HV, K], and z is returned even if S is not asked for.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla._compat.torch_internals import in_func_transform
from fla.ops.core.arguments import RecurrenceVariant, check_head_first, parse_qkv, state_parts
from fla.ops.core.buffers import into_out
from fla.ops.core.dispatch import run
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.value_dtype import any_value_dtype
from fla.utils.checks import check_optional

__all__ = ["LINEAR_ATTN", "chunk_linear_attn", "fused_chunk_linear_attn", "fused_recurrent_linear_attn"]
_CHUNK = RecurrenceVariant("chunk_linear_attn")
_RECURRENT = RecurrenceVariant("fused_recurrent_linear_attn", stepwise=True)
_EPS = 1e-10
_COLUMNS = 8  # equal ones that each sum the weights: the kernels would pad fewer
State = Tensor | tuple[Tensor | None, Tensor | None] | None


def chunk_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Any]:
    """Computes linear attention, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        initial_state: S, or with `normalize` the pair `(S, z)`, with z as [N, 1, HV, K].
        normalize: Whether to divide o by the sum of its weights.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and S [N, HV, K, V], or None unless `output_final_state`. With
        `normalize` the state is `(S, z)`.
    """
    check_head_first(head_first)
    return _attend(_CHUNK, q, k, v, initial_state, output_final_state, normalize, cu_seqlens, scale=scale)


def fused_recurrent_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State = None,
    output_final_state: bool = False,
    reverse: bool = False,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Any]:
    """Computes linear attention, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        initial_state: S, or with `normalize` the pair `(S, z)`, with z as [N, 1, HV, K].
        normalize: Whether to divide o by the sum of its weights. Unlike in the chunked form, it is off by default.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and S [N, HV, K, V], or None unless `output_final_state`. With
        `normalize` the state is `(S, z)`.
    """
    check_head_first(head_first)
    results = _attend(
        _RECURRENT, q, k, v, initial_state, output_final_state, normalize, cu_seqlens, scale=scale, reverse=reverse
    )
    return into_out(out, results)


@any_value_dtype
def _attend(
    variant: RecurrenceVariant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Any,
    keep: bool,
    normalize: bool,
    cu_seqlens: Tensor | None,
    **keywords: Any,
) -> Any:
    if not normalize:
        return run(variant, q, k, v, initial_state=state, output_final_state=keep, cu_seqlens=cu_seqlens, **keywords)
    x, _ = parse_qkv(variant.name, q, k, v, cu_seqlens)
    memory, z = (state, None) if isinstance(state, Tensor) else state_parts(state, "S", "z")
    sequences, heads, key_size, _ = x.state_shape(v_first=False)
    check_optional("initial_state[1]", z, (sequences, 1, heads, key_size), v.device)
    q, k, v = (t.float() if t.dtype == torch.float16 else t for t in (x.q, x.k, x.v))  # the sums overflow float16
    sum_up = partial(run, variant, q, k, cu_seqlens=cu_seqlens, **keywords)
    z = None if z is None else z[:, 0, ..., None].expand(-1, -1, -1, _COLUMNS)
    weights, z = sum_up(v.new_ones(*v.shape[:3], _COLUMNS), initial_state=z, output_final_state=True)
    sums, memory = sum_up(v, initial_state=memory, output_final_state=keep)
    o = sums / (weights[..., :1] + _EPS) if in_func_transform() else _Divide.apply(sums, weights)
    return o.to(x.v.dtype), (memory, z[:, None, ..., 0].contiguous())


class _Divide(torch.autograd.Function):
    """Its backward pass moves half the bytes that autograd's would."""

    @staticmethod
    def forward(ctx: Any, sums: Tensor, weights: Tensor) -> Tensor:
        weights = weights[..., :1] + _EPS
        ctx.save_for_backward(sums, weights)
        return sums / weights

    @staticmethod
    def backward(ctx: Any, do: Tensor) -> tuple[Tensor, Tensor]:
        sums, weights = ctx.saved_tensors
        d_sums = do / weights
        d_weights = (d_sums * sums).sum(-1, keepdim=True, dtype=torch.promote_types(do.dtype, torch.float32))
        return d_sums, d_weights.expand(-1, -1, -1, _COLUMNS) / (-_COLUMNS * weights)


fused_chunk_linear_attn = chunk_linear_attn
LINEAR_ATTN = Recurrence(chunk_linear_attn, recurrent=partial(fused_recurrent_linear_attn, normalize=True))
