"""Memory Attention: the standard decoder with `MemoryAttention` as its mixer."""

from fla.layers.memory_attn import MemoryAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.decoder import Decoder
from fla.models.transformer import AttentionConfig

__all__ = ["MemoryAttnBlock", "MemoryAttnConfig", "MemoryAttnForCausalLM", "MemoryAttnModel"]


class MemoryAttnConfig(AttentionConfig):
    """Configures the Memory Attention model. `MemoryAttention` describes the mixer's fields."""

    model_type = "memory_attn"

    elementwise_affine: bool = True


class MemoryAttnBlock(Block):
    """A block whose mixer is `MemoryAttention`."""

    def build_mixer(self, config: MemoryAttnConfig, layer_idx: int) -> MemoryAttention:
        return config.build(MemoryAttention, layer_idx)


class MemoryAttnModel(Decoder):
    """The Memory Attention decoder, which returns hidden states."""

    config_class = MemoryAttnConfig
    block_class = MemoryAttnBlock


@register
class MemoryAttnForCausalLM(CausalLM):
    """The Memory Attention decoder with a language-model head."""

    model_class = MemoryAttnModel
