"""Gated Slot Attention for Efficient Linear-Time Sequence Modeling (Zhang et al., 2024)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, repeat_heads, split_heads
from fla.layers.base.linear import (
    MultiHeadMixer,
    check_choice,
    check_positive,
    output_norm_epsilon,
    short_conv,
    warn_ignored,
)
from fla.layers.base.mixer import whole_size
from fla.modules.feature_map import named_feature_map
from fla.modules.norm import RMSNorm
from fla.ops.gsa import GSA
from fla.state.protocol import MixerState

__all__ = ["GatedSlotAttention"]

SLOT_FEATURE_MAPS = ("swish", "relu", "t2r")


class GatedSlotAttention(MultiHeadMixer):
    """GSA: softmax attention over M memory slots, each a gated running average of the keys and values.

    The state is the slots' keys [N, H, K, M] and values [N, H, M, V]. `LinearMixer` describes the shared arguments.

    Args:
        num_slots: M. Defaults to K.
        feature_map: Applied to q and k: "swish", "relu" or "t2r".
        scale: Multiplies the scores. None means 1 / sqrt(K).
        use_output_gate: Has no effect: checkpoints were trained without a gate.
        use_norm: Has no effect: checkpoints were trained with the output norm.
        norm_eps: Has no effect: see `output_norm_eps`.
        output_norm_eps: Epsilon of the output norm. None means 1e-5. Upstream FLA 0.6.2 uses `norm_eps` there.
    """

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
        *,
        output_norm_eps: float | None = None,
        **kwargs: Any,
    ) -> None:
        heads = HeadShape.from_hidden_size(hidden_size, num_heads, expand_k, expand_v, num_kv_heads)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        self.expand_k, self.expand_v, self.num_kv_heads = expand_k, expand_v, heads.num_kv_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.elementwise_affine, self.norm_eps, self.scale = elementwise_affine, norm_eps, scale
        self.use_output_gate, self.use_norm = use_output_gate, use_norm
        self.num_slots = self.head_k_dim if num_slots is None else whole_size("`num_slots`", num_slots)
        self.gate_logit_normalizer = check_positive("gate_logit_normalizer", gate_logit_normalizer)
        check_choice("feature_map", feature_map, SLOT_FEATURE_MAPS)
        warn_ignored(self, use_output_gate=False, use_norm=True)
        k_dim, v_dim = self.num_kv_heads * self.head_k_dim, self.num_kv_heads * self.head_v_dim

        self.feature_map = named_feature_map(feature_map, self.head_k_dim)
        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, k_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, v_dim, bias=False)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.k_conv1d = short_conv(k_dim, conv_size, conv_bias)
            self.v_conv1d = short_conv(v_dim, conv_size, conv_bias)
        self.f_proj = nn.Linear(self.hidden_size, self.num_kv_heads * self.num_slots, bias=False)
        self.g_norm = RMSNorm(self.value_dim, elementwise_affine, eps=output_norm_epsilon(self, output_norm_eps))
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        g = F.logsigmoid(split_heads(self.f_proj(x), self.num_slots)) / self.gate_logit_normalizer
        o = attend_slots(state, self.feature_map(q), self.feature_map(k), F.silu(v), g, self.scale)
        return self.output(F.silu(o), x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return self.o_proj(self.g_norm(o.flatten(2)))


def attend_slots(state: MixerState, q: Tensor, k: Tensor, v: Tensor, g: Tensor, scale: float | None) -> Tensor:
    """Runs GSA. Each slot fills the share that its log decay `g` [B, T, H, M] forgets with the new key and value."""
    return state.recur(GSA, q, *repeat_heads(q.shape[2], k, v, -g.expm1(), g), scale=scale)
