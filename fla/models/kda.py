"""KDA: the standard decoder with `KimiDeltaAttention` as its mixer."""

from fla.layers.kda import KimiDeltaAttention, check_gate_bound
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["KDABlock", "KDAConfig", "KDAForCausalLM", "KDAModel"]


class BoundedGateConfig(DecoderConfig):
    attn_mode: str = "chunk"
    expand_v: float = 1.0
    use_short_conv: bool = True
    allow_neg_eigval: bool = False
    conv_size: int = 4
    head_dim: int = 128
    num_heads: int = 16
    num_v_heads: int | None = None
    safe_gate: bool = False
    lower_bound: float | None = None

    def check(self) -> None:
        super().check()
        check_gate_bound(self.safe_gate, self.lower_bound)


class KDAConfig(BoundedGateConfig):
    model_type = "kda"
    field_order = """
        attn_mode hidden_size expand_v use_short_conv allow_neg_eigval safe_gate lower_bound conv_size head_dim
        num_heads num_v_heads max_position_embeddings hidden_ratio intermediate_size hidden_act num_hidden_layers
        norm_eps attn use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm
        fuse_swiglu fuse_cross_entropy use_l2warp vocab_size attnres_block_size
    """


class KDABlock(Block):
    def build_mixer(self, config: KDAConfig, layer_idx: int) -> KimiDeltaAttention:
        return config.build(KimiDeltaAttention, layer_idx)


class KDAModel(Decoder):
    config_class = KDAConfig
    block_class = KDABlock


@register
class KDAForCausalLM(CausalLM):
    model_class = KDAModel
    trains_without_logits = True
