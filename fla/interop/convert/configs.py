"""Translates a config of transformers into one of ours."""

from collections.abc import Callable
from typing import Any

from transformers import CONFIG_MAPPING, PretrainedConfig

from fla.interop.convert.architectures import (
    exaone_moe,
    falcon_h1,
    granitemoehybrid,
    kimi_linear,
    lfm2,
    llama,
    mamba,
    mamba2,
    nemotron_h,
    olmo_hybrid,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
    qwen4,
)
from fla.interop.convert.conversion import Conversion, SourceOptions

ARCHITECTURES: dict[str, Callable[[SourceOptions], Conversion]] = {
    "exaone_moe": exaone_moe.describe,
    "falcon_h1": falcon_h1.describe,
    "granitemoehybrid": granitemoehybrid.describe,
    "kimi_linear": kimi_linear.describe,
    "lfm2": lfm2.describe,
    "llama": llama.describe,
    "mamba": mamba.describe,
    "mamba2": mamba2.describe,
    "nemotron_h": nemotron_h.describe,
    "olmo_hybrid": olmo_hybrid.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_5_moe_text": qwen3_5.describe_with_experts,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_moe": qwen3_moe.describe,
    "qwen3_next": qwen3_next.describe,
    "qwen4_moe_text": qwen4.describe_with_experts,
    "qwen4_text": qwen4.describe,
}
MULTIMODAL = ("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe")  # their `text_config` is among the above
# Fields that both libraries name alike. Those in the first group may change while the model is ours.
ADJUSTABLE_FIELDS = (
    "vocab_size",
    "max_position_embeddings",
    "use_cache",
    "initializer_range",
    "pad_token_id",
    "bos_token_id",
    "eos_token_id",
    "tie_word_embeddings",
    "output_router_logits",
)
_SAME_FIELDS = (*ADJUSTABLE_FIELDS, "hidden_size", "num_hidden_layers")


def check_model_type(kind: Any) -> None:
    known = sorted({*ARCHITECTURES, *MULTIMODAL})
    if kind not in known:
        raise ValueError(f"cannot convert a model of type {kind!r}; the known types are {', '.join(known)}")


def config_from_dict(settings: dict[str, Any]) -> PretrainedConfig:
    """Builds transformers' own config class. Code that `auto_map` names is never loaded."""
    kind = str(settings.get("model_type"))
    check_model_type(kind)
    if kind not in CONFIG_MAPPING:
        raise ValueError(f"this release of transformers has no {kind!r}: upgrade it to convert this model")
    return CONFIG_MAPPING[kind].from_dict({name: value for name, value in settings.items() if name != "auto_map"})


def translate(config: PretrainedConfig) -> tuple[Conversion, Any]:
    """Returns the conversion for a text model's `config`, and our config. Raises for an option that would be lost."""
    source = SourceOptions(config)
    conversion = ARCHITECTURES[config.model_type](source)
    same = {name: getattr(source, name) for name in _SAME_FIELDS if hasattr(source, name)}
    source.refuse_the_rest()
    config_class: Any = conversion.target.config_class
    return conversion, config_class(**same, **conversion.fields)
