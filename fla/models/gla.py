"""GLA: the standard decoder with `GatedLinearAttention` as its mixer."""

from fla.layers.base.linear import warn_ignored
from fla.layers.gla import GatedLinearAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["GLABlock", "GLAConfig", "GLAForCausalLM", "GLAModel"]


class GLAConfig(DecoderConfig):
    model_type = "gla"
    field_order = """
        hidden_size expand_k expand_v hidden_ratio intermediate_size num_hidden_layers num_heads num_kv_heads
        feature_map attn_mode use_short_conv conv_size use_output_gate clamp_min hidden_act max_position_embeddings
        elementwise_affine norm_eps use_gk use_gv attn use_cache pad_token_id bos_token_id eos_token_id
        tie_word_embeddings initializer_range fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy
        use_l2warp vocab_size attnres_block_size
    """

    expand_k: float = 0.5
    expand_v: float = 1.0
    num_heads: int = 4
    num_kv_heads: int | None = None
    feature_map: str | None = None
    attn_mode: str = "chunk"
    use_short_conv: bool = False
    conv_size: int = 4
    use_output_gate: bool = True
    clamp_min: float | None = None
    elementwise_affine: bool = True
    use_gk: bool = True
    use_gv: bool = False


class GLABlock(Block):
    def build_mixer(self, config: GLAConfig, layer_idx: int) -> GatedLinearAttention:
        warn_ignored(config, use_gk=True, use_gv=False)
        return config.build(GatedLinearAttention, layer_idx, gate_fn=config.hidden_act)


class GLAModel(Decoder):
    config_class = GLAConfig
    block_class = GLABlock


@register
class GLAForCausalLM(CausalLM):
    model_class = GLAModel
