"""The gated Oja rule with an erase gate b and a write gate c in beta's place. For one head, with a K x V state:

    S <- S Diag(exp gv);    S <- S + (c k - S (b v)) v^T;    o = scale S^T q

q, k and c are [B, T, H, K], v, gv, b and o [B, T, H, V], and states [N, H, K, V]. Both gates multiply elementwise.
"""

from typing import Any

from torch import Tensor

from fla.ops.core.arguments import parse_qkv, warn_others
from fla.ops.core.custom_op import KernelOp, may_be_differentiated, nonempty_on_kernels
from fla.ops.core.linear_scan import allocate_state
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.value_decay import decay_by_column
from fla.ops.core.value_dtype import any_value_dtype
from fla.ops.nn.l2norm import l2_normalize
from fla.utils.allocation import allocate_tokens
from fla.utils.checks import check_optional, check_tensor

__all__ = [
    "GATED_OJA_RULE2",
    "chunk_gated_oja_rule2",
    "fused_recurrent_gated_oja_rule2",
    "naive_recurrent_gated_oja_rule2",
]
_LARGEST_STEP_STATE = 128 * 256  # numbers that the token-by-token kernel holds in registers


@any_value_dtype
def chunk_gated_oja_rule2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gv: Tensor,
    b: Tensor,
    c: Tensor,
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
    """Computes the two-gate Oja rule, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K].
        v: Values [B, T, H, V].
        gv: Log decays [B, T, H, V].
        b: Erase gates [B, T, H, V].
        c: Write gates [B, T, H, K].
        use_q_l2norm: Whether to scale q to unit length.
        use_k_l2norm: The same for k. `use_qk_l2norm_in_kernel` sets both.

    Returns:
        `(o, final_state)`: o is [B, T, H, V], and the state [N, H, K, V], or None unless `output_final_state`.
    """
    warn_others("chunk_gated_oja_rule2", kwargs)
    q, k, v, scale = _check(q, k, v, gv, b, c, initial_state, cu_seqlens, scale=scale, cu_seqlens_cpu=cu_seqlens_cpu)
    q = l2_normalize(q) if use_q_l2norm or use_qk_l2norm_in_kernel else q
    k = l2_normalize(k) if use_k_l2norm or use_qk_l2norm_in_kernel else k
    written, probe = (c * k).to(k.dtype), (b * v).to(v.dtype)
    o, state = decay_by_column(q, written, v, gv, None, initial_state, cu_seqlens, probe, scale)
    return o, state if output_final_state else None


@any_value_dtype
def fused_recurrent_gated_oja_rule2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gv: Tensor,
    b: Tensor,
    c: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_q_l2norm: bool = False,
    use_k_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_oja_rule2` token by token: for decoding. With gradients it runs the chunked algorithm."""
    warn_others("fused_recurrent_gated_oja_rule2", kwargs)
    q, k, v, scale = _check(q, k, v, gv, b, c, initial_state, cu_seqlens, scale=scale)
    norms = bool(use_q_l2norm or use_qk_l2norm_in_kernel), bool(use_k_l2norm or use_qk_l2norm_in_kernel)
    tensors = (q, k, v, gv, b, c)
    fits = nonempty_on_kernels(q) and q.shape[3] * v.shape[3] <= _LARGEST_STEP_STATE
    if not fits or may_be_differentiated(*tensors, initial_state):
        return chunk_gated_oja_rule2(*tensors, scale, initial_state, output_final_state, *norms, cu_seqlens)
    o, state = _STEP(*tensors, initial_state, cu_seqlens, scale, *norms)
    return o, state if output_final_state else None


def naive_recurrent_gated_oja_rule2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gv: Tensor,
    b: Tensor,
    c: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_oja_rule2` in plain PyTorch, token by token."""
    q, k, v, scale = _check(q, k, v, gv, b, c, initial_state, None, scale=scale)
    state = allocate_state(q, None, v.shape[3]).zero_()
    state, o = state if initial_state is None else state + initial_state, v.new_empty(v.shape)
    for t in range(q.shape[1]):
        query, key, value, decay, erase, write = (x[:, t].to(state.dtype) for x in (q, k, v, gv, b, c))
        state = state * decay.exp()[..., None, :]
        error = write * key - (state * (erase * value)[..., None, :]).sum(-1)
        state = state + error[..., None] * value[..., None, :]
        o[:, t] = scale * (state * query[..., None]).sum(-2)
    return o, state if output_final_state else None


def _check(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gv: Tensor,
    b: Tensor,
    c: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    **keywords: Any,
) -> tuple[Tensor, Tensor, Tensor, float]:
    """Returns q, k and v in one dtype, and the scale."""
    x, scale = parse_qkv("gated_oja_rule2", q, k, v, cu_seqlens, **keywords)
    check_tensor("v", v, (*q.shape[:3], "V"))
    for name, gate, like in (("gv", gv, v), ("b", b, v), ("c", c, k)):
        check_tensor(name, gate, like.shape, q.device)
    check_optional("initial_state", state, x.state_shape(v_first=False), q.device)
    return x.q, x.k, x.v, scale


def _allocate_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gv: Tensor,
    b: Tensor,
    c: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    unit_q: bool,
    unit_k: bool,
) -> tuple[Tensor, Tensor]:
    return allocate_tokens(v, cu_seqlens), allocate_state(q, cu_seqlens, v.shape[3])


_STEP = KernelOp("oja_step", "families.oja_step:step", _allocate_step, replay=True)
GATED_OJA_RULE2 = Recurrence(chunk_gated_oja_rule2, recurrent=fused_recurrent_gated_oja_rule2)
