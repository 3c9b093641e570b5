"""Builds a hybrid from a teacher, and puts the teacher's layers back."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fla.interop.convert.loader import assign_tensors
from fla.layers.attn import Attention
from fla.layers.base.linear import check_choice
from fla.layers.mamba_attn import ParallelMambaAttention
from fla.linearization.attention import describe_heads
from fla.linearization.mixers import REPLACEMENTS
from fla.linearization.start import compute_start, copy_projections
from fla.linearization.teacher import (
    as_teacher,
    attention_part,
    check_rows,
    mixer_of,
    replaced_layers,
    set_mixer,
    softmax_layers,
    trace_mixers,
    whole_mixer,
)
from fla.linearization.text import written_rows
from fla.models.base.causal_lm import CausalLM
from fla.models.base.field_values import as_entries

__all__ = ["linearize", "restore_layers"]

STARTS = ("computed", "copy")
_SAMPLE_ROWS, _SAMPLE_LENGTH = 4, 256

Keep = float | Sequence[int]


def linearize(
    teacher: Any,
    mixer: str = "gated_deltanet",
    keep: Keep = 0.25,
    *,
    start: str = "computed",
    sample: Tensor | None = None,
) -> CausalLM:
    """Returns a copy of `teacher` in which linear attention replaces softmax attention, ready to be distilled.

    The result is not trained yet: `fla.linearization` has the stages, and `fla linearize` runs them all.

    Args:
        teacher: A model of ours, which is put in eval mode, or anything that `fla.from_transformers` takes.
        mixer: "gated_deltanet", "kda", "gla" or "mamba2".
        keep: The layers that stay softmax, or their share of the softmax layers, which is spaced evenly.
        start: "copy" copies the projections. "computed" also fits the decays, beta, the output gate and the scales to
            the teacher's attention on `sample`.
        sample: Token ids [N, T], of which up to 4 rows of 256 are read. By default the teacher writes them.

    Returns:
        A model with the teacher's class, dtype and device. It shares no weights with the teacher.
    """
    replacement = REPLACEMENTS[check_choice("mixer", mixer, REPLACEMENTS)]
    check_choice("start", start, STARTS)
    teacher = as_teacher(teacher)
    layers = sorted({*softmax_layers(teacher)} - {*kept_layers(teacher, keep)})
    if sample is None:
        sample = written_rows(teacher, None, _SAMPLE_ROWS * _SAMPLE_LENGTH, _SAMPLE_LENGTH)
    check_rows("sample", sample, teacher)
    traces = trace_mixers(teacher, layers, sample[:_SAMPLE_ROWS, :_SAMPLE_LENGTH].contiguous().to(teacher.device))
    options, mixers = {}, {}
    for layer in layers:
        heads = describe_heads(mixer_of(teacher, layer), traces.pop(layer).x)
        (count, key_dim, hidden_size), value_dim = heads.q.shape, heads.v.shape[1]
        options[layer] = replacement.options(count, key_dim, value_dim, hidden_size)
        if isinstance(whole_mixer(teacher, layer), ParallelMambaAttention):
            options[layer] = _mixer_entry(teacher, layer) | {"attention": options[layer]}
        config = _config_with(teacher, {layer: options[layer]})
        new = attention_part(config.build_from_spec(config.layer_spec(layer).mixer, layer))
        new.to(teacher.device, torch.float32)
        copy_projections(replacement.parts(new), heads)
        if start == "computed":
            compute_start(replacement, new, heads)
        mixers[layer] = new.to(teacher.dtype)
    return _rebuilt(teacher, _config_with(teacher, options), mixers)


def restore_layers(student: CausalLM, teacher: Any, layers: Sequence[int]) -> CausalLM:
    """Returns a copy of `student` in which `layers` have the softmax attention of `teacher` again."""
    teacher = as_teacher(teacher)
    if not isinstance(layers, Sequence):
        raise TypeError(f"`layers` must be a list of layers, got {layers!r}")
    restored = kept_layers(teacher, layers)
    linear = sorted({*replaced_layers(student, teacher)} - {*restored})
    options = {layer: _mixer_entry(student, layer) for layer in linear}
    # Teachers are often frozen, but the copies are to be trained.
    mixers = {layer: copy.deepcopy(mixer_of(teacher, layer)).to(student.dtype).requires_grad_() for layer in restored}
    return _rebuilt(student, _config_with(teacher, options), mixers)


def kept_layers(teacher: CausalLM, keep: Keep) -> list[int]:
    """Checks `keep`, and returns its layers. A share is rounded, and spaced evenly up to the last softmax layer."""
    layers = softmax_layers(teacher)
    if isinstance(keep, Sequence) and not isinstance(keep, str):
        kept = list(keep)
        if any(type(layer) is not int or layer not in layers or kept.count(layer) > 1 for layer in kept):
            raise ValueError(f"`keep` must name layers with softmax attention, once each, among {layers}, got {kept}")
    elif isinstance(keep, int | float) and 0 <= keep <= 1:
        count = math.floor(keep * len(layers) + 0.5)
        kept = [layers[(index + 1) * len(layers) // count - 1] for index in range(count)]
    else:
        raise ValueError(f"`keep` must be a share from 0 to 1, or a list of layers, got {keep!r}")
    if len(kept) == len(layers):
        raise ValueError(f"`keep={keep}` keeps all {len(layers)} softmax layers, which leaves none to replace")
    return sorted(kept)


def _mixer_entry(model: CausalLM, layer: int) -> dict[str, Any]:
    """Returns the `mixer` that `layer_overrides` gives a layer."""
    spec = model.config.layer_spec(layer).mixer
    return {"type": spec.module.__name__, **spec.options}


def _config_with(teacher: CausalLM, mixers: dict[int, dict[str, Any]]) -> Any:
    """Returns a copy of the teacher's config in which these layers have these mixers, by `layer_overrides`."""
    config = copy.deepcopy(teacher.config)
    others = [layer for layer in range(config.num_hidden_layers) if layer not in mixers]
    overrides = []
    for entry in as_entries(config.layer_overrides):
        overrides += _narrowed({key: value for key, value in entry.items() if key in ("layers", "mixer")}, others)
        overrides.append({key: value for key, value in entry.items() if key != "mixer"})
    for options in {str(options): options for options in mixers.values()}.values():
        overrides.append({"layers": [layer for layer in mixers if mixers[layer] == options], "mixer": options})
    config.layer_overrides = [entry for entry in overrides if entry.keys() - {"layers"}]
    config.attn = _narrowed(config.attn, others) or None
    with_attention = [layer for layer in others if type(whole_mixer(teacher, layer)) is Attention]
    config.attn_options = _narrowed(config.attn_options, with_attention) or None
    config.source_config = config.kept_tensors = None  # transformers has no class that it could go back to
    return config


def _narrowed(entries: Any, layers: list[int]) -> list[dict[str, Any]]:
    """Returns the entries of a config's field for `layers` alone. An entry that names no layers is for all."""
    narrowed = [
        entry | {"layers": [layer for layer in layers if entry.get("layers") is None or layer in entry["layers"]]}
        for entry in as_entries(entries)
    ]
    return [entry for entry in narrowed if entry["layers"]]


def _rebuilt(model: CausalLM, config: Any, mixers: dict[int, Any]) -> CausalLM:
    """Returns a model of `config` with these mixers, and copies of `model`'s other weights."""
    with torch.device("meta"):
        result = type(model)(config)
    for layer, mixer in mixers.items():
        set_mixer(result, layer, mixer)
    source, wanted = model.state_dict(), result.state_dict()
    assign_tensors(result, {key: source[key].clone() if x.is_meta else x for key, x in wanted.items()})
    result.generation_config = copy.deepcopy(model.generation_config)
    return result.eval()
