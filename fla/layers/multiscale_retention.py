"""Retentive Network: A Successor to Transformer for Large Language Models (Sun et al., 2023)."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.layers.gla import DecayingAttention
from fla.modules.rotary import RotaryEmbedding
from fla.ops.retention import RETENTION
from fla.state.protocol import MixerState

__all__ = ["MultiScaleRetention"]


class MultiScaleRetention(DecayingAttention):
    """Linear attention with rotary positions and a fixed decay for each head. The state is [N, H, K, V]."""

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
        super().__init__(locals())
        self.rotary = RotaryEmbedding(self.head_k_dim)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        return self.output(state.recur(RETENTION, *self.rotary.rotate(q, k, state.positions(x)), v), x)
