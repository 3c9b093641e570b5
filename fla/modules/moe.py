"""A mixture of experts, in four steps: route, sort by expert, run the experts, combine."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.modules.activations import sqrelu, swiglu
from fla.modules.mlp import GatedMLP
from fla.modules.ungated_mlp import UngatedMLP
from fla.ops.nn.moe import collect, grouped_linear, spread
from fla.utils.checks import MASKS, check_tensor
from fla.utils.hardware import uses_kernels
from fla.utils.precision import widen, without_autocast

__all__ = ["Experts", "MoE", "Router", "expert_loads", "sort_by_expert", "update_correction_bias"]


class Router(nn.Module):
    """Chooses each token's experts, in float32. `MoE` describes the arguments."""

    correction_bias: Tensor | None
    zeroed_buffers = ("correction_bias",)

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        scoring: str,
        num_groups: int,
        top_groups: int,
        correction_bias: bool,
        normalize: bool,
        routed_scale: float,
        initializer_range: float,
    ) -> None:
        super().__init__()
        if scoring not in ("softmax", "sigmoid"):
            raise ValueError(f"`scoring` must be 'softmax' or 'sigmoid', got {scoring!r}")
        if num_experts % num_groups or top_groups > num_groups:
            raise ValueError(f"`num_groups` must divide `num_experts` and be at least `top_groups`, got {num_groups}")
        if top_k > (allowed := num_experts // num_groups * top_groups):
            raise ValueError(f"`top_k` is {top_k}, but a token can choose from only {allowed} experts")
        self.top_k, self.scoring, self.num_groups, self.top_groups = top_k, scoring, num_groups, top_groups
        self.normalize, self.routed_scale, self.initializer_range = normalize, routed_scale, initializer_range
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size))
        bias = torch.zeros(num_experts, dtype=torch.float32) if correction_bias else None
        self.register_buffer("correction_bias", bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, 0, self.initializer_range)

    def _apply(self, *args: Any, **kwargs: Any) -> "Router":
        bias = self.correction_bias
        super()._apply(*args, **kwargs)
        if bias is not None and self.correction_bias is not None and self.correction_bias.element_size() < 4:
            self.correction_bias = bias.to(self.correction_bias.device, torch.float32)  # 16 bits would lose its steps
        return self

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the logits [N, experts], and the chosen experts and their weights [N, top_k], for `x` [N, D]."""
        with without_autocast(x):
            logits = F.linear(widen(x), widen(self.weight))
        return logits, *self.choose(logits)

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.softmax(-1) if self.scoring == "softmax" else logits.sigmoid()
        merit = scores.detach() if self.correction_bias is None else scores.detach() + self.correction_bias
        if self.top_groups < self.num_groups:  # a group is as good as its two best experts
            groups = merit.unflatten(-1, (self.num_groups, -1))
            worth = groups.topk(min(2, groups.shape[-1])).values.sum(-1, keepdim=True)
            closed = torch.full_like(worth, -torch.inf).scatter(-2, worth.topk(self.top_groups, -2).indices, 0)
            merit = (groups + closed).flatten(-2)
        choices = merit.topk(self.top_k, sorted=False).indices
        weights = scores.gather(-1, choices)
        if self.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return choices, weights if self.routed_scale == 1 else weights * self.routed_scale


def sort_by_expert(choices: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Sorts the choices of all tokens by expert.

    Args:
        choices: The experts [N, top_k] that each token chose.
        num_experts: The number of experts.

    Returns:
        `(places, ends)`: each choice's index [N, top_k] in the sorted order, and where each expert's end [experts].
    """
    experts, order = choices.flatten().int().sort(stable=True)
    places = torch.empty_like(order).scatter(0, order, torch.arange(order.shape[0], device=order.device))
    each = torch.arange(num_experts, device=order.device, dtype=torch.int32)
    return places.view_as(choices), torch.searchsorted(experts, each, right=True, out_int32=True)


def _clamped_swiglu(gate: Tensor, up: Tensor, limit: float | None) -> Tensor:
    return swiglu(gate, up) if limit is None else swiglu(gate.clamp_max(limit), up.clamp(-limit, limit))


class Experts(nn.Module):
    """The MLPs of `MoE`, with stacked weights whose first axis is the expert.

    Args:
        count: The number of experts.
        size: The inner width of one.
        limit: The `swiglu_limit`, or None.
        gated: SwiGLU if true, and otherwise a squared ReLU.
    """

    def __init__(
        self, count: int, hidden_size: int, size: int, limit: float | None, initializer_range: float, gated: bool = True
    ) -> None:
        super().__init__()
        self.limit, self.initializer_range, self.gated = limit, initializer_range, gated
        if gated:
            self.gate_up_proj = nn.Parameter(torch.empty(count, 2 * size, hidden_size))
        else:
            self.up_proj = nn.Parameter(torch.empty(count, size, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(count, hidden_size, size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            nn.init.normal_(weight, 0, self.initializer_range)

    @property
    def replayable(self) -> bool:
        return self.down_proj.is_cpu or uses_kernels(self.down_proj)

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Returns [R, D] for `rows` [R, D], which are sorted by expert. Expert e's end before `ends[e]`; `ends` is
        [count].
        """
        if not self.gated:
            return grouped_linear(sqrelu(grouped_linear(rows, self.up_proj, ends)), self.down_proj, ends)
        gate, up = grouped_linear(rows, self.gate_up_proj, ends).chunk(2, -1)
        return grouped_linear(_clamped_swiglu(gate, up, self.limit), self.down_proj, ends)


class MoE(nn.Module):
    """A mixture of experts. No token is ever dropped.

    It maps x [..., D] to the output [..., D] and the router's logits [..., experts].

    Args:
        hidden_size: D.
        num_experts: The number of routed experts.
        top_k: Experts for each token.
        intermediate_size: The inner width of an expert.
        scoring: "softmax" or "sigmoid", which turns logits into weights.
        num_groups: Equal groups into which the experts are divided.
        top_groups: The best groups, from which a token chooses.
        correction_bias: Whether a bias for each expert shifts the choice, but not the weights.
        normalize: Whether the chosen weights are divided by their sum.
        routed_scale: Multiplies those weights.
        shared_size: The inner width of an expert that every token gets, or 0 for none.
        shared_gate: Whether a learned sigmoid scales that expert.
        swiglu_limit: Caps each expert's gate from above, and its other factor on both sides.
        initializer_range: The standard deviation of the router's and the routed experts' first weights.
        activation: "swiglu", or "sqrelu" for experts without a gate.
        latent_size: A width for the routed experts other than D, between two projections that they share.
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        intermediate_size: int,
        *,
        scoring: str = "softmax",
        num_groups: int = 1,
        top_groups: int = 1,
        correction_bias: bool = False,
        normalize: bool = True,
        routed_scale: float = 1.0,
        shared_size: int = 0,
        shared_gate: bool = False,
        swiglu_limit: float | None = None,
        initializer_range: float = 0.02,
        activation: str = "swiglu",
        latent_size: int | None = None,
    ) -> None:
        super().__init__()
        counts = {"num_experts": num_experts, "top_k": top_k, "intermediate_size": intermediate_size}
        counts |= {"num_groups": num_groups, "top_groups": top_groups, "shared_size": shared_size or 1}
        counts["latent_size"] = width = hidden_size if latent_size is None else latent_size
        factors = {"routed_scale": routed_scale, "swiglu_limit": 1 if swiglu_limit is None else swiglu_limit}
        for name, value in (counts | factors).items():
            if type(value) not in (int, int if name in counts else float) or not value > 0:
                raise ValueError(f"`{name}` must be a positive {'integer' if name in counts else 'number'}: {value!r}")
        gated = activation == "swiglu"
        if not gated and (activation != "sqrelu" or swiglu_limit is not None):
            raise ValueError(f"`activation` must be 'swiglu' or, without `swiglu_limit`, 'sqrelu', got {activation!r}")
        if shared_gate and not shared_size:
            raise ValueError("`shared_gate` needs a `shared_size`")
        self.hidden_size, self.num_experts, self.swiglu_limit = hidden_size, num_experts, swiglu_limit
        routing = (top_k, scoring, num_groups, top_groups, correction_bias, normalize, routed_scale)
        self.router = Router(hidden_size, num_experts, *routing, initializer_range)
        self.experts = Experts(num_experts, width, intermediate_size, swiglu_limit, initializer_range, gated)
        self.to_latent = None if latent_size is None else nn.Linear(hidden_size, width, bias=False)
        self.from_latent = None if latent_size is None else nn.Linear(width, hidden_size, bias=False)
        shared: Any = GatedMLP if gated else UngatedMLP
        self.shared = shared(hidden_size, intermediate_size=shared_size) if shared_size else None
        self.shared_gate = nn.Linear(hidden_size, 1, bias=False) if shared_gate else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output [..., D] and the router's logits [..., experts], for `x` [..., D]."""
        check_tensor("x", x, [*x.shape[:-1], self.hidden_size])
        tokens = x.reshape(-1, self.hidden_size)
        logits, choices, weights = self.router(tokens)
        places, ends = sort_by_expert(choices, self.num_experts)
        routed = tokens if self.to_latent is None else self.to_latent(tokens)
        y = collect(self.experts(spread(routed, places), ends), places, weights)
        y = (y if self.from_latent is None else self.from_latent(y)).view_as(x)
        if (shared := self.shared) is not None:
            if self.swiglu_limit is None:
                common = shared(x)
            else:
                common = shared.down_proj(_clamped_swiglu(shared.gate_proj(x), shared.up_proj(x), self.swiglu_limit))
            y = y + common if self.shared_gate is None else y.addcmul(common, self.shared_gate(x).sigmoid())
        return y, logits.view(*x.shape[:-1], self.num_experts)


def _routers(model: nn.Module) -> list[Router]:
    routers = [module for module in model.modules() if isinstance(module, Router)]
    if not routers:
        raise ValueError("`model` has no mixture of experts")
    return routers


@torch.no_grad()
def expert_loads(model: nn.Module, router_logits: Sequence[Tensor], mask: Tensor | None = None) -> Tensor:
    """Counts the tokens that chose each expert.

    Args:
        model: Has the routers.
        router_logits: From its output, [B * T, experts] for each MoE layer.
        mask: [B, T], 0 at the pads, which do not count.

    Returns:
        [MoE layers, experts].
    """
    routers, loads = _routers(model), []
    if len(router_logits or ()) < len(routers):
        raise ValueError(f"`router_logits` must cover {len(routers)} layers: pass `output_router_logits=True`")
    for router, logits in zip(routers, router_logits[-len(routers) :], strict=True):
        logits = logits.flatten(0, -2)
        real = logits.new_ones(len(logits)) if mask is None else mask.flatten().to(logits.device)
        check_tensor("mask", real, logits.shape[:1], dtypes=MASKS)
        chosen = torch.zeros_like(logits, dtype=torch.bool).scatter(1, router.choose(logits)[0], True)
        loads.append((chosen & real.bool()[:, None]).sum(0).to(router_logits[-1].device))
    return torch.stack(loads)


@torch.no_grad()
def update_correction_bias(model: nn.Module, loads: Tensor, rate: float = 1e-3) -> None:
    """Raises the bias of each expert with less than the mean load by `rate`, and lowers that of those with more.

    Args:
        model: Has the routers, which change in place.
        loads: [MoE layers, experts], from `expert_loads`.
    """
    routers = _routers(model)
    check_tensor("loads", loads, [len(routers), len(routers[0].weight)], dtypes=MASKS)
    for router, load in zip(routers, loads, strict=True):
        if router.correction_bias is None:
            raise ValueError("`model` was built without `correction_bias`")
        router.correction_bias += rate * (load.sum() - load * len(load)).sign().to(router.correction_bias)
