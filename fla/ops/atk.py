"""The preconditioner of keys. It damps the channels that recent keys have used most, by a factor between 1/x and x:

    A <- exp(g) A + beta k^2;    r = ln(A + eps) - log_atk_scale;    m = x^(-r / (1 + |r|))

k is [B, T, H, K], g and beta [B, T, H], `log_atk_scale` [H], and A [N, H, K]. `chunk_size` changes no result.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fla.ops.core.arguments import RecurrenceVariant, parse_qkv, state_parts
from fla.ops.core.custom_op import KernelOp, needs_gradient, nonempty_on_kernels, or_zeros
from fla.ops.core.dispatch import run
from fla.ops.core.linear_scan import allocate_state, scan
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.segments import Sequences
from fla.ops.cp.comm import entering_elementwise
from fla.ops.cp.context import local_cu_seqlens
from fla.ops.nn.l2norm import l2_normalize
from fla.utils.allocation import allocate_like
from fla.utils.checks import check_cu_seqlens, check_optional, check_tensor
from fla.utils.precision import widen

__all__ = ["ATK", "chunk_atk_bwd", "chunk_atk_fwd", "recompute_atk_fwd"]
DEFAULT_LOG_SCALE = -0.2
MAX_KEY_SIZE = 256  # a chunk of wider keys does not fit a program's registers


def chunk_atk_fwd(
    k: Tensor,
    beta: Tensor,
    log_g: Tensor | None = None,
    chunk_size: int = 64,
    initial_A_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Preconditions keys. It is differentiable, so this family's other two functions are never needed.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        k: Keys [B, T, H, K].
        beta: Write strengths [B, T, H] of A.
        log_g: Log decays [B, T, H] of A, or None.
        initial_A_state: [N, H, K]. None means zero.
        x: The preconditioner scales a channel by 1/x to x.
        eps: Added to A inside the logarithm.
        log_atk_scale: The value [H] of ln A at which a channel keeps its size. None means -0.2.

    Returns:
        `(m k, A)`: the scaled keys [B, T, H, K], and the final A, or None unless `output_final_state`.
    """
    operands = (k, log_g, beta, log_atk_scale, initial_A_state, cu_seqlens, x, eps)
    scaled, state, _ = precondition(*operands, False, ("log_g", "beta"), lean=True)
    return scaled, state if output_final_state else None


def recompute_atk_fwd(
    k: Tensor,
    beta: Tensor,
    log_g: Tensor | None,
    chunk_size: int = 64,
    initial_A_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | None = None,
) -> tuple[Tensor, None, None, None]:
    """Returns m k, and the workspaces `ac`, `a` and `sa` for `chunk_atk_bwd`, which here needs none.

    The arguments are those of `chunk_atk_fwd`.
    """
    scaled, _ = chunk_atk_fwd(k, beta, log_g, chunk_size, initial_A_state, False, cu_seqlens, x, eps, log_atk_scale)
    return scaled, None, None, None


def chunk_atk_bwd(
    k: Tensor,
    g_raw: Tensor,
    beta: Tensor,
    dk_precond: Tensor,
    ac: Tensor | None,
    a: Tensor | None,
    sa: Tensor | None,
    chunk_size: int = 64,
    initial_A_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | None = None,
    dat: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Computes the gradients of `chunk_atk_fwd`, whose other arguments it takes.

    Args:
        g_raw: The forward pass's `log_g`, [B, T, H].
        dk_precond: The gradient [B, T, H, K] of the scaled keys.
        ac, a, sa: Workspaces of any shape, which are not needed.
        dat: The gradient [N, H, K] of the final A, or None.

    Returns:
        The gradients of k, beta, `g_raw`, `log_atk_scale` and `initial_A_state`. The last is None without one.
    """
    check_tensor("k", k, ("B", "T", "H", "K"))
    check_tensor("dk_precond", dk_precond, k.shape, k.device)
    if log_atk_scale is None:
        log_atk_scale = widen(k.new_zeros(k.shape[2])) + DEFAULT_LOG_SCALE
    given = {"k": k, "beta": beta, "g_raw": g_raw, "log_atk_scale": log_atk_scale}
    given |= {} if initial_A_state is None else {"initial_A_state": initial_A_state}
    for name, tensor in given.items():
        check_tensor(name, tensor)
    with torch.enable_grad():
        leaves = {name: widen(tensor.detach()).requires_grad_() for name, tensor in given.items()}
        k, beta, g, log_scale = leaves["k"], leaves["beta"], leaves["g_raw"], leaves["log_atk_scale"]
        state = leaves.get("initial_A_state")
        scaled, final, _ = precondition(k, g, beta, log_scale, state, cu_seqlens, x, eps, False, ("g_raw", "beta"))
    check_optional("dat", dat, final.shape, final.device)
    outputs, upstream = ([scaled], [dk_precond]) if dat is None else ([scaled, final], [dk_precond, dat])
    gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
    return (*gradients, None) if state is None else gradients


def precondition(
    k: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    log_scale: Tensor | float | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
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
    check_optional("initial_A_state", state, (check_cu_seqlens(cu_seqlens, k), *k.shape[2:]), k.device)
    for name, value in (("x", x), ("eps", eps)):
        if not isinstance(value, int | float) or not value > 0:
            raise ValueError(f"`{name}` must be a positive number, got {value!r}")
    dtype = torch.promote_types(k.dtype, torch.float32)
    if isinstance(log_scale, int | float | None):
        log_scale = k.new_full(k.shape[2:3], DEFAULT_LOG_SCALE if log_scale is None else log_scale, dtype=dtype)
    check_tensor("log_atk_scale", log_scale, k.shape[2:3], k.device)
    g = k.new_zeros(k.shape[:3]) if g is None else g
    beta = k.new_ones(k.shape[:3]) if beta is None else beta
    if nonempty_on_kernels(k) and k.shape[3] <= MAX_KEY_SIZE:
        tensors = (k, g, beta, log_scale, state)
        keep = not lean or needs_gradient(*tensors)
        scaled, final, normal, _ = _FORWARD(*tensors, cu_seqlens, math.log(x), float(eps), normalize, keep)
        return scaled, final, normal if normalize else k
    sequences = Sequences(k, cu_seqlens)
    wide = widen(sequences.used(k))
    wide = l2_normalize(wide) if normalize else wide
    moments, final = scan(sequences.used(beta[..., None]).to(dtype) * wide.square(), g[..., None], state, cu_seqlens)
    rho = (moments + eps).log() - log_scale[:, None].to(dtype)
    return (wide * (-math.log(x) * rho / (1 + rho.abs())).exp()).to(k.dtype), final, wide.to(k.dtype)


def run_preconditioned(
    variant: RecurrenceVariant,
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
    context, cu_seqlens = keywords.get("cp_context"), keywords.get("cu_seqlens")
    if context is not None:
        cu_seqlens = local_cu_seqlens(context, q, initial_A_state=initial_A_state)
    parsed, _ = parse_qkv(variant.name, q, k, v, cu_seqlens)
    q, k, v = parsed.q, parsed.k, parsed.v
    if variant.by_channel and v.shape[2] > q.shape[2]:  # each value head has a preconditioner of its own
        q, k = (t.repeat_interleave(v.shape[2] // q.shape[2], dim=2) for t in (q, k))
    settings = (x, eps, bool(normalize), ("g_atk", "beta_atk"))
    if context is not None and context.reach:
        keys, decays, rates = map(context.tail, (k, g_atk, beta_atk))
        final = precondition(keys, decays, rates, log_atk_scale, None, None, *settings)[1]
        total = final.new_zeros(()) if decays is None else decays.to(final.dtype).sum(1)[..., None]
        initial_A_state = entering_elementwise(final, total, context)
    scaled, moments, k = precondition(k, g_atk, beta_atk, log_atk_scale, initial_A_state, cu_seqlens, *settings)
    keywords["state_v_first"] = transposed or keywords.get("state_v_first", False)
    o, state, *entering = run(variant, l2_normalize(q) if normalize else q, scaled, v, g, beta, probe=k, **keywords)
    return o, state, None if state is None else moments, *entering


def preconditioned_recurrence(chunk: Callable[..., Any], recurrent: Callable[..., Any], *names: str) -> Recurrence:
    """For layers, whose state is the pair (S, A). `names` are those of the positional arguments."""

    def adapt(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*inputs: Any, initial_state: Any = None, **keywords: Any) -> tuple[Tensor, Any]:
            matrix, moments = state_parts(initial_state, "S", "A")
            named = dict(zip(names[: len(inputs)], inputs, strict=True))
            o, matrix, moments = function(**named, initial_state=matrix, initial_A_state=moments, **keywords)
            return o, None if matrix is None else (matrix, moments)

        return call

    return Recurrence(chunk=adapt(chunk), recurrent=adapt(recurrent), context_parallel=adapt(chunk))


def _allocate(
    k: Tensor,
    g: Tensor,
    beta: Tensor,
    log_scale: Tensor,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    log_x: float,
    eps: float,
    normalize: bool,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    from fla.kernels.families.key_preconditioner import CHUNK
    from fla.kernels.families.linear_scan import allocate_entering

    normal = allocate_like(k) if normalize else None
    entering = allocate_entering(k if keep else k[:, :0], cu_seqlens, CHUNK, *k.shape[2:])
    return allocate_like(k), allocate_state(k, cu_seqlens), normal, entering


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
    cu_seqlens: Tensor | None,
    log_x: float,
    eps: float,
    normalize: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    d_log_scale = allocate_like(log_scale, torch.float32)
    return allocate_like(k), allocate_like(g), allocate_like(beta), d_log_scale, allocate_state(k, cu_seqlens)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.log_x, ctx.eps, ctx.normalize, ctx.kept = inputs
    *_, entering = output
    ctx.mark_non_differentiable(entering)
    ctx.save_for_backward(entering, *tensors)


def _differentiate(ctx: Any, d_scaled: Tensor | None, d_final: Any, d_normal: Any, _: None) -> tuple[Tensor, ...]:
    entering, k, *rest = ctx.saved_tensors
    settings = (ctx.log_x, ctx.eps, ctx.normalize)
    if not ctx.kept:  # a graph that was traced without gradients
        with torch.no_grad():
            entering = _FORWARD(k, *rest, *settings, True)[-1]
    d_normal = d_normal if ctx.normalize else None
    return _BACKWARD(or_zeros(d_scaled, k), d_final, d_normal, entering, k, *rest, *settings)


_FORWARD = KernelOp("atk_forward", "families.key_preconditioner:forward", _allocate)
_BACKWARD = KernelOp("atk_backward", "families.key_preconditioner:backward", _allocate_gradients)
_FORWARD.register_autograd(_differentiate, _save)


def _continue(
    k: Tensor, beta: Tensor, log_g: Tensor | None = None, *, initial_state: Tensor | None = None, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    return chunk_atk_fwd(k, beta, log_g, initial_A_state=initial_state, **keywords)


ATK = Recurrence(_continue)  # state.recur(ATK, k, beta, log_g) returns m k
