"""ABC: Attention with Bounded-memory Control (Peng et al., 2021)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, split_heads
from fla.layers.base.linear import MultiHeadMixer, check_positive, gated_output, short_conv
from fla.layers.base.mixer import whole_size
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.modules.rotary import RotaryEmbedding
from fla.ops.abc import ABC
from fla.state.protocol import MixerState

__all__ = ["ABCAttention"]


class ABCAttention(MultiHeadMixer):
    """Softmax attention over M memory slots, each an average of the keys and values under a softmax over time.

    The state is the slots' keys [N, H, K, M], their values [N, H, M, V] and the log sums of that softmax [N, 1, H, M].
    `LinearMixer` describes the shared arguments.

    Args:
        num_slots: M. Defaults to K.
        use_rope: Whether q and k get rotary positions.
        use_input_gate: Whether q, k and v pass SiLU.
        use_norm: Whether the output is normalised.
        clamp_min: Lower bound of the slots' logits, or None.
        clamp_max: Upper bound of the slots' logits, or None.
        gate_low_rank_dim: Has no effect.
        gate_logit_normalizer: Has no effect.
    """

    def __init__(
        self,
        hidden_size: int = 1024,
        expand_k: float = 0.5,
        expand_v: float = 1.0,
        num_heads: int = 4,
        use_short_conv: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        num_slots: int | None = None,
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        gate_low_rank_dim: int = 16,
        gate_logit_normalizer: float = 16,
        use_rope: bool = True,
        use_input_gate: bool = False,
        use_output_gate: bool = True,
        use_norm: bool = True,
        clamp_min: float | None = -32,
        clamp_max: float | None = 32,
        layer_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        heads = HeadShape.from_hidden_size(hidden_size, num_heads, expand_k, expand_v)
        super().__init__(hidden_size, heads, layer_idx, "chunk", kwargs)
        self.expand_k, self.expand_v, self.num_kv_heads = expand_k, expand_v, heads.num_kv_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.use_norm, self.elementwise_affine, self.norm_eps = use_norm, elementwise_affine, norm_eps
        self.use_rope, self.use_input_gate, self.use_output_gate = use_rope, use_input_gate, use_output_gate
        self.clamp_min, self.clamp_max = clamp_min, clamp_max
        self.gate_low_rank_dim = gate_low_rank_dim and whole_size("`gate_low_rank_dim`", gate_low_rank_dim)
        self.gate_logit_normalizer = check_positive("gate_logit_normalizer", gate_logit_normalizer)
        self.num_slots = self.head_k_dim if num_slots is None else whole_size("`num_slots`", num_slots)

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.k_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.v_conv1d = short_conv(self.value_dim, conv_size, conv_bias)
        self.s_proj = nn.Linear(self.hidden_size, self.num_heads * self.num_slots, bias=False)
        self.rotary = RotaryEmbedding(self.head_k_dim) if use_rope else None
        if use_output_gate:
            self.g_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        if use_norm:
            norm = FusedRMSNormGated if use_output_gate else RMSNorm
            self.g_norm = norm(self.head_v_dim, elementwise_affine, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = (F.silu(y) if self.use_input_gate else y for y in self.project(x, state))
        if self.rotary is not None:
            q, k = self.rotary.rotate(q, k, state.positions(x))
        s = split_heads(self.s_proj(x), self.num_slots)
        if self.clamp_min is not None or self.clamp_max is not None:
            s = s.clamp(self.clamp_min, self.clamp_max)
        return self.output(state.recur(ABC, q, k, v, s), x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        gate = self.g_proj(x) if self.use_output_gate else None
        if self.use_norm:
            return gated_output(o, gate, self.g_norm, self.o_proj)
        return self.o_proj(o.flatten(2) if gate is None else o.flatten(2) * self.activations["swish"](gate))
