"""The base of every model's config."""

import copy
import inspect
import warnings
from collections.abc import Callable, Collection
from typing import Any, ClassVar, TypeVar, get_args, get_origin

from torch import nn
from transformers import PretrainedConfig

from fla._compat.parameter_order import CONFIG_FIELDS, listed_order
from fla.layers.attn import Attention
from fla.layers.rwkv7 import RWKV7Attention
from fla.models.base.field_values import as_entries, coerced, is_count, require, with_integers
from fla.models.base.foreign_fields import warn_of_ambiguous_fields
from fla.models.base.layer_spec import (
    MODEL_WIDE,
    LayerSpec,
    ModuleSpec,
    attention_options,
    check_entries,
    completed_attn,
    describe_layer,
    warn_of_unknown_attn_keys,
)
from fla.modules.moe import MoE

Built = TypeVar("Built")
# As positional parameters, these would shift the fields of subclasses.
_KEYWORD_ONLY = (
    "layer_overrides",
    "multipliers",
    "residual_streams",
    "source_config",
    "kept_tensors",
    "zero_centered_norm",
    "output_gate_bias",
    "output_norm_eps",
)
NO_SINGLE_ROUTER = (
    "`num_experts_per_tok` needs a model with one kind of router. In TRL, pass `router_aux_loss_coef=0` to train "
    "without the balancing loss"
)
_MULTIPLIERS = ("embedding", "residual", "logits")
_MODULE_DEFAULTS = (*MODEL_WIDE, "norm_eps", "fuse_swiglu")  # the fields that a `ModuleSpec` inherits


class derived:  # lower case, as `property` is
    """A computed attribute that is not saved. Unlike a property, it gives way to a config key of the same name."""

    def __init__(self, compute: Callable[[Any], Any]) -> None:
        self.compute = compute

    def __get__(self, config: Any, owner: type) -> Any:
        return self if config is None else self.compute(config)


class DecoderConfig(PretrainedConfig):
    """The base of every config. A subclass declares its fields as annotated defaults. Unknown keys are kept.

    Args:
        vocab_size: The number of token ids.
        hidden_size: D, the width of the residual stream.
        num_hidden_layers: The number of blocks.
        max_position_embeddings: The context length that the model is meant for.
        hidden_act: The MLP's activation.
        norm_eps: The epsilon of the blocks' norms.
        initializer_range: The standard deviation of new weights.
        use_cache: Whether a call outside training returns a cache by default.
        pad_token_id, bos_token_id, eos_token_id: The special tokens, for `generate`.
        tie_word_embeddings: Whether the head shares the embeddings' weight.
        attn_mode: In the types that have it, the mixer's `mode`. It changes no result.
        elementwise_affine: In the types that have it, whether the mixer's output norm has a weight. The softmax types
            ignore it.
        hidden_ratio: Sets the MLP's width if `intermediate_size` is None.
        attn: Gives some layers softmax attention: a dict, or a list of dicts, with `layers` and `num_heads`.
        attnres_block_size: Replaces the residual sum with attention over groups of this many sublayers.
        fuse_norm, fuse_swiglu, fuse_cross_entropy: Whether to use the fused kernels, which store less.
        fuse_linear_cross_entropy: Computes the loss without forming all logits.
        use_l2warp: Adds a gradient that pulls each token's largest logit towards zero.
        attn_options: Further arguments of `Attention`, for the entry's `layers` or for all.
        moe: Arguments of `MoE`, which replaces the MLP of the entry's `layers` or of all; and `aux_loss_scale`.
        layer_overrides: Entries that give their `layers` another `mixer` or `mlp`: a dict with the class's name as
            `type` and its arguments, or None to leave that sublayer out. `post_norm` moves their norms to the outputs.
            `ngrams`, a dict with the arguments of `NgramEmbedding`, adds that to their residual streams.
        multipliers: Constant factors on the `embedding`, on each sublayer's output (`residual`) and on the `logits`.
        residual_streams: A dict with `count` and `rank`. The residual is that many streams, and gates replace norms.
        source_config: Set by `fla.from_transformers`: transformers' config, which `fla.to_transformers` restores.
        kept_tensors: Set by `fla.from_transformers`: the shapes of tensors that are saved but not used, by key.
    """

    keys_to_ignore_at_inference: ClassVar[list[str]] = ["past_key_values", "cache", "router_logits", "aux_loss"]
    lacks: ClassVar[tuple[str, ...]] = ()  # fields of this base that the model has no use for, and refuses
    _fields: ClassVar[dict[str, inspect.Parameter]] = {}

    vocab_size: int = 32000
    hidden_size: int = 2048
    num_hidden_layers: int = 24
    max_position_embeddings: int | None = 2048
    hidden_ratio: float | None = 4
    intermediate_size: int | None = None
    hidden_act: str = "swish"
    norm_eps: float = 1e-6
    attn: dict | list | None = None
    attnres_block_size: int | None = None
    initializer_range: float = 0.02
    use_cache: bool = True
    pad_token_id: int | None = None
    bos_token_id: int | None = 1
    eos_token_id: int | list | None = 2
    tie_word_embeddings: bool = False
    fuse_norm: bool = True
    fuse_swiglu: bool = True
    fuse_cross_entropy: bool = True
    fuse_linear_cross_entropy: bool = False
    use_l2warp: bool = False
    # Not keys of `attn`: there, older checkpoints may hold any key, which only warns.
    attn_options: dict | list | None = None
    moe: dict | None = None
    layer_overrides: dict | list | None = None
    multipliers: dict | None = None
    residual_streams: dict | None = None
    source_config: Any = None
    kept_tensors: dict | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        cls._fields = _collect_fields(cls)
        # Newer transformers make each config a dataclass, and generate whichever of these its own body lacks.
        if "__init__" not in vars(cls):

            def construct(self: DecoderConfig, *args: Any, **kwargs: Any) -> None:
                super(cls, self).__init__(*args, **kwargs)

            own, rest = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.VAR_KEYWORD
            parameters = [inspect.Parameter("self", own), *cls._fields.values(), inspect.Parameter("kwargs", rest)]
            construct.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
            cls.__init__ = construct  # type: ignore[method-assign]
        cls.__eq__ = vars(cls).get("__eq__", DecoderConfig.__eq__)  # type: ignore[method-assign]
        super().__init_subclass__(**kwargs)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        fields = self._fields or _collect_fields(type(self))
        given = inspect.Signature(list(fields.values())).bind(
            *args, **{k: kwargs.pop(k) for k in fields if k in kwargs}
        )
        given.apply_defaults()
        super().__init__(**kwargs)
        for name in sorted(fields, key=lambda name: name == "attn"):  # `attn` is checked against the depth
            setattr(self, name, copy.deepcopy(given.arguments[name]))
        if self.moe is not None and "output_router_logits" not in vars(self):
            self.output_router_logits = False
        self.auto_map = getattr(self, "auto_map", None) or {}  # TRL reads it for every class that transformers lacks
        self.check()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(self) == vars(other)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fields and dict in get_args(self._fields[name].annotation):
            value = with_integers(name, value)
        if name == "attn":
            value = completed_attn(value, self.num_hidden_layers)
        elif name in self._fields:
            value = coerced(name, value, self._fields[name].annotation)
        if name == "attnres_block_size" and value not in (None, 1) and (value < 2 or value % 2):
            raise ValueError(f"`attnres_block_size` must be None, 1 or a positive even number, got {value}")
        super().__setattr__(name, value)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        warn_of_ambiguous_fields(cls, config_dict | kwargs)
        return super().from_dict(config_dict, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        saved = {key: value for key, value in super().to_dict().items() if key != "auto_map" or value}
        if saved.get("architectures"):  # `fla._compat.hf_auto` may have qualified them
            saved["architectures"] = [name.removeprefix("fla.models.") for name in saved["architectures"]]
        return saved

    @derived
    def router_aux_loss_coef(self) -> float:
        """The factor of the balancing loss, by the name under which TRL reads it."""
        return (self.moe or {}).get("aux_loss_scale", 0.0)

    @derived
    def num_experts_per_tok(self) -> int:
        """The choices of each router. TRL reads this to compute the balancing loss from the routers' logits."""
        mixers = [spec.mixer.module for spec in self.layer_specs() if spec.mixer]
        if self.moe is None or any("router_logits" in getattr(mixer, "extra_outputs", ()) for mixer in mixers):
            raise AttributeError(NO_SINGLE_ROUTER)
        if self.moe.get("scoring") == "sigmoid":
            warnings.warn(
                "a balancing loss that a trainer computes takes the softmax of the routers' logits, "
                "where this model's own normalises their sigmoids",
                stacklevel=1,
            )
        return self.moe["top_k"]

    @classmethod
    def field_names(cls) -> list[str]:
        """Returns the names of the declared fields, in the constructor's order."""
        return list(cls._fields)

    def check(self) -> None:
        """Applies the rules that span fields. They run at construction, and again when a model is built."""
        if self.fuse_cross_entropy and self.fuse_linear_cross_entropy:
            raise ValueError("`fuse_cross_entropy` and `fuse_linear_cross_entropy` cannot both be set")
        for name in ("vocab_size", "hidden_size", "num_hidden_layers"):
            require(is_count(getattr(self, name)), name, "a positive integer", getattr(self, name))
        for name in self.lacks:
            require(not getattr(self, name), name, f"left out for {self.model_type}", getattr(self, name))
        warn_of_unknown_attn_keys(completed_attn(self.attn, self.num_hidden_layers))
        check_entries(self.num_hidden_layers, self.attn_options, self.moe, self.layer_overrides)
        unusual = [i for i, spec in enumerate(self.layer_specs()) if None in (spec.mixer, spec.mlp) or spec.post_norm]
        if unusual and self.attnres_block_size is not None:
            raise ValueError(f"`attnres_block_size` needs a mixer and an mlp behind norms, unlike layers {unusual}")
        if (streams := self.residual_streams) is not None:
            fits = isinstance(streams, dict) and streams.keys() == {"count", "rank"}
            fits = fits and all(is_count(size) for size in streams.values())
            require(fits, "residual_streams", "a dict with the positive integers `count` and `rank`", streams)
            if self.attnres_block_size is not None or any(spec.post_norm for spec in self.layer_specs()):
                raise ValueError("`residual_streams` cannot be combined with `attnres_block_size` or `post_norm`")
        elif any(spec.ngrams for spec in self.layer_specs()):
            raise ValueError("the `ngrams` of `layer_overrides` need `residual_streams`")
        factors = self.multipliers or {}
        fits = isinstance(factors, dict) and factors.keys() <= set(_MULTIPLIERS)
        require(fits, "multipliers", f"a dict with some of the keys {_MULTIPLIERS}", factors)
        for name in factors:
            self.multiplier(name)

    def multiplier(self, name: str) -> float:
        """Returns one of `multipliers`, by default 1."""
        return coerced(f"multipliers[{name!r}]", (self.multipliers or {}).get(name, 1), float)

    def layer_specs(self) -> list[LayerSpec]:
        """Returns each layer's mixer and feed-forward: the type's own, or those that the config's fields choose."""
        return [self.layer_spec(index) for index in range(self.num_hidden_layers)]

    def layer_spec(self, layer_idx: int) -> LayerSpec:
        """Returns one entry of `layer_specs`."""
        attn, depth = self.attention_at(layer_idx), self.num_hidden_layers
        return describe_layer(layer_idx, depth, attn, self.attn_options, self.moe, self.layer_overrides)

    def attention_at(self, layer_idx: int) -> dict[str, Any] | None:
        """Returns the entry of `attn` that makes this layer softmax attention, if any."""
        return next((entry for entry in as_entries(self.attn) if layer_idx in entry["layers"]), None)

    def build(
        self,
        layer: Callable[..., Built],
        layer_idx: int,
        only: Collection[str] | None = None,
        omit: Collection[str] = (),
        offered: dict[str, Any] | None = None,
        **changes: Any,
    ) -> Built:
        """Constructs a layer from the fields that its constructor names. `attn_mode` is passed as `mode`.

        Args:
            layer: The class. An `Attention` also gets this layer's `attn_options`.
            layer_idx: Passed if the constructor can take it.
            only: Limits the fields that are considered.
            omit: Parameters that keep the constructor's default.
            offered: Further values, each passed only if the constructor names it.
            **changes: Arguments that are always passed, and win over the fields.
        """
        available = {name: getattr(self, name) for name in self._fields if only is None or name in only}
        available = {"mode" if name == "attn_mode" else name: value for name, value in available.items()}
        available |= offered or {}
        parameters = inspect.signature(layer).parameters
        arguments = {name: available[name] for name in parameters if name in available and name not in omit} | changes
        if layer is Attention:
            arguments |= attention_options(layer_idx, self.num_hidden_layers, self.attn_options)
        if "layer_idx" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            arguments["layer_idx"] = layer_idx
        return layer(**arguments)

    def build_from_spec(self, spec: ModuleSpec, layer_idx: int) -> nn.Module:
        """Constructs the module that `spec` names. The fields of the type's own mixer do not apply to it."""
        assert spec.module is not None
        options = dict(spec.options)
        if spec.module is RWKV7Attention:
            options.setdefault("first_layer_idx", self.first_rwkv7_layer())
        return self.build(spec.module, layer_idx, only=_MODULE_DEFAULTS, **options)

    def first_rwkv7_layer(self) -> int:
        """Returns the layer whose values all later RWKV-7 mixers blend with their own."""
        return self.layers_with_mixer(RWKV7Attention)[0]

    def layers_with_mixer(self, *modules: type[nn.Module] | None) -> list[int]:
        """Returns the layers whose mixer is among `modules`, in which None stands for the type's own."""
        return [index for index, spec in enumerate(self.layer_specs()) if spec.mixer and spec.mixer.module in modules]

    def build_experts(self, layer_idx: int) -> nn.Module | None:
        """Constructs the mixture of experts that `moe` gives this layer, if any."""
        mlp = self.layer_spec(layer_idx).mlp
        return self.build_from_spec(mlp, layer_idx) if mlp is not None and mlp.module is MoE else None

    def check_attention_layers(self, found: set[int]) -> None:
        """Raises if `attn_options` names other layers than those `found` to be `Attention`."""
        for entry in as_entries(self.attn_options):
            fits = bool(found) and found >= set(entry.get("layers") or ())
            require(fits, "attn_options", f"for the layers that have `Attention`, {sorted(found)}", entry)


def _collect_fields(cls: type[DecoderConfig]) -> dict[str, inspect.Parameter]:
    annotations: dict[str, Any] = {}
    first = ""
    for base in reversed(cls.__mro__):
        if issubclass(base, DecoderConfig):
            annotations.update(inspect.get_annotations(base))
            first = listed_order(CONFIG_FIELDS, base) or first
    names = [name for name, kind in annotations.items() if get_origin(kind) is not ClassVar and name != "model_type"]
    kinds: dict[str, Any] = {
        name: inspect.Parameter.POSITIONAL_OR_KEYWORD for name in (*first.split(), *names) if name not in _KEYWORD_ONLY
    }
    kinds |= {name: inspect.Parameter.KEYWORD_ONLY for name in names if name in _KEYWORD_ONLY}
    return {
        name: inspect.Parameter(name, kind, default=getattr(cls, name), annotation=annotations[name])
        for name, kind in kinds.items()
    }
