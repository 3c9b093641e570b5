"""HGRN: the standard decoder with `HGRNAttention` as its mixer."""

from typing import Any

import torch
from torch import nn

from fla.layers.hgrn import HGRNAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder, Flow
from fla.utils.precision import widen

__all__ = ["HGRNBlock", "HGRNConfig", "HGRNForCausalLM", "HGRNModel"]


class FlooredDecoder(Decoder):
    """A decoder in which, with `use_lower_bound`, each channel's forget gate has a learned floor rising with depth."""

    def build_layers(self, config: Any) -> None:
        super().build_layers(config)
        if config.use_lower_bound:
            self.lower_bounds = nn.Parameter(torch.zeros(config.num_hidden_layers, self.gate_width(config)))

    def gate_width(self, config: Any) -> int:
        return config.hidden_size

    def reset_parameters(self) -> None:
        if self.config.use_lower_bound:
            nn.init.zeros_(self.lower_bounds)

    def run_layers(self, flow: Flow) -> None:
        if not self.config.use_lower_bound:
            return super().run_layers(flow)
        shares = widen(self.lower_bounds).softmax(0)
        for block, floor in zip(self.layers, shares.cumsum(0) - shares[0], strict=True):
            flow.through(block, lower_bound=floor)
        return None


class HGRNConfig(DecoderConfig):
    """Configures the HGRN model. `HGRNAttention` describes the mixer's fields.

    With `use_lower_bound`, each channel's forget gate has a learned floor that rises with depth.
    """

    model_type = "hgrn"

    attn_mode: str = "fused_recurrent"
    expand_ratio: float = 1
    use_short_conv: bool = False
    conv_size: int = 4
    use_lower_bound: bool = True
    elementwise_affine: bool = True


class HGRNBlock(Block):
    """A block whose mixer is `HGRNAttention`."""

    def build_mixer(self, config: HGRNConfig, layer_idx: int) -> HGRNAttention:
        return config.build(HGRNAttention, layer_idx)


class HGRNModel(FlooredDecoder):
    """The HGRN decoder, which returns hidden states."""

    config_class = HGRNConfig
    block_class = HGRNBlock

    def gate_width(self, config: HGRNConfig) -> int:
        return round(config.hidden_size * config.expand_ratio)


@register
class HGRNForCausalLM(CausalLM):
    """The HGRN decoder with a language-model head."""

    model_class = HGRNModel
