"""The gated short convolution of LFM2 (Liquid AI, 2025)."""

from torch import Tensor, nn

from fla.layers.base.mixer import Mixer, whole_size
from fla.layers.base.plan import TensorParallelPlan
from fla.modules.convolution import ShortConvolution
from fla.state.protocol import MixerState

__all__ = ["GatedShortConv"]


class GatedShortConv(Mixer):
    """Computes o_proj(c * conv(b * u)), where b, c and u are projections of the input. Its only state is the window.

    Args:
        hidden_size: Channels of the input and the output.
        conv_size: Tokens that the causal convolution sees, the current one included.
        use_bias: Whether the projections and the convolution have biases.
        layer_idx: Index of the layer's entry in a cache.
    """

    context_parallel = True

    def __init__(
        self, hidden_size: int = 2048, conv_size: int = 3, use_bias: bool = False, layer_idx: int | None = None
    ) -> None:
        super().__init__(layer_idx)
        self.hidden_size = whole_size("`hidden_size`", hidden_size)
        self.in_proj = nn.Linear(hidden_size, 3 * hidden_size, bias=use_bias)
        self.conv1d = ShortConvolution(hidden_size, whole_size("`conv_size`", conv_size), use_bias, activation=None)
        self.o_proj = nn.Linear(hidden_size, hidden_size, bias=use_bias)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        b, c, u = self.in_proj(x).chunk(3, -1)
        return self.o_proj(c * state.conv(self.conv1d, b * u, alone=True))

    def tp_plan(self) -> TensorParallelPlan:
        return TensorParallelPlan(by_head=["conv1d"], output="o_proj", packed={"in_proj": [self.hidden_size] * 3})
