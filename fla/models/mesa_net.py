"""MesaNet: the standard decoder with `MesaNet` as its mixer."""

from fla.layers.mesa_net import MesaNet
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["MesaNetBlock", "MesaNetConfig", "MesaNetForCausalLM", "MesaNetModel"]


class MesaNetConfig(DecoderConfig):
    """Configures the MesaNet model. `MesaNet` describes the mixer's fields."""

    model_type = "mesa_net"

    attn_mode: str = "chunk"
    use_output_gate: bool = False
    use_short_conv: bool = True  # has no effect: every checkpoint has the convolutions
    conv_size: int = 4
    num_heads: int = 16
    head_dim: int = 128
    lambda_lower_bound: float = 0.25
    max_cg_step_training: int = 30
    max_cg_step_decoding: int = 30


class MesaNetBlock(Block):
    """A block whose mixer is `MesaNet`."""

    def build_mixer(self, config: MesaNetConfig, layer_idx: int) -> MesaNet:
        return config.build(MesaNet, layer_idx)


class MesaNetModel(Decoder):
    """The MesaNet decoder, which returns hidden states."""

    config_class = MesaNetConfig
    block_class = MesaNetBlock


@register
class MesaNetForCausalLM(CausalLM):
    """The MesaNet decoder with a language-model head."""

    model_class = MesaNetModel
