"""The standard decoder with stick-breaking attention (Tan, Yang, Courville, Panda and Shen, 2024)."""

from typing import Any

import torch
from torch import Tensor

from fla.layers.stickbreaking_attn import StickBreakingAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import DecoderConfig
from fla.models.base.decoder import CACHE_FIRST, Decoder
from fla.models.base.loss import IGNORED
from fla.utils.checks import INTEGERS, check_tensor

__all__ = [
    "StickBreakingAttentionBlock",
    "StickBreakingAttentionConfig",
    "StickBreakingAttentionForCausalLM",
    "StickBreakingAttentionModel",
]


class StickBreakingAttentionConfig(DecoderConfig):
    model_type = "stickbreaking_attn"
    lacks = ("attn", "attnres_block_size")
    field_order = """
        hidden_size num_hidden_layers num_heads num_kv_heads qkv_bias qk_norm attend_current hidden_ratio
        intermediate_size hidden_act initializer_range norm_eps use_cache pad_token_id bos_token_id eos_token_id
        tie_word_embeddings fuse_norm fuse_swiglu fuse_cross_entropy fuse_linear_cross_entropy use_l2warp vocab_size
    """

    num_heads: int = 32
    num_kv_heads: int | None = None
    qkv_bias: bool = False
    qk_norm: bool = False
    attend_current: bool = False
    use_cache: bool = False


class StickBreakingAttentionBlock(Block):
    def build_mixer(self, config: StickBreakingAttentionConfig, layer_idx: int) -> StickBreakingAttention:
        return config.build(StickBreakingAttention, layer_idx)


class StickBreakingAttentionModel(Decoder):
    config_class = StickBreakingAttentionConfig
    block_class = StickBreakingAttentionBlock
    forward_order = CACHE_FIRST


@register
class StickBreakingAttentionForCausalLM(CausalLM):
    model_class = StickBreakingAttentionModel
    forward_order = f"""
        {CACHE_FIRST} labels use_cache output_attentions output_hidden_states return_dict logits_to_keep cu_seqlens
    """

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
        own = {"logits_to_keep": logits_to_keep, "cu_seqlens": cu_seqlens, "num_items_in_batch": num_items_in_batch}
        return super().forward(labels=labels, **own, **kwargs)  # type: ignore[arg-type]
