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
    model_type = "gated_deltaproduct"
    field_order = """
        attn_mode conv_size head_dim num_heads hidden_size expand_v use_output_gate use_short_conv
        max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers norm_eps attn use_cache
        pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size use_forget_gate allow_neg_eigval
        num_householder attnres_block_size
    """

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
    def build_mixer(self, config: GatedDeltaProductConfig, layer_idx: int) -> GatedDeltaProduct:
        return config.build(GatedDeltaProduct, layer_idx)


class GatedDeltaProductModel(Decoder):
    config_class = GatedDeltaProductConfig
    block_class = GatedDeltaProductBlock


@register
class GatedDeltaProductForCausalLM(CausalLM):
    model_class = GatedDeltaProductModel
