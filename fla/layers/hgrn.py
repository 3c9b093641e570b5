"""Hierarchically Gated Recurrent Neural Network for Sequence Modeling (Qin, Yang and Zhong, 2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.linear import LinearMixer, gated_output, short_conv
from fla.layers.base.mixer import whole_size
from fla.modules.fused_blocks import linears
from fla.modules.norm import FusedRMSNormGated
from fla.ops.hgrn import HGRN
from fla.state.protocol import MixerState
from fla.utils.checks import check_tensor
from fla.utils.precision import widen

__all__ = ["HGRNAttention"]


class HGRNAttention(LinearMixer):
    """A gated running average of each channel: h <- f h + (1 - f) silu(i_proj(x)), with f = sigmoid(f_proj(x)).

    A call may pass `lower_bound` [channels], above which f stays in every layer but layer 0. The state is
    [N, channels]. `LinearMixer` describes the shared arguments.

    Args:
        expand_ratio: The layer has `hidden_size * expand_ratio` channels.
    """

    extra_inputs = ("lower_bound",)
    forward_order = "hidden_states attention_mask past_key_values use_cache output_attentions lower_bound"
    context_parallel = True

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 1024,
        expand_ratio: float = 1,
        use_short_conv: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(hidden_size, layer_idx, mode)
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.expand_ratio, self.elementwise_affine, self.norm_eps = expand_ratio, elementwise_affine, norm_eps
        self.value_dim = self.input_dim = whole_size("`hidden_size` * `expand_ratio`", hidden_size * expand_ratio)

        self.i_proj = nn.Linear(self.hidden_size, self.input_dim, bias=False)
        self.f_proj = nn.Linear(self.hidden_size, self.input_dim, bias=False)
        if use_short_conv:
            self.i_conv1d = short_conv(self.input_dim, conv_size, conv_bias)
            self.f_conv1d = short_conv(self.input_dim, conv_size, conv_bias, activation=None)
        self.g_proj = nn.Linear(self.hidden_size, self.input_dim, bias=False)
        self.g_norm = FusedRMSNormGated(self.input_dim, elementwise_affine, eps=norm_eps)
        self.o_proj = nn.Linear(self.input_dim, self.hidden_size, bias=False)

    def project(self, x: Tensor, state: MixerState) -> list[Tensor]:
        """Returns the input and the forget gate's logits, both [B, T, channels]."""
        convolutions = (self.i_conv1d, self.f_conv1d) if self.use_short_conv else ()
        i, f = linears(x, (self.i_proj, self.f_proj), convolutions, state)
        return [i if convolutions else F.silu(i), f]

    def mix(self, x: Tensor, state: MixerState, lower_bound: Tensor | None = None) -> Tensor:
        i, f = self.project(x, state)
        g, replaced = forget_gate(f, None if self.layer_idx == 0 else lower_bound)
        return self.output(state.recur(HGRN, i * replaced, g), x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return gated_output(o, self.g_proj(x), self.g_norm, self.o_proj)


def forget_gate(logits: Tensor, lower_bound: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns the log of the share that is kept, which is at least `lower_bound`, and the share that is replaced."""
    if lower_bound is None:
        return F.logsigmoid(widen(logits)), logits.neg().sigmoid()
    channels = logits.shape[2:]
    check_tensor("lower_bound", lower_bound, [channels.numel()])
    floor = widen(lower_bound.to(logits.device)).view(channels)
    kept = torch.addcmul(floor, 1 - floor, widen(logits).sigmoid())
    return kept.clamp_min(1e-30).log(), (1 - kept).to(logits.dtype)
