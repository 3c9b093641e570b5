"""RWKV-6 "Finch" (Peng et al., 2024)."""

from fla.layers.rwkv6 import RWKV6Attention, RWKV6FeedForward
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.rwkv import RWKVBlock, RWKVConfig, RWKVModel

__all__ = ["RWKV6Block", "RWKV6Config", "RWKV6FeedForward", "RWKV6ForCausalLM", "RWKV6Model"]


class RWKV6Config(RWKVConfig):
    model_type = "rwkv6"
    field_order = """
        attn_mode hidden_size expand_k expand_v hidden_ratio intermediate_size num_hidden_layers num_heads
        proj_low_rank_dim gate_low_rank_dim hidden_act max_position_embeddings norm_first norm_bias norm_eps attn
        use_cache pad_token_id bos_token_id eos_token_id tie_word_embeddings initializer_range fuse_norm
        fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
    """

    expand_k: float = 0.5
    expand_v: float = 1.0
    hidden_ratio: float | None = 3.5
    num_heads: int = 4
    proj_low_rank_dim: int = 32
    gate_low_rank_dim: int = 64


class RWKV6Block(RWKVBlock):
    def build_mixer(self, config: RWKV6Config, layer_idx: int) -> RWKV6Attention:
        return config.build(RWKV6Attention, layer_idx)

    def build_mlp(self, config: RWKV6Config, layer_idx: int) -> RWKV6FeedForward:
        return config.build(RWKV6FeedForward, layer_idx)


class RWKV6Model(RWKVModel):
    config_class = RWKV6Config
    block_class = RWKV6Block


@register
class RWKV6ForCausalLM(CausalLM):
    model_class = RWKV6Model
