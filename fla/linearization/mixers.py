"""The four mixers that can replace a softmax layer: their options, and where each keeps which weights.

All have the teacher's heads, and short convolutions, which stand in for rotary positions.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla.interop.convert.common import mamba_expansion
from fla.linearization.attention import Heads

# With so large an epsilon the output norm leaves a quiet head quiet, as softmax attention does.
_NORM_EPS = 1e-2
_SILU_OF_THIS_IS_ONE = 1.2785


class Parts(NamedTuple):
    """Views of the weights that every mixer has."""

    projections: tuple[Tensor, ...]  # of q, k and v, each [channels, D]
    taps: tuple[Tensor, ...]  # of their convolutions, each [channels, 1, width]
    gain: Tensor  # of the output norm
    output: nn.Linear


class Replacement:
    """Tells how to build one kind of mixer for a softmax layer, and how to start its gates."""

    def options(self, heads: int, key_dim: int, value_dim: int, hidden_size: int) -> dict[str, Any]:
        """Returns the mixer's entry in `layer_overrides`. The two widths are those of one head."""
        raise NotImplementedError

    def parts(self, mixer: Any) -> Parts:
        raise NotImplementedError

    def start_gates(self, mixer: Any, teacher: Heads, rates: Tensor) -> None:
        """Gives the heads the log decays `-rates` [H] for every token, and the output the teacher's gate or none."""
        raise NotImplementedError


class GatedDeltaNetReplacement(Replacement):
    def options(self, heads: int, key_dim: int, value_dim: int, hidden_size: int) -> dict[str, Any]:
        own = {"type": "GatedDeltaNet", "output_gate_activation": "sigmoid"}
        return own | _delta_rule_options(heads, key_dim, value_dim)

    def parts(self, mixer: Any) -> Parts:
        return _separate_parts(mixer, mixer.o_norm)

    def start_gates(self, mixer: Any, teacher: Heads, rates: Tensor) -> None:
        _zero(mixer.a_proj.weight, mixer.A_log)
        mixer.dt_bias.copy_(_inverse_softplus(rates))
        mixer.b_proj.weight.copy_(_beta_projection(teacher))
        _copy_gate(mixer.g_proj, teacher)


class KDAReplacement(Replacement):
    def options(self, heads: int, key_dim: int, value_dim: int, hidden_size: int) -> dict[str, Any]:
        return {"type": "KimiDeltaAttention"} | _delta_rule_options(heads, key_dim, value_dim)

    def parts(self, mixer: Any) -> Parts:
        return _separate_parts(mixer, mixer.o_norm)

    def start_gates(self, mixer: Any, teacher: Heads, rates: Tensor) -> None:
        _zero(mixer.f_proj[1].weight, mixer.A_log, *mixer.g_proj[1].parameters())
        mixer.dt_bias.copy_(_inverse_softplus(rates).repeat_interleave(mixer.head_k_dim))
        mixer.b_proj.weight.copy_(_beta_projection(teacher))


class GLAReplacement(Replacement):
    def options(self, heads: int, key_dim: int, value_dim: int, hidden_size: int) -> dict[str, Any]:
        return {
            "type": "GatedLinearAttention",
            "num_heads": heads,
            "expand_k": heads * key_dim / hidden_size,
            "expand_v": heads * value_dim / hidden_size,
            "use_short_conv": True,
            "gate_fn": "sigmoid",
            "gate_logit_normalizer": 1,
            "norm_eps": _NORM_EPS,
        }

    def parts(self, mixer: Any) -> Parts:
        return _separate_parts(mixer, mixer.g_norm)

    def start_gates(self, mixer: Any, teacher: Heads, rates: Tensor) -> None:
        _zero(mixer.gk_proj[1].weight)
        mixer.gk_proj[1].bias.copy_(-_inverse_softplus(rates).repeat_interleave(mixer.head_k_dim))
        _copy_gate(mixer.g_proj, teacher)


class Mamba2Replacement(Replacement):
    """C, B and u are q, k and v."""

    def options(self, heads: int, key_dim: int, value_dim: int, hidden_size: int) -> dict[str, Any]:
        return {
            "type": "Mamba2",
            "expand": mamba_expansion(heads * value_dim, hidden_size),
            "head_dim": value_dim,
            "state_size": key_dim,
            "n_groups": heads,
            "use_bias": True,  # without it, the SiLU gate could not start open
            "use_conv_bias": False,
            "norm_before_gate": True,
            "norm_eps": _NORM_EPS,
        }

    def parts(self, mixer: Any) -> Parts:
        widths = [mixer.intermediate_size, *[mixer.n_groups * mixer.state_size] * 2]
        convolved = mixer.in_proj.weight.split(mixer.widths)[1]
        projections, taps = (weight.split(widths)[::-1] for weight in (convolved, mixer.conv1d.weight))
        return Parts(projections, taps, mixer.norm.weight, mixer.out_proj)

    def start_gates(self, mixer: Any, teacher: Heads, rates: Tensor) -> None:
        gate, _, step, _ = mixer.in_proj.weight.split(mixer.widths)
        _zero(gate, step, mixer.in_proj.bias, mixer.out_proj.bias, mixer.A_log, mixer.D)
        mixer.in_proj.bias[: len(gate)] = _SILU_OF_THIS_IS_ONE
        mixer.dt_bias.copy_(_inverse_softplus(rates))


REPLACEMENTS: dict[str, Replacement] = {
    "gated_deltanet": GatedDeltaNetReplacement(),
    "kda": KDAReplacement(),
    "gla": GLAReplacement(),
    "mamba2": Mamba2Replacement(),
}


def _delta_rule_options(heads: int, key_dim: int, value_dim: int) -> dict[str, Any]:
    return {"num_heads": heads, "head_dim": key_dim, "expand_v": value_dim / key_dim, "norm_eps": _NORM_EPS}


def _separate_parts(mixer: Any, norm: Any) -> Parts:
    projections = (mixer.q_proj.weight, mixer.k_proj.weight, mixer.v_proj.weight)
    taps = (mixer.q_conv1d.weight, mixer.k_conv1d.weight, mixer.v_conv1d.weight)
    return Parts(projections, taps, norm.weight, mixer.o_proj)


def _zero(*weights: Tensor) -> None:
    for weight in weights:
        weight.zero_()


def _inverse_softplus(y: Tensor) -> Tensor:
    return y.expm1().log()


def _copy_gate(projection: nn.Linear, teacher: Heads) -> None:
    projection.weight.copy_(torch.zeros(()) if teacher.gate is None else teacher.gate)


def _beta_projection(teacher: Heads) -> Tensor:
    """Aims beta at 0.7 for the head of lowest entropy, and 0.3 for the highest. The mean input serves as a bias."""
    entropy, mean = teacher.entropy, teacher.x.mean((0, 1))
    sharpness = (entropy.max() - entropy) / (entropy.max() - entropy.min()).clamp_min(1e-6)
    along = teacher.x @ mean
    return (0.3 + 0.4 * sharpness).logit()[:, None] * mean * (along.mean() / along.square().mean().clamp_min(1e-12))
