"""GLA: the standard decoder with `GatedLinearAttention` as its mixer."""

from fla.layers.base.linear import warn_ignored
from fla.layers.gla import GatedLinearAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["GLABlock", "GLAConfig", "GLAForCausalLM", "GLAModel"]


class GLAConfig(DecoderConfig):
    """Configures the GLA model. `GatedLinearAttention` describes the mixer's fields.

    `use_gk` and `use_gv` are ignored.
    """

    model_type = "gla"

    expand_k: float = 0.5
    expand_v: float = 1.0
    num_heads: int = 4
    num_kv_heads: int | None = None
    feature_map: str | None = None
    attn_mode: str = "chunk"
    use_short_conv: bool = False
    conv_size: int = 4
    use_output_gate: bool = True
    clamp_min: float | None = None
    elementwise_affine: bool = True
    use_gk: bool = True
    use_gv: bool = False


class GLABlock(Block):
    """A block whose mixer is `GatedLinearAttention`."""

    def build_mixer(self, config: GLAConfig, layer_idx: int) -> GatedLinearAttention:
        warn_ignored(config, use_gk=True, use_gv=False)
        return config.build(GatedLinearAttention, layer_idx, gate_fn=config.hidden_act)


class GLAModel(Decoder):
    """The GLA decoder, which returns hidden states."""

    config_class = GLAConfig
    block_class = GLABlock


@register
class GLAForCausalLM(CausalLM):
    """The GLA decoder with a language-model head."""

    model_class = GLAModel
