"""The standard decoder with Native Sparse Attention (Yuan et al., 2025)."""

import warnings

from fla.layers.base.mixer import whole_size
from fla.layers.nsa import NativeSparseAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder

__all__ = ["NSABlock", "NSAConfig", "NSAForCausalLM", "NSAModel"]


class NSAConfig(DecoderConfig):
    """Configures the NSA model. `NativeSparseAttention` describes the mixer's fields."""

    model_type = "nsa"
    lacks = ("attn",)

    num_heads: int = 64
    num_kv_heads: int | None = 4
    head_dim: int = 32
    qkv_bias: bool = False
    block_size: int = 64
    block_counts: int = 16
    window_size: int | None = 512
    rope_theta: float = 10000.0
    elementwise_affine: bool = True


class NSABlock(Block):
    """A block whose mixer is `NativeSparseAttention`."""

    def build_mixer(self, config: NSAConfig, layer_idx: int) -> NativeSparseAttention:
        count = 1 << (whole_size("`block_counts`", config.block_counts) - 1).bit_length()
        if layer_idx == 0 and count != config.block_counts:
            warnings.warn(f"`block_counts` is rounded up to {count}, as in the checkpoints of `nsa`", stacklevel=2)
        return config.build(NativeSparseAttention, layer_idx, block_counts=count)


class NSAModel(Decoder):
    """The NSA decoder, which returns hidden states."""

    config_class = NSAConfig
    block_class = NSABlock


@register
class NSAForCausalLM(CausalLM):
    """The NSA decoder with a language-model head."""

    model_class = NSAModel
