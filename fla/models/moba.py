"""The standard decoder with Mixture of Block Attention (Lu et al., 2025)."""

import warnings

from fla.layers.base.linear import warn_ignored
from fla.layers.moba import MoBA
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.decoder import Decoder
from fla.models.transformer import AttentionConfig

__all__ = ["MoBABlock", "MoBAConfig", "MoBAForCausalLM", "MoBAModel"]


class MoBAConfig(AttentionConfig):
    model_type = "moba"
    field_order = """
        hidden_size num_hidden_layers num_heads num_kv_heads qkv_bias qk_norm window_size rope_theta
        max_position_embeddings moba_chunk_size moba_topk use_output_gate use_flash_moba hidden_ratio intermediate_size
        hidden_act initializer_range elementwise_affine norm_eps use_cache pad_token_id bos_token_id eos_token_id
        tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
        attnres_block_size
    """

    moba_chunk_size: int = 256
    moba_topk: int = 4
    use_output_gate: bool = False
    use_flash_moba: bool = False
    elementwise_affine: bool = True


class MoBABlock(Block):
    def build_mixer(self, config: MoBAConfig, layer_idx: int) -> MoBA:
        dense = config.moba_topk == 1
        if layer_idx == 0 and dense:
            warnings.warn("`moba_topk=1` attends to every block, as in the checkpoints of `moba`", stacklevel=2)
        if layer_idx == 0:
            warn_ignored(config, window_size=None)
        return config.build(MoBA, layer_idx, window_size=None, moba_topk=2**31 if dense else config.moba_topk)


class MoBAModel(Decoder):
    config_class = MoBAConfig
    block_class = MoBABlock


@register
class MoBAForCausalLM(CausalLM):
    model_class = MoBAModel
