"""IsoKDN's write strength as an op. `fla.ops.iso_kdn` has the formulas; `information` is `info_scale` / K."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla.ops.core import torch_backend
from fla.ops.core.custom_op import Op, fill_present, gradients_inside_op, nonempty_on_kernels, or_zeros, present
from fla.ops.core.linear_scan import allocate_state
from fla.utils.allocation import allocate_like
from fla.utils.precision import widen


def gain_in_pytorch(
    g: Tensor,
    omega: Tensor,
    r: Tensor,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    first: Tensor | None,
    cu_seqlens: Tensor | None,
    information: float,
    key_squares: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns beta and the final c. `key_squares` [B, T, H] is |k|^2, by default 1."""
    g, gate = widen(g), "given" if A_log is None else "softplus"
    is_real = torch.ones_like(g[..., :1])
    state = allocate_state(g[..., :1], cu_seqlens).fill_(1) if first is None else first[..., None].to(g.dtype)
    squares = is_real if key_squares is None else key_squares[..., None]
    advance = partial(
        _chunk_step, partial(torch_backend.log_decay, A_log=A_log, dt_bias=dt_bias, gate=gate), information
    )
    spans = torch_backend.sequence_spans(cu_seqlens, *g.shape[:2])
    tensors = (g, omega[..., None], is_real, r[..., None], squares)
    beta, last, _ = torch_backend.scan(tensors, state, spans, torch_backend.CHUNK, advance, False)
    return beta.reshape(r.shape).clone(), last[..., 0].clone()


def _chunk_step(
    log_decay: Any, information: float, g: Tensor, omega: Tensor, is_real: Tensor, r: Tensor, squares: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    """Tensors are [sequences, heads, tokens, channels]. Past a sequence's end they are zero, and c stays."""
    kept = (2 * log_decay(g.transpose(1, 2), lower_bound=0.0)).exp().mean(-1, keepdim=True).transpose(1, 2)
    kept, r = kept.where(is_real > 0, 1), r.where(is_real > 0, 1)
    variances = []
    for a, noise, gained in zip(kept.unbind(2), omega.unbind(2), (information * squares / r).unbind(2), strict=True):
        variances.append(torch.addcdiv(noise, a, c))
        c = variances[-1].reciprocal() + gained
    z = torch.stack(variances, 2)
    return z / (r + z * squares), c


def _forward(g: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    if not nonempty_on_kernels(g):
        return *gain_in_pytorch(g, *rest), None
    from fla.kernels.families import kalman_gain as kernels

    return kernels.forward(g, *rest)


def _fake(g: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    *_, cu_seqlens, _ = rest
    last = allocate_state(g[..., 0], cu_seqlens)
    return last.new_empty(g.shape[:3]), last, last.new_empty(2, *g.shape[:3]) if nonempty_on_kernels(g) else None


def _backward(d_beta: Tensor, d_last: Tensor | None, work: Tensor | None, *inputs: Any) -> list[Tensor]:
    """Returns the gradient of each floating-point input that is present."""
    tensors, layout = inputs[:-2], inputs[-2:]
    if work is not None and nonempty_on_kernels(tensors[0]):
        from fla.kernels.families import kalman_gain as kernels

        gradients: list[Any] = kernels.backward(d_beta, d_last, work, *inputs)
        return [dx.to(x.dtype) for x, dx in zip(tensors, gradients, strict=True) if x is not None]
    return gradients_inside_op(
        lambda *leaves: gain_in_pytorch(*fill_present(tensors, leaves), *layout),
        present(tensors),
        (d_beta, d_last),
    )


def _backward_fake(d_beta: Tensor, d_last: Tensor | None, work: Tensor | None, *inputs: Any) -> list[Tensor]:
    return [allocate_like(x) for x in present(inputs[:-1])]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    (*tensors, ctx.information), (beta, _, work) = inputs, output
    ctx.mark_non_differentiable(*present([work]))
    ctx.save_for_backward(beta, work, *tensors)


def _differentiate(ctx: Any, d_beta: Tensor | None, d_last: Tensor | None, _: None) -> list[Any]:
    beta, work, *tensors = ctx.saved_tensors
    return fill_present(tensors, _BACKWARD(or_zeros(d_beta, beta), d_last, work, *tensors, ctx.information))


_INPUTS = (
    "Tensor g, Tensor omega, Tensor r, Tensor? A_log, Tensor? dt_bias, Tensor? first, Tensor? cu_seqlens, "
    "float information"
)
# Returns beta, the final c and a workspace. With `A_log`, g is raw.
kalman_gain = Op("kalman_gain", f"({_INPUTS}) -> (Tensor, Tensor, Tensor)", _forward, _fake)
_BACKWARD = Op(
    "kalman_gain_backward",
    f"(Tensor d_beta, Tensor? d_last, Tensor? work, {_INPUTS}) -> Tensor[]",
    _backward,
    _backward_fake,
)
kalman_gain.register_autograd(_differentiate, _save)
