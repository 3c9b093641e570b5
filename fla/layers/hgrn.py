"""Hierarchically Gated Recurrent Neural Network for Sequence Modeling (Qin, Yang and Zhong, 2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.layers.base.linear import LinearMixer
from fla.layers.base.mixer import whole_size
from fla.ops.hgrn import HGRN
from fla.state.protocol import MixerState
from fla.utils.checks import check_tensor
from fla.utils.precision import widen

__all__ = ["HGRNAttention"]


class FlooredMixer(LinearMixer):
    """Its forget gate stays above the `lower_bound` of the call, one number for each channel, except in layer 0."""

    forward_order = "hidden_states attention_mask past_key_values use_cache output_attentions lower_bound"

    def forget(self, f: Tensor, lower_bound: Tensor | None) -> tuple[Tensor, Tensor]:
        """From the gate's logits: the log of the share that is kept, and the share that is replaced."""
        if lower_bound is None or self.layer_idx == 0:
            return F.logsigmoid(widen(f)), f.neg().sigmoid()
        check_tensor("lower_bound", lower_bound, [f.shape[2:].numel()])
        floor = widen(lower_bound.to(f.device)).view(f.shape[2:])
        kept = torch.addcmul(floor, 1 - floor, widen(f).sigmoid())
        return kept.clamp_min(1e-30).log(), (1 - kept).to(f.dtype)


class HGRNAttention(FlooredMixer):
    """A gated running average of each channel. The state is [N, `hidden_size` * `expand_ratio`]."""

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
        super().__init__(locals())
        self.value_dim = self.input_dim = whole_size("`hidden_size` * `expand_ratio`", hidden_size * expand_ratio)
        self.shapes = dict.fromkeys("if", (self.input_dim,))
        self.add_inputs("always", "i")
        self.add_inputs("never", "f")
        self.add_convolutions()
        self.add_output("g_norm", self.linear(self.input_dim), wide=True)

    def mix(self, x: Tensor, state: MixerState, lower_bound: Tensor | None = None) -> Tensor:
        i, f = self.project(x, state)
        g, replaced = self.forget(f, lower_bound)
        return self.output(state.recur(HGRN, i * replaced, g), x)
