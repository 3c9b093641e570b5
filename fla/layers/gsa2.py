"""Gated Slot Attention 2 (arXiv 2610.02816)."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, split_heads
from fla.layers.base.linear import (
    QKV_PLAN,
    MultiHeadMixer,
    check_choice,
    check_positive,
    gated_output,
    init_decay,
    low_rank,
    short_conv,
)
from fla.layers.base.mixer import whole_size
from fla.layers.base.plan import TensorParallelPlan
from fla.modules import init
from fla.modules.norm import FusedRMSNormGated
from fla.ops.core.arguments import state_parts
from fla.ops.core.recurrence import Recurrence
from fla.ops.gated_oja_rule2 import chunk_gated_oja_rule2, fused_recurrent_gated_oja_rule2
from fla.ops.gdn2 import chunk_gdn2, fused_recurrent_gdn2
from fla.ops.kda import fused_kda_gate
from fla.state.protocol import MixerState

__all__ = ["GatedSlotAttention2"]


class GatedSlotAttention2(MultiHeadMixer):
    """Two memories in a row. Oja's rule maps a query to M slots, and those query a Gated DeltaNet 2.

    Each token has a slot vector w, which is the first memory's value and the second's key. The state is [N, H, K, M]
    and [N, HV, L, V]. `LinearMixer` describes the shared arguments.

    Args:
        num_slots: M. Defaults to `head_dim`.
        level2_axis: With "slot", L is M. With "head", L is K, and slots are projected to that width if it differs.
        w_rank: The rank of w's projection. Defaults to `head_dim`.
        use_slot_proj: Must be true where slots need that projection.
        w_scale: Multiplies w.
        w_clip: Clamps w to this magnitude, after its norm.
        use_w_l2norm: Whether each head of w is divided by its length.
        w_l2norm_eps: Added to that length.
        use_w_conv: Whether w has a convolution with SiLU.
        oja_out_act: Between the memories: "silu", "softmax", or "none" and its synonym "identity".
        oja_scale: The first memory's scale. None means K^-1/2.
        gdn_scale: The second's. None means L^-1/2.
        use_oja_q_l2norm: Whether the first memory's queries have unit length.
        use_oja_k_l2norm: The same for its keys.
        use_gdn_qk_l2norm_in_kernel: The same for both in the second.
        oja_lower_bound: The first memory's log decay lies between minus this and 0.
    """

    no_weight_decay = ("A1_log", "dt1_bias", "A2_log", "dt2_bias")
    silu_without_conv = True

    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1.0,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        num_slots: int | None = None,
        level2_axis: str = "head",
        w_rank: int | None = None,
        use_slot_proj: bool = True,
        w_scale: float = 1.0,
        w_clip: float | None = None,
        use_w_l2norm: bool = True,
        w_l2norm_eps: float = 1e-6,
        mode: str = "chunk",
        use_short_conv: bool = True,
        use_w_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        oja_out_act: str = "silu",
        oja_scale: float | None = None,
        gdn_scale: float | None = None,
        use_oja_q_l2norm: bool = True,
        use_oja_k_l2norm: bool = True,
        use_gdn_qk_l2norm_in_kernel: bool = True,
        oja_lower_bound: float = 5.0,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        heads = HeadShape.from_head_dim(head_dim, num_heads, expand_v, num_v_heads)
        super().__init__(hidden_size, heads, layer_idx, mode, kwargs)
        self.head_dim, self.expand_v, self.num_v_heads = head_dim, expand_v, heads.num_v_heads
        self.num_slots = whole_size("`num_slots`", head_dim if num_slots is None else num_slots)
        self.w_rank = whole_size("`w_rank`", head_dim if w_rank is None else w_rank)
        self.level2_axis = check_choice("level2_axis", level2_axis, ("head", "slot"))
        self.level2_dim = self.head_k_dim if level2_axis == "head" else self.num_slots
        if self.level2_dim != self.num_slots and not use_slot_proj:
            raise ValueError("`level2_axis='head'` needs `use_slot_proj` where `num_slots` differs from `head_dim`")
        self.use_slot_proj, self.w_scale, self.use_w_l2norm = use_slot_proj, w_scale, use_w_l2norm
        self.w_clip, self.w_l2norm_eps = None if w_clip is None else check_positive("w_clip", w_clip), w_l2norm_eps
        self.use_short_conv, self.use_w_conv = use_short_conv, use_w_conv
        self.conv_size, self.conv_bias, self.norm_eps = conv_size, conv_bias, norm_eps
        self.oja_out_act = check_choice("oja_out_act", oja_out_act, ("silu", "softmax", "none", "identity"))
        self.oja_scale, self.gdn_scale = oja_scale, gdn_scale
        self.use_oja_q_l2norm, self.use_oja_k_l2norm = use_oja_q_l2norm, use_oja_k_l2norm
        self.use_gdn_qk_l2norm_in_kernel = use_gdn_qk_l2norm_in_kernel
        self.oja_lower_bound = check_positive("oja_lower_bound", oja_lower_bound)

        slot_dim, level2_key_dim = self.num_heads * self.num_slots, self.num_v_heads * self.level2_dim
        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.k_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.v_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        if use_short_conv:
            self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.k_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
            self.v_conv1d = short_conv(self.value_dim, conv_size, conv_bias)
        self.w_down = nn.Linear(self.hidden_size, self.w_rank, bias=False)
        self.w_up = nn.Linear(self.w_rank, slot_dim, bias=False)
        if use_w_conv:
            self.w_conv1d = short_conv(slot_dim, conv_size, conv_bias)
        if self.level2_dim != self.num_slots:
            self.gdn_q_proj = nn.Linear(self.num_slots, self.level2_dim, bias=False)
            self.gdn_k_proj = nn.Linear(self.num_slots, self.level2_dim, bias=False)

        self.oja_gv_proj = low_rank(self.hidden_size, self.head_k_dim, slot_dim)  # the decay
        self.oja_b_proj = nn.Linear(self.hidden_size, slot_dim, bias=False)  # the erase gate
        self.oja_c_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)  # the write gate
        self.A1_log = nn.Parameter(torch.empty(self.num_heads))
        self.dt1_bias = nn.Parameter(torch.empty(slot_dim))
        init.starts_as(self, A1_log=partial(init.decay_rate, low=1), dt1_bias=Tensor.zero_)

        self.gdn_g_proj = low_rank(self.hidden_size, self.head_v_dim, level2_key_dim)
        self.gdn_b_proj = nn.Linear(self.hidden_size, level2_key_dim, bias=False)
        self.gdn_w_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.A2_log = nn.Parameter(torch.empty(self.num_v_heads))
        self.dt2_bias = nn.Parameter(torch.empty(level2_key_dim))
        init_decay(self, lowest_rate=1, A_log="A2_log", dt_bias="dt2_bias")

        self.g_proj = low_rank(self.hidden_size, self.head_v_dim, self.value_dim, bias=True)
        self.o_norm = FusedRMSNormGated(self.head_v_dim, eps=norm_eps, activation="sigmoid")
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def slots(self, x: Tensor, state: MixerState) -> Tensor:
        """Returns w [B, T, H, M]."""
        w = self.w_up(self.w_down(x))
        w = split_heads(state.conv(self.w_conv1d, w) if self.use_w_conv else w, self.num_slots)
        w = w if self.w_scale == 1 else w * self.w_scale
        if self.use_w_l2norm:
            length = torch.linalg.vector_norm(
                w, dim=-1, keepdim=True, dtype=torch.promote_types(w.dtype, torch.float32)
            )
            w = (w / (length + self.w_l2norm_eps)).to(w.dtype)
        return w if self.w_clip is None else w.clamp(-self.w_clip, self.w_clip)

    def second_query(self, u: Tensor) -> Tensor:
        """Maps the first memory's output [B, T, H, M] to the second's query [B, T, H, L]."""
        if self.oja_out_act == "silu":
            u = F.silu(u)
        elif self.oja_out_act == "softmax":
            u = u.softmax(-1).to(u.dtype)
        return u if self.level2_dim == self.num_slots else self.gdn_q_proj(u)

    def mix(self, x: Tensor, state: MixerState) -> Tensor:
        q, k, v = self.project(x, state)
        w = self.slots(x, state)
        bound, wide = -self.oja_lower_bound, torch.promote_types(x.dtype, torch.float32)
        decay = fused_kda_gate(self.oja_gv_proj(x).view_as(w), self.A1_log, self.dt1_bias, bound, wide)
        first = (q, k, w, decay, self.oja_b_proj(x).sigmoid().view_as(w), self.oja_c_proj(x).sigmoid().view_as(k))
        second = (
            w if self.level2_dim == self.num_slots else self.gdn_k_proj(w),
            v,
            split_heads(self.gdn_g_proj(x), self.level2_dim),
            split_heads(self.gdn_b_proj(x).sigmoid(), self.level2_dim),
            self.gdn_w_proj(x).sigmoid().view_as(v),
        )
        o = state.recur(
            _TWO_MEMORIES,
            *first,
            *second,
            second_query=self.second_query,
            oja={"scale": self.oja_scale, "use_q_l2norm": self.use_oja_q_l2norm, "use_k_l2norm": self.use_oja_k_l2norm},
            scale=self.gdn_scale,
            use_qk_l2norm_in_kernel=self.use_gdn_qk_l2norm_in_kernel,
            use_gate_in_kernel=True,
            A_log=self.A2_log,
            dt_bias=self.dt2_bias,
        )
        return gated_output(o, self.g_proj(x), self.o_norm, self.o_proj)

    def tp_plan(self) -> TensorParallelPlan:
        gates = ["oja_gv_proj.1", "oja_b_proj", "oja_c_proj", "gdn_g_proj.1", "gdn_b_proj", "gdn_w_proj", "g_proj.1"]
        return QKV_PLAN.extended(
            counts=["num_v_heads"],
            by_head=["w_up", "w_conv1d", *gates, *self.no_weight_decay],
            replicated=["w_down", "gdn_q_proj", "gdn_k_proj", "oja_gv_proj.0", "gdn_g_proj.0", "g_proj.0", "o_norm"],
        )


def _two_memories(
    run_oja: Callable[..., Any],
    run_gdn2: Callable[..., Any],
    *tokens: Tensor,
    second_query: Callable[[Tensor], Tensor],
    oja: dict[str, Any],
    initial_state: Any = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **gdn2: Any,
) -> tuple[Tensor, Any]:
    """`tokens` are the six inputs of Oja's rule, then those of Gated DeltaNet 2 without its query."""
    first, second = state_parts(initial_state, "Oja's", "Gated DeltaNet's")
    shared = {"output_final_state": output_final_state, "cu_seqlens": cu_seqlens}
    u, first = run_oja(*tokens[:6], initial_state=first, **oja, **shared)
    o, second = run_gdn2(second_query(u), *tokens[6:], initial_state=second, **gdn2, **shared)
    return o, (first, second) if output_final_state else None


_TWO_MEMORIES = Recurrence(
    chunk=partial(_two_memories, chunk_gated_oja_rule2, chunk_gdn2),
    recurrent=partial(_two_memories, fused_recurrent_gated_oja_rule2, fused_recurrent_gdn2),
)
