"""Retentive Network: A Successor to Transformer for Large Language Models (Sun et al., 2023)."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape
from fla.layers.base.linear import check_choice, short_conv
from fla.layers.gla import DecayingAttention
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.modules.rotary import RotaryEmbedding
from fla.ops.retention import RETENTION
from fla.state.protocol import MixerState

__all__ = ["MultiScaleRetention"]


class MultiScaleRetention(DecayingAttention):
    """Linear attention with rotary positions, in which head h decays by the fixed factor 1 - 2^(-5 - h).

    The state is [N, H, K, V]. `DecayingAttention` and `LinearMixer` describe the arguments.
    """

    context_parallel = True
    # Here the names mean what they do in transformers, whose "gelu" is the exact one.
    activations: ClassVar[dict[str, Callable[..., Tensor]]] = {
        **DecayingAttention.activations,
        "gelu": F.gelu,
        "tanh": torch.tanh,
        "mish": F.mish,
        "leaky_relu": F.leaky_relu,
        **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), DecayingAttention.activations["gelu"]),
        "relu2": DecayingAttention.activations["sqrelu"],
        "linear": torch.positive,
    }

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 1024,
        expand_k: float = 1.0,
        expand_v: float = 2.0,
        num_heads: int = 8,
        num_kv_heads: int | None = None,
        feature_map: str | None = None,
        use_short_conv: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        use_output_gate: bool = True,
        gate_fn: str = "swish",
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        fuse_norm: bool = True,
        layer_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        heads = HeadShape.from_hidden_size(hidden_size, num_heads, expand_k, expand_v, num_kv_heads)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        self.expand_k, self.expand_v, self.num_kv_heads = expand_k, expand_v, heads.num_kv_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.elementwise_affine, self.norm_eps, self.fuse_norm = elementwise_affine, norm_eps, fuse_norm
        self.feature_map = check_choice("feature_map", feature_map, (None, *self.activations))
        self.gate_fn = check_choice("gate_fn", gate_fn, self.activations)
        self.use_output_gate, self.fused_gate = use_output_gate, use_output_gate and fuse_norm and gate_fn == "swish"
        k_dim, v_dim = self.num_kv_heads * self.head_k_dim, self.num_kv_heads * self.head_v_dim

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, k_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, v_dim, bias=False)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.k_conv1d = short_conv(k_dim, conv_size, conv_bias)
            self.v_conv1d = short_conv(v_dim, conv_size, conv_bias)
        if use_output_gate:
            self.g_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        if self.fused_gate:
            self.g_norm_swish_gate = FusedRMSNormGated(self.head_v_dim, elementwise_affine, eps=norm_eps)
        else:
            self.g_norm = RMSNorm(self.head_v_dim, elementwise_affine, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)
        self.rotary = RotaryEmbedding(self.head_k_dim)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        q, k = self.rotary.rotate(q, k, state.positions(x))
        return self.output(state.recur(RETENTION, q, k, v), x)
