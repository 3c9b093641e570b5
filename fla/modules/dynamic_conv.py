"""The short causal convolution whose taps depend on the token. Its state is that of `fla.modules.convolution`."""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.types import Device

from fla.modules import init
from fla.modules.convolution import WIDEST_KERNEL_WINDOW
from fla.ops.core.custom_op import KernelOp, needs_gradient, nonempty_on_kernels, save_inputs
from fla.ops.core.segments import Sequences
from fla.utils.allocation import allocate_like, allocate_tokens
from fla.utils.checks import MASKS, check_counts, check_cu_seqlens, check_optional, check_tensor, warn_unknown
from fla.utils.modules import is_plain
from fla.utils.precision import widen

__all__ = ["DynamicShortConvolution", "dynamic_conv1d"]
HIGHEST_KERNEL_RANK = 127


def dynamic_conv1d(
    x: Tensor,
    h: Tensor,
    dynamic_proj_w1: Tensor,
    dynamic_proj_w2: Tensor,
    dynamic_proj_bias: Tensor | None,
    dynamic_activation: str | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Computes y_t = activation(sum_j taps_t[:, j] * x_{t-W+1+j}) + residual_t.

    The taps [C, W] of token t are w2 dynamic_activation(w1 h_t) + bias.

    Args:
        x: [B, T, C].
        h: [B, T, C'], from which the taps are made.
        dynamic_proj_w1: [R, C'].
        dynamic_proj_w2: [C * W, R].
        dynamic_proj_bias: [C * W], or None.
        dynamic_activation: "silu", its synonym "swish", or None.
        residual: [B, T, C], or None.
        initial_state: The W inputs before each sequence, [N, C, W], never modified. None means zero.
        output_final_state: Whether to return the last W inputs.
        activation: As `dynamic_activation`.
        cu_seqlens: [N + 1] boundaries of packed sequences, for B = 1. Outputs past the last are zero.

    Returns:
        `(y, final_state)`: y is [B, T, C], and the state [N, C, W], or None unless `output_final_state`.
    """
    check_tensor("x", x, ("B", "T", "C"))
    check_tensor("h", h, (*x.shape[:2], "C'"), x.device)
    check_tensor("dynamic_proj_w1", dynamic_proj_w1, ("R", h.shape[2]), x.device)
    check_tensor("dynamic_proj_w2", dynamic_proj_w2, ("C * W", len(dynamic_proj_w1)), x.device)
    if x.shape[2] == 0 or len(dynamic_proj_w2) == 0 or len(dynamic_proj_w2) % x.shape[2]:
        raise ValueError(
            f"`dynamic_proj_w2` needs W rows for each of {x.shape[2]} channels, got {len(dynamic_proj_w2)}"
        )
    check_optional("dynamic_proj_bias", dynamic_proj_bias, dynamic_proj_w2.shape[:1], x.device)
    width, silu = len(dynamic_proj_w2) // x.shape[2], _is_silu("activation", activation)
    _check_call(x, width, residual, "initial_state", initial_state, cu_seqlens)
    code = F.linear(h, dynamic_proj_w1.to(h.dtype))
    code = F.silu(code) if _is_silu("dynamic_activation", dynamic_activation) else code
    fits = width <= WIDEST_KERNEL_WINDOW and code.shape[2] <= HIGHEST_KERNEL_RANK
    if fits and nonempty_on_kernels(x) and nonempty_on_kernels(code) and not needs_gradient(initial_state):
        weight = dynamic_proj_w2.to(code.dtype)
        y = _FORWARD(x, code, weight, dynamic_proj_bias, residual, initial_state, cu_seqlens, silu)
    else:
        with torch.autocast(x.device.type, enabled=False):
            taps = F.linear(widen(code), dynamic_proj_w2.to(widen(code).dtype))
        taps = taps if dynamic_proj_bias is None else taps + dynamic_proj_bias
        y = _convolve(x, taps, residual, initial_state, cu_seqlens, silu)
    return y, _last_inputs(x, width, initial_state, cu_seqlens) if output_final_state else None


def _is_silu(name: str, activation: str | None) -> bool:
    if activation not in (None, "silu", "swish"):
        raise ValueError(f"`{name}` must be 'silu', 'swish' or None, got {activation!r}")
    return activation is not None


def _check_call(x: Tensor, width: int, residual: Any, name: str, state: Any, cu_seqlens: Tensor | None) -> None:
    check_optional("residual", residual, x.shape, x.device)
    check_optional(name, state, (check_cu_seqlens(cu_seqlens, x), x.shape[2], width), x.device)


def _convolve(
    x: Tensor, taps: Tensor, residual: Tensor | None, state: Tensor | None, cu_seqlens: Tensor | None, silu: bool
) -> Tensor:
    """With the taps [B, T, C * W] given."""
    sequences, taps = Sequences(x, cu_seqlens), taps.unflatten(2, (1, x.shape[2], -1))
    earlier = sequences.used(widen(x)[:, :, None])
    y = taps[..., -1] * earlier
    for back in range(1, taps.shape[-1]):
        earlier = sequences.previous(earlier, None if state is None else state[:, None, :, -back].to(earlier.dtype))
        y = y + taps[..., -1 - back] * earlier
    y = F.silu(y) if silu else y
    return sequences.used(y if residual is None else y + residual[:, :, None])[:, :, 0].to(x.dtype)


def _last_inputs(x: Tensor, width: int, state: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    """The final state."""
    if state is None:
        state = x.new_zeros(len(x) if cu_seqlens is None else len(cu_seqlens) - 1, x.shape[2], width)
    if cu_seqlens is None or x.shape[1] == 0:
        latest = x[:, -width:].mT.expand(len(state), -1, -1)
        return torch.cat([state[..., latest.shape[2] :].to(x.dtype), latest], 2)
    edges = cu_seqlens.long().clamp(0, x.shape[1])[:, None]
    tokens = edges[1:] + torch.arange(-width, 0, device=x.device)
    places = (tokens - edges[:-1])[:, None]  # in the sequence; negative ones lie in the state
    kept = state.to(x.dtype).take_along_dim((places + width).clamp(0, width - 1), 2)
    return x[0, tokens.clamp(min=0)].mT.where(places >= 0, kept).contiguous()


def _allocate(
    x: Tensor,
    code: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
) -> Tensor:
    return allocate_tokens(x, cu_seqlens)


def _allocate_gradients(
    dy: Tensor,
    x: Tensor,
    code: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None,
    silu: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    d_bias = (weight if bias is None else bias).new_empty(weight.shape[0])
    return allocate_tokens(x, cu_seqlens), allocate_tokens(code, cu_seqlens), allocate_like(weight), d_bias


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, code, weight, bias, _, *rest = inputs
    save_inputs(ctx, (x, code, weight, bias, *rest), output)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
    *_, cu_seqlens = saved = ctx.saved_tensors
    _, _, _, _, trains_residual, *_ = ctx.needs_input_grad
    d_residual = Sequences(dy, cu_seqlens).used(dy[:, :, None])[:, :, 0] if trains_residual else dy
    return *_BACKWARD(dy, *saved, *ctx.settings), d_residual


_FORWARD = KernelOp("dynamic_convolution_forward", "nn.dynamic_convolution:forward", _allocate)
_BACKWARD = KernelOp("dynamic_convolution_backward", "nn.dynamic_convolution:backward", _allocate_gradients)
_FORWARD.register_autograd(_differentiate, _save)


def _small_normal(weight: Tensor) -> None:
    weight.normal_(std=0.02)


class DynamicShortConvolution(nn.Module):
    """`dynamic_conv1d` with learned projections, `proj.0` and `proj.2`. It is called as `ShortConvolution` is.

    Args:
        hidden_size: The channels C.
        kernel_size: The width W.
        dynamic_rank_dim: The rank R of the map from a token to its taps.
        dynamic_activation: Between the two projections: "silu", its synonym "swish", or None.
        activation: The same, after the convolution.
        backend: A hint for other implementations.
    """

    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        dynamic_rank_dim: int = 16,
        dynamic_activation: str | None = None,
        activation: str | None = None,
        backend: str | None = "triton",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_counts(hidden_size=hidden_size, kernel_size=kernel_size, dynamic_rank_dim=dynamic_rank_dim)
        _is_silu("activation", activation)
        self.hidden_size, self.kernel_size, self.dynamic_rank_dim = hidden_size, kernel_size, dynamic_rank_dim
        self.dynamic_activation, self.activation, self.backend = dynamic_activation, activation, backend
        down = nn.Linear(hidden_size, dynamic_rank_dim, bias=False, device=device, dtype=dtype)
        up = nn.Linear(dynamic_rank_dim, hidden_size * kernel_size, device=device, dtype=dtype)
        self.proj = nn.Sequential(
            init.starts_as(down, weight=_small_normal),
            nn.SiLU() if _is_silu("dynamic_activation", dynamic_activation) else nn.Identity(),
            init.starts_as(up, weight=_small_normal, bias=Tensor.zero_),
        )

    def reset_parameters(self) -> None:
        for projection in self.proj:
            init.apply_initialisers(projection)

    @property
    def state_size(self) -> int:
        return self.hidden_size * self.kernel_size

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        *,
        h: Tensor | None = None,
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
            h: [B, T, C], from which the taps are made. None means `x`.

        Returns:
            `(y, final_state)`, as `dynamic_conv1d` does.
        """
        warn_unknown("DynamicShortConvolution", kwargs.keys() - {"chunk_indices", "cu_seqlens_cpu"})
        check_tensor("x", x, ("B", "T", self.hidden_size))
        if mask is not None:
            if cu_seqlens is not None:
                raise ValueError("`mask` and `cu_seqlens` cannot be given together")
            check_tensor("mask", mask, x.shape[:2], x.device, MASKS)
            x = x * mask[..., None].to(x.dtype)
        if cache is not None and not torch.is_grad_enabled() and len(x) * x.shape[1] == check_cu_seqlens(cu_seqlens, x):
            return self.step(x, residual, cache, output_final_state, cu_seqlens, h=h)
        return self._run(x, h, residual, cache, output_final_state, cu_seqlens)

    def step(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        *,
        h: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """One token of each sequence. Shifts `cache` in place and returns (y, cache)."""
        if cache is None:
            return self._run(x, h, residual, None, output_final_state, cu_seqlens)
        y, state = self._run(x, h, residual, cache.clone() if torch.is_grad_enabled() else cache, True, cu_seqlens)
        return y, cache.copy_(state)

    def _run(
        self, x: Tensor, h: Tensor | None, residual: Any, cache: Any, keep: bool, cu_seqlens: Tensor | None
    ) -> tuple[Tensor, Any]:
        check_tensor("x", x, ("B", "T", self.hidden_size))
        check_optional("h", h, x.shape, x.device)
        _check_call(x, self.kernel_size, residual, "cache", cache, cu_seqlens)
        h, (down, _, up) = x if h is None else h, self.proj
        if is_plain(down, nn.Linear) and is_plain(up, nn.Linear):
            w1, w2, bias = cast(tuple[Tensor, ...], (down.weight, up.weight, up.bias))
            return dynamic_conv1d(
                x, h, w1, w2, bias, self.dynamic_activation, residual, cache, keep, self.activation, cu_seqlens
            )
        y = _convolve(x, self.proj(h), residual, cache, cu_seqlens, self.activation is not None)  # as under LoRA
        return y, _last_inputs(x, self.kernel_size, cache, cu_seqlens) if keep else None
