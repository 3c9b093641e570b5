"""Mixture of memories: the standard decoder with `MomAttention` as its mixer."""

from torch import Tensor

from fla.layers.mom import MomAttention
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM, register
from fla.models.base.config import NO_SINGLE_ROUTER, DecoderConfig, derived
from fla.models.base.decoder import Decoder
from fla.models.base.loss import balancing_loss

__all__ = ["MomBlock", "MomConfig", "MomForCausalLM", "MomModel"]


class MomConfig(DecoderConfig):
    """Configures the Mixture-of-Memories model. `MomAttention` describes the mixer's fields.

    `mom_backend` must be "gated_deltanet", and `use_layer_wise_balance` is ignored.
    """

    model_type = "mom"

    attn_mode: str = "chunk"
    conv_size: int = 4
    num_heads: int = 4
    head_dim: int = 256
    expand_v: float = 1.0
    use_output_gate: bool = True
    use_short_conv: bool = True
    num_memories: int = 4
    topk: int = 2
    capacity: float = 1.0  # has no effect
    use_layer_wise_balance: bool = True  # has no effect
    aux_loss_scale: float = 0.01
    shared_mem: bool = True
    single_kv_proj: bool = False
    mom_backend: str = "gated_deltanet"

    output_router_logits = True

    @derived
    def router_aux_loss_coef(self) -> float:
        return self.aux_loss_scale or super().router_aux_loss_coef

    @derived
    def num_experts_per_tok(self) -> int:
        if self.moe is not None:
            raise AttributeError(NO_SINGLE_ROUTER)
        return self.topk

    def check(self) -> None:
        super().check()
        if self.mom_backend != "gated_deltanet":
            raise ValueError(f"`mom_backend` must be 'gated_deltanet', got {self.mom_backend!r}")


class MomBlock(Block):
    """A block whose mixer is `MomAttention`."""

    def build_mixer(self, config: MomConfig, layer_idx: int) -> MomAttention:
        return config.build(MomAttention, layer_idx)


class MomModel(Decoder):
    """The Mixture-of-Memories decoder, which returns hidden states."""

    config_class = MomConfig
    block_class = MomBlock

    def auxiliary_loss(self, router_logits: tuple[Tensor, ...], mask: Tensor) -> tuple[Tensor | None, float]:
        """The logits of any experts follow those of the memories, and have a loss of their own."""
        config, (experts, factor) = self.config, super().auxiliary_loss(router_logits, mask)
        own = router_logits[: len(router_logits) - self.num_sparse_layers]
        if not own:
            return experts, factor
        memories = balancing_loss(own, mask, config.topk, self.sum_over_ranks)
        scale = config.aux_loss_scale
        return (memories, scale) if experts is None else (scale * memories + factor * experts, 1.0)


@register
class MomForCausalLM(CausalLM):
    """The Mixture-of-Memories decoder with a language-model head."""

    model_class = MomModel
    trains_without_logits = True
