"""DeltaNet: the standard decoder with `DeltaNet` as its mixer."""

from fla.layers.base.linear import warn_ignored
from fla.layers.delta_net import DeltaNet
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["DeltaNetBlock", "DeltaNetConfig", "DeltaNetForCausalLM", "DeltaNetModel"]


class DeltaNetConfig(DecoderConfig):
    model_type = "delta_net"
    field_order = """
        attn_mode hidden_size expand_k expand_v use_gate use_short_conv allow_neg_eigval conv_size use_beta
        use_output_norm num_heads qk_norm qk_activation max_position_embeddings hidden_ratio intermediate_size
        hidden_act num_hidden_layers norm_eps attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings
        initializer_range fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
        attnres_block_size
    """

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
    def build_mixer(self, config: DeltaNetConfig, layer_idx: int) -> DeltaNet:
        warn_ignored(config, use_output_norm=True)
        return config.build(DeltaNet, layer_idx)


class DeltaNetModel(Decoder):
    config_class = DeltaNetConfig
    block_class = DeltaNetBlock


@register
class DeltaNetForCausalLM(CausalLM):
    model_class = DeltaNetModel
