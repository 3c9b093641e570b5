"""Gated KalmaNet: the standard decoder with `GatedKalmaNet` as its mixer."""

from fla.layers.gka import GatedKalmaNet
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["GKABlock", "GKAConfig", "GKAForCausalLM", "GKAModel"]


class GKAConfig(DecoderConfig):
    """Configures the Gated KalmaNet model. `GatedKalmaNet` describes the mixer's fields."""

    model_type = "gka"

    attn_mode: str = "chunk"
    expand_v: float = 1.0
    head_dim: int = 128
    num_heads: int = 16
    num_v_heads: int | None = None
    num_kv_heads: int | None = None
    use_beta_gate: bool = True
    use_alpha_connection: bool = True
    use_v_conv: bool = True
    use_forgetting_gate: bool = True
    use_forgetting_gate_kk: bool = True
    gla_rescale: bool = True
    ridge_ratio: float = 0.02
    num_iter: int = 30
    use_gate: bool = True
    conv_size: int = 4


class GKABlock(Block):
    """A block whose mixer is `GatedKalmaNet`."""

    def build_mixer(self, config: GKAConfig, layer_idx: int) -> GatedKalmaNet:
        return config.build(GatedKalmaNet, layer_idx)


class GKAModel(Decoder):
    """The Gated KalmaNet decoder, which returns hidden states."""

    config_class = GKAConfig
    block_class = GKABlock


@register
class GKAForCausalLM(CausalLM):
    """The Gated KalmaNet decoder with a language-model head."""

    model_class = GKAModel
