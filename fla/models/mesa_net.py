"""MesaNet: the standard decoder with `MesaNet` as its mixer."""

from fla.layers.mesa_net import MesaNet
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["MesaNetBlock", "MesaNetConfig", "MesaNetForCausalLM", "MesaNetModel"]


class MesaNetConfig(DecoderConfig):
    model_type = "mesa_net"
    field_order = """
        attn_mode hidden_size use_output_gate use_short_conv conv_size num_heads head_dim lambda_lower_bound
        max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers norm_eps attn use_cache
        pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm fuse_swiglu
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size max_cg_step_training max_cg_step_decoding
        attnres_block_size
    """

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
    def build_mixer(self, config: MesaNetConfig, layer_idx: int) -> MesaNet:
        return config.build(MesaNet, layer_idx)


class MesaNetModel(Decoder):
    config_class = MesaNetConfig
    block_class = MesaNetBlock


@register
class MesaNetForCausalLM(CausalLM):
    model_class = MesaNetModel
