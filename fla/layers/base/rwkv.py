"""What RWKV-6 and RWKV-7 share."""

import math
from functools import partial
from typing import Any

from torch import Tensor, nn

from fla.layers.base.linear import LinearMixer
from fla.modules import init
from fla.modules.token_shift import token_shift
from fla.ops.core.recurrence import Recurrence
from fla.state.protocol import MixerState

_SQUASHES = {None: nn.Identity, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "relu": nn.ReLU}


def _shift(x: Tensor, initial_state: Tensor | None, output_final_state: bool, cu_seqlens: Tensor | None) -> Any:
    if initial_state is not None and cu_seqlens is None and x.shape[1] == 1:  # decoding needs no convolution
        return initial_state[:, None].to(x.dtype) - x, x[:, 0].clone()
    result = token_shift(x, cu_seqlens, initial_state, output_final_state)
    return result if output_final_state else (result, None)


SHIFT, _FFN_SHIFT = Recurrence(_shift, keys=("conv_state",)), Recurrence(_shift, keys=("ffn_state",))


class LoRA(nn.Module):
    """A low-rank map with an `activation` in the middle. At first it is a constant."""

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
        return self.lora(x)


class FeedForward(LinearMixer):
    """An MLP that also sees the token before. The last token is its `ffn_state`."""

    def __init__(self, arguments: dict[str, Any], default_ratio: float) -> None:
        super().__init__(arguments)
        self.check_choice("hidden_act", self.activations)
        width = 32 * math.ceil(int(self.hidden_size * (self.hidden_ratio or default_ratio)) / 32)
        self.intermediate_size: int = arguments["intermediate_size"] or width
        self.act_fn = self.activations[self.hidden_act]
        self.value = nn.Linear(self.intermediate_size, self.hidden_size, bias=False)

    def shift(self, x: Tensor, state: MixerState) -> Tensor:
        return state.recur(_FFN_SHIFT, x)
