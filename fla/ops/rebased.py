"""ReBased: causal attention with the weights c^2, where c = q^T k / sqrt(K). It runs as `based` does."""

from typing import Any

from torch import Tensor

from fla.kernels.args import Inputs
from fla.ops.based import quadratic_attention, squares, sum_by_features, uses_quadratic_kernel
from fla.ops.core.arguments import check_head_first, parse_qkv, state_parts
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.segments import Sequences
from fla.ops.core.value_dtype import any_value_dtype
from fla.utils.precision import widen

__all__ = ["REBASED", "parallel_rebased"]


@any_value_dtype
def parallel_rebased(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eps: float = 1e-5,
    use_scale: bool = True,
    use_normalize: bool = True,
    return_both: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes ReBased's causal attention. It has no state.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        eps: Added to the sum of the weights.
        use_scale: Whether to divide q^T k by sqrt(K).
        use_normalize: Whether to divide o by the sum of its weights.
        return_both: Whether to return the two sides of that division.

    Returns:
        o [B, T, HV, V], or with `return_both` its numerator [B, HV, T, V] and its denominator [B, HV, T].
    """
    check_head_first(head_first)
    x, scale = parse_qkv("parallel_rebased", q, k, v, cu_seqlens, scale=None if use_scale else 1.0)
    if uses_quadratic_kernel(x):
        o, totals = quadratic_attention(
            x, [0.0, 0.0, scale * scale], float(eps) if use_normalize and not return_both else None
        )
        return (o.transpose(1, 2), totals.transpose(0, 1).to(o.dtype)) if return_both else o
    sums, weights, _ = _as_linear_attention(x, scale, None, False)
    if return_both:
        return sums.transpose(1, 2).to(x.v.dtype), weights[..., 0].mT.to(x.v.dtype)
    return (sums / (weights + eps) if use_normalize else sums).to(x.v.dtype)


def _as_linear_attention(x: Inputs, scale: float, state: Any, keep_state: bool) -> tuple[Tensor, Tensor, Any]:
    """Returns the numerator, the denominator and the state: the sums before the last token, and its key and value."""
    # A small square is a sum of large features of both signs. So they stay in float32, and a token's own weight,
    # which is all that the first of a sequence divides by, is squared directly.
    earlier, last_k, last_v = state_parts(state, "sums", "k", "v")
    sequences = Sequences(x.q, x.cu_seqlens)
    q, k, v = (sequences.used(widen(t)) for t in (x.q, x.k, x.v))
    own = (scale * (q * k).sum(-1, keepdim=True)).square().repeat_interleave(v.shape[2] // q.shape[2], dim=2)
    q_features, k_features = squares(scale * q, sequences.previous(k, last_k))
    previous_v = sequences.previous(v, last_v)
    sums, weights, earlier = sum_by_features(q_features, k_features, previous_v, x.cu_seqlens, earlier, keep_state)
    if keep_state:
        if state is None:
            last_k, last_v = k.new_zeros(x.sequences, *k.shape[2:]), v.new_zeros(x.sequences, *v.shape[2:])
        state = (earlier, sequences.last(k, last_k), sequences.last(v, last_v))
    return sums + own * v, weights + own, state if keep_state else None


def _continue(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eps: float = 1e-5,
    use_scale: bool = True,
    use_normalize: bool = True,
    *,
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Any, Any]:
    if initial_state is None and not output_final_state:
        return parallel_rebased(q, k, v, eps, use_scale, use_normalize, cu_seqlens=cu_seqlens), None
    x, scale = parse_qkv("parallel_rebased", q, k, v, cu_seqlens, scale=None if use_scale else 1.0)
    sums, weights, state = _as_linear_attention(x, scale, initial_state, output_final_state)
    return (sums / (weights + eps) if use_normalize else sums).to(x.v.dtype), state


REBASED = Recurrence(_continue)
