"""ReBased: causal attention with the weights c^2, where c = q^T k / sqrt(K). It runs as `based` does."""

from torch import Tensor

from fla.ops.based import quadratic_attention, squares, sum_by_features, uses_quadratic_kernel
from fla.ops.core.arguments import check_head_first, parse_qkv
from fla.ops.core.segments import Sequences
from fla.utils.precision import widen

__all__ = ["parallel_rebased"]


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
    # A small square is a sum of large features of both signs. So they stay in float32, and a token's own weight,
    # which is all that the first of a sequence divides by, is squared directly.
    sequences = Sequences(x.q, x.offsets)
    q, k, v = (sequences.used(widen(t)) for t in (x.q, x.k, x.v))
    own = (scale * (q * k).sum(-1, keepdim=True)).square().repeat_interleave(v.shape[2] // q.shape[2], dim=2)
    sums, weights = sum_by_features(*squares(scale * q, sequences.previous(k)), sequences.previous(v), cu_seqlens)
    sums, weights = sums + own * v, weights + own
    if return_both:
        return sums.transpose(1, 2).to(x.v.dtype), weights[..., 0].mT.to(x.v.dtype)
    return (sums / (weights + eps) if use_normalize else sums).to(x.v.dtype)
