"""The gated Oja rule: the delta rule with the roles of key and value exchanged. For one head, with a K x V state:

    S <- S Diag(exp gv);    S <- S + beta (k - S v) v^T;    o = scale S^T q

q and k are [B, T, H, K], v, gv and o [B, T, HV, V], beta [B, T, HV], and states [N, HV, K, V]. It is stable while
beta |v|^2 <= 2, and v is never normalised here.
"""

from typing import Any

import torch
from torch import Tensor

from fla.ops.core.arguments import parse_qkv, warn_others
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.value_decay import decay_by_column
from fla.ops.core.value_dtype import any_value_dtype
from fla.ops.nn.l2norm import l2_normalize
from fla.utils.checks import check_optional

__all__ = ["GATED_OJA_RULE", "chunk_gated_oja_rule", "fused_recurrent_gated_oja_rule"]


@any_value_dtype
def chunk_gated_oja_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gv: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_q_l2norm: bool = False,
    use_k_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Computes the gated Oja rule.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, HV, V].
        gv: Log decays [B, T, HV, V], or None for no decay.
        beta: Write strengths [B, T, HV]. None means 1.
        use_q_l2norm: Whether to scale q to unit length.
        use_k_l2norm: The same for k. `use_qk_l2norm_in_kernel` sets both.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state [N, HV, K, V], or None unless `output_final_state`.
    """
    warn_others("chunk_gated_oja_rule", kwargs)
    x, scale = parse_qkv("chunk_gated_oja_rule", q, k, v, cu_seqlens, scale=scale, cu_seqlens_cpu=cu_seqlens_cpu)
    q, k, v = x.q, x.k, x.v
    check_optional("gv", gv, v.shape, q.device)
    check_optional("beta", beta, v.shape[:3], q.device)
    check_optional("initial_state", initial_state, x.state_shape(v_first=False), q.device)
    q = l2_normalize(q) if use_q_l2norm or use_qk_l2norm_in_kernel else q
    k = l2_normalize(k) if use_k_l2norm or use_qk_l2norm_in_kernel else k
    if (group := v.shape[2] // q.shape[2]) > 1:
        q, k = (t.repeat_interleave(group, dim=2) for t in (q, k))
    gv, beta = torch.zeros_like(v) if gv is None else gv, v.new_ones(v.shape[:3]) if beta is None else beta
    o, state = decay_by_column(q, k, v, gv, beta, initial_state, cu_seqlens, None, scale)
    return o, state if output_final_state else None


@any_value_dtype
def fused_recurrent_gated_oja_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_q_l2norm: bool = False,
    use_k_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_oja_rule` with optional gates. It runs the chunked algorithm too."""
    return chunk_gated_oja_rule(
        q, k, v, gv, beta, scale, initial_state, output_final_state, use_q_l2norm, use_k_l2norm, cu_seqlens, **kwargs
    )


GATED_OJA_RULE = Recurrence(chunk_gated_oja_rule)
