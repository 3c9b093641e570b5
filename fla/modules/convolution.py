"""The short depthwise causal convolution. Its state [N, C, W] holds a sequence's last W inputs, oldest first."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from fla.ops.core.custom_op import KernelOp, needs_gradient
from fla.ops.cp.comm import for_first_sequence, preceding
from fla.ops.cp.context import FLACPContext, local_cu_seqlens
from fla.utils.allocation import allocate_like
from fla.utils.checks import INTEGERS, MASKS, check_cu_seqlens, check_tensor, warn_unknown
from fla.utils.hardware import uses_kernels
from fla.utils.modules import is_plain
from fla.utils.precision import cast, widen

__all__ = ["ShortConvolution", "causal_conv1d", "causal_conv1d_update"]

WIDEST_KERNEL_WINDOW = 8  # the kernels hold the window in registers


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: FLACPContext | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Computes y_t = activation(bias + sum_j weight[:, j] * x_{t-W+1+j}) + residual_t.

    `backend` and `chunk_indices` are hints for other implementations, and no result depends on them.

    Args:
        x: [B, T, C].
        weight: [C, W].
        bias: [C], or None.
        residual: [B, T, C], or None.
        initial_state: The W inputs before each sequence, [N, C, W], never modified. None means zero.
        output_final_state: Whether to return the last W inputs.
        activation: "silu", its synonym "swish", or None.
        cu_seqlens: [N + 1] boundaries of packed sequences, for B = 1. Outputs past the last are zero.
        cu_seqlens_cpu: [N + 1], a copy on the host, whose values are checked.
        cp_context: Splits the tokens across ranks.

    Returns:
        `(y, final_state)`: y is [B, T, C], and the state [N, C, W], or None unless `output_final_state`.
    """
    warn_unknown("causal_conv1d", kwargs)
    check_tensor("x", x, ["B", "T", "C"])
    _check_operands(x, weight, bias, residual)
    if cp_context is not None:
        cu_seqlens = local_cu_seqlens(cp_context, x, initial_state=initial_state, output_final_state=output_final_state)
        before, cu_seqlens_cpu = preceding(x, cp_context, weight.shape[1] - 1).mT, None
        initial_state = for_first_sequence(F.pad(before, (weight.shape[1] - before.shape[2], 0)), cp_context)
    sequences = check_cu_seqlens(cu_seqlens, x, cu_seqlens_cpu)
    if initial_state is not None:
        check_tensor("initial_state", initial_state, (sequences, *weight.shape), x.device)
    return _convolve(x, weight, bias, residual, initial_state, cu_seqlens, _is_silu(activation), output_final_state)


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `causal_conv1d` for one token of each sequence, and shifts `cache` in place.

    Args:
        x: [N, C], [N, 1, C] or [1, N, C].
        cache: The last W inputs [N, C, W].
        residual: Shaped like `x`, or None.
        weight: [C, W]. Required.
        bias: [C], or None.
        activation: "silu", its synonym "swish", or None.

    Returns:
        `(y, cache)`, with y shaped like `x`.
    """
    check_tensor("x", x)
    if x.ndim != 2 and (x.ndim != 3 or (x.shape[0] != 1 and x.shape[1] != 1)):
        raise ValueError(f"`x` must have shape [N, C], [N, 1, C] or [1, N, C], got {list(x.shape)}")
    if weight is None:
        raise TypeError("`weight` is required")
    _check_operands(x, weight, bias, residual)
    sequences = x.shape[0] if x.ndim == 2 else x.shape[0] * x.shape[1]
    check_tensor("cache", cache, (sequences, *weight.shape), x.device)
    silu = _is_silu(activation)
    operands = (x, cache, weight, bias, residual)
    tracked = needs_gradient(*operands)
    if uses_kernels(x) and not tracked:
        return _STEP(*operands, silu, None), cache

    y, window = _step_in_pytorch(x, cache, weight, bias, residual, silu)
    return y, cache.copy_(window)


def _step_in_pytorch(
    x: Tensor, cache: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, silu: bool
) -> tuple[Tensor, Tensor]:
    """The output, and the next cache in the dtype of the arithmetic. `cache` is left alone."""
    # Rolled as one flat vector, which is the fastest. What a channel gets from its neighbour is then overwritten.
    window = cast(cache, torch.promote_types(x.dtype, torch.float32)).roll(-1)
    window.select(2, -1).copy_(x.reshape(window.shape[:2]))
    return cast(_finish((window * weight).sum(2).view(x.shape), bias, silu, residual), x.dtype), window


def _finish(y: Tensor, bias: Tensor | None, silu: bool, residual: Tensor | None) -> Tensor:
    if bias is not None:
        y = y + bias
    if silu:
        y = F.silu(y)
    return y if residual is None else y + residual


def _check_operands(x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None) -> None:
    check_tensor("weight", weight, (x.shape[-1], "W"), x.device)
    if weight.numel() == 0:
        raise ValueError(f"`weight` needs at least one channel and one tap, got shape {list(weight.shape)}")
    if bias is not None:
        check_tensor("bias", bias, x.shape[-1:], x.device)
    if residual is not None:
        check_tensor("residual", residual, x.shape, x.device)


def _is_silu(activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"`activation` must be 'silu', 'swish' or None, got {activation!r}")
    return activation is not None


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    keep_state: bool,
) -> tuple[Tensor, Any]:
    if uses_kernels(x) and weight.shape[1] <= WIDEST_KERNEL_WINDOW and x.numel() > 0:
        y, final = FORWARD(x, weight, bias, residual, state, cu_seqlens, silu, keep_state)
        return y, final if keep_state else None

    # Each sequence is laid out behind its state, so that one pass over the row serves them all.
    (batch, length, channels), width = x.shape, weight.shape[1]
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    inputs = widen(x)
    history = inputs.new_zeros(sequences, width, channels) if state is None else state.mT.to(inputs.dtype)
    if cu_seqlens is None:
        row = torch.cat([history, inputs], 1)
        last = row[:, length:]
    else:
        cu_seqlens = cu_seqlens.long().clamp(0, length).cummax(0).values  # those on a GPU were not checked
        tokens = torch.arange(length, device=x.device)
        used = _used_rows(cu_seqlens, length)
        places = tokens + width * torch.searchsorted(cu_seqlens[:-1], tokens, right=True).clamp(min=1)
        gaps = torch.arange(sequences * width, device=x.device).view(sequences, width)
        row = inputs.new_zeros(1, length + sequences * width, channels)
        row[:, places] = torch.where(used, inputs, 0)
        row[0, cu_seqlens[:-1, None] + gaps] = history
        last = row[0, cu_seqlens[1:, None] + gaps]

    outputs = row.shape[1] - width
    taps = weight.T.contiguous()
    y = row[:, width:] * taps[-1]
    for tap in range(width - 1):
        y = torch.addcmul(y, row[:, tap + 1 : tap + 1 + outputs], taps[tap])
    if cu_seqlens is not None:
        y = y[:, places - width]
    y = _finish(y, bias, silu, residual)
    if cu_seqlens is not None:
        y = torch.where(used, y, 0)
    final = last.mT.to(x.dtype, copy=True, memory_format=torch.contiguous_format) if keep_state else None
    return y.to(x.dtype), final


def _used_rows(cu_seqlens: Tensor, length: int) -> Tensor:
    tokens = torch.arange(length, device=cu_seqlens.device)[:, None]
    return (tokens >= cu_seqlens[0]) & (tokens < cu_seqlens[-1])


def _allocate_outputs(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
    keep_state: bool,
) -> tuple[Tensor, Tensor | None]:
    sequences = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return allocate_like(x), x.new_empty(sequences, *weight.shape) if keep_state else None


def _allocate_gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    dy: Tensor,
    dfinal: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of x, the weight, the bias and the state, whose channels come last."""
    dbias, dstate = None if bias is None else allocate_like(bias), None if state is None else allocate_like(state.mT)
    return allocate_like(x), allocate_like(weight), dbias, dstate


def _allocate_step(
    x: Tensor,
    cache: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    silu: bool,
    slots: Tensor | None,
) -> Tensor:
    return allocate_like(x)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, _, state, cu_seqlens, ctx.silu, ctx.keep_state = inputs
    ctx.save_for_backward(x, weight, bias, state, cu_seqlens)


def _differentiate(ctx: Any, dy: Tensor | None, dfinal: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, bias, state, cu_seqlens = ctx.saved_tensors
    dy = torch.zeros_like(x) if dy is None else dy
    dfinal = dfinal.mT if ctx.keep_state and dfinal is not None else None
    dx, dweight, dbias, dstate = _BACKWARD(x, weight, bias, state, cu_seqlens, dy, dfinal, ctx.silu)
    _, _, _, trains_residual, *_ = ctx.needs_input_grad
    if trains_residual and cu_seqlens is not None:
        dy = torch.where(_used_rows(cu_seqlens, x.shape[1]), dy, 0)
    return dx, dweight, dbias, dy, None if state is None else dstate.mT


FORWARD = KernelOp("convolution_forward", "nn.convolution:forward", _allocate_outputs, replay=True)
_BACKWARD = KernelOp("convolution_backward", "nn.convolution:backward", _allocate_gradients, replay=True)
_STEP = KernelOp("convolution_step", "nn.convolution:step", _allocate_step, mutates=("cache",))
FORWARD.register_autograd(_differentiate, _save)


class ShortConvolution(nn.Conv1d):
    """`causal_conv1d` with a learned weight [C, 1, W].

    Args:
        hidden_size: The channels C.
        kernel_size: The width W.
        bias: Whether there is a bias [C].
        activation: "silu", its synonym "swish", or None.
        backend: A hint for other implementations.
        device, dtype: Of the parameters.
    """

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: Device = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        warn_unknown("ShortConvolution", kwargs)
        _is_silu(activation)
        if kernel_size < 1:
            raise ValueError(f"`kernel_size` must be at least 1, got {kernel_size}")
        super().__init__(
            hidden_size, hidden_size, kernel_size, 1, kernel_size - 1, 1, hidden_size, bias, device=device, dtype=dtype
        )
        self.hidden_size = hidden_size
        self.activation = activation
        self.backend = backend

    @property
    def state_size(self) -> int:
        return self.hidden_size * self.kernel_size[0]

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Convolves `x`. With gradients off and as many tokens as sequences, this is `step`: `cache` is overwritten.

        Args:
            x: [B, T, C].
            residual: [B, T, C], added to the result, or None.
            mask: [B, T], which multiplies `x`, or None. Excludes `cu_seqlens`.
            cache: The W inputs before each sequence [N, C, W], or None.
            output_final_state: Whether to return the last W inputs.
            cu_seqlens: [N + 1] boundaries of packed sequences, for B = 1.

        Returns:
            `(y, final_state)`, as `causal_conv1d` does.
        """
        kwargs.pop("use_precomputed", None)  # transformers' OLMo hybrid passes it; `cache` already says so
        check_tensor("x", x, ("B", "T", self.hidden_size))
        if mask is not None:
            if cu_seqlens is not None:
                raise ValueError("`mask` and `cu_seqlens` cannot be given together")
            check_tensor("mask", mask, x.shape[:2], x.device, MASKS)
            x = x * mask[..., None].to(x.dtype)
        if cache is not None:
            sequences = check_cu_seqlens(cu_seqlens, x)
            if not torch.is_grad_enabled() and x.shape[0] * x.shape[1] == sequences:
                return self.step(x, residual, cache, output_final_state, cu_seqlens, **kwargs)
            check_tensor("cache", cache, (sequences, self.hidden_size, *self.kernel_size), x.device)
        return causal_conv1d(
            *(x, self.weight.squeeze(1), self.bias, residual, cache, output_final_state, self.activation),
            cu_seqlens=cu_seqlens,
            **kwargs,
        )

    def can_step_slots(self, x: Tensor) -> bool:
        """Whether `step_slots` has a kernel for `x`, and computes what calling this module would."""
        return uses_kernels(x) and is_plain(self, ShortConvolution)

    def step_slots(self, x: Tensor, pool: Tensor, slots: Tensor) -> Tensor:
        """One token `x` [N, 1, C] of each sequence, without gradients. Shifts `pool[slots]`, of [S, C, W], in place."""
        check_tensor("slots", slots, ("N",), x.device, INTEGERS)
        check_tensor("x", x, (len(slots), 1, self.hidden_size))
        check_tensor("pool", pool, ("S", self.hidden_size, *self.kernel_size), x.device)
        return _STEP(x, pool, self.weight.squeeze(1), self.bias, None, _is_silu(self.activation), slots)

    def step_on_host(self, x: Tensor, cache: Tensor) -> tuple[Tensor, Tensor] | None:
        """`step` for `x` [N, 1, C] on a CPU, which returns a new cache. None if the module has to be called."""
        if not is_plain(self, ShortConvolution):
            return None
        weight, rows, channels = self.weight.squeeze(1), x.shape[0], self.hidden_size
        fits = x.shape == (rows, 1, channels) and cache.shape == (rows, channels, weight.shape[1])
        if not (fits and cache.is_cpu and weight.is_cpu and x.dtype == cache.dtype == weight.dtype):
            return None
        y, window = _step_in_pytorch(x, cache, weight, self.bias, None, _is_silu(self.activation))
        return y, cast(window, cache.dtype)

    def step(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """One token of each sequence. Shifts `cache` in place and returns (y, cache)."""
        weight = self.weight.squeeze(1)
        if cache is not None and cu_seqlens is None and not kwargs:
            return causal_conv1d_update(x, cache, residual, weight, self.bias, self.activation)
        # N packed tokens need not be one for each of N sequences, and `cu_seqlens` on a GPU cannot be read to find out.
        y, state = causal_conv1d(
            *(x, weight, self.bias, residual, None if cache is None else cache.clone()),
            output_final_state=output_final_state or cache is not None,
            activation=self.activation,
            cu_seqlens=cu_seqlens,
            **kwargs,
        )
        return y, state if cache is None or state is None else cache.copy_(state)
