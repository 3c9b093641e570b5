"""Gated Slot Attention for Efficient Linear-Time Sequence Modeling (Zhang et al., 2024)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fla.layers.base.linear import LinearMixer, repeat_heads, warn_ignored
from fla.modules.feature_map import named_feature_map
from fla.ops.gsa import GSA
from fla.state.protocol import MixerState

__all__ = ["GatedSlotAttention"]


class SlotMixer(LinearMixer):
    """Softmax attention over `num_slots` memories, by default K. Their keys are [N, H, K, M], values [N, H, M, V]."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments)
        self.size_by_ratio()
        self.num_slots: int = self.head_k_dim if arguments["num_slots"] is None else arguments["num_slots"]
        self.check_sizes("num_slots")
        if "feature_map" in arguments:
            self.check_choice("feature_map", ("swish", "relu", "t2r"))
            self.feature_map = named_feature_map(arguments["feature_map"], self.head_k_dim)
        self.add_inputs("with_conv")
        self.add_convolutions()

    def by_slot(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.num_kv_heads, self.num_slots))

    def attend(self, state: MixerState, q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
        """Each slot replaces by the new key and value what the log decay `g` makes it forget."""
        return state.recur(GSA, q, *repeat_heads(self.num_heads, k, v, -g.expm1(), g), scale=self.scale)


class GatedSlotAttention(SlotMixer):
    """`use_output_gate`, `use_norm` and `norm_eps` have no effect: checkpoints were trained without them."""

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 1024,
        expand_k: float = 1.0,
        expand_v: float = 1.0,
        num_heads: int = 4,
        num_kv_heads: int | None = None,
        use_short_conv: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        num_slots: int | None = None,
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        gate_logit_normalizer: float = 8,
        feature_map: str = "swish",
        use_output_gate: bool = False,
        use_norm: bool = True,
        layer_idx: int | None = None,
        scale: float | None = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(locals())
        warn_ignored(self, use_output_gate=False, use_norm=True)
        self.f_proj = self.linear(self.num_kv_heads * self.num_slots)
        self.add_output("g_norm", wide=True, eps=1e-5)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        g = F.logsigmoid(self.by_slot(self.f_proj(x))) / self.gate_logit_normalizer
        return self.output(F.silu(self.attend(state, self.feature_map(q), self.feature_map(k), F.silu(v), g)), x)
