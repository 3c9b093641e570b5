"""The token mixers of transformers' hybrids on our ops: the gated delta rule, KDA, Mamba-2 and short convolutions.

Each function maps a mixer of transformers and its real tokens [B, T, D] to [B, T, D].
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.interop.patch.layers import gated_output
from fla.interop.patch.layout import LAYOUT, Layout, find_cache, is_padding_mask, read_batch
from fla.interop.patch.recipe import Forward, Recipe, by_name, is_from_transformers, positional_names, takes_keywords
from fla.interop.patch.state import Forms, PatchedState, open_entry
from fla.modules.activations import swiglu
from fla.modules.fused_blocks import convolved_parts, linears
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.kda import chunk_kda, fused_recurrent_kda
from fla.ops.simple_gla import chunk_simple_gla, fused_recurrent_simple_gla
from fla.utils.modules import is_unmodified
from fla.utils.precision import widen

_GATED_DELTA_RULE = Forms(chunk_gated_delta_rule, fused_recurrent_gated_delta_rule)
_KDA = Forms(chunk_kda, fused_recurrent_kda)
_SIMPLE_GLA = Forms(chunk_simple_gla, fused_recurrent_simple_gla)
_CONVOLUTIONS = ("Conv1d", "OlmoHybridShortConvolution", "ShortConvolution")


def _project(x: Tensor, *layers: nn.Module) -> Any:
    """Applies each layer to `x`. Plain ones share the matmuls of the backward pass, and adapted ones are called."""
    return linears(x, layers, (), None)  # type: ignore[arg-type]


def _split_heads(x: Tensor, widths: list[int], head_dims: list[int]) -> list[Tensor]:
    """Made contiguous here, since the kernels would copy a strided part in both the forward and the backward pass."""
    parts = zip(x.split(widths, -1), head_dims, strict=True)
    return [part.contiguous().unflatten(-1, (-1, head_dim)) for part, head_dim in parts]


def _qkv_widths(mixer: Any) -> list[int]:
    return [mixer.key_dim, mixer.key_dim, mixer.value_dim]


def _convolved_qkv(mixer: Any, state: PatchedState, projected: Tensor) -> list[Tensor]:
    return [part.contiguous() for part in state.conv(mixer.conv1d, projected, "silu").split(_qkv_widths(mixer), -1)]


def _project_and_convolve(
    mixer: Any, x: Tensor, state: PatchedState, layers: Sequence[nn.Module], count: int
) -> Sequence[Tensor]:
    """Returns q, k and v, which the first `count` layers and the convolution make, and then the others' outputs."""
    if state.is_blank and mixer.conv1d.bias is None:
        parts = convolved_parts(x, layers, _qkv_widths(mixer), mixer.conv1d.weight, state.batch.cu_seqlens)
        if parts is not None:
            return parts
    outputs = _project(x, *layers)
    projected = outputs[0] if count == 1 else torch.cat(outputs[:count], -1)
    return *_convolved_qkv(mixer, state, projected), *outputs[count:]


def _delta_rule(
    mixer: Any, state: PatchedState, qkv: Sequence[Tensor], decay: Tensor, beta: Tensor, **options: Any
) -> Tensor:
    """q, k and v [B, T, channels] have passed the convolution."""
    head_dims = (mixer.head_k_dim, mixer.head_k_dim, mixer.head_v_dim)
    q, k, v = (part.unflatten(-1, (-1, head_dim)) for part, head_dim in zip(qkv, head_dims, strict=True))
    return state.recur(
        _GATED_DELTA_RULE,
        q,
        k,
        v,
        g=decay,
        beta=beta,
        A_log=mixer.A_log,
        dt_bias=mixer.dt_bias,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        **options,
    )


def qwen3_5(mixer: Any, x: Tensor, state: PatchedState) -> Tensor:
    layers = (mixer.in_proj_qkv, mixer.in_proj_a, mixer.in_proj_b, mixer.in_proj_z)
    *qkv, decay, beta, gate = _project_and_convolve(mixer, x, state, layers, 1)
    return gated_output(mixer.norm, mixer.out_proj, _delta_rule(mixer, state, qkv, decay, beta), gate)


def qwen3_next(mixer: Any, x: Tensor, state: PatchedState) -> Tensor:
    """Its projections hold one key head after the other, each with the value heads that share it."""
    by_head, gates = (
        y.unflatten(-1, (mixer.num_k_heads, -1)) for y in _project(x, mixer.in_proj_qkvz, mixer.in_proj_ba)
    )
    values = mixer.value_dim // mixer.num_k_heads
    *qkv, gate = (y.flatten(2) for y in by_head.split([mixer.head_k_dim, mixer.head_k_dim, values, values], -1))
    beta, decay = (y.flatten(2) for y in gates.chunk(2, -1))
    o = _delta_rule(mixer, state, _convolved_qkv(mixer, state, torch.cat(qkv, -1)), decay, beta)
    return gated_output(mixer.norm, mixer.out_proj, o, gate)


def olmo_hybrid(mixer: Any, x: Tensor, state: PatchedState) -> Tensor:
    layers = (mixer.q_proj, mixer.k_proj, mixer.v_proj, mixer.a_proj, mixer.b_proj, mixer.g_proj)
    if hasattr(mixer, "conv1d"):
        *qkv, decay, beta, gate = _project_and_convolve(mixer, x, state, layers, 3)
    else:  # the first releases have three. Only transformers' code serves their cache, so there is no state here
        *qkv, decay, beta, gate = _project(x, *layers)
        pairs = zip((mixer.q_conv1d, mixer.k_conv1d, mixer.v_conv1d), qkv, strict=True)
        qkv = [state.conv(convolution, y, "silu") for convolution, y in pairs]
    o = _delta_rule(mixer, state, qkv, decay, beta, allow_neg_eigval=mixer.allow_neg_eigval)
    return gated_output(mixer.o_norm, mixer.o_proj, o, gate)


def _kda(mixer: Any, x: Tensor, state: PatchedState, gate: Tensor, decay: dict[str, Any]) -> Tensor:
    *qkv, beta = _project(x, mixer.q_proj, mixer.k_proj, mixer.v_proj, mixer.b_proj)
    convolved = state.conv(mixer.conv1d, torch.cat(qkv, -1), "silu")
    q, k, v = _split_heads(convolved, [mixer.qkv_dim] * 3, [mixer.head_dim] * 3)
    o = state.recur(_KDA, q, k, v, beta=beta, use_qk_l2norm_in_kernel=True, use_beta_sigmoid_in_kernel=True, **decay)
    return gated_output(mixer.o_norm, mixer.o_proj, o, gate)


def _kda_decay(forget: Any, x: Tensor, layers: list[nn.Module], lower_bound: float | None) -> dict[str, Any]:
    """Returns the keywords from which the op computes the log decay that `forget` would, through `layers`."""
    if not is_unmodified(forget):
        return {"g": forget(x)}
    for layer in layers:
        x = layer(x)
    return {
        "g": x.unflatten(-1, (-1, forget.head_dim)),
        "A_log": forget.A_log.flatten(),
        "dt_bias": forget.dt_bias,
        "lower_bound": lower_bound,
        "use_gate_in_kernel": True,
    }


def kimi_linear(mixer: Any, x: Tensor, state: PatchedState) -> Tensor:
    forget = mixer.forget_gate
    bound = getattr(forget, "safe_gate_lower_bound", None)  # only GLM has one
    decay = _kda_decay(forget, x, [forget.f_a_proj, forget.f_b_proj], bound)
    return _kda(mixer, x, state, mixer.g_b_proj(mixer.g_a_proj(x)), decay)


def bailing_hybrid(mixer: Any, x: Tensor, state: PatchedState) -> Tensor:
    forget = mixer.forget_gate
    decay = _kda_decay(forget, x, [forget.f_proj], forget.lower_bound if forget.safe_gate else None)
    return _kda(mixer, x, state, mixer.g_proj(x), decay)


def _state_space(mixer: Any, state: PatchedState, projected: Tensor) -> tuple[Tensor, Tensor]:
    """Mamba-2 as linear attention with one decay for each head. Returns its output and its gate, both [B, T, inner]."""
    gate, inputs, step = projected.split([mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], -1)
    keys = mixer.n_groups * mixer.ssm_state_size
    u, k, q = _split_heads(
        state.conv(mixer.conv1d, inputs, "silu"),
        [mixer.intermediate_size, keys, keys],
        [mixer.head_dim, mixer.ssm_state_size, mixer.ssm_state_size],
    )
    step = F.softplus(widen(step) + mixer.dt_bias)
    low, high = mixer.time_step_limit or (mixer.time_step_min, math.inf)  # older releases of Zamba2 have no limit
    if (low, high) != (0, math.inf):
        step = step.clamp(low, high)
    v, decay = (step[..., None] * u).to(u.dtype), -step * widen(mixer.A_log).exp()
    y = state.recur(_SIMPLE_GLA, q, k, v, g=decay, scale=1.0, state_v_first=True)
    return y.addcmul(mixer.D[:, None].to(u.dtype), u).flatten(2), gate


def mamba2(mixer: Any, x: Tensor, state: PatchedState) -> Tensor:
    y, gate = _state_space(mixer, state, mixer.in_proj(x))
    return mixer.out_proj(mixer.norm(y, gate).to(y.dtype))


def falcon_h1(mixer: Any, x: Tensor, state: PatchedState) -> Tensor:
    projected = mixer.in_proj(x * mixer.ssm_in_multiplier)
    y, gate = _state_space(mixer, state, (projected * mixer.mup_vector).to(projected.dtype))
    return mixer.out_proj(mixer.norm(y, gate).to(y.dtype) if mixer.mamba_rms_norm else swiglu(gate, y))


def lfm(mixer: Any, x: Tensor, state: PatchedState) -> Tensor:
    input_gate, output_gate, value = mixer.in_proj(x).chunk(3, -1)
    return mixer.out_proj(output_gate * state.conv(mixer.conv, input_gate * value, None))


class Family(NamedTuple):
    """Classes of transformers that `mix` computes, if their submodules are `children`, leaving aside activations."""

    mix: Callable[[Any, Tensor, PatchedState], Tensor]
    classes: str
    children: str
    convolutions: str = "conv1d"


FAMILIES = (
    Family(
        qwen3_5,
        "Qwen3_5GatedDeltaNet Qwen3_5MoeGatedDeltaNet Qwen4TextGatedDeltaNet Qwen4MoeTextGatedDeltaNet "
        "Qwen4ExpTextGatedDeltaNet LaraMiniGatedDeltaNet",
        "in_proj_qkv in_proj_z in_proj_a in_proj_b conv1d norm out_proj",
    ),
    Family(qwen3_next, "Qwen3NextGatedDeltaNet", "in_proj_qkvz in_proj_ba conv1d norm out_proj"),
    Family(olmo_hybrid, "OlmoHybridGatedDeltaNet", "q_proj k_proj v_proj a_proj b_proj g_proj conv1d o_norm o_proj"),
    Family(
        olmo_hybrid,
        "OlmoHybridGatedDeltaNet",
        "q_proj k_proj v_proj a_proj b_proj g_proj q_conv1d k_conv1d v_conv1d o_norm o_proj",
        convolutions="q_conv1d k_conv1d v_conv1d",
    ),
    Family(
        kimi_linear,
        "KimiLinearDeltaAttention Glm5NextTextLinearAttention",
        "q_proj k_proj v_proj b_proj forget_gate g_a_proj g_b_proj conv1d o_norm o_proj",
    ),
    Family(
        bailing_hybrid,
        "BailingHybridDeltaAttention",
        "q_proj k_proj v_proj b_proj forget_gate g_proj conv1d o_norm o_proj",
    ),
    Family(
        mamba2,
        "Mamba2Mixer BambaMixer NemotronHMamba2Mixer GraniteMoeHybridMambaLayer Zamba2MambaMixer",
        "in_proj conv1d norm out_proj",
    ),
    Family(falcon_h1, "FalconH1Mixer", "in_proj conv1d norm out_proj"),
    Family(falcon_h1, "FalconH1Mixer", "in_proj conv1d out_proj"),
    Family(lfm, "Lfm2ShortConv Lfm2MoeShortConv Lfm3ShortConv", "in_proj conv out_proj", convolutions="conv"),
)


def find_mixer(module: Any) -> Recipe:
    """A mixer is too large to try out, so it is recognised by its class and its submodules."""
    if not is_from_transformers(module) or getattr(module, "activation", "silu") not in ("silu", "swish"):
        return None
    children = {name for name, _ in module.named_children()} - {"act"}
    for family in FAMILIES:
        if type(module).__name__ in family.classes.split() and children == set(family.children.split()):
            return mixer_forward, family
    return None


def _is_readable(convolution: Any, x: Tensor) -> bool:
    """Whether its weight is all there is to it: it has no adapter, and is neither sharded nor offloaded."""
    if type(convolution).__name__ not in _CONVOLUTIONS or not isinstance(convolution, nn.Conv1d):
        return False
    weight = convolution.weight
    whole = weight.shape[0] == convolution.in_channels and not hasattr(weight, "to_local")
    return whole and weight.device == x.device


def mixer_forward(original: Forward, family: Family) -> Forward:
    names, takes_all = positional_names(original), takes_keywords(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        layout = kwargs.pop(LAYOUT, None)
        given = by_name(names, args, kwargs)
        x, cache, mask = given[names[0]], find_cache(given), given.get("attention_mask")
        if layout is None or (layout.batch.cu_seqlens is None and is_padding_mask(mask) and x.shape[1] > 1):
            layout = Layout(read_batch(x, given))  # only this layer was told of the padding
        batch = layout.batch_for(self, x.device)
        entry = None if cache is None else open_entry(cache, self.layer_idx)
        is_readable = all(_is_readable(getattr(self, name), x) for name in family.convolutions.split())
        if (cache is not None and entry is None) or not is_readable:
            if batch.documents:
                raise ValueError(
                    f"{type(self).__name__} cannot keep packed documents apart while its convolution "
                    "is adapted, sharded or offloaded"
                )
            return original(self, **{name: value for name, value in given.items() if takes_all or name in names})
        state = PatchedState(batch, entry, layout.cp_context)
        y = batch.unpack(family.mix(self, batch.pack(x), state))
        state.commit()
        return y

    return forward
