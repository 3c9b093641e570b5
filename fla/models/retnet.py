"""RetNet: the standard decoder with `MultiScaleRetention` as its mixer."""

from fla.layers.base.linear import warn_ignored
from fla.layers.multiscale_retention import MultiScaleRetention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["RetNetBlock", "RetNetConfig", "RetNetForCausalLM", "RetNetModel"]


class RetNetConfig(DecoderConfig):
    model_type = "retnet"
    field_order = """
        attn_mode hidden_size expand_k expand_v hidden_ratio intermediate_size num_hidden_layers num_heads num_kv_heads
        feature_map hidden_act use_short_conv conv_size use_output_gate max_position_embeddings elementwise_affine
        norm_eps attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm
        fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size attnres_block_size
    """

    attn_mode: str = "chunk"
    expand_k: float = 1.0
    expand_v: float = 2.0
    hidden_ratio: float | None = 2
    num_heads: int = 8
    num_kv_heads: int | None = None
    feature_map: str | None = None
    use_short_conv: bool = False
    conv_size: int = 4
    use_output_gate: bool = True
    elementwise_affine: bool = True


class RetNetBlock(Block):
    def build_mixer(self, config: RetNetConfig, layer_idx: int) -> MultiScaleRetention:
        warn_ignored(config, use_short_conv=False)
        return config.build(MultiScaleRetention, layer_idx, use_short_conv=False, gate_fn=config.hidden_act)


class RetNetModel(Decoder):
    config_class = RetNetConfig
    block_class = RetNetBlock


@register
class RetNetForCausalLM(CausalLM):
    model_class = RetNetModel
