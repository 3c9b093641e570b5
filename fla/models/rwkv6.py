"""RWKV-6 "Finch" (Peng et al., 2024)."""

from fla.layers.rwkv6 import RWKV6Attention, RWKV6FeedForward
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.rwkv import RWKVBlock, RWKVConfig, RWKVModel

__all__ = ["RWKV6Block", "RWKV6Config", "RWKV6FeedForward", "RWKV6ForCausalLM", "RWKV6Model"]


class RWKV6Config(RWKVConfig):
    """Configures the RWKV-6 model. `RWKV6Attention` describes the mixer's fields."""

    model_type = "rwkv6"

    expand_k: float = 0.5
    expand_v: float = 1.0
    hidden_ratio: float | None = 3.5
    num_heads: int = 4
    proj_low_rank_dim: int = 32
    gate_low_rank_dim: int = 64


class RWKV6Block(RWKVBlock):
    """A block whose mixer is `RWKV6Attention`."""

    def build_mixer(self, config: RWKV6Config, layer_idx: int) -> RWKV6Attention:
        return config.build(RWKV6Attention, layer_idx)

    def build_mlp(self, config: RWKV6Config, layer_idx: int) -> RWKV6FeedForward:
        return config.build(RWKV6FeedForward, layer_idx)


class RWKV6Model(RWKVModel):
    """The RWKV-6 decoder, which returns hidden states."""

    config_class = RWKV6Config
    block_class = RWKV6Block


@register
class RWKV6ForCausalLM(CausalLM):
    """The RWKV-6 decoder with a language-model head."""

    model_class = RWKV6Model
