"""DeltaFormer (Zhong, Xu, Ao and Shi, 2025)."""

from typing import Any

from fla.layers.base.linear import warn_ignored
from fla.layers.deltaformer import DeltaFormerAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["DeltaFormerBlock", "DeltaFormerConfig", "DeltaFormerForCausalLM", "DeltaFormerModel"]


class DeltaFormerConfig(DecoderConfig):
    """Configures the DeltaFormer model. `DeltaFormerAttention` describes the mixer's fields.

    `rope_max_position_embeddings` is ignored. `output_attentions` and `output_hidden_states` are the defaults of a
    call.
    """

    model_type = "deltaformer"

    num_heads: int = 8
    num_kv_heads: int | None = None
    attn_mode: str = "chunk"
    elementwise_affine: bool = True
    qkv_bias: bool = False
    qk_norm: bool = False
    rope_theta: float = 10000.0
    rope_max_position_embeddings: int | None = None
    use_cache: bool = False
    output_attentions: bool = False
    output_hidden_states: bool = False

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "output_attentions":  # the field hides transformers' property, whose own attribute is what is saved
            self._output_attentions = self.output_attentions

    def attention_at(self, layer_idx: int) -> None:
        return None


class DeltaFormerBlock(Block):
    """A block whose mixer is `DeltaFormerAttention`."""

    def build_mixer(self, config: DeltaFormerConfig, layer_idx: int) -> DeltaFormerAttention:
        if layer_idx == 0:
            warn_ignored(config, attn=None)
        return config.build(DeltaFormerAttention, layer_idx)


class DeltaFormerModel(Decoder):
    """The DeltaFormer decoder, which returns hidden states."""

    config_class = DeltaFormerConfig
    block_class = DeltaFormerBlock


@register
class DeltaFormerForCausalLM(CausalLM):
    """The DeltaFormer decoder with a language-model head."""

    model_class = DeltaFormerModel
