"""The typed description of a layer, and its translation from `attn`, `attn_options`, `moe` and `layer_overrides`."""

import copy
import inspect
import math
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

import fla.layers
from fla._catalog import LAYERS
from fla.layers.attn import Attention
from fla.models.base.field_values import as_entries, coerced, is_count, require
from fla.modules.mlp import GatedMLP
from fla.modules.moe import MoE
from fla.modules.ngram_embedding import NgramEmbedding
from fla.modules.scaled_mlp import ScaledGatedMLP
from fla.modules.ungated_mlp import UngatedMLP

# Arguments that a module always gets from the model, so that no entry may set them.
MODEL_WIDE = (
    "hidden_size",
    "layer_idx",
    "num_hidden_layers",
    "initializer_range",
    "max_position_embeddings",
    "vocab_size",
)
ATTN_KEYS = ("num_heads", "num_kv_heads", "qkv_bias", "window_size", "rope_theta", "rotary_dim", "o_bias")
# The last two keys are not filled in: a saved cache records `attn`, and fits only a model whose `attn` is the same.
_ATTN_DEFAULTS = {"num_kv_heads": None, "qkv_bias": False, "window_size": None, "rope_theta": 10000.0}
_MLPS: dict[str, type[nn.Module]] = {"GatedMLP": GatedMLP, "ScaledGatedMLP": ScaledGatedMLP, "UngatedMLP": UngatedMLP}
_UNFIT = {
    "Mixer": "it is only a base class",
    "TensorParallelPlan": "it is no layer",
    "BasedLinearAttention": "it has no cache",
    "ReBasedLinearAttention": "it has no cache",
    "YOCOCrossAttention": "it reads the keys that only a `yoco` model builds",
    "YOCOSharedKVBuilder": "it mixes no tokens",
    "MoE": "experts are set by the field `moe`",
}
MIXER_NAMES = sorted(name for names in LAYERS.values() for name in names if name not in _UNFIT)


@dataclass(frozen=True)
class ModuleSpec:
    """A mixer or a feed-forward module.

    Attributes:
        module: Its class. None stands for the model type's own, which `Block.build_mixer` or `Block.build_mlp` makes.
        options: Its constructor's arguments, beside those that hold for the whole model.
    """

    module: type[nn.Module] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LayerSpec:
    """The two sublayers of a block, `mixer` and `mlp`. Either may be None, but not both.

    With `post_norm`, each norm is applied to its sublayer's output instead of its input, as in OLMo 2. `ngrams` are
    embeddings that are added to the residual streams before both.
    """

    mixer: ModuleSpec | None
    mlp: ModuleSpec | None
    post_norm: bool = False
    ngrams: ModuleSpec | None = None


def describe_layer(
    layer_idx: int, depth: int, attn: dict[str, Any] | None, attn_options: Any, moe: Any, layer_overrides: Any
) -> LayerSpec:
    """Checks a config's fields and translates them for one of `depth` layers. `attn` is that layer's entry."""
    sublayers: dict[str, ModuleSpec | None] = {}
    post_norm = False
    if attn is not None:
        sublayers["mixer"] = ModuleSpec(Attention, attention_arguments(attn))
    if moe is not None and layer_idx in _checked_layers("moe", moe, depth):
        sublayers["mlp"] = _experts(moe)
    for entry in as_entries(layer_overrides):
        if layer_idx in _checked_layers("layer_overrides", entry, depth):
            post_norm = entry.get("post_norm", post_norm)
            for role, spec in _overrides(entry).items():
                if role in sublayers:
                    other = "attn" if role == "mixer" else "moe"
                    raise ValueError(f"the {role} of layer {layer_idx} is set twice in `layer_overrides` and `{other}`")
                sublayers[role] = spec
    mixer, mlp = sublayers.get("mixer", ModuleSpec()), sublayers.get("mlp", ModuleSpec())
    if mixer is None and mlp is None:
        raise ValueError(f"`layer_overrides` leaves layer {layer_idx} with neither a mixer nor an mlp")
    if mixer is not None and mixer.module is Attention:
        mixer = ModuleSpec(Attention, {**mixer.options, **attention_options(layer_idx, depth, attn_options)})
    return LayerSpec(mixer, mlp, post_norm, sublayers.get("ngrams"))


def attention_arguments(entry: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `Attention` in a completed entry of `attn`."""
    return {key: entry[key] for key in ATTN_KEYS if key in entry}


def warn_of_unknown_attn_keys(attn: Any) -> None:
    """A later release of upstream FLA may have saved a key that changes the logits there."""
    options = inspect.signature(Attention).parameters.keys() - MODEL_WIDE
    for key in sorted({str(key) for entry in as_entries(attn) for key in entry} - {"layers", *ATTN_KEYS}):
        advice = "move it to `attn_options`" if key in options else f"the known ones are layers, {', '.join(ATTN_KEYS)}"
        warnings.warn(f"`attn` ignores the unknown key {key!r}: {advice}", stacklevel=1)


def attention_options(layer_idx: int, depth: int, attn_options: Any) -> dict[str, Any]:
    """Returns the arguments that `attn_options` gives this layer if it is an `Attention`. A later entry wins."""
    options: dict[str, Any] = {}
    for entry in as_entries(attn_options):
        if layer_idx in _checked_layers("attn_options", entry, depth):
            options |= _checked_options("attn_options", entry, Attention, ("layers",))
    return options


def check_entries(depth: int, attn_options: Any, moe: Any, layer_overrides: Any) -> None:
    """Checks every entry of these fields, even one whose `layers` are empty."""
    for entry in as_entries(attn_options):
        _checked_layers("attn_options", entry, depth)
        _checked_options("attn_options", entry, Attention, ("layers",))
    if moe is not None:
        _checked_layers("moe", moe, depth)
        _experts(moe)
    for entry in as_entries(layer_overrides):
        _checked_layers("layer_overrides", entry, depth)
        _overrides(entry)


def completed_attn(attn: Any, depth: int) -> dict | list | None:
    """Checks `attn`, and returns a copy with its defaults filled in."""
    if attn is None:
        return None
    require(isinstance(attn, dict | list), "attn", "None, a dict or a list of dicts", attn)
    entries, taken = [], set()
    for given in as_entries(attn):
        require(isinstance(given, dict), "attn", "None, a dict or a list of dicts", attn)
        entry: dict[str, Any] = {**_ATTN_DEFAULTS, **copy.deepcopy(given)}
        layers, heads, theta = entry.get("layers"), entry.get("num_heads"), entry["rope_theta"]
        require(isinstance(layers, list | tuple), "attn['layers']", "a list of layer indices", layers)
        for index in entry["layers"]:
            fresh = type(index) is int and 0 <= index < depth and index not in taken
            require(fresh, "attn['layers']", f"indices below {depth}, each named once", layers)
            taken.add(index)
        entry["layers"] = list(entry["layers"])
        entry["num_kv_heads"] = heads if entry["num_kv_heads"] is None else entry["num_kv_heads"]
        optional_counts = [key for key in ("window_size", "rotary_dim") if entry.get(key) is not None]
        for key in ("num_heads", "num_kv_heads", *optional_counts):
            require(is_count(entry.get(key)), f"attn['{key}']", "a positive integer", entry.get(key))
        for key in ("qkv_bias", "o_bias"):
            require(type(entry.get(key, False)) is bool, f"attn['{key}']", "a bool", entry.get(key))
        is_positive = type(theta) in (int, float) and 0 < theta < math.inf
        require(is_positive, "attn['rope_theta']", "finite and positive", theta)
        entries.append(entry)
    return entries[0] if isinstance(attn, dict) else entries


def _experts(moe: dict[str, Any]) -> ModuleSpec:
    scale = coerced("moe['aux_loss_scale']", moe.get("aux_loss_scale", 0.0), float)
    require(scale >= 0, "moe['aux_loss_scale']", "finite and not negative", scale)
    return ModuleSpec(MoE, _checked_options("moe", moe, MoE, ("layers", "aux_loss_scale")))


def _overrides(entry: dict[str, Any]) -> dict[str, ModuleSpec | None]:
    """Returns the sublayers that one entry of `layer_overrides` sets, by role."""
    _refuse_unknown_keys("layer_overrides", entry, ("layers", "mixer", "mlp", "post_norm", "ngrams"))
    post_norm = entry.get("post_norm", False)
    require(type(post_norm) is bool, "layer_overrides['post_norm']", "a bool", post_norm)
    specs: dict[str, ModuleSpec | None] = {
        role: _named_module(role, entry[role]) for role in ("mixer", "mlp") if role in entry
    }
    if (ngrams := entry.get("ngrams")) is not None:
        name = "layer_overrides['ngrams']"
        require(isinstance(ngrams, dict), name, "a dict", ngrams)
        specs["ngrams"] = ModuleSpec(NgramEmbedding, _checked_options(name, ngrams, NgramEmbedding, ()))
    return specs


def _named_module(role: str, given: Any) -> ModuleSpec | None:
    if given is None:
        return None
    name, known = f"layer_overrides[{role!r}]", MIXER_NAMES if role == "mixer" else list(_MLPS)
    require(isinstance(given, dict) and isinstance(given.get("type"), str), name, "None or a dict with a `type`", given)
    kind = given["type"]
    if kind in _UNFIT:
        raise ValueError(f"`{name}` cannot be {kind!r}: {_UNFIT[kind]}")
    if kind not in known:
        raise ValueError(f"`{name}` has the unknown type {kind!r}; the known ones are {', '.join(known)}")
    module = getattr(fla.layers, kind) if role == "mixer" else _MLPS[kind]
    return ModuleSpec(module, _checked_options(name, given, module, ("type",)))


def _checked_layers(name: str, entry: Any, depth: int) -> Collection[int]:
    require(isinstance(entry, dict), name, "a dict", entry)
    layers = entry.get("layers")
    if layers is None:
        return range(depth)
    fits = isinstance(layers, list | tuple) and all(type(index) is int and 0 <= index < depth for index in layers)
    require(fits, f"{name}['layers']", f"a list of indices below {depth}", layers)
    return layers


def _checked_options(name: str, entry: dict[str, Any], module: type, other_keys: tuple[str, ...]) -> dict[str, Any]:
    """Returns the arguments for `module` in `entry`, which may also hold `other_keys`."""
    parameters = {
        key: parameter
        for key, parameter in inspect.signature(module).parameters.items()
        if key not in (*MODEL_WIDE, "d_model", "streams") and parameter.kind is not parameter.VAR_KEYWORD
    }
    _refuse_unknown_keys(name, entry, (*other_keys, *parameters))
    missing = [key for key, p in parameters.items() if p.default is p.empty and key not in entry]
    if missing:
        raise ValueError(f"`{name}` needs the key {missing[0]!r}")
    return {key: coerced(f"{name}[{key!r}]", entry[key], p.annotation) for key, p in parameters.items() if key in entry}


def _refuse_unknown_keys(name: str, entry: dict[str, Any], known: tuple[str, ...]) -> None:
    unknown = [key for key in entry if key not in known]
    if unknown:
        raise ValueError(f"`{name}` has the unknown key {unknown[0]!r}; the known ones are {', '.join(known)}")
