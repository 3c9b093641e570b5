"""RetNet: the standard decoder with `MultiScaleRetention` as its mixer."""

from fla.layers.base.linear import warn_ignored
from fla.layers.multiscale_retention import MultiScaleRetention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["RetNetBlock", "RetNetConfig", "RetNetForCausalLM", "RetNetModel"]


class RetNetConfig(DecoderConfig):
    """Configures the RetNet model. `MultiScaleRetention` describes the mixer's fields."""

    model_type = "retnet"

    attn_mode: str = "chunk"
    expand_k: float = 1.0
    expand_v: float = 2.0
    hidden_ratio: float | None = 2
    num_heads: int = 8
    num_kv_heads: int | None = None
    feature_map: str | None = None
    use_short_conv: bool = False
    conv_size: int = 4
    use_output_gate: bool = True
    elementwise_affine: bool = True


class RetNetBlock(Block):
    """A block whose mixer is `MultiScaleRetention`."""

    def build_mixer(self, config: RetNetConfig, layer_idx: int) -> MultiScaleRetention:
        warn_ignored(config, use_short_conv=False)
        return config.build(MultiScaleRetention, layer_idx, use_short_conv=False, gate_fn=config.hidden_act)


class RetNetModel(Decoder):
    """The RetNet decoder, which returns hidden states."""

    config_class = RetNetConfig
    block_class = RetNetBlock


@register
class RetNetForCausalLM(CausalLM):
    """The RetNet decoder with a language-model head."""

    model_class = RetNetModel
