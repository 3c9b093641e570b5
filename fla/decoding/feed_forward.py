"""The fused steps of MLPs and mixtures of experts. Each returns None, with nothing done, if it cannot."""

from dataclasses import replace

import torch
from torch import Tensor

from fla.decoding.parts import are_readable, read_linear
from fla.decoding.step import Linear, Step
from fla.kernels.decoding import experts, projection
from fla.kernels.decoding.norm import NO_NORM, normalize
from fla.kernels.decoding.projection import Part
from fla.modules.mlp import GatedMLP
from fla.modules.moe import Experts, MoE, Router
from fla.modules.ungated_mlp import UngatedMLP
from fla.utils.modules import is_plain


def gated_mlp(mlp: GatedMLP, step: Step) -> Tensor | None:
    if mlp.hidden_act != "swish" or getattr(mlp.swiglu_linear, "is_split", False):
        return None
    return step.project_output(mlp.down_proj, step.project_gated(mlp.gate_proj, mlp.up_proj))


def ungated_mlp(mlp: UngatedMLP, step: Step) -> Tensor | None:
    if mlp.hidden_act not in projection.ACTIVATIONS:
        return None
    return step.project_output(mlp.down_proj, step.project_input(mlp.up_proj, activations=[mlp.hidden_act])[0])


def mixture(moe: MoE, step: Step) -> Tensor | None:
    if not _fits(moe, step):
        return None
    router, x = moe.router, normalize(step.x, step.norm)
    scorers = [Part(x, router.weight)] + ([] if moe.shared_gate is None else [Part(x, moe.shared_gate.weight)])
    logits, *shared_gate = projection.project(scorers, step.tile(scorers), dtype=torch.float32)
    routing = experts.Routing(
        router.top_k,
        router.scoring,
        router.num_groups,
        router.top_groups,
        router.correction_bias,
        router.normalize,
        router.routed_scale,
    )
    choices, shares = experts.route(logits, routing)
    shared = _shared_expert(moe, replace(step, x=x, norm=NO_NORM, residual=None))
    gated = moe.experts.gated
    hidden = experts.expand(x, moe.experts.gate_up_proj if gated else moe.experts.up_proj, choices, gated)
    gate = shared_gate[0] if shared_gate else None
    return experts.contract(hidden, moe.experts.down_proj, choices, shares, shared, gate, step.residual, step.scale)


def _fits(moe: MoE, step: Step) -> bool:
    x, router, routed = step.x, moe.router, moe.experts
    if moe.to_latent is not None or moe.swiglu_limit is not None:
        return False
    if not (is_plain(router, Router) and is_plain(routed, Experts)):
        return False
    if len(x) * router.top_k > moe.num_experts:
        return False  # many tokens share an expert, whose weights sorting reads only once
    if moe.shared_gate is not None and (read_linear(moe.shared_gate, x) is None or moe.shared_gate.bias is not None):
        return False
    weights = [router.weight, *routed.parameters()]
    is_whole = len(routed.down_proj) == moe.num_experts
    return is_whole and are_readable(x, *weights, router.correction_bias) and all(w.dtype == x.dtype for w in weights)


def _shared_expert(moe: MoE, step: Step) -> Tensor | None:
    if moe.shared is None:
        return None
    output = None
    if is_plain(moe.shared, GatedMLP):
        output = gated_mlp(moe.shared, step)
    elif is_plain(moe.shared, UngatedMLP):
        output = ungated_mlp(moe.shared, step)
    return step.call(Linear(moe.shared, step.x)) if output is None else output
