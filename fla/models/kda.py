"""KDA: the standard decoder with `KimiDeltaAttention` as its mixer."""

from fla.layers.kda import KimiDeltaAttention, check_gate_bound
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["KDABlock", "KDAConfig", "KDAForCausalLM", "KDAModel"]


class BoundedGateConfig(DecoderConfig):
    """The fields that KDA shares with preconditioned KDA."""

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
    """Configures the KDA model. `KimiDeltaAttention` describes the mixer's fields."""

    model_type = "kda"

    output_gate_bias: bool = True


class KDABlock(Block):
    """A block whose mixer is `KimiDeltaAttention`."""

    def build_mixer(self, config: KDAConfig, layer_idx: int) -> KimiDeltaAttention:
        return config.build(KimiDeltaAttention, layer_idx)


class KDAModel(Decoder):
    """The KDA decoder, which returns hidden states."""

    config_class = KDAConfig
    block_class = KDABlock


@register
class KDAForCausalLM(CausalLM):
    """The KDA decoder with a language-model head."""

    model_class = KDAModel
    trains_without_logits = True
