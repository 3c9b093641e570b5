"""The fused steps of the gated delta rule, KDA, GLA and Mamba-2. Each returns None, with nothing done, if it cannot."""

import math
from typing import Any

from torch import Tensor

from fla.decoding.parts import are_joinable, are_plain_sequences, are_readable, read_output_norm
from fla.decoding.step import Linear, Step
from fla.kernels.decoding.convolution import Convolution, convolve
from fla.kernels.decoding.norm import Norm
from fla.kernels.decoding.recurrence import Update, advance
from fla.layers.base.linear import MultiHeadMixer
from fla.layers.gated_deltanet import GatedDeltaNet
from fla.layers.gla import GatedLinearAttention
from fla.layers.kda import KimiDeltaAttention
from fla.layers.mamba2 import Mamba2
from fla.ops.core.library import MAX_KEY_SIZE


def gated_deltanet(layer: GatedDeltaNet, step: Step) -> Tensor | None:
    norm = read_output_norm(layer.o_norm, step.x)
    if norm is None or not _fits(layer, step, layer.A_log, layer.dt_bias):
        return None
    gates = (layer.g_proj,) if layer.use_gate else ()
    q, k, v, g, beta, *gate = _project(layer, step, layer.a_proj, layer.b_proj, *gates)
    o = _advance(step, _delta_rule(layer, q, k, v, g, beta))
    return step.project_output(layer.o_proj, o, norm._replace(gate=gate[0] if gate else None))


def kda(layer: KimiDeltaAttention, step: Step) -> Tensor | None:
    norm, decay, gate = read_output_norm(layer.o_norm, step.x), layer.f_proj, layer.g_proj
    if norm is None or not (_fits(layer, step, layer.A_log, layer.dt_bias) and are_plain_sequences(decay, gate)):
        return None
    q, k, v, beta, low_decay, low_gate = _project(layer, step, layer.b_proj, decay[0], gate[0])
    g, opening = step.project(Linear(decay[1], low_decay), Linear(gate[1], low_gate))
    update = _delta_rule(layer, q, k, v, g, beta)._replace(by_channel=True)
    if layer.lower_bound is not None:
        update = update._replace(gate="bounded", low=layer.lower_bound)
    return step.project_output(layer.o_proj, _advance(step, update), norm._replace(gate=opening))


def gla(layer: GatedLinearAttention, step: Step) -> Tensor | None:
    norm = read_output_norm(layer.g_norm_swish_gate if layer.fused_gate else layer.g_norm, step.x)
    has_known_gate = not layer.use_output_gate or layer.gate_fn in ("swish", "silu", "sigmoid")
    if norm is None or layer.feature_map or not (has_known_gate and are_plain_sequences(layer.gk_proj)):
        return None
    if not _fits(layer, step):
        return None
    gates = (layer.g_proj,) if layer.use_output_gate else ()
    q, k, v, low_decay, *gate = _project(layer, step, layer.gk_proj[0], *gates)
    (g,) = step.project(Linear(layer.gk_proj[1], low_decay))
    low, high = -math.inf if layer.clamp_min is None else layer.clamp_min, layer.gate_logit_normalizer
    o = _advance(step, Update(q, k, v, g, "logsigmoid", layer.head_k_dim**-0.5, by_channel=True, low=low, high=high))
    if gate:
        norm = norm._replace(gate=gate[0], gating="sigmoid" if layer.gate_fn == "sigmoid" else "silu")
    return step.project_output(layer.o_proj, o, norm)


def mamba2(layer: Mamba2, step: Step) -> Tensor | None:
    norm = read_output_norm(layer.norm, step.x) if layer.rmsnorm else Norm("none")
    if norm is None or layer.in_proj_scales is not None or layer.state_size > MAX_KEY_SIZE:
        return None
    if not (are_joinable([layer.conv1d], step.x) and are_readable(step.x, layer.A_log, layer.dt_bias, layer.D)):
        return None
    convolution = Convolution(layer.conv1d.weight, layer.conv1d.bias, step.state.next_convolution_pool(alone=True))
    gate, unmixed, delta, _ = step.project_input(layer.in_proj)[0].split(layer.widths, 1)
    (mixed,) = step.advance(convolve, [unmixed], [convolution])
    u, k, q = mixed.split([layer.intermediate_size, *[layer.n_groups * layer.state_size] * 2], 1)
    low, high = layer.dt_limit
    update = Update(q, k, u, delta, "step", 1.0, False, layer.A_log, layer.dt_bias, low, high, skip=layer.D)
    return step.project_output(layer.out_proj, _advance(step, update), norm._replace(gate=gate))


def _convolutions(layer: MultiHeadMixer) -> list[Any]:
    return [layer.q_conv1d, layer.k_conv1d, layer.v_conv1d] if layer.use_short_conv else []


def _fits(layer: MultiHeadMixer, step: Step, *parameters: Tensor) -> bool:
    is_narrow = layer.head_k_dim <= MAX_KEY_SIZE
    return is_narrow and are_joinable(_convolutions(layer), step.x) and are_readable(step.x, *parameters)


def _project(layer: MultiHeadMixer, step: Step, *others: Any) -> list[Tensor]:
    """`MultiHeadMixer.project_with`."""
    convolutions = [Convolution(c.weight, c.bias, step.state.next_convolution_pool()) for c in _convolutions(layer)]
    activations = ["silu"] * 3 if layer.silu_without_conv and not convolutions else []
    modules = (layer.q_proj, layer.k_proj, layer.v_proj, *others)
    return step.project_input(*modules, convolutions=convolutions, activations=activations)


def _delta_rule(
    layer: GatedDeltaNet | KimiDeltaAttention, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor
) -> Update:
    update = Update(q, k, v, g, "softplus", layer.head_k_dim**-0.5, A_log=layer.A_log, dt_bias=layer.dt_bias)
    return update._replace(beta=beta, beta_range=2.0 if layer.allow_neg_eigval else 1.0)


def _advance(step: Step, update: Update) -> Tensor:
    return step.advance(advance, update, step.state.old["recurrent_state"])
