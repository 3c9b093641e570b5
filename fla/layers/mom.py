"""MoM: Linear Sequence Modeling with Mixture-of-Memories (Du et al., 2025)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fla.layers.base.linear import RAW_INPUTS, LinearMixer
from fla.modules import init
from fla.ops.core.recurrence import Recurrence
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.state.protocol import MixerState
from fla.utils.precision import widen

__all__ = ["MomAttention"]


class MomAttention(LinearMixer):
    """Gated DeltaNet with `num_memories` states, of which each token writes and reads `topk`.

    The state is a list: the routed memories [N, E, H, V, K], then any shared one [N, H, V, K]. Each convolution's is
    a pair likewise. The fourth result is the router's logits [B * T, E]. No token is dropped, whatever `capacity` is.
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
        super().__init__(locals())
        if not use_short_conv:
            raise ValueError("`use_short_conv` must be True: MomAttention always has convolutions")
        self.check_sizes("num_memories", "topk")
        if topk > num_memories:
            raise ValueError(f"`topk` must be at most `num_memories`, {num_memories}, got {topk}")
        self.size_by_head()
        self.q_proj, self.gate = self.linear(self.key_dim), self.linear(self.num_memories)
        widths = {"k": self.key_dim, "v": self.value_dim, "b": self.num_heads, "a": self.num_heads}
        for name, width in () if single_kv_proj else widths.items():
            self.add_module(f"{name}_proj", nn.ModuleList(self.linear(width) for _ in range(self.num_memories)))
        for name, width in widths.items() if shared_mem or single_kv_proj else ():
            self.add_module(f"shared_{name}", self.linear(width))
        self.add_decay(self.num_heads)
        self.inputs = {name: (shape, "always") for name, shape in self.shapes.items()}
        self.add_convolutions()
        self.add_delta_output(use_output_gate)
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
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        *usual, logits = super().forward(hidden_states, attention_mask, past_key_values, use_cache, False, **kwargs)
        return *usual, logits if "state" in kwargs else logits.flatten(0, 1)  # a decoder unpacks them first

    def mix(self, x: Tensor, state: MixerState) -> tuple[Tensor, Tensor]:
        logits, q = self.gate(x), self.q_proj(x)
        best, chosen = widen(logits).topk(self.topk)
        shared = [getattr(self, f"shared_{name}")(x) for name in "kvab" if self.shared_mem or self.single_kv_proj]
        if self.single_kv_proj:
            routed = [y[:, :, None].expand(-1, -1, self.topk, -1) for y in shared]
        else:
            routed = [_chosen_outputs(getattr(self, f"{name}_proj"), x, chosen) for name in "kvab"]
        outputs = state.recur(
            _MEMORIES,
            q.unflatten(-1, self.shapes["q"]),
            chosen,
            routed,
            shared if self.shared_mem else None,
            layer=self,
        )
        o = (outputs[0] * best.softmax(-1).to(q.dtype)[..., None, None]).sum(2, dtype=q.dtype)
        return self.output(o + outputs[1] if self.shared_mem else o, x), logits

    def remember(self, op: Callable[..., Any], inputs: Sequence[Tensor], old: Sequence[Any], **layout: Any) -> Any:
        """Gated DeltaNet from its projections q, k, v, a and b. `old` is the op's state and the convolutions'."""
        results = [
            getattr(self, f"{name}_conv1d")(y, cache=None if past is None else past.clone(), **layout)
            for name, y, past in zip("qkv", inputs, old[1:], strict=False)
        ]
        o, new = op(
            *(y.unflatten(-1, self.shapes[name]) for name, (y, _) in zip("qkv", results, strict=True)),
            g=inputs[3],
            beta=inputs[4],
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            initial_state=old[0],
            state_v_first=True,
            **RAW_INPUTS,
            **layout,
        )
        return o, [new, *(window for _, window in results)]


def _chosen_outputs(projections: nn.ModuleList, x: Tensor, chosen: Tensor) -> Tensor:
    """Every projection sees every token, so that no shape depends on the routing."""
    every = torch.stack([projection(x) for projection in projections], 2)
    return every.gather(2, chosen[..., None].expand(-1, -1, -1, every.shape[3]))


def _run_memories(
    op: Callable[..., Any],
    q: Tensor,
    chosen: Tensor,
    routed: list[Tensor],
    shared: list[Tensor] | None,
    *,
    layer: MomAttention,
    initial_state: Any,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
) -> tuple[list[Tensor], Any]:
    """Sorts the choices into one packed batch, with a sequence for each pair of a sequence and a memory."""
    (rows, length, topk), memories, device = chosen.shape, layer.num_memories, q.device
    if cu_seqlens is None:
        sequences, owner = rows, torch.arange(rows, device=device)[:, None]
    else:  # unused tokens get an owner past the last, and so stay unused
        sequences = cu_seqlens.shape[0] - 1
        owner = torch.searchsorted(cu_seqlens[1:].long(), torch.arange(length, device=device), right=True)
    slots, order = (owner[..., None] * memories + chosen).flatten().sort(stable=True)
    bounds = torch.searchsorted(slots, torch.arange(sequences * memories + 1, device=device))
    q = q.flatten(2)
    inputs = [y.flatten(0, 2).index_select(0, order)[None] for y in (q[:, :, None].expand(-1, -1, topk, -1), *routed)]

    parts = [[None, None]] * 4 if initial_state is None else [initial_state[0], *initial_state[1]]
    old = [None if part[0] is None else part[0].flatten(0, 1) for part in parts]
    remember = partial(layer.remember, op, output_final_state=output_final_state)
    o, new = remember(inputs, old, cu_seqlens=bounds)
    outputs, shared_new = [torch.empty_like(o[0]).index_copy(0, order, o[0]).unflatten(0, chosen.shape)], [None] * 4
    if shared is not None:
        o, shared_new = remember([q, *shared], [part[1] for part in parts], cu_seqlens=cu_seqlens)
        outputs.append(o)
    if not output_final_state:
        return outputs, None
    pairs = [[x.unflatten(0, (sequences, memories)), y] for x, y in zip(new, shared_new, strict=True)]
    return outputs, (pairs[0][: len(outputs)], tuple(pairs[1:]))


_MEMORIES = Recurrence(
    chunk=partial(_run_memories, chunk_gated_delta_rule),
    recurrent=partial(_run_memories, fused_recurrent_gated_delta_rule),
    keys=("recurrent_state", "conv_state"),
)
