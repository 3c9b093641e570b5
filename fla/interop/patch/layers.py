"""Norms and gated MLPs, recognised by what they compute on small inputs, whatever their names."""

from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from fla.interop.patch.recipe import (
    Forward,
    Recipe,
    attempt,
    builder_of,
    facts_of,
    random,
    random_scales,
    same,
    stand_in,
)
from fla.modules.activations import GATES
from fla.modules.fused_blocks import rms_gated_norm_linear, rms_norm_and_input, trains_norm_on_kernels
from fla.modules.fused_mlp import gated_mlp, rms_residual_gated_mlp
from fla.modules.mlp import project_gated
from fla.modules.norm import rms_norm
from fla.ops.nn.norm import normalize
from fla.utils.modules import is_unmodified


def _or_original(original: Forward, ours: Forward, inputs: int = 1) -> Forward:
    """`ours` serves calls with that many positional arguments, unless it returns None."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = ours(self, *args) if len(args) == inputs and not kwargs else None
        return original(self, *args, **kwargs) if result is None else result

    return forward


def _epsilon_name(module: Any) -> str | None:
    """The attribute that holds the epsilon, if `module` has one, a weight vector and nothing else."""
    eps = next((name for name in ("variance_epsilon", "eps") if isinstance(vars(module).get(name), float)), None)
    if eps is None:
        return None
    names = [name for name, _ in (*module.named_parameters(), *module.named_buffers(), *module.named_children())]
    return eps if names == ["weight"] and module.weight.ndim == 1 else None


def find_norm(module: Any) -> Recipe:
    eps = _epsilon_name(module)
    if eps is None:
        return None
    width = module.weight.shape[0] or 8
    x, gate, weight = random_scales(width), random(2, 9, width), random(width)
    forward = stand_in(module, weight=weight)
    gated = attempt(forward, x, gate)
    if gated is not None:
        counts = {1, vars(module).get("n_groups") or 1, width // (vars(module).get("group_size") or width) or 1}
        for gating, groups in product(("silu", "sigmoid", "first"), (n for n in counts if width % n == 0)):
            if same(gated, normalize(x, weight, getattr(module, eps), groups=groups, gate=gate, gating=gating)):
                return _gated_norm_forward, eps, gating, groups
    theirs = attempt(forward, x)
    offsets = [n for n in (0, 1) if same(theirs, rms_norm(x, weight + n, eps=getattr(module, eps)))]
    return (_norm_forward, eps, offsets[0]) if offsets else None


def _norm(norm: Any, x: Tensor, residual: Tensor | None, eps: str, offset: int) -> Any:
    weight = norm.weight
    if not _is_ordinary(weight, x):
        return None
    return normalize(x, weight, getattr(norm, eps), None, residual, residual is not None, plus_one=bool(offset))


def _is_ordinary(weight: Tensor, x: Tensor) -> bool:
    """Otherwise models differ in what they return."""
    return x.dtype == weight.dtype and not hasattr(weight, "to_local")


def _norm_forward(original: Forward, eps: str, offset: int) -> Forward:
    return _or_original(original, lambda self, x: _norm(self, x, None, eps, offset))


def _runs_only(module: Any, builder: Forward) -> bool:
    """Whether `builder` has patched `module` and nothing else has changed it, so that a fusion may skip its call."""
    return builder_of(module) is builder and is_unmodified(module)


def norm_and_input(norm: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns norm(x), and the `x` to use from here on, whose gradient the norm's backward kernel then adds."""
    if _runs_only(norm, _norm_forward) and _is_ordinary(norm.weight, x):
        eps, offset = facts_of(norm)
        fused = rms_norm_and_input(x, norm.weight, getattr(norm, eps), bool(offset))
        if fused is not None:
            return fused
    return norm(x), x


def add_and_norm(norm: Any, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Returns norm(s) and s for s = x + residual, in one kernel where `norm` is patched and has no hooks."""
    if _runs_only(norm, _norm_forward) and x.dtype == residual.dtype:
        fused = _norm(norm, x, residual, *norm._fla_recipe[1:])
        if fused is not None:
            return fused
    total = residual + x
    return norm(total), total


def _gated_norm_forward(original: Forward, eps: str, gating: str, groups: int) -> Forward:
    def ours(self: Any, x: Tensor, gate: Tensor | None) -> Tensor | None:
        if gate is None or gate.shape != x.shape or hasattr(self.weight, "to_local"):
            return None
        return normalize(x, self.weight, getattr(self, eps), groups=groups, gate=gate, gating=gating)

    return _or_original(original, ours, inputs=2)


def gated_output(norm: Any, projection: nn.Module, o: Tensor, gate: Tensor) -> Tensor:
    """Returns projection(norm(o, gate)) for `o` [B, T, H, V]. Where both are plain, the norm's output is not stored."""
    gate = gate.reshape(o.shape)
    if _runs_only(norm, _gated_norm_forward) and not hasattr(norm.weight, "to_local"):
        eps, gating, groups = facts_of(norm)
        if groups == 1 and gating != "first":
            fused = rms_gated_norm_linear(o, gate, norm.weight, getattr(norm, eps), gating, projection)
            if fused is not None:
                return fused
    return projection(norm(o, gate).flatten(2))


def find_mlp(module: Any) -> Recipe:
    children = dict(module.named_children())
    inputs = ("gate_up_proj",) if "gate_up_proj" in children else ("gate_proj", "up_proj")
    projections = {*inputs, "down_proj"}
    owners = {name.split(".")[0] for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if owners != projections or not projections <= set(children) or len(children) > len(projections) + 1:
        return None
    if any(isinstance(child, nn.Dropout) for child in children.values()):
        return None
    x, scales = random_scales(16), random(3, 16)
    gate, up, down = (partial(torch.mul, scale) for scale in scales)
    parts = {"gate_proj": gate, "up_proj": up, "down_proj": down}
    theirs = attempt(stand_in(module, **parts, gate_up_proj=lambda x: torch.cat([gate(x), up(x)], -1)), x)
    kinds = [kind for kind, activation in GATES.items() if same(theirs, down(activation(gate(x)) * up(x)))]
    return (_mlp_forward, len(inputs) == 1, kinds[0]) if kinds else None


def _mlp_forward(original: Forward, joined: bool, kind: str) -> Forward:
    def ours(self: Any, x: Tensor) -> Tensor:
        if not joined and (output := gated_mlp(x, self.gate_proj, self.up_proj, self.down_proj, kind)) is not None:
            return output
        gate, up = self.gate_up_proj(x).chunk(2, -1) if joined else (self.gate_proj(x), self.up_proj(x))
        return project_gated(gate, up, self.down_proj, kind)

    return _or_original(original, ours)


def residual_mlp(norm: Any, mlp: Any, x: Tensor, residual: Tensor) -> Tensor | None:
    """Returns s + mlp(norm(s)) for s = x + residual, without storing norm(s). None if the two have to be called."""
    if not (_runs_only(norm, _norm_forward) and _runs_only(mlp, _mlp_forward)):
        return None
    (eps, offset), (joined, kind), gain = facts_of(norm), facts_of(mlp), norm.weight
    is_alike = type(residual) is Tensor and residual.shape == x.shape and residual.dtype == x.dtype
    if joined or not (is_alike and _is_ordinary(gain, x) and trains_norm_on_kernels(x, gain)):
        return None
    layers = [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
    return rms_residual_gated_mlp(x, residual, gain, getattr(norm, eps), bool(offset), layers, kind)
