"""Raven: gated slot attention in which a router picks the few slots that each token writes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, split_heads
from fla.layers.base.linear import (
    MultiHeadMixer,
    check_choice,
    check_positive,
    constant,
    gated_output,
    init_decay,
    log_decay,
)
from fla.layers.base.mixer import whole_size
from fla.layers.gsa import SLOT_FEATURE_MAPS, attend_slots
from fla.modules import init
from fla.modules.feature_map import named_feature_map
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.modules.rotary import RotaryEmbedding
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["Raven"]


class Raven(MultiHeadMixer):
    """Gated slot attention in which a router picks the slots that each token writes. The others stay as they are.

    The state is the slots' keys [N, H, K, M] and values [N, H, M, V]. `LinearMixer` describes the shared arguments.

    Args:
        num_slots: M. Defaults to K.
        feature_map: Applied to q and k: "swish", "relu" or "t2r".
        gate_fn: Activation of the values, of the slots' output and of the output gate.
        scale: Multiplies the scores. None means 1 / sqrt(K).
        decay_type: "Mamba2" has one decay for each head, and "GLA" one for each slot.
        topk: Slots that a token writes.
        bias_rmm: Whether a learned bias is added to the scores for choosing slots.
        add_gumbel_noise: Whether the router's logits get noise in training.
        router_score: "sigmoid" or "softmax".
        router_type: "lin" or "mlp".
        use_rope: Whether q and k get rotary positions.
        rope_theta: Base of the rotary frequencies.
        max_position_embeddings: Has no effect: positions are not limited.
        use_short_conv: Must be False.
    """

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
        heads = HeadShape.from_hidden_size(hidden_size, num_heads, expand_k, expand_v, num_kv_heads)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        self.expand_k, self.expand_v, self.num_kv_heads = expand_k, expand_v, heads.num_kv_heads
        self.elementwise_affine, self.norm_eps, self.fuse_norm = elementwise_affine, norm_eps, fuse_norm
        self.use_rope, self.rope_theta, self.max_position_embeddings = use_rope, rope_theta, max_position_embeddings
        self.use_output_gate, self.scale = use_output_gate, scale
        self.bias_rmm, self.add_gumbel_noise = bias_rmm, add_gumbel_noise
        self.gate_logit_normalizer = check_positive("gate_logit_normalizer", gate_logit_normalizer)
        self.gate_fn = check_choice("gate_fn", gate_fn, self.activations)
        self.decay_type = check_choice("decay_type", decay_type, ("Mamba2", "GLA"))
        self.router_score = check_choice("router_score", router_score, ("sigmoid", "softmax"))
        self.router_type = check_choice("router_type", router_type, ("lin", "mlp"))
        check_choice("feature_map", feature_map, SLOT_FEATURE_MAPS)
        self.num_slots = self.head_k_dim if num_slots is None else whole_size("`num_slots`", num_slots)
        self.topk = whole_size("`topk`", min(topk, self.num_slots) if num_slots is None else topk)
        if self.topk > self.num_slots:
            raise ValueError(f"`topk` must be at most `num_slots`, {self.num_slots}, got {topk}")
        self.fused_gate = use_output_gate and fuse_norm and gate_fn in ("swish", "silu", "sigmoid")
        slots = self.num_kv_heads * self.num_slots

        self.feature_map = named_feature_map(feature_map, self.head_k_dim)
        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.num_kv_heads * self.head_k_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.num_kv_heads * self.head_v_dim, bias=False)
        if decay_type == "Mamba2":
            self.a_proj = nn.Linear(self.hidden_size, self.num_kv_heads, bias=False)
            self.A_log = nn.Parameter(torch.empty(self.num_kv_heads))
            self.dt_bias = nn.Parameter(torch.empty(self.num_kv_heads))
            init_decay(self, lowest_rate=1e-4)
        else:
            self.f_proj = nn.Linear(self.hidden_size, slots, bias=False)
        self.r_proj: nn.Module = nn.Linear(self.hidden_size, slots, bias=False)
        if router_type == "mlp":
            self.r_proj = nn.Sequential(nn.Linear(self.hidden_size, self.hidden_size), nn.GELU(), self.r_proj)
        if bias_rmm:
            self.r_bias = nn.Parameter(torch.empty(self.num_kv_heads, self.num_slots))
            init.starts_as(self, r_bias=constant(0))
        self.q_norm = RMSNorm(self.head_k_dim, elementwise_affine, eps=norm_eps)
        self.k_norm = RMSNorm(self.head_k_dim, elementwise_affine, eps=norm_eps)
        self.rotary = RotaryEmbedding(self.head_k_dim, rope_theta) if use_rope else None
        if use_output_gate:
            self.o_gate_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
            if self.fused_gate:
                self.o_norm: nn.Module = FusedRMSNormGated(self.head_v_dim, elementwise_affine, norm_eps, gate_fn)
            else:
                self.o_norm = RMSNorm(self.head_v_dim, elementwise_affine, eps=norm_eps)
        else:
            self.g_norm = RMSNorm(self.value_dim, elementwise_affine, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def route(self, x: Tensor) -> Tensor:
        """Returns the slots' weights [B, T, H, M], which are zero for all but `topk` of them."""
        logits = widen(split_heads(self.r_proj(x), self.num_slots))
        if self.training and self.add_gumbel_noise:
            logits = logits - torch.rand_like(logits).log().neg().log()
        scores = logits.sigmoid() if self.router_score == "sigmoid" else logits.softmax(-1)
        chosen = (scores + self.r_bias if self.bias_rmm else scores).topk(self.topk, sorted=False).indices
        weights = scores * torch.zeros_like(scores, dtype=torch.bool).scatter(-1, chosen, True)
        return weights / (weights.sum(-1, keepdim=True) + 1e-9) if self.router_score == "sigmoid" else weights

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        q, k = self.q_norm(self.feature_map(q)), self.k_norm(self.feature_map(k))
        if self.rotary is not None:
            q, k = self.rotary.rotate(q, k, state.positions(x))
        if self.decay_type == "Mamba2":
            decay = log_decay(self.a_proj(x), self.A_log, self.dt_bias)[..., None]
        else:
            decay = F.logsigmoid(split_heads(self.f_proj(x), self.num_slots)) / self.gate_logit_normalizer
        activation = self.activations[self.gate_fn]
        o = attend_slots(state, q, k, activation(v), decay * self.route(x), self.scale)
        return self.output(activation(o), x)

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        if not self.use_output_gate:
            return self.o_proj(self.g_norm(o.flatten(2)))
        gate = self.o_gate_proj(x)
        if self.fused_gate:
            return gated_output(o, gate, self.o_norm, self.o_proj)
        return self.o_proj(self.o_norm(o).flatten(2) * self.activations[self.gate_fn](gate))
