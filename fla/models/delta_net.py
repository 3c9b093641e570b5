"""DeltaNet: the standard decoder with `DeltaNet` as its mixer."""

from fla.layers.base.linear import warn_ignored
from fla.layers.delta_net import DeltaNet
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["DeltaNetBlock", "DeltaNetConfig", "DeltaNetForCausalLM", "DeltaNetModel"]


class DeltaNetConfig(DecoderConfig):
    """Configures the DeltaNet model. `DeltaNet` describes the mixer's fields.

    The output norm is there whatever `use_output_norm` says.
    """

    model_type = "delta_net"

    attn_mode: str = "chunk"
    expand_k: float = 1.0
    expand_v: float = 1.0
    use_gate: bool = False
    use_short_conv: bool = True
    allow_neg_eigval: bool = False
    conv_size: int = 4
    use_beta: bool = True
    use_output_norm: bool = True
    num_heads: int = 16
    qk_norm: str = "l2"
    qk_activation: str = "silu"


class DeltaNetBlock(Block):
    """A block whose mixer is `DeltaNet`."""

    def build_mixer(self, config: DeltaNetConfig, layer_idx: int) -> DeltaNet:
        warn_ignored(config, use_output_norm=True)
        return config.build(DeltaNet, layer_idx)


class DeltaNetModel(Decoder):
    """The DeltaNet decoder, which returns hidden states."""

    config_class = DeltaNetConfig
    block_class = DeltaNetBlock


@register
class DeltaNetForCausalLM(CausalLM):
    """The DeltaNet decoder with a language-model head."""

    model_class = DeltaNetModel
