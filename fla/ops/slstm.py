"""The sLSTM cell of xLSTM: exponential gates, which see the previous output. For one head, elementwise but for h R:

    (i, f, z, o) = x + h R;    m' = max(i, logsigmoid(f) + m);    F = exp(logsigmoid(f) + m - m');    I = exp(i - m')
    c <- F c + I tanh(z);    n <- F n + I;    h = sigmoid(o) c / n

The state `(h, c, n, m)` starts at zero. Each token needs the output before it, so there is no chunked form.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.kernels.families.support import MAX_SIZE
from fla.ops.core import torch_backend
from fla.ops.core.arguments import check_head_first, state_parts
from fla.ops.core.custom_op import (
    Op,
    gradients_inside_op,
    may_be_differentiated,
    nonempty_on_kernels,
    or_zeros,
    present,
)
from fla.ops.core.linear_scan import allocate_state
from fla.ops.core.recurrence import Recurrence
from fla.utils.allocation import allocate_like, allocate_tokens
from fla.utils.checks import check_cu_seqlens, check_tensor

__all__ = ["SLSTM", "fused_recurrent_slstm", "naive_recurrent_slstm"]
State = tuple[Tensor, ...]


def fused_recurrent_slstm(
    x: Tensor,
    recurrent_weight: Tensor,
    initial_state: State | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, State | None]:
    """Computes the sLSTM cell, in float32.

    Args:
        x: The input's part of the gates i, f, z and o, [B, T, 4, H, D].
        recurrent_weight: R [H, 4, D, D], each matrix indexed [input, output].
        initial_state: `(h, c, n, m)`, each [N, H, D]. None means zero.
        output_final_state: Whether to return the state after the last token.
        cu_seqlens: [N + 1] boundaries that cut a batch of one into sequences, each with its own state.
        head_first: Must be False.

    Returns:
        `(h, final_state)`: h is [B, T, H, D] in the dtype of x. The state is None unless `output_final_state`.
    """
    check_head_first(head_first)
    first = _first_state(x, recurrent_weight, initial_state, cu_seqlens)
    h, last, _ = _FORWARD(x, recurrent_weight, first, cu_seqlens, may_be_differentiated(x, recurrent_weight, first))
    return h, last.unbind(1) if output_final_state else None


def naive_recurrent_slstm(
    x: Tensor,
    recurrent_weight: Tensor,
    initial_state: State | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, State | None]:
    """`fused_recurrent_slstm` in plain PyTorch."""
    check_head_first(head_first)
    h, last = _in_pytorch(cu_seqlens, x, recurrent_weight, _first_state(x, recurrent_weight, initial_state, cu_seqlens))
    return h, last.unbind(1) if output_final_state else None


def _first_state(x: Tensor, weight: Tensor, state: State | None, cu_seqlens: Tensor | None) -> Tensor:
    """Checks the arguments, and returns the parts of the state as one tensor [N, 4, H, D]."""
    check_tensor("x", x, ("B", "T", 4, "H", "D"))
    heads, size = x.shape[3:]
    check_tensor("recurrent_weight", weight, (heads, 4, size, size), x.device)
    sequences = check_cu_seqlens(cu_seqlens, x)
    if state is None:
        return allocate_state(x, cu_seqlens).zero_()
    for index, part in enumerate(state_parts(state, "h", "c", "n", "m")):
        check_tensor(f"initial_state[{index}]", part, (sequences, heads, size), x.device)
    return torch.stack(list(state), 1).to(torch.promote_types(x.dtype, torch.float32))


def _in_pytorch(cu_seqlens: Tensor | None, x: Tensor, weight: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    i, f, z, o = x.unbind(2)
    spans = torch_backend.sequence_spans(cu_seqlens, *x.shape[:2])
    with torch.autocast(x.device.type, enabled=False):
        advance = partial(_token_step, weight.to(first.dtype))
        h, last, _ = torch_backend.scan((i, f, z, o), first, spans, 1, advance, False)
    return h.reshape(i.shape).clone(), last.contiguous()


def _token_step(weight: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
    """`rest` is the four gates [sequences, H, 1, D], then the state."""
    *gates, state = rest
    h, c, n, m = state.unbind(1)
    i, f, z, o = (torch.cat(gates, 2) + torch.einsum("nhi,hgio->nhgo", h, weight)).unbind(2)
    remembered = F.logsigmoid(f) + m
    m = torch.maximum(i, remembered)
    forget, admit = (remembered - m).exp(), (i - m).exp()
    c, n = forget * c + admit * z.tanh(), forget * n + admit
    h = o.sigmoid() * c / n
    return h[:, :, None], torch.stack([h, c, n, m], 1)


def _on_kernels(x: Tensor) -> bool:
    return nonempty_on_kernels(x) and x.shape[4] <= MAX_SIZE


def _allocate(x: Tensor, weight: Tensor, first: Tensor, cu_seqlens: Tensor | None, keep_work: bool) -> tuple[Any, ...]:
    new = first.new_empty if cu_seqlens is None else first.new_zeros
    work = new(2, *x.shape) if keep_work and _on_kernels(x) else None
    return allocate_tokens(x[:, :, 0], cu_seqlens), allocate_like(first), work


def _forward(x: Tensor, weight: Tensor, first: Tensor, cu_seqlens: Tensor | None, keep_work: bool) -> tuple[Any, ...]:
    if not _on_kernels(x):
        return *_in_pytorch(cu_seqlens, x, weight, first), None
    from fla.kernels.families import slstm

    outputs = _allocate(x, weight, first, cu_seqlens, keep_work)
    slstm.forward(x, weight, first, cu_seqlens, *outputs)
    return outputs


def _backward(
    dh: Tensor, d_last: Tensor, work: Tensor | None, x: Tensor, weight: Tensor, first: Tensor, cu_seqlens: Tensor | None
) -> list[Tensor]:
    if work is None or not _on_kernels(x):
        return gradients_inside_op(partial(_in_pytorch, cu_seqlens), (x, weight, first), (dh, d_last))
    from fla.kernels.families import slstm

    dx, d_first = allocate_tokens(x, cu_seqlens, torch.float32), allocate_like(first)
    slstm.backward(dh, d_last, weight, work, cu_seqlens, dx, d_first)
    # One matmul for each gate, whose strides need no copy.
    previous = work[1, :, :, 0].flatten(0, 1).permute(1, 2, 0)
    with torch.autocast(x.device.type, enabled=False):
        d_weight = torch.stack([previous @ gate.transpose(0, 1) for gate in dx.flatten(0, 1).unbind(1)], 1)
    return [dx.to(x.dtype), d_weight.to(weight.dtype), d_first]


def _backward_fake(dh: Tensor, d_last: Tensor, work: Tensor | None, *inputs: Any) -> list[Tensor]:
    return [allocate_like(x) for x in present(inputs)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    (*tensors, keep_work), (_, _, work) = inputs, output
    ctx.mark_non_differentiable(*present([work]))
    ctx.save_for_backward(work if keep_work else None, *tensors)


def _differentiate(ctx: Any, dh: Tensor | None, d_last: Tensor | None, _: None) -> list[Tensor]:
    work, x, weight, first, cu_seqlens = ctx.saved_tensors
    return _BACKWARD(or_zeros(dh, x[:, :, 0]), or_zeros(d_last, first), work, x, weight, first, cu_seqlens)


_INPUTS = "Tensor x, Tensor weight, Tensor first, Tensor? cu_seqlens"
_FORWARD = Op("slstm_forward", f"({_INPUTS}, bool keep_work) -> (Tensor, Tensor, Tensor)", _forward, _allocate)
_BACKWARD = Op(
    "slstm_backward", f"(Tensor dh, Tensor d_last, Tensor? work, {_INPUTS}) -> Tensor[]", _backward, _backward_fake
)
_FORWARD.register_autograd(_differentiate, _save)


def _for_layers(x: Tensor, *, recurrent_weight: Tensor, **keywords: Any) -> tuple[Tensor, State | None]:
    """The weight comes as [H * 4 * D, D], since `state.recur` takes an option with more axes to be per token."""
    return fused_recurrent_slstm(x, recurrent_weight.unflatten(0, (-1, 4, x.shape[-1])), **keywords)


SLSTM = Recurrence(_for_layers)
