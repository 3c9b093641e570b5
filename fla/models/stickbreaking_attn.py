"""The standard decoder with stick-breaking attention (Tan, Yang, Courville, Panda and Shen, 2024)."""

from typing import Any

import torch
from torch import Tensor

from fla.layers.stickbreaking_attn import StickBreakingAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import Decoder
from fla.models.base.loss import IGNORED
from fla.utils.checks import INTEGERS, check_tensor

__all__ = [
    "StickBreakingAttentionBlock",
    "StickBreakingAttentionConfig",
    "StickBreakingAttentionForCausalLM",
    "StickBreakingAttentionModel",
]


class StickBreakingAttentionConfig(DecoderConfig):
    """Configures the stick-breaking attention model. `StickBreakingAttention` describes the mixer's fields."""

    model_type = "stickbreaking_attn"
    lacks = ("attn", "attnres_block_size")

    num_heads: int = 32
    num_kv_heads: int | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    attend_current: bool = False
    use_cache: bool = False


class StickBreakingAttentionBlock(Block):
    """A block whose mixer is `StickBreakingAttention`."""

    def build_mixer(self, config: StickBreakingAttentionConfig, layer_idx: int) -> StickBreakingAttention:
        return config.build(StickBreakingAttention, layer_idx)


class StickBreakingAttentionModel(Decoder):
    """The stick-breaking attention decoder, which returns hidden states."""

    config_class = StickBreakingAttentionConfig
    block_class = StickBreakingAttentionBlock


@register
class StickBreakingAttentionForCausalLM(CausalLM):
    """The stick-breaking attention decoder with a language-model head."""

    model_class = StickBreakingAttentionModel

    def forward(  # type: ignore[override]
        self,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor | None = 0,
        cu_seqlens: Tensor | None = None,
        num_items_in_batch: int | Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """No token predicts the first of the next sequence in `cu_seqlens`."""
        if labels is not None and cu_seqlens is not None:
            check_tensor("labels", labels, (1, "T"), dtypes=INTEGERS)
            check_tensor("cu_seqlens", cu_seqlens, dtypes=INTEGERS)
            starts = torch.isin(torch.arange(labels.shape[1], device=labels.device), cu_seqlens.to(labels.device))
            labels = labels.masked_fill(starts, getattr(self.criterion, "ignore_index", IGNORED))
        if cu_seqlens is not None:  # a decode step with any such keyword would leave its CUDA graph
            kwargs["cu_seqlens"] = cu_seqlens
        own = {"logits_to_keep": logits_to_keep, "num_items_in_batch": num_items_in_batch}
        return super().forward(labels=labels, **own, **kwargs)  # type: ignore[arg-type]

    forward_for_labels = staticmethod(forward)
