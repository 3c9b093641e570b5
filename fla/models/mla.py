"""The standard decoder with the multi-head latent attention of DeepSeek-V2 (DeepSeek-AI, 2024)."""

import warnings

from fla.layers.mla import MultiheadLatentAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["MLABlock", "MLAConfig", "MLAForCausalLM", "MLAModel"]


class MLAConfig(DecoderConfig):
    """Configures the MLA model. `MultiheadLatentAttention` describes the mixer's fields."""

    model_type = "mla"
    lacks = ("attn",)

    num_heads: int = 16
    q_lora_rank: int | None = 64
    kv_lora_rank: int = 512
    qk_rope_head_dim: int = 64
    qk_nope_head_dim: int = 128
    qk_head_dim: int | None = 192
    v_head_dim: int = 128
    rope_scaling: dict | None = None
    window_size: int | None = None
    rope_theta: float = 10000.0
    elementwise_affine: bool = True


class MLABlock(Block):
    """A block whose mixer is `MultiheadLatentAttention`."""

    def build_mixer(self, config: MLAConfig, layer_idx: int) -> MultiheadLatentAttention:
        scaling = config.rope_scaling or getattr(config, "rope_parameters", None) or {}  # transformers 5 renames it
        if layer_idx == 0 and scaling.get("rope_type", scaling.get("type", "default")) != "default":
            warnings.warn("`rope_scaling` has no effect: checkpoints of `mla` were trained without it", stacklevel=2)
        return config.build(MultiheadLatentAttention, layer_idx, rope_scaling=None)


class MLAModel(Decoder):
    """The MLA decoder, which returns hidden states."""

    config_class = MLAConfig
    block_class = MLABlock


@register
class MLAForCausalLM(CausalLM):
    """The MLA decoder with a language-model head."""

    model_class = MLAModel
