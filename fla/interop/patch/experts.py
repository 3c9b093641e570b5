"""Experts whose weights are stacked in two tensors, on our grouped matmuls."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor

from fla.interop.patch.recipe import Forward, Recipe, attempt, random, random_scales, same
from fla.modules.activations import GATES, glu
from fla.modules.moe import sort_by_expert
from fla.ops.nn.moe import collect, grouped_linear, spread
from fla.utils.modules import is_unmodified
from fla.utils.precision import matmul_dtype

_DEFAULT_IMPLEMENTATIONS = (None, "auto", "eager", "grouped_mm", "batched_mm")  # any other is the user's choice


def _run(experts: Any, x: Tensor, choices: Tensor, weights: Tensor, activation: str) -> Tensor:
    """Maps tokens [N, D] with their experts and weights [N, top_k] to [N, D].

    `activation` is one of `GATES`, "own" for the module's gating function, or "ungated".
    """
    places, ends = sort_by_expert(choices, len(experts.down_proj))
    first = experts.up_proj if activation == "ungated" else experts.gate_up_proj
    hidden = grouped_linear(spread(x, places), first, ends)
    if activation in GATES:
        gate, up = hidden.chunk(2, -1)
        hidden = glu(gate, up, activation)
    else:
        hidden = experts.act_fn(hidden) if activation == "ungated" else experts._apply_gate(hidden)
    return collect(grouped_linear(hidden, experts.down_proj, ends), places, weights).to(x.dtype)


def find_experts(module: Any) -> Recipe:
    if "has_gate" not in vars(module) or getattr(module, "is_transposed", False):  # set by `ExpertsInterface`
        return None
    first = "gate_up_proj" if module.has_gate else "up_proj"
    if {name for name, _ in (*module.named_parameters(), *module.named_buffers())} != {first, "down_proj"}:
        return None
    small = copy.copy(module)
    vars(small).update({first: random(3, 32 if module.has_gate else 16, 8), "down_proj": random(3, 8, 16)})
    small.num_experts = 3
    inputs = random_scales(8).flatten(0, 1), random(18, 3).topk(2).indices, random(18, 2).abs()
    theirs = attempt(inspect.unwrap(type(module).forward), small, *inputs)
    for activation in (*GATES, "own") if module.has_gate else ("ungated",):
        if same(theirs, attempt(_run, small, *inputs, activation)):
            return _experts_forward, activation
    return None


def _serves(experts: Any, x: Tensor) -> bool:
    """Not if the experts are sharded or quantised. Older releases shard them by hooks."""
    weight = experts.down_proj
    if experts.config._experts_implementation not in _DEFAULT_IMPLEMENTATIONS or not is_unmodified(experts):
        return False
    local = type(weight) in (Tensor, torch.nn.Parameter) and not getattr(experts, "_is_expert_parallel", False)
    return local and x.ndim == 2 and matmul_dtype(weight) == matmul_dtype(x)


def _experts_forward(original: Forward, activation: str) -> Forward:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 3 and not kwargs and _serves(self, args[0]):
            return _run(self, args[0], args[1], args[2], activation)
        return original(self, *args, **kwargs)

    return forward
