"""DeltaProduct: the standard decoder with `GatedDeltaProduct` as its mixer."""

from fla.layers.gated_deltaproduct import GatedDeltaProduct
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = [
    "GatedDeltaProductBlock",
    "GatedDeltaProductConfig",
    "GatedDeltaProductForCausalLM",
    "GatedDeltaProductModel",
]


class GatedDeltaProductConfig(DecoderConfig):
    """Configures the DeltaProduct model. `GatedDeltaProduct` describes the mixer's fields."""

    model_type = "gated_deltaproduct"

    attn_mode: str = "chunk"
    conv_size: int = 4
    head_dim: int = 256
    num_heads: int = 6
    expand_v: float = 2.0
    use_output_gate: bool = True
    use_short_conv: bool = True
    num_hidden_layers: int = 21
    use_forget_gate: bool = False
    allow_neg_eigval: bool = False
    num_householder: int = 1


class GatedDeltaProductBlock(Block):
    """A block whose mixer is `GatedDeltaProduct`."""

    def build_mixer(self, config: GatedDeltaProductConfig, layer_idx: int) -> GatedDeltaProduct:
        return config.build(GatedDeltaProduct, layer_idx)


class GatedDeltaProductModel(Decoder):
    """The DeltaProduct decoder, which returns hidden states."""

    config_class = GatedDeltaProductConfig
    block_class = GatedDeltaProductBlock


@register
class GatedDeltaProductForCausalLM(CausalLM):
    """The DeltaProduct decoder with a language-model head."""

    model_class = GatedDeltaProductModel
