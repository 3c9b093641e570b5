"""The op behind `momentum_delta_rule`, `titans` and `ttt` on a GPU. `fla.kernels.families.online` computes it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla._compat.torch_internals import constant_when_compiled, in_func_transform
from fla.ops.core.custom_op import KernelOp, may_carry_tangents, nonempty_on_kernels, or_zeros
from fla.ops.core.test_time_training import InnerNorm
from fla.utils import hardware
from fla.utils.allocation import allocate_like, allocate_tokens
from fla.utils.checks import check_counts

ROW_MULTIPLE = 8  # Triton miscompiles other 16-bit rows on Hopper, so zeros pad them
MAX_KEYS = 256  # a program holds all the keys' channels
MAX_NORMED = 128  # behind a layer norm, it holds all the values' too


def _may_use_kernels(q: Tensor) -> bool:
    """Any `torch.func` transform takes the PyTorch path, since an outer one may ask for a second derivative."""
    return nonempty_on_kernels(q) and not (in_func_transform() or may_carry_tangents())


def delta_fits(q: Tensor) -> bool:
    return _may_use_kernels(q) and q.shape[3] <= MAX_KEYS


def blocks_fit(q: Tensor, block: int) -> bool:
    check_counts(chunk_size=block)
    if not _may_use_kernels(q):
        return False
    if q.dtype == torch.bfloat16:
        return q.shape[3] <= MAX_NORMED and block <= 64
    return q.shape[3] <= _widest_in_float32(q.device) and block <= 16


@constant_when_compiled
def _widest_in_float32(device: torch.device) -> int:
    """The other dtypes have tiles in float32, and a whole state passes through shared memory."""
    return MAX_NORMED if hardware.gpu(device).tile_kib >= 96 else MAX_NORMED // 2


def momentum_rates(alpha: Tensor, mu: Tensor, beta: Tensor, strength: Tensor, probe_scale: Tensor) -> Tensor:
    """The `rates` of U <- mu U + strength k E^T;  S <- alpha S + beta U, from tensors [B, T, H]."""
    return torch.stack([x.float() for x in (alpha, mu, beta, strength, probe_scale)], -1)


def train_online(
    rule: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rates: Tensor,
    S: Tensor,
    second: Tensor,
    cu_seqlens: Tensor | None,
    scale: float = 1.0,
    p: Tensor | None = None,
    norm: InnerNorm | None = None,
    block: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns o, and the last S and `second`.

    Args:
        rule: "delta", "titans" or "ttt".
        rates: From `momentum_rates`, or the learning rates [B, T, H, 1] of `ttt`. Like the states, in float32.
        S: The first states [N, H, K, V].
        second: Their momentum U, or the bias [N, H, 1, V] of `ttt`.
        p: The delta rule's probes. None means k.
        norm: The layer norm of the other two.
        block: Their tokens whose gradients are taken at the same state.
    """
    keys, values, rows = q.shape[3], v.shape[3], second.shape[2]
    affine, eps = (None, 0.0) if norm is None else (norm.stacked(), float(norm.eps))
    tensors = [q, k, v, p, rates, affine, S, second]
    more_keys, more_values = -keys % ROW_MULTIPLE, -values % ROW_MULTIPLE
    if more_keys or more_values:
        on_keys, on_values, on_both = (0, more_keys), (0, more_values), (0, more_values, 0, more_keys)
        pads = on_keys, on_keys, on_values, on_keys, (0, 0), on_values, on_both, on_values if rule == "ttt" else on_both
        tensors = [None if x is None else F.pad(x, pad) for x, pad in zip(tensors, pads, strict=True)]
    o, S, second, _, _ = _FORWARD(*tensors, cu_seqlens, rule, block, values, float(scale), eps)
    if more_keys or more_values:
        return o[..., :values].contiguous(), S[..., :keys, :values], second[..., :rows, :values]
    return o, S, second


def _allocate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    rates: Tensor,
    norm: Tensor | None,
    S: Tensor,
    second: Tensor,
    cu_seqlens: Tensor | None,
    rule: str,
    block: int,
    size: int,
    scale: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    from fla.kernels.families.online.passes import workspaces

    pairs, factors = workspaces(q, v, cu_seqlens, rule, block)
    return allocate_tokens(v, cu_seqlens), allocate_like(S), allocate_like(second), pairs, factors


def _allocate_gradients(
    do: Tensor,
    d_last_s: Tensor,
    d_last_second: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: Tensor | None,
    rates: Tensor,
    norm: Tensor | None,
    S: Tensor,
    second: Tensor,
    cu_seqlens: Tensor | None,
    pairs: Tensor,
    factors: Tensor,
    rule: str,
    block: int,
    size: int,
    scale: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    dq, dk, dv, dp, d_rates = (
        q.new_empty(0) if x is None else allocate_tokens(x, cu_seqlens) for x in (q, k, v, p, rates)
    )
    d_norm = q.new_empty(0) if norm is None else allocate_like(norm)
    return dq, dk, dv, dp, d_rates, d_norm, allocate_like(S), allocate_like(second)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    tensors, ctx.settings, workspaces = inputs[:-5], inputs[-5:], output[3:]
    ctx.mark_non_differentiable(*workspaces)
    ctx.save_for_backward(*tensors, *workspaces)


def _differentiate(
    ctx: Any, do: Tensor | None, dS: Tensor | None, d_second: Tensor | None, *_: None
) -> tuple[Tensor, ...]:
    if do is None and dS is None and d_second is None:
        return ()
    saved = ctx.saved_tensors
    v, (S, second) = saved[2], saved[6:8]
    return _BACKWARD(or_zeros(do, v), or_zeros(dS, S), or_zeros(d_second, second), *saved, *ctx.settings)


_FORWARD = KernelOp("online_forward", "families.online.passes:forward", _allocate)
_BACKWARD = KernelOp("online_backward", "families.online.passes:backward", _allocate_gradients)
_FORWARD.register_autograd(_differentiate, _save)
