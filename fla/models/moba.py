"""The standard decoder with Mixture of Block Attention (Lu et al., 2025)."""

import warnings

from fla.layers.base.linear import warn_ignored
from fla.layers.moba import ALL_BLOCKS, MoBA
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.decoder import Decoder
from fla.models.transformer import AttentionConfig

__all__ = ["MoBABlock", "MoBAConfig", "MoBAForCausalLM", "MoBAModel"]


class MoBAConfig(AttentionConfig):
    """Configures the MoBA model. `MoBA` describes the mixer's fields."""

    model_type = "moba"

    moba_chunk_size: int = 256
    moba_topk: int = 4
    use_output_gate: bool = False
    use_flash_moba: bool = False
    elementwise_affine: bool = True


class MoBABlock(Block):
    """A block whose mixer is `MoBA`."""

    def build_mixer(self, config: MoBAConfig, layer_idx: int) -> MoBA:
        dense = config.moba_topk == 1
        if layer_idx == 0 and dense:
            warnings.warn("`moba_topk=1` attends to every block, as in the checkpoints of `moba`", stacklevel=2)
        if layer_idx == 0:
            warn_ignored(config, window_size=None)
        return config.build(MoBA, layer_idx, window_size=None, moba_topk=ALL_BLOCKS if dense else config.moba_topk)


class MoBAModel(Decoder):
    """The MoBA decoder, which returns hidden states."""

    config_class = MoBAConfig
    block_class = MoBABlock


@register
class MoBAForCausalLM(CausalLM):
    """The MoBA decoder with a language-model head."""

    model_class = MoBAModel
