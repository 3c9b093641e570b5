"""MoM: Linear Sequence Modeling with Mixture-of-Memories (Du et al., 2025)."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, split_heads
from fla.layers.base.linear import RAW_INPUTS, MultiHeadMixer, gated_output, init_decay, short_conv
from fla.layers.base.mixer import whole_size
from fla.modules import init
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.core.recurrence import Recurrence
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["MomAttention"]


class _Projections(NamedTuple):
    """The inputs of a memory, besides the query."""

    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor


class _Memory(NamedTuple):
    """The state of one Gated DeltaNet, or Nones."""

    recurrent: Any = None
    q_conv: Any = None
    k_conv: Any = None
    v_conv: Any = None


class MomAttention(MultiHeadMixer):
    """Gated DeltaNet with E memories, of which a router picks `topk` for each token to write and read.

    The state is a list: the routed memories [N, E, H, V, K], then any shared one [N, H, V, K]. Each convolution's state
    is such a pair too. A call's fourth result is the router's logits [B * T, E]. `LinearMixer` describes the shared
    arguments.

    Args:
        use_short_conv: Must be True.
        num_memories: E.
        topk: Memories that each token uses.
        capacity: Has no effect: no token is dropped.
        shared_mem: Whether a further memory sees every token.
        single_kv_proj: Whether all memories share their projections.
    """

    extra_outputs = ("router_logits",)

    def __init__(
        self,
        hidden_size: int = 2048,
        head_dim: int = 256,
        num_heads: int = 4,
        expand_v: float = 2,
        mode: str = "chunk",
        use_output_gate: bool = True,
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        num_memories: int = 8,
        topk: int = 2,
        capacity: float = 1.0,
        shared_mem: bool = False,
        single_kv_proj: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(hidden_size, HeadShape.from_head_dim(head_dim, num_heads, expand_v), layer_idx, mode, kwargs)
        if not use_short_conv:
            raise ValueError("`use_short_conv` must be True: MomAttention always has convolutions")
        self.head_dim, self.expand_v, self.num_v_heads = head_dim, expand_v, self.num_heads
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias
        self.use_output_gate, self.norm_eps = use_output_gate, norm_eps
        self.capacity, self.shared_mem, self.single_kv_proj = capacity, shared_mem, single_kv_proj
        self.num_memories, self.topk = whole_size("`num_memories`", num_memories), whole_size("`topk`", topk)
        if topk > num_memories:
            raise ValueError(f"`topk` must be at most `num_memories`, {num_memories}, got {topk}")

        self.q_proj = nn.Linear(self.hidden_size, self.key_dim, bias=False)
        self.gate = nn.Linear(self.hidden_size, self.num_memories, bias=False)  # the router
        if not single_kv_proj:
            memories = range(self.num_memories)
            self.k_proj = nn.ModuleList(nn.Linear(self.hidden_size, self.key_dim, bias=False) for _ in memories)
            self.v_proj = nn.ModuleList(nn.Linear(self.hidden_size, self.value_dim, bias=False) for _ in memories)
            self.b_proj = nn.ModuleList(nn.Linear(self.hidden_size, self.num_heads, bias=False) for _ in memories)
            self.a_proj = nn.ModuleList(nn.Linear(self.hidden_size, self.num_heads, bias=False) for _ in memories)
        if shared_mem or single_kv_proj:
            self.shared_k = nn.Linear(self.hidden_size, self.key_dim, bias=False)
            self.shared_v = nn.Linear(self.hidden_size, self.value_dim, bias=False)
            self.shared_b = nn.Linear(self.hidden_size, self.num_heads, bias=False)
            self.shared_a = nn.Linear(self.hidden_size, self.num_heads, bias=False)
        self.A_log = nn.Parameter(torch.empty(self.num_heads))
        self.dt_bias = nn.Parameter(torch.empty(self.num_heads))
        init_decay(self)
        self.q_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
        self.k_conv1d = short_conv(self.key_dim, conv_size, conv_bias)
        self.v_conv1d = short_conv(self.value_dim, conv_size, conv_bias)
        if use_output_gate:
            self.g_proj = nn.Linear(self.hidden_size, self.value_dim, bias=False)
        self.o_norm = (FusedRMSNormGated if use_output_gate else RMSNorm)(self.head_v_dim, eps=norm_eps)
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                init.starts_as(module, weight=init.xavier)
            elif isinstance(module, nn.Conv1d):
                init.starts_as(module, weight=init.fan_in)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = False,
        output_attentions: bool | None = False,
        *,
        state: MixerState | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        output, _, cache, logits = super().forward(
            hidden_states, attention_mask, past_key_values, use_cache, state=state, **kwargs
        )
        return output, None, cache, logits.flatten(0, 1) if state is None else logits  # a decoder unpacks them first

    def mix(self, x: Tensor, state: MixerState) -> tuple[Tensor, Tensor]:
        logits, q = self.gate(x), split_heads(self.q_proj(x), self.head_k_dim)
        best, chosen = widen(logits).topk(self.topk)
        if self.shared_mem or self.single_kv_proj:
            shared = _Projections(self.shared_k(x), self.shared_v(x), self.shared_a(x), self.shared_b(x))
        if self.single_kv_proj:
            routed = _Projections(*(y[:, :, None].expand(-1, -1, self.topk, -1) for y in shared))
        else:
            by_memory = (self.k_proj, self.v_proj, self.a_proj, self.b_proj)
            routed = _Projections(*(_chosen_outputs(projections, x, chosen) for projections in by_memory))
        routed_o, shared_o = state.recur(_MEMORIES, q, chosen, routed, shared if self.shared_mem else None, layer=self)
        o = (routed_o * best.softmax(-1).to(q.dtype)[..., None, None]).sum(2, dtype=q.dtype)
        return self.output(o + shared_o if self.shared_mem else o, x), logits

    def output(self, o: Tensor, x: Tensor) -> Tensor:
        return gated_output(o, self.g_proj(x) if self.use_output_gate else None, self.o_norm, self.o_proj)

    def remember(
        self, op: Callable[..., Any], q: Tensor, inputs: _Projections, old: _Memory, **layout: Any
    ) -> tuple[Tensor, _Memory]:
        """Runs Gated DeltaNet's convolutions and its `op`, and returns the output and the new state."""

        def convolve(convolution: nn.Module, y: Tensor, past: Tensor | None, head_dim: int) -> tuple[Tensor, Any]:
            y, window = convolution(y, cache=None if past is None else past.clone(), **layout)
            return split_heads(y, head_dim), window

        q, q_conv = convolve(self.q_conv1d, q, old.q_conv, self.head_k_dim)
        k, k_conv = convolve(self.k_conv1d, inputs.k, old.k_conv, self.head_k_dim)
        v, v_conv = convolve(self.v_conv1d, inputs.v, old.v_conv, self.head_v_dim)
        o, recurrent = op(
            q,
            k,
            v,
            g=inputs.a,
            beta=inputs.b,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            initial_state=old.recurrent,
            state_v_first=True,
            **RAW_INPUTS,
            **layout,
        )
        return o, _Memory(recurrent, q_conv, k_conv, v_conv)


def _chosen_outputs(projections: Any, x: Tensor, chosen: Tensor) -> Tensor:
    """Every projection sees every token, so that no shape depends on the routing."""
    every = torch.stack([projection(x) for projection in projections], 2)
    return every.gather(2, chosen[..., None].expand(-1, -1, -1, every.shape[3]))


def _from_cache(state: Any) -> tuple[_Memory, _Memory]:
    """Returns the routed memories, with a sequence for each pair of a sequence and a memory, and the shared one."""
    if state is None:
        return _Memory(), _Memory()
    (routed, *shared), convolutions = state
    routed_windows, shared_windows = zip(*convolutions, strict=True)
    return _Memory(*(x.flatten(0, 1) for x in (routed, *routed_windows))), _Memory(*shared or [None], *shared_windows)


def _to_cache(routed: _Memory, shared: _Memory, sequences: int, memories: int) -> Any:
    routed = _Memory(*(x.unflatten(0, (sequences, memories)) for x in routed))
    convolutions = ([routed.q_conv, shared.q_conv], [routed.k_conv, shared.k_conv], [routed.v_conv, shared.v_conv])
    return [routed.recurrent] if shared.recurrent is None else [routed.recurrent, shared.recurrent], convolutions


def _run_memories(
    op: Callable[..., Any],
    q: Tensor,
    chosen: Tensor,
    routed: _Projections,
    shared: _Projections | None,
    *,
    layer: MomAttention,
    initial_state: Any,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> tuple[tuple[Tensor, Tensor | None], Any]:
    """Sorts the choices into one packed batch, with a sequence for each pair of a sequence and a memory."""
    (batch_size, length, topk), memories, device = chosen.shape, layer.num_memories, q.device
    if cu_seqlens is None:
        sequences, owner = batch_size, torch.arange(batch_size, device=device)[:, None]
    else:  # unused tokens get an owner past the last, and so stay unused
        sequences = cu_seqlens.shape[0] - 1
        owner = torch.searchsorted(cu_seqlens[1:].long(), torch.arange(length, device=device), right=True)
    slots, order = (owner[..., None] * memories + chosen).flatten().sort(stable=True)
    routed_cu_seqlens = torch.searchsorted(slots, torch.arange(sequences * memories + 1, device=device))

    def in_order(y: Tensor) -> Tensor:
        return y.flatten(0, 2).index_select(0, order)[None]

    q = q.flatten(2)
    routed_q, routed = in_order(q[:, :, None].expand(-1, -1, topk, -1)), _Projections(*map(in_order, routed))
    remember = partial(layer.remember, op, output_final_state=output_final_state)
    routed_state, shared_state = _from_cache(initial_state)
    o, routed_state = remember(routed_q, routed, routed_state, cu_seqlens=routed_cu_seqlens)
    routed_o, shared_o = torch.empty_like(o[0]).index_copy(0, order, o[0]).unflatten(0, chosen.shape), None
    if shared is not None:
        shared_o, shared_state = remember(q, shared, shared_state, cu_seqlens=cu_seqlens)
    final_state = _to_cache(routed_state, shared_state, sequences, memories) if output_final_state else None
    return (routed_o, shared_o), final_state


_MEMORIES = Recurrence(
    chunk=partial(_run_memories, chunk_gated_delta_rule),
    recurrent=partial(_run_memories, fused_recurrent_gated_delta_rule),
    keys=("recurrent_state", "conv_state"),
)
