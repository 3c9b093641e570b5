"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024): the standard decoder with `GatedDeltaNet` as its mixer."""

from fla.layers.gated_deltanet import GatedDeltaNet
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder
from fla.modules.norm import RMSNorm
from fla.modules.zero_centered_norm import ZeroCenteredRMSNorm

__all__ = ["GatedDeltaNetBlock", "GatedDeltaNetConfig", "GatedDeltaNetForCausalLM", "GatedDeltaNetModel"]


class GatedDeltaNetConfig(DecoderConfig):
    """Configures the Gated DeltaNet model. `GatedDeltaNet` describes the mixer's fields.

    With `zero_centered_norm`, the blocks' norms and the final one multiply by 1 + weight, as in Qwen3.5.
    """

    model_type = "gated_deltanet"

    num_hidden_layers: int = 21
    attn_mode: str = "chunk"
    num_heads: int = 6
    num_v_heads: int | None = None
    head_dim: int = 256
    expand_v: float = 2.0
    use_short_conv: bool = True
    conv_size: int = 4
    allow_neg_eigval: bool = False
    use_gate: bool = True
    output_gate_activation: str = "swish"
    zero_centered_norm: bool = False


class GatedDeltaNetBlock(Block):
    """A block whose mixer is `GatedDeltaNet`."""

    @staticmethod
    def build_norm(config: GatedDeltaNetConfig) -> RMSNorm:
        kind = ZeroCenteredRMSNorm if getattr(config, "zero_centered_norm", False) else RMSNorm
        return kind(config.hidden_size, eps=config.norm_eps)

    def build_mixer(self, config: GatedDeltaNetConfig, layer_idx: int) -> GatedDeltaNet:
        return config.build(GatedDeltaNet, layer_idx)


class GatedDeltaNetModel(Decoder):
    """The Gated DeltaNet decoder, which returns hidden states."""

    config_class = GatedDeltaNetConfig
    block_class = GatedDeltaNetBlock


@register
class GatedDeltaNetForCausalLM(CausalLM):
    """The Gated DeltaNet decoder with a language-model head."""

    model_class = GatedDeltaNetModel
