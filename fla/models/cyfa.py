"""Cyclic flow attention: the standard decoder with `CyclicFlowAttention` as its mixer."""

from fla.layers.cyfa import CyclicFlowAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = [
    "CyclicFlowAttentionBlock",
    "CyclicFlowAttentionConfig",
    "CyclicFlowAttentionForCausalLM",
    "CyclicFlowAttentionModel",
]


class CyclicFlowAttentionConfig(DecoderConfig):
    """Configures the cyclic flow attention model. `CyclicFlowAttention` describes the mixer's fields."""

    model_type = "cyclic_flow_attention"
    lacks = ("attn", "attnres_block_size")

    attn_mode: str = "chunk"
    expand_k: float = 1.0
    expand_v: float = 1.0
    use_short_conv: bool = True
    conv_size: int = 4
    conv_bias: bool = False
    head_dim: int = 256
    num_heads: int = 8
    num_slots: int = 128
    checkpoint_level: int = 0
    pad_token_id: int | None = 2


class CyclicFlowAttentionBlock(Block):
    """A block whose mixer is `CyclicFlowAttention`."""

    def build_mixer(self, config: CyclicFlowAttentionConfig, layer_idx: int) -> CyclicFlowAttention:
        return config.build(CyclicFlowAttention, layer_idx)


class CyclicFlowAttentionModel(Decoder):
    """The cyclic flow attention decoder, which returns hidden states."""

    config_class = CyclicFlowAttentionConfig
    block_class = CyclicFlowAttentionBlock


@register
class CyclicFlowAttentionForCausalLM(CausalLM):
    """The cyclic flow attention decoder with a language-model head."""

    model_class = CyclicFlowAttentionModel
