"""Shared parts of the ops that train their state at test time: momentum, and a loss behind a layer norm.

These are plain PyTorch, for any device. Within a chunk, tensors are [sequences, heads, tokens, channels].
"""

from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.core import torch_backend
from fla.ops.core.arguments import state_parts
from fla.utils.checks import check_counts, check_tensor


def check_qkv(q: Tensor, k: Tensor, v: Tensor, axes: str = "BTHK", square: bool = True) -> torch.dtype:
    """Returns the dtype of the state. A `square` state has V = K."""
    check_tensor("q", q, list(axes))
    check_tensor("k", k, q.shape, q.device, (q.dtype,))
    check_tensor("v", v, q.shape if square else (*q.shape[:3], "V"), q.device, (q.dtype,))
    if 0 in (q.shape[axes.index("H")], q.shape[3], v.shape[3]):
        raise ValueError(f"`q` and `v` need heads and channels, got shapes {list(q.shape)} and {list(v.shape)}")
    return torch.promote_types(q.dtype, torch.float32)


def scale_or_default(scale: Tensor | float | None, q: Tensor) -> Tensor | float:
    """A tensor needs the PyTorch path, as the kernels would give it no gradient."""
    if not isinstance(scale, (Tensor, float, Real, type(None))):
        raise TypeError(f"`scale` must be a number, a tensor or None, got {type(scale).__name__}")
    return q.shape[3] ** -0.5 if scale is None else scale


def state_or_zeros(name: str, state: Tensor | None, shape: tuple[int, ...], q: Tensor) -> Tensor:
    dtype = torch.promote_types(q.dtype, torch.float32)
    if state is None:
        return q.new_zeros(shape, dtype=dtype)
    check_tensor(name, state, shape, q.device)
    return state.to(dtype)


def scan(
    advance: Callable[..., Any], tensors: tuple[Tensor, ...], state: Tensor, cu_seqlens: Tensor | None, chunk_size: int
) -> tuple[Tensor, Tensor]:
    """Calls `advance(*chunks, state)` for `(o, state)`. Past a sequence's end, every chunk holds zeros.

    `tensors` are [B, T, H, channels], and o is like the third.
    """
    check_counts(chunk_size=chunk_size)
    spans = torch_backend.sequence_spans(cu_seqlens, *tensors[0].shape[:2])
    with torch.autocast(state.device.type, enabled=False):
        o, state, _ = torch_backend.scan(tensors, state, spans, chunk_size, advance, False)
    return o.reshape(tensors[2].shape), state


def resume_blocks(
    run: Callable[..., tuple[Tensor, Tensor]],
    tensors: tuple[Tensor, ...],
    empty: Tensor,
    initial_state: Any,
    cu_seqlens: Tensor | None,
    chunk_size: int,
) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
    """Continues an op that takes one step for each block of `chunk_size` tokens, wherever the last call ended.

    The tokens of an unfinished block wait in the state, and the next call runs them again. Their number is read on the
    host, so a layer that uses this is not `replayable`.

    Args:
        run: `run(*tensors, memory)` returns `(o, memory)` for one sequence that starts a block.
        tensors: Each [B, T, H, channels]. o is like the third.
        empty: The memory [N, ...] of sequences without tokens.
        initial_state: An earlier call's state, or None.
        cu_seqlens: Bounds of packed sequences, or None.
        chunk_size: Tokens in a block.

    Returns:
        o, and the state: the memory after the last whole block, the waiting tokens [N, chunk_size, H, all channels],
        and their number [N].
    """
    check_counts(chunk_size=chunk_size)
    like, widths = tensors[2], [x.shape[-1] for x in tensors]
    tokens = torch.cat([x.to(empty.dtype) for x in tensors], -1).flatten(0, 1)
    memory, waiting, counts = state_parts(initial_state, "memory", "waiting", "counts")
    memory = state_or_zeros("initial_state[0]", memory, empty.shape, empty)
    waiting = state_or_zeros("initial_state[1]", waiting, (len(empty), chunk_size, *tokens.shape[1:]), empty)
    counts = [0] * len(empty) if counts is None else counts.tolist()

    o = tokens.new_zeros(like.flatten(0, 1).shape)
    new_memory, new_waiting, new_counts = memory.clone(), torch.zeros_like(waiting), []
    for n, (start, end) in enumerate(torch_backend.sequence_spans(cu_seqlens, *like.shape[:2])):
        own = torch.cat([waiting[n, : counts[n]], tokens[start:end]])
        left = len(own) % chunk_size
        blocks, rest = own.split([len(own) - left, left])
        blocks_o, after = run(*blocks[None].split(widths, -1), memory[n, None])
        rest_o, _ = run(*rest[None].split(widths, -1), after)
        o[start:end] = torch.cat([blocks_o[0], rest_o[0]])[counts[n] :]
        new_memory[n], new_waiting[n, :left] = after[0], rest
        new_counts.append(left)
    return o.view(like.shape).to(like.dtype), (new_memory, new_waiting, torch.tensor(new_counts, device=like.device))


class Momentum:
    """One chunk of U <- mu U - k w^T;  S <- alpha S - beta U, unrolled before the writes w are known.

    In the tables, row t is the time after t tokens. Column 0 weighs an entering state, and column s the write of
    token s. They are products and never quotients, so a decay may be 0.
    """

    def __init__(self, k: Tensor, alpha: Tensor, mu: Tensor, beta: Tensor, state: Tensor) -> None:
        self.k, (self.S, self.U) = k, state.unbind(1)
        self.s_to_s, self.u_to_u = _running_products(alpha), _running_products(mu)
        self.u_to_s = (self.s_to_s * F.pad(beta.mT, (1, 0))) @ self.u_to_u

    def read(self, x: Tensor, before: bool = False) -> tuple[Tensor, Tensor]:
        """(a, B) such that a + B w holds each S^T x, with S as it is after that token, or `before` it."""
        rows = slice(None, -1) if before else slice(1, None)
        kept, moved = self.s_to_s[..., rows, :1], self.u_to_s[..., rows, :]
        return kept * (x @ self.S) - moved[..., :1] * (x @ self.U), moved[..., 1:] * (x @ self.k.mT)

    def leave(self, w: Tensor) -> Tensor:
        """S and U after the chunk, as [sequences, 2, heads, K, V]."""

        def momentum(table: Tensor) -> Tensor:
            return table[..., -1:, :1] * self.U - (self.k.mT * table[..., -1:, 1:]) @ w

        return torch.stack([self.s_to_s[..., -1:, :1] * self.S - momentum(self.u_to_s), momentum(self.u_to_u)], 1)


def _running_products(factors: Tensor) -> Tensor:
    """Entry (t, s) is the product of the factors of tokens s + 1 to t, and 0 for s > t."""
    times = torch.arange(factors.shape[-2] + 1, device=factors.device)
    return F.pad(factors, (0, 0, 1, 0)).where(times[:, None] > times, 1).cumprod(-2).tril()


class InnerNorm(NamedTuple):
    """The layer norm that follows the state in TTT and Titans. Weight and bias are [H, 1, K]."""

    weight: Tensor
    bias: Tensor
    eps: float

    @classmethod
    def checked(cls, w: Tensor, b: Tensor, eps: float, state: Tensor) -> "InnerNorm":
        for name, tensor in (("w", w), ("b", b)):
            check_tensor(name, tensor, (state.shape[1], state.shape[3]), state.device)
        if not isinstance(eps, int | float) or not eps > 0:  # a state of zeros has no variance
            raise ValueError(f"`eps` must be a positive number, got {eps!r}")
        return cls(w.to(state.dtype)[:, None], b.to(state.dtype)[:, None], eps)

    def stacked(self) -> Tensor:
        """The weight and the bias as [2, H, K]."""
        return torch.stack([self.weight[:, 0], self.bias[:, 0]])

    def output(self, y: Tensor) -> Tensor:
        return y + self.weight * F.layer_norm(y, y.shape[-1:], eps=self.eps) + self.bias

    def gradient(self, y: Tensor, target: Tensor) -> Tensor:
        """The gradient of |norm(y) - target|^2 / 2 with respect to y."""
        centred = y - y.mean(-1, keepdim=True)
        inverse = (centred.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        unit = centred * inverse
        error = self.weight * (self.weight * unit + self.bias - target)
        return (error - error.mean(-1, keepdim=True) - unit * (error * unit).mean(-1, keepdim=True)) * inverse
