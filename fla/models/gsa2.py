"""GSA2: the standard decoder with `GatedSlotAttention2` as its mixer."""

from fla.layers.gsa2 import GatedSlotAttention2
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["GSA2Block", "GSA2Config", "GSA2ForCausalLM", "GSA2Model"]


class GSA2Config(DecoderConfig):
    """Configures the GSA2 model. `GatedSlotAttention2` describes the mixer's fields."""

    model_type = "gsa2"

    num_hidden_layers: int = 20
    attn_mode: str = "chunk"
    expand_v: float = 1.0
    head_dim: int = 128
    num_heads: int = 16
    num_v_heads: int | None = None
    num_slots: int | None = 128
    level2_axis: str = "head"
    w_rank: int | None = None
    use_slot_proj: bool = True
    w_scale: float = 1.0
    w_clip: float | None = None
    use_w_l2norm: bool = True
    w_l2norm_eps: float = 1e-6
    use_short_conv: bool = True
    use_w_conv: bool = True
    conv_size: int = 4
    conv_bias: bool = False
    oja_out_act: str = "silu"
    oja_scale: float | None = None
    gdn_scale: float | None = None
    use_oja_q_l2norm: bool = True
    use_oja_k_l2norm: bool = True
    use_gdn_qk_l2norm_in_kernel: bool = True
    oja_lower_bound: float = 5.0


class GSA2Block(Block):
    """A block whose mixer is `GatedSlotAttention2`."""

    def build_mixer(self, config: GSA2Config, layer_idx: int) -> GatedSlotAttention2:
        return config.build(GatedSlotAttention2, layer_idx)


class GSA2Model(Decoder):
    """The GSA2 decoder, which returns hidden states."""

    config_class = GSA2Config
    block_class = GSA2Block


@register
class GSA2ForCausalLM(CausalLM):
    """The GSA2 decoder with a language-model head."""

    model_class = GSA2Model
