"""Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024): the standard decoder with `GatedDeltaNet` as its mixer."""

from fla.layers.gated_deltanet import GatedDeltaNet
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["GatedDeltaNetBlock", "GatedDeltaNetConfig", "GatedDeltaNetForCausalLM", "GatedDeltaNetModel"]


class GatedDeltaNetConfig(DecoderConfig):
    model_type = "gated_deltanet"
    field_order = """
        attn_mode hidden_size expand_v use_gate use_short_conv allow_neg_eigval conv_size head_dim num_heads
        num_v_heads max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers norm_eps attn
        use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size output_gate_activation
    """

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


class GatedDeltaNetBlock(Block):
    def build_mixer(self, config: GatedDeltaNetConfig, layer_idx: int) -> GatedDeltaNet:
        return config.build(GatedDeltaNet, layer_idx)


class GatedDeltaNetModel(Decoder):
    config_class = GatedDeltaNetConfig
    block_class = GatedDeltaNetBlock


@register
class GatedDeltaNetForCausalLM(CausalLM):
    model_class = GatedDeltaNetModel
