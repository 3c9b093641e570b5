"""The recurrences whose decay is on the value side, from those whose decay is on the key side.

Transposed, the state S is that of `gla` or `kda` with keys v and values k. Let F be the product of that op's output
with q. F is linear in the op's queries, and its gradient by them is S^T q. With the gradient of S^T q as those
queries, the other gradients of F are the ones wanted.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fla.kernels.args import DECAY_FLOOR, Inputs, Options
from fla.ops.core import library, torch_backend
from fla.ops.core.custom_op import Op, fill_present, save_inputs
from fla.utils.allocation import allocate_like


def _transposed(
    k: Tensor,
    v: Tensor,
    gv: Tensor,
    beta: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    probe: Tensor | None,
    scale: float,
) -> tuple[Inputs, Options]:
    options = Options(erase=beta is not None or probe is not None, scale=scale, v_first=True)
    return Inputs(q=v, k=v, v=k, g=gv, beta=beta, state=state, cu_seqlens=cu_seqlens, probe=probe), options


def _forward(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    x, options = _transposed(*rest)
    if library.on_kernels(x.q):
        from fla.kernels.families import value_decay

        return value_decay.forward(q, x, options)
    dtype, spans = torch.promote_types(q.dtype, torch.float32), torch_backend.sequence_spans(x.cu_seqlens, *q.shape[:2])
    state = q.new_zeros(x.state_shape(True), dtype=dtype) if x.state is None else x.state.to(dtype)
    tensors: tuple[Any, ...] = (q, x.v, x.k, x.g)
    if options.erase:
        beta = torch.ones_like(q[..., :1]) if x.beta is None else x.beta[..., None]
        tensors += (beta, x.k if x.probe is None else x.probe)
    with torch.autocast(q.device.type, enabled=False):
        advance = partial(_chunk_step, options.scale)
        o, state, _ = torch_backend.scan(tensors, state, spans, torch_backend.CHANNEL_CHUNK, advance, False)
    return o.reshape(x.k.shape).clone(), state.contiguous()


def _chunk_step(scale: float, q: Tensor, k: Tensor, v: Tensor, gv: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
    """Tensors are [sequences, heads, tokens, channels]. `rest` is any beta and probe, then the state."""
    *erase, state = rest
    total = gv.clamp(min=DECAY_FLOOR).cumsum(-2)
    later = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool, device=q.device).triu(1)[..., None]
    seen = (total[..., None, :] - total[..., None, :, :]).masked_fill(later, -torch.inf).exp() * v[..., None, :, :]
    carried = total.exp()
    if erase:
        beta, probe = erase
        overlaps, target = (seen @ probe[..., None])[..., 0], k - (probe * carried) @ state.mT
        k = torch.linalg.solve_triangular(beta * overlaps, beta * target, upper=False, unitriangular=True)
    o = q @ state * carried + ((q @ k.mT)[..., None, :] @ seen)[..., 0, :]
    return scale * o, state * carried[..., -1:, :] + k.mT @ seen[..., -1, :, :]


def _fake(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    x, _ = _transposed(*rest)
    return allocate_like(x.k), q.new_empty(x.state_shape(True), dtype=torch.promote_types(q.dtype, torch.float32))


def _differentiate(ctx: Any, do: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
    q, *rest = ctx.saved_tensors
    x, options = _transposed(*rest, *ctx.settings)
    x = x._replace(q=do)
    dq, _, *workspaces = library.chunk(*x, *options)
    _, dv, dk, dg, *optional = library.backward(q, d_final, *workspaces, None, None, *x, *options)
    return dq, dk, dv, dg, *fill_present((x.beta, x.state, x.cu_seqlens, x.probe), optional)


# Returns scale S^T q and the final S, where S <- S Diag(exp gv), then S <- S + k v^T; or with `beta`, Oja's rule.
# A `probe` selects that rule too, and reads S in v's place.
decay_by_column = Op(
    "recurrence_by_column",
    "(Tensor q, Tensor k, Tensor v, Tensor gv, Tensor? beta, Tensor? state, Tensor? cu_seqlens, Tensor? probe,"
    " float scale) -> (Tensor, Tensor)",
    _forward,
    _fake,
)
decay_by_column.register_autograd(_differentiate, save_inputs)
