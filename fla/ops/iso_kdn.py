"""Isotropic Kalman delta network: Kimi Delta Attention whose beta is a Kalman gain. For one head, with a precision c:

    a = mean(exp 2g);    z = a / c + omega;    beta = z / (r + z);    c <- 1 / z + info_scale / (K r)

The gain assumes keys of unit length. The process noise omega and the observation noise r are positive, [B, T, HV]. The
state is `(S, c)`, with c [N, HV]. The other shapes are those of `fla.ops.kda`.
"""

import math
from typing import Any

from torch import Tensor

from fla.kernels.args import Inputs
from fla.ops.core.arguments import RecurrenceVariant, flatten_heads, state_parts
from fla.ops.core.dispatch import run, run_in_pytorch, step
from fla.ops.core.kalman_gain import gain_in_pytorch, kalman_gain
from fla.ops.core.linear_scan import allocate_state
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.value_dtype import any_value_dtype
from fla.utils.checks import check_cu_seqlens, check_optional, check_tensor
from fla.utils.precision import widen

__all__ = [
    "ISO_KDN",
    "chunk_iso_kdn",
    "fused_recurrent_iso_kdn",
    "iso_kdn_gain",
    "naive_iso_kdn_gain",
    "naive_recurrent_iso_kdn",
]
_CHUNK = RecurrenceVariant("chunk_iso_kdn", erase=True, by_channel=True)
_RECURRENT = RecurrenceVariant("fused_recurrent_iso_kdn", erase=True, by_channel=True, stepwise=True)
# Keywords of `chunk_kda` that contradict the gain, or that it has no form for.
_REFUSED = (
    "beta",
    "cp_context",
    "safe_gate",
    "lower_bound",
    "allow_neg_eigval",
    "use_beta_sigmoid_in_kernel",
    "return_intermediate_states",
    "reverse",
    "gk",
    "gv",
)
State = tuple[Tensor | None, Tensor | None]


@any_value_dtype
def chunk_iso_kdn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    omega: Tensor,
    r: Tensor,
    scale: float | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    info_scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, State | None]:
    """Computes the isotropic Kalman delta rule, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Keys [B, T, H, K], of unit length unless `use_qk_l2norm_in_kernel`.
        v: Values [B, T, HV, V].
        g: Log decays [B, T, HV, K], one for each key channel.
        omega: Process noise [B, T, HV], positive.
        r: Observation noise [B, T, HV], positive.
        initial_state: `(S, c)`, [N, HV, K, V] and [N, HV]. None stands for an S of 0 and for a c of 1.
        info_scale: Scales the precision that a token adds. None means K.

    Returns:
        `(o, final_state)`: o is [B, T, HV, V], and the state `(S, c)`, or None unless `output_final_state`.
    """
    return _attend(
        _CHUNK,
        Inputs(q, k, v, g, None, A_log, dt_bias, cu_seqlens=cu_seqlens),
        omega,
        r,
        initial_state,
        info_scale,
        scale=scale,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        state_v_first=state_v_first,
        cu_seqlens_cpu=cu_seqlens_cpu,
        **kwargs,
    )


@any_value_dtype
def fused_recurrent_iso_kdn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    omega: Tensor,
    r: Tensor,
    scale: float | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    info_scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, State | None]:
    """`chunk_iso_kdn` token by token: for decoding."""
    return _attend(
        _RECURRENT,
        Inputs(q, k, v, g, None, A_log, dt_bias, cu_seqlens=cu_seqlens),
        omega,
        r,
        initial_state,
        info_scale,
        scale=scale,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        state_v_first=state_v_first,
        cu_seqlens_cpu=cu_seqlens_cpu,
        **kwargs,
    )


def iso_kdn_gain(
    g: Tensor,
    omega: Tensor,
    r: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    info_scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Computes the write strength of `chunk_iso_kdn` alone. Here the state is c [N, HV].

    Returns:
        `(beta, c)`: beta is [B, T, HV] in float32, and c is None unless `output_final_state`.
    """
    information = _check_gain(g, omega, r, initial_state, info_scale, cu_seqlens, cu_seqlens_cpu)
    beta, c, _ = kalman_gain(g, omega, r, None, None, initial_state, cu_seqlens, information)
    return beta, c if output_final_state else None


def naive_iso_kdn_gain(
    k: Tensor,
    g: Tensor,
    omega: Tensor,
    r: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    info_scale: float | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`iso_kdn_gain` in plain PyTorch, for keys [B, T, H, K] of any length.

    beta is z / (r + z |k|^2), and the precision that a token adds is multiplied by |k|^2.
    """
    information = _check_gain(g, omega, r, initial_state, info_scale)
    check_tensor("k", k, (*g.shape[:2], "H", g.shape[3]), g.device)
    if k.shape[2] == 0 or g.shape[2] % k.shape[2]:
        raise ValueError(f"`g` has {g.shape[2]} heads, which is no multiple of the {k.shape[2]} heads of `k`")
    squares = widen(k).square().sum(-1).repeat_interleave(g.shape[2] // k.shape[2], 2)
    beta, c = gain_in_pytorch(g, omega, r, None, None, initial_state, None, information, squares)
    return beta, c if output_final_state else None


def naive_recurrent_iso_kdn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    omega: Tensor,
    r: Tensor,
    scale: float | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    info_scale: float | None = None,
) -> tuple[Tensor, State | None]:
    """`chunk_iso_kdn` in plain PyTorch, token by token, with the gain of `naive_iso_kdn_gain`."""
    matrix, c = state_parts(initial_state, "S", "c")
    beta, c = naive_iso_kdn_gain(k, g, omega, r, c, True, info_scale)
    o, matrix = run_in_pytorch(
        _CHUNK, q, k, v, g, beta, chunk_size=1, scale=scale, initial_state=matrix, output_final_state=True
    )
    return o, (matrix, c) if output_final_state else None


def _attend(
    variant: RecurrenceVariant,
    x: Inputs,
    omega: Tensor,
    r: Tensor,
    state: State | None,
    info_scale: float | None,
    **keywords: Any,
) -> tuple[Tensor, State | None]:
    for name in _REFUSED:
        if name in keywords and (value := keywords.pop(name)) is not None and value is not False:
            raise ValueError(f"{variant.name} takes no `{name}`")
    matrix, c = state_parts(state, "S", "c")
    check_tensor("q", x.q, ("B", "T", "H", "K"))  # `run` checks the rest of q, k and v
    check_tensor("v", x.v, (*x.q.shape[:2], "HV", "V"), x.q.device)
    check_tensor("g", x.g, (*x.v.shape[:3], x.q.shape[3]), x.q.device)
    information = _check_gain(x.g, omega, r, c, info_scale, x.cu_seqlens)
    A_log = dt_bias = None
    if keywords["use_gate_in_kernel"]:
        A_log, dt_bias = flatten_heads(x.A_log), x.dt_bias
        check_tensor("A_log", A_log, x.v.shape[2:3], x.q.device)
        check_optional("dt_bias", dt_bias, (x.v.shape[2] * x.q.shape[3],), x.q.device)
    beta, c, _ = kalman_gain(x.g, omega, r, A_log, dt_bias, c, x.cu_seqlens, information)
    shared: dict[str, Any] = {"A_log": A_log, "dt_bias": dt_bias, "cu_seqlens": x.cu_seqlens}
    o, matrix = run(variant, x.q, x.k, x.v, x.g, beta, initial_state=matrix, **shared, **keywords)
    return o, None if matrix is None else (matrix, c)


def _check_gain(
    g: Any,
    omega: Tensor,
    r: Tensor,
    c: Tensor | None,
    info_scale: float | None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> float:
    """Returns the precision that a token adds where r is 1."""
    check_tensor("g", g, ("B", "T", "HV", "K"))
    if 0 in g.shape[2:]:
        raise ValueError(f"`g` needs heads and channels, got shape {list(g.shape)}")
    check_tensor("omega", omega, g.shape[:3], g.device)
    check_tensor("r", r, g.shape[:3], g.device)
    check_optional("initial_state", c, (check_cu_seqlens(cu_seqlens, g, cu_seqlens_cpu), g.shape[2]), g.device)
    if info_scale is not None and not (isinstance(info_scale, int | float) and 0 < info_scale < math.inf):
        raise ValueError(f"`info_scale` must be a positive number or None, got {info_scale!r}")
    return 1.0 if info_scale is None else info_scale / g.shape[3]


def _gain_for_layer(
    g: Tensor,
    omega: Tensor,
    r: Tensor,
    c: Tensor | None,
    first_precision: Tensor,
    info_scale: float | None,
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """Until a sequence has seen a token its c is 0, which stands for the learned `first_precision` [HV].

    So a blank state holds no parameter, and stays right when the weights change.
    """
    cu_seqlens = keywords.get("cu_seqlens")
    information = _check_gain(g, omega, r, c, info_scale, cu_seqlens)
    c = allocate_state(g[..., 0], cu_seqlens).zero_() if c is None else c
    start = c.where(c != 0, first_precision)
    beta, last, _ = kalman_gain(g, omega, r, keywords["A_log"], keywords["dt_bias"], start, cu_seqlens, information)
    if cu_seqlens is not None:
        return beta, last.where(cu_seqlens.diff()[:, None] > 0, c)
    return beta, last if g.shape[1] > 0 else c


def _prompt(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    omega: Tensor,
    r: Tensor,
    *,
    first_precision: Tensor,
    info_scale: float | None = None,
    initial_state: Any = None,
    **keywords: Any,
) -> tuple[Tensor, State | None]:
    """For layers: g is raw, and comes with `A_log` and `dt_bias`."""
    matrix, c = state_parts(initial_state, "S", "c")
    beta, c = _gain_for_layer(g, omega, r, c, first_precision, info_scale, keywords)
    o, matrix = run(_CHUNK, q, k, v, g, beta, initial_state=matrix, use_gate_in_kernel=True, **keywords)
    return o, None if matrix is None else (matrix, c)


def _step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    omega: Tensor,
    r: Tensor,
    *,
    first_precision: Tensor,
    info_scale: float | None = None,
    state: Any,
    output_state: Any = None,
    slots: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    matrix, c = state_parts(state, "S", "c")
    new_matrix, new_c = state if output_state is None else output_state
    c = c if slots is None else c.index_select(0, slots)
    beta, c = _gain_for_layer(g, omega, r, c, first_precision, info_scale, keywords)
    o = step(
        _CHUNK,
        q,
        k,
        v,
        g,
        beta,
        state=matrix,
        output_state=new_matrix,
        slots=slots,
        use_gate_in_kernel=True,
        **keywords,
    )
    if slots is None:
        new_c.copy_(c)
    else:
        new_c.index_copy_(0, slots, c)
    return o


ISO_KDN = Recurrence(chunk=_prompt, step=_step, takes_slots=True)
