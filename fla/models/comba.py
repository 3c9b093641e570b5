"""Comba: the standard decoder with `Comba` as its mixer."""

from fla.layers.base.linear import warn_ignored
from fla.layers.comba import Comba
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["CombaBlock", "CombaConfig", "CombaForCausalLM", "CombaModel"]


class CombaConfig(DecoderConfig):
    model_type = "comba"
    field_order = """
        attn_mode hidden_size conv_size head_dim num_heads num_v_heads expand_v use_output_gate use_short_conv
        use_output_correction use_inner_decay correction_factor max_position_embeddings hidden_ratio intermediate_size
        hidden_act num_hidden_layers norm_eps attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings
        initializer_range fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
        attnres_block_size
    """

    attn_mode: str = "chunk"
    conv_size: int = 4
    head_dim: int = 256
    num_heads: int = 6
    num_v_heads: int | None = None
    expand_v: float = 2.0
    use_output_gate: bool = True
    use_short_conv: bool = True
    use_output_correction: bool = True
    use_inner_decay: bool = True
    correction_factor: float = 1.0
    num_hidden_layers: int = 21


class CombaBlock(Block):
    def build_mixer(self, config: CombaConfig, layer_idx: int) -> Comba:
        warn_ignored(config, use_output_correction=True, use_inner_decay=True)
        return config.build(Comba, layer_idx, omit=("use_output_correction", "use_inner_decay"))


class CombaModel(Decoder):
    config_class = CombaConfig
    block_class = CombaBlock


@register
class CombaForCausalLM(CausalLM):
    model_class = CombaModel
