"""Raven: gated slot attention in which a router picks the few slots that each token writes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.linear import log_decay
from fla.layers.base.mixer import whole_size
from fla.layers.gsa import SlotMixer
from fla.modules.norm import RMSNorm
from fla.modules.rotary import RotaryEmbedding
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["Raven"]


class Raven(SlotMixer):
    """Slots that a token does not select neither decay nor change. `max_position_embeddings` limits nothing."""

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 1024,
        expand_k: float = 1.0,
        expand_v: float = 1.0,
        num_heads: int = 4,
        num_kv_heads: int | None = None,
        num_slots: int | None = None,
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        gate_logit_normalizer: float = 8,
        feature_map: str = "swish",
        use_output_gate: bool = False,
        gate_fn: str = "swish",
        layer_idx: int | None = None,
        scale: float | None = 1.0,
        decay_type: str = "Mamba2",
        topk: int = 32,
        bias_rmm: bool = False,
        add_gumbel_noise: bool = True,
        router_score: str = "sigmoid",
        router_type: str = "lin",
        use_rope: bool = False,
        rope_theta: float = 10000.0,
        max_position_embeddings: int | None = None,
        use_short_conv: bool = False,
        fuse_norm: bool = True,
        **kwargs: Any,
    ) -> None:
        if use_short_conv:
            raise NotImplementedError("`use_short_conv` must be False: Raven has no convolution")
        super().__init__(locals())
        self.check_choice("gate_fn", self.activations)
        self.check_choice("decay_type", ("Mamba2", "GLA"))
        self.check_choice("router_score", ("sigmoid", "softmax"))
        self.check_choice("router_type", ("lin", "mlp"))
        self.topk = whole_size("`topk`", min(topk, self.num_slots) if num_slots is None else topk)
        if self.topk > self.num_slots:
            raise ValueError(f"`topk` must be at most `num_slots`, {self.num_slots}, got {topk}")
        heads, slots = self.num_kv_heads, self.num_kv_heads * self.num_slots
        if decay_type == "Mamba2":
            self.a_proj = self.linear(heads)
            self.add_decay(heads, lowest_rate=1e-4)
        else:
            self.f_proj = self.linear(slots)
        self.r_proj: nn.Module = self.linear(slots)
        if router_type == "mlp":
            self.r_proj = nn.Sequential(self.linear(self.hidden_size, bias=True), nn.GELU(), self.r_proj)
        if bias_rmm:
            self.add_parameter("r_bias", 0, heads, self.num_slots)
        self.q_norm, self.k_norm = (RMSNorm(self.head_k_dim, elementwise_affine, eps=norm_eps) for _ in "qk")
        self.rotary = RotaryEmbedding(self.head_k_dim, rope_theta) if use_rope else None
        if use_output_gate:
            self.add_output("o_norm", self.linear(self.value_dim), gate_fn, gate_name="o_gate_proj", fuse=fuse_norm)
        else:
            self.add_output("g_norm", wide=True)

    def route(self, x: Tensor) -> Tensor:
        """The weight of each slot, zero for all but `topk` of them."""
        logits = widen(self.by_slot(self.r_proj(x)))
        if self.training and self.add_gumbel_noise:
            logits = logits - torch.rand_like(logits).log().neg().log()
        scores = logits.sigmoid() if self.router_score == "sigmoid" else logits.softmax(-1)
        chosen = (scores + self.r_bias if self.bias_rmm else scores).topk(self.topk, sorted=False).indices
        weights = scores * torch.zeros_like(scores, dtype=torch.bool).scatter(-1, chosen, True)
        return weights / (weights.sum(-1, keepdim=True) + 1e-9) if self.router_score == "sigmoid" else weights

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        (q, k, v), activation = self.project(x, state), self.activations[self.gate_fn]
        q, k = self.q_norm(self.feature_map(q)), self.k_norm(self.feature_map(k))
        if self.rotary is not None:
            q, k = self.rotary.rotate(q, k, state.positions(x))
        if self.decay_type == "Mamba2":
            decay = log_decay(self.a_proj(x), self.A_log, self.dt_bias)[..., None]
        else:
            decay = F.logsigmoid(self.by_slot(self.f_proj(x))) / self.gate_logit_normalizer
        return self.output(activation(self.attend(state, q, k, activation(v), decay * self.route(x))), x)
