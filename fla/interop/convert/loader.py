"""Models of transformers as models of ours."""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.models.base.causal_lm import CausalLM
from fla.models.gated_deltanet import GatedDeltaNetForCausalLM
from fla.models.transformer import TransformerForCausalLM

__all__ = ["from_transformers"]

Fields = dict[str, Any]
Tensors = Iterator[tuple[str, Tensor]]
_SAME_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "max_position_embeddings",
    "use_cache",
    "initializer_range",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
    "tie_word_embeddings",
    "output_router_logits",
)
_UNSUPPORTED = ("attention_bias", "attention_dropout", "mlp_bias", "quantization_config")
_RENAMES = {
    r"embed_tokens": "embeddings",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "mlp_norm",
    r"linear_attn\.norm": "attn.o_norm",
    r"linear_attn\.out_proj": "attn.o_proj",
    r"(self|linear)_attn": "attn",
    r"(gate\.)?e_score_correction_bias": "router.correction_bias",
    r"gate": "router",
    r"shared_expert_gate": "shared_gate",
    r"shared_experts?": "shared",
}


def _layers_of(kind: str, types: list[str]) -> list[int]:
    return [index for index, name in enumerate(types) if name == kind]


def _attention(source: Any, qk_norm: bool) -> Fields:
    """The entry of `attn_options` for all softmax layers."""
    rope = dict(getattr(source, "rope_parameters", None) or getattr(source, "rope_scaling", None) or {})
    theta = rope.pop("rope_theta", None) or source.rope_theta
    part = rope.pop("partial_rotary_factor", None) or getattr(source, "partial_rotary_factor", None) or 1
    if part != 1 and source.model_type != "qwen3_next":
        raise ValueError(f"cannot convert a {source.model_type} with `partial_rotary_factor={part}`")
    rope["rope_type"] = rope.pop("rope_type", rope.pop("type", "default"))
    if rope["rope_type"] == "yarn":
        original = rope.get("original_max_position_embeddings") or source.max_position_embeddings
        factor = rope.get("factor") or source.max_position_embeddings / original
        rope |= {"original_max_position_embeddings": original, "factor": factor}
    head_dim = getattr(source, "head_dim", None) or source.hidden_size // source.num_attention_heads
    return {
        "head_dim": head_dim,
        "qk_norm": qk_norm,
        "qk_norm_eps": source.rms_norm_eps,
        "rope_theta": theta,
        "rotary_dim": int(head_dim * part),
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
    }


def _heads(source: Any) -> Fields:
    return {"num_heads": source.num_attention_heads, "num_kv_heads": source.num_key_value_heads}


def _experts(source: Any, layers: list[int], **options: Any) -> Fields | None:
    sizes = {"num_experts": source.num_experts, "intermediate_size": source.moe_intermediate_size}
    routing = {"top_k": source.num_experts_per_tok, "normalize": bool(source.norm_topk_prob)}
    return {"layers": layers, **sizes, **routing, **options} if layers and source.num_experts else None


def _qwen_experts(source: Any, **options: Any) -> Fields | None:
    every = range(source.decoder_sparse_step - 1, source.num_hidden_layers, source.decoder_sparse_step)
    layers = [index for index in every if index not in (source.mlp_only_layers or ())]
    return _experts(source, layers, aux_loss_scale=source.router_aux_loss_coef, **options)


def _llama(source: Any) -> Fields:
    return _heads(source) | {"attn_options": [_attention(source, qk_norm=False)]}


def _qwen3(source: Any) -> Fields:
    local = {"layers": _layers_of("sliding_attention", source.layer_types), "window_size": source.sliding_window}
    return _heads(source) | {"attn_options": [_attention(source, qk_norm=True), local]}


def _qwen3_moe(source: Any) -> Fields:
    fields = {"attn_options": [_attention(source, qk_norm=True)], "window_size": source.sliding_window}
    return _heads(source) | fields | {"moe": _qwen_experts(source)}


def _exaone_moe(source: Any) -> Fields:
    fields = _qwen3(source)
    if source.sliding_window is not None:  # the global layers of a model with local ones have no positions
        fields["attn_options"].append({"layers": _layers_of("full_attention", source.layer_types), "rotary_dim": 0})
    fields["moe"] = _experts(
        source,
        _layers_of("sparse", source.mlp_layer_types),
        scoring="sigmoid",
        correction_bias=True,
        num_groups=source.n_group,
        top_groups=source.topk_group,
        routed_scale=source.routed_scaling_factor,
        shared_size=source.num_shared_experts * source.moe_intermediate_size,
    )
    return fields


def _qwen3_next(source: Any) -> Fields:
    softmax = _layers_of("full_attention", source.layer_types)
    return {
        "num_heads": source.linear_num_key_heads,
        "num_v_heads": source.linear_num_value_heads,
        "head_dim": source.linear_key_head_dim,
        "expand_v": source.linear_value_head_dim / source.linear_key_head_dim,
        "conv_size": source.linear_conv_kernel_dim,
        "attn": {"layers": softmax, **_heads(source)},
        "attn_options": [_attention(source, qk_norm=True) | {"use_output_gate": True}] if softmax else None,
        "moe": _qwen_experts(source, shared_size=source.shared_expert_intermediate_size, shared_gate=True),
    }


def _as_it_is(source: Any, key: str, x: Tensor) -> Tensors:
    yield key, x


def _unfuse_qwen3_next(source: Any, key: str, x: Tensor) -> Tensors:
    """Its fused projections are laid out head by head, and its norms multiply by 1 + weight."""
    heads, width = source.linear_num_key_heads, source.linear_key_head_dim
    group = source.linear_num_value_heads // heads
    values = group * source.linear_value_head_dim
    fused = {
        "in_proj_qkvz": (heads, {"q_proj": width, "k_proj": width, "v_proj": values, "g_proj": values}),
        "in_proj_ba": (heads, {"b_proj": group, "a_proj": group}),
        "conv1d": (1, {"q_conv1d": heads * width, "k_conv1d": heads * width, "v_conv1d": heads * values}),
        "q_proj": (source.num_attention_heads, {"q_proj": source.head_dim, "g_proj": source.head_dim}),
    }
    module = key.split(".")[-2]
    if module in fused:
        blocks, parts = fused[module]
        for name, part in zip(parts, x.unflatten(0, (blocks, -1)).split(list(parts.values()), 1), strict=True):
            yield key.replace(module, name), part.flatten(0, 1).clone()
    else:
        yield key, x + 1 if module.endswith("norm") and module != "o_norm" else x


class Conversion(NamedTuple):
    target: type[CausalLM]
    fields: Callable[[Any], Fields]
    tensors: Callable[[Any, str, Tensor], Tensors] = _as_it_is


_CONVERSIONS = {
    "llama": Conversion(TransformerForCausalLM, _llama),
    "qwen3": Conversion(TransformerForCausalLM, _qwen3),
    "qwen3_moe": Conversion(TransformerForCausalLM, _qwen3_moe),
    "exaone_moe": Conversion(TransformerForCausalLM, _exaone_moe),
    "qwen3_next": Conversion(GatedDeltaNetForCausalLM, _qwen3_next, _unfuse_qwen3_next),
}


def from_transformers(model: Any, share_weights: bool = False) -> CausalLM:
    """A model of ours that computes what the causal LM `model` does, on its device and in its dtype.

    With `share_weights` the tensors that keep their layout are not copied, so a change to one model shows in both.
    """
    source = _checked_config(model)
    target, own_fields, split = _CONVERSIONS[source.model_type]
    same = {name: getattr(source, name) for name in _SAME_FIELDS if hasattr(source, name)}
    config = target.config_class(**same, norm_eps=source.rms_norm_eps, **own_fields(source))  # type: ignore[misc, call-arg]
    config.tie_word_embeddings = model.lm_head.weight is model.get_input_embeddings().weight
    with torch.device("meta"):
        converted = target(config)
    tensors = {}
    for key, x in _stack_experts(model.state_dict()).items():
        for pattern, name in _RENAMES.items():
            key = re.sub(rf"\b{pattern}\b", name, key)
        for name, part in split(source, key, x):
            tensors[name] = part.clone() if part is x and not share_weights else part
    for key in sorted(tensors.keys() ^ converted.state_dict().keys()):
        raise ValueError(f"cannot convert `model`: it {'has an extra' if key in tensors else 'lacks the'} tensor {key}")
    converted.load_state_dict(tensors, assign=True)
    for module in converted.modules():
        module._is_hf_initialized = True  # type: ignore[assignment]  # or `resize_token_embeddings` might start it afresh
        if (bias := getattr(module, "correction_bias", None)) is not None:
            module.correction_bias = bias.float()
    converted.tie_weights()
    converted.generation_config = copy.deepcopy(model.generation_config)
    return converted.train(model.training)


def _checked_config(model: Any) -> Any:
    source: Any = getattr(model, "config", None)
    kind = getattr(source, "model_type", type(model).__name__)
    if kind not in _CONVERSIONS:
        raise ValueError(f"cannot convert a model of type {kind!r}; the known types are {', '.join(_CONVERSIONS)}")
    if not (type(model).__module__.startswith("transformers.") and hasattr(model, "lm_head")):
        raise TypeError(f"`model` must be one of transformers' own causal LMs, got {type(model).__name__}")
    for name in _UNSUPPORTED:
        if getattr(source, name, None):
            raise ValueError(f"cannot convert a model with `{name}={getattr(source, name)}`")
    if source.hidden_act not in ("silu", "swish"):
        raise ValueError(f"cannot convert a model with `hidden_act={source.hidden_act!r}`")
    known = {"full_attention", "linear_attention" if kind == "qwen3_next" else "sliding_attention"}
    if unknown := set(getattr(source, "layer_types", None) or ()) - known:
        raise ValueError(f"cannot convert a model whose `layer_types` include {sorted(unknown)}")
    if len(devices := {str(x.device) for x in model.parameters()}) > 1:
        raise ValueError(f"`model` must be on one device, but is spread over {sorted(devices)}")
    return source


def _stack_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers 4 has a module for each expert."""
    for first in [key for key in tensors if key.endswith(".experts.0.down_proj.weight")]:
        stem = first.removesuffix("0.down_proj.weight")
        count = len(tensors[stem.replace("experts.", "gate.weight")])
        gate, up, down = (
            torch.stack([tensors.pop(f"{stem}{index}.{name}_proj.weight") for index in range(count)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{stem}gate_up_proj": torch.cat([gate, up], 1), f"{stem}down_proj": down}
    return tensors
