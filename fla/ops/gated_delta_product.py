"""DeltaProduct: each token decays the state once, takes `num_householder` steps of the delta rule, and reads.

With n steps, q is [B, T, H, K] and g [B, T, HV]; k is [B, T n, H, K], v [B, T n, HV, V] and beta [B, T n, HV], the
steps of a token being consecutive. `cu_seqlens` counts tokens.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.core.arguments import RecurrenceVariant, check_head_first
from fla.ops.core.dispatch import run
from fla.ops.core.recurrence import Recurrence
from fla.ops.cp.context import local_cu_seqlens
from fla.utils.checks import check_counts, check_cu_seqlens, check_tensor

if TYPE_CHECKING:  # added at run time by `fla._compat.upstream_names`
    from fla._compat.upstream.references.delta import chunk_gated_delta_product_ref, naive_recurrent_gated_delta_product  # noqa: F401

__all__ = ["GATED_DELTA_PRODUCT", "chunk_gated_delta_product"]
_CHUNK = RecurrenceVariant("chunk_gated_delta_product", erase=True)
_RECURRENT = _CHUNK._replace(stepwise=True)


def chunk_gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    num_householder: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Any]:
    """Computes DeltaProduct, with n = `num_householder` steps of the delta rule for each token.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T * n, H, K]. The steps of a token are consecutive.
        v: Values [B, T * n, HV, V].
        g: Log decays [B, T, HV], or None for no decay.
        beta: Write strengths [B, T * n, HV]. None means 1.
        num_householder: n.
        cu_seqlens: Counts tokens, not steps.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    check_head_first(head_first)
    return _attend(
        _CHUNK,
        q,
        k,
        v,
        g,
        beta,
        num_householder,
        cu_seqlens,
        cu_seqlens_cpu,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        cp_context=cp_context,
    )


def _attend(
    variant: RecurrenceVariant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    num_householder: int,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, Any]:
    check_counts(num_householder=num_householder)
    check_tensor("q", q, ("B", "T", "H", "K"))
    if (context := keywords.get("cp_context")) is not None:
        cu_seqlens, cu_seqlens_cpu = local_cu_seqlens(context, q), None
        keywords["cp_context"] = context.stretched(num_householder)
    check_cu_seqlens(cu_seqlens, q, cu_seqlens_cpu)
    steps, (batch, length) = num_householder, q.shape[:2]
    check_tensor("v", v, (batch, length * steps, "HV", "V"))
    if g is not None:
        check_tensor("g", g, (batch, length, v.shape[2]))
        g = F.pad(g[:, :, None], (0, 0, 0, steps - 1)).flatten(1, 2)
    q = q if steps == 1 else torch.stack([q] * steps, 2).flatten(1, 2)
    o, state = run(variant, q, k, v, g, beta, cu_seqlens=None if cu_seqlens is None else cu_seqlens * steps, **keywords)
    return o[:, steps - 1 :: steps].contiguous(), state


def _by_token(
    variant: RecurrenceVariant, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor, **options: Any
) -> Any:
    """A layer passes k, v and beta as [B, T, n, ...], since a cache needs one row for each token."""
    return _attend(variant, q, k.flatten(1, 2), v.flatten(1, 2), g, beta.flatten(1, 2), k.shape[2], **options)


GATED_DELTA_PRODUCT = Recurrence(
    partial(_by_token, _CHUNK), recurrent=partial(_by_token, _RECURRENT), context_parallel=partial(_by_token, _CHUNK)
)
