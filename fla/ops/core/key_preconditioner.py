"""The preconditioner of keys, and the delta rule that writes along its result. `fla.ops.atk` has the formulas."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla.ops.core.arguments import Kind
from fla.ops.core.composed_checks import check_optional, checked, state_parts
from fla.ops.core.custom_op import KernelOp, needs_gradient
from fla.ops.core.dispatch import run
from fla.ops.core.linear_scan import allocate_state, locate, on_kernels, or_zeros, scan
from fla.ops.core.recurrence import Recurrence
from fla.ops.cp.comm import entering_elementwise
from fla.ops.cp.context import own_offsets
from fla.ops.nn.l2norm import unit
from fla.utils.allocation import allocate_like
from fla.utils.checks import check_offsets, check_tensor
from fla.utils.precision import widen

DEFAULT_LOG_SCALE = -0.2
MAX_KEY_SIZE = 256  # a chunk of wider keys does not fit a program's registers


def precondition(
    k: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    log_scale: Tensor | float | None,
    state: Tensor | None,
    offsets: Tensor | None,
    x: float,
    eps: float,
    normalize: bool,
    names: tuple[str, str],
    lean: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns m k, the final A, and k, which is first normalised if asked. Errors call g and beta by their `names`.

    `lean` spends a little time to save memory, where no gradient is needed.
    """
    check_tensor("k", k, ("B", "T", "H", "K"))
    check_optional(names[0], g, k.shape[:3], k.device)
    check_optional(names[1], beta, k.shape[:3], k.device)
    check_optional("initial_A_state", state, (check_offsets(offsets, k), *k.shape[2:]), k.device)
    for name, value in (("x", x), ("eps", eps)):
        if not isinstance(value, int | float) or not value > 0:
            raise ValueError(f"`{name}` must be a positive number, got {value!r}")
    dtype = torch.promote_types(k.dtype, torch.float32)
    if isinstance(log_scale, int | float | None):
        log_scale = k.new_full(k.shape[2:3], DEFAULT_LOG_SCALE if log_scale is None else log_scale, dtype=dtype)
    check_tensor("log_atk_scale", log_scale, k.shape[2:3], k.device)
    g = k.new_zeros(k.shape[:3]) if g is None else g
    beta = k.new_ones(k.shape[:3]) if beta is None else beta
    if on_kernels(k) and k.shape[3] <= MAX_KEY_SIZE:
        tensors = (k, g, beta, log_scale, state)
        keep = not lean or needs_gradient(*tensors)
        scaled, final, normal, _ = _FORWARD(*tensors, offsets, math.log(x), float(eps), normalize, keep)
        return scaled, final, normal if normalize else k
    sequences = locate(k, offsets)
    wide = widen(sequences.used(k))
    wide = unit(wide) if normalize else wide
    moments, final = scan(sequences.used(beta[..., None]).to(dtype) * wide.square(), g[..., None], state, offsets)
    rho = (moments + eps).log() - log_scale[:, None].to(dtype)
    return (wide * (-math.log(x) * rho / (1 + rho.abs())).exp()).to(k.dtype), final, wide.to(k.dtype)


def attend(
    kind: Kind,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    g_atk: Tensor | None,
    beta_atk: Tensor | None,
    initial_A_state: Tensor | None,
    normalize: bool,
    transposed: bool,
    x: float,
    eps: float,
    log_atk_scale: Tensor | float | None,
    **keywords: Any,
) -> tuple[Any, ...]:
    """Returns `(o, S, A)`, and the intermediate states if asked."""
    context, offsets = keywords.get("cp_context"), keywords.get("cu_seqlens")
    if context is not None:
        offsets = own_offsets(context, q, initial_A_state=initial_A_state)
    q, k, v = checked(kind.name, q, k, v, offsets)[0][:3]
    if kind.by_channel and v.shape[2] > q.shape[2]:  # each value head has a preconditioner of its own
        q, k = (t.repeat_interleave(v.shape[2] // q.shape[2], dim=2) for t in (q, k))
    settings = (x, eps, bool(normalize), ("g_atk", "beta_atk"))
    if context is not None and context.reach:
        keys, decays, rates = map(context.tail, (k, g_atk, beta_atk))
        final = precondition(keys, decays, rates, log_atk_scale, None, None, *settings)[1]
        total = final.new_zeros(()) if decays is None else decays.to(final.dtype).sum(1)[..., None]
        initial_A_state = entering_elementwise(final, total, context)
    scaled, moments, k = precondition(k, g_atk, beta_atk, log_atk_scale, initial_A_state, offsets, *settings)
    keywords["state_v_first"] = transposed or keywords.get("state_v_first", False)
    o, state, *entering = run(kind, unit(q) if normalize else q, scaled, v, g, beta, probe=k, **keywords)
    return o, state, None if state is None else moments, *entering


def paired(chunk: Callable[..., Any], recurrent: Callable[..., Any], *names: str) -> Recurrence:
    """For layers, whose state is the pair (S, A). `names` are those of the positional arguments."""

    def adapt(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*inputs: Any, initial_state: Any = None, **keywords: Any) -> tuple[Tensor, Any]:
            matrix, moments = state_parts(initial_state, "S", "A")
            named = dict(zip(names[: len(inputs)], inputs, strict=True))
            o, matrix, moments = function(**named, initial_state=matrix, initial_A_state=moments, **keywords)
            return o, None if matrix is None else (matrix, moments)

        return call

    return Recurrence(chunk=adapt(chunk), recurrent=adapt(recurrent))


def _allocate(
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    log_scale: Tensor,
    state: Tensor | None,
    offsets: Tensor | None,
    log_x: float,
    eps: float,
    normalize: bool,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    from fla.kernels.families.key_preconditioner import CHUNK
    from fla.kernels.families.linear_scan import allocate_entering

    normal = allocate_like(k) if normalize else None
    entering = allocate_entering(k if keep else k[:, :0], offsets, CHUNK, *k.shape[2:])
    return allocate_like(k), allocate_state(k, offsets), normal, entering


def _allocate_gradients(
    d_scaled: Tensor,
    d_final: Tensor | None,
    d_normal: Tensor | None,
    entering: Tensor,
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    log_scale: Tensor,
    state: Tensor | None,
    offsets: Tensor | None,
    log_x: float,
    eps: float,
    normalize: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    d_log_scale = allocate_like(log_scale, torch.float32)
    return allocate_like(k), allocate_like(g), allocate_like(beta), d_log_scale, allocate_state(k, offsets)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(output[3])
    ctx.save_for_backward(output[3], *inputs[:6])
    ctx.settings, ctx.kept = inputs[6:9], inputs[9]


def _differentiate(ctx: Any, d_scaled: Tensor | None, d_final: Any, d_normal: Any, _: None) -> tuple[Tensor, ...]:
    entering, k, *rest = ctx.saved_tensors
    if not ctx.kept:  # a graph that was traced without gradients
        with torch.no_grad():
            entering = _FORWARD(k, *rest, *ctx.settings, True)[3]
    d_normal = d_normal if ctx.settings[2] else None
    return _BACKWARD(or_zeros(d_scaled, k), d_final, d_normal, entering, k, *rest, *ctx.settings)


_FORWARD = KernelOp("atk_forward", "families.key_preconditioner:forward", _allocate)
_BACKWARD = KernelOp("atk_backward", "families.key_preconditioner:backward", _allocate_gradients)
_FORWARD.register_autograd(_differentiate, _save)
