"""Token shift, low-rank maps and the feed-forward base of RWKV-6 and RWKV-7."""

import math
from functools import partial
from typing import Any

from torch import Tensor, nn

from fla.layers.base.linear import LinearMixer, check_choice
from fla.modules import init
from fla.modules.token_shift import token_shift
from fla.ops.core.recurrence import Recurrence
from fla.ops.cp.comm import for_first_sequence, preceding
from fla.ops.cp.context import FLACPContext
from fla.state.protocol import MixerState

_SQUASHES = {None: nn.Identity, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "relu": nn.ReLU}


def _shift(x: Tensor, initial_state: Tensor | None, output_final_state: bool, cu_seqlens: Tensor | None) -> Any:
    if initial_state is not None and cu_seqlens is None and x.shape[1] == 1:  # decoding needs no convolution
        return initial_state[:, None].to(x.dtype) - x, x[:, 0].clone()
    result = token_shift(x, cu_seqlens, initial_state, output_final_state)
    return result if output_final_state else (result, None)


def _shift_across_ranks(x: Tensor, *, cp_context: FLACPContext) -> Any:
    previous = for_first_sequence(preceding(x, cp_context, 1).sum(1), cp_context)  # zeros if there is no such token
    return _shift(x, previous, False, cp_context.cu_seqlens)


SHIFT = Recurrence(_shift, keys=("conv_state",), context_parallel=_shift_across_ranks)
_FFN_SHIFT = Recurrence(_shift, keys=("ffn_state",), context_parallel=_shift_across_ranks)


class LoRA(nn.Module):
    """A low-rank map, which starts as a constant.

    Args:
        input_dim: Input channels.
        output_dim: Output channels.
        low_rank_dim: Channels in the middle.
        bias: Whether the second projection has a bias.
        activation: Applied in the middle: "tanh", "sigmoid", "relu" or None.
    """

    def __init__(
        self, input_dim: int, output_dim: int, low_rank_dim: int, bias: bool = True, activation: str | None = "tanh"
    ) -> None:
        super().__init__()
        if activation not in _SQUASHES:
            raise ValueError(f"`activation` must be one of {list(_SQUASHES)}, got {activation!r}")
        self.input_dim, self.output_dim, self.low_rank_dim = input_dim, output_dim, low_rank_dim
        down, up = nn.Linear(input_dim, low_rank_dim, bias=False), nn.Linear(low_rank_dim, output_dim, bias=bias)
        gain = 0.1 * max(1, math.sqrt(low_rank_dim / output_dim))
        init.starts_as(down, weight=Tensor.zero_)
        init.starts_as(up, weight=partial(init.orthogonal, gain=gain), bias=Tensor.zero_)
        self.lora = nn.Sequential(down, _SQUASHES[activation](), up)

    def set_bias_value(self, value: Tensor | float) -> None:
        """Sets the bias, and makes that its initial value."""
        init.starts_as(self.lora[2], bias=partial(init.fill, values=value))

    def forward(self, x: Tensor) -> Tensor:
        """Returns [..., output_dim] for `x` [..., input_dim]."""
        return self.lora(x)


class FeedForward(LinearMixer):
    """Base of RWKV's MLPs, which also see the previous token. The cache keeps the last token as `ffn_state`.

    Args:
        hidden_ratio: The MLP has `hidden_size * hidden_ratio` inner channels, rounded up to a multiple of 32.
        intermediate_size: Inner channels, in place of that.
        hidden_act: Activation of the inner channels.
    """

    def __init__(
        self,
        hidden_size: int,
        hidden_ratio: float | None,
        intermediate_size: int | None,
        hidden_act: str,
        layer_idx: int | None,
        default_ratio: float,
    ) -> None:
        super().__init__(hidden_size, layer_idx)
        self.hidden_ratio = hidden_ratio
        self.hidden_act = check_choice("hidden_act", hidden_act, self.activations)
        self.act_fn = self.activations[hidden_act]
        default_size = 32 * math.ceil(int(hidden_size * (hidden_ratio or default_ratio)) / 32)
        self.intermediate_size = intermediate_size or default_size

    def shift(self, x: Tensor, state: MixerState) -> Tensor:
        return state.recur(_FFN_SHIFT, x)
