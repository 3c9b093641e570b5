"""The base of every model's config."""

import copy
import inspect
import math
from collections.abc import Callable, Collection
from typing import Any, ClassVar, TypeVar, get_args, get_origin

from transformers import PretrainedConfig

from fla.layers.attn import Attention
from fla.modules.moe import MoE

Built = TypeVar("Built")
_ATTENTION_DEFAULTS = {"num_kv_heads": None, "qkv_bias": False, "window_size": None, "rope_theta": 10000.0}
_MODEL_WIDE = ("hidden_size", "layer_idx", "initializer_range", "max_position_embeddings")


class DecoderConfig(PretrainedConfig):
    """A subclass declares its fields as annotated defaults. Unknown keys are kept as attributes."""

    keys_to_ignore_at_inference: ClassVar[list[str]] = ["past_key_values", "cache", "router_logits", "aux_loss"]
    field_order: ClassVar[str] = ""  # the fields that may be passed by position, separated by spaces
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
    # Not keys of `attn`: there, older checkpoints may hold any key without effect.
    attn_options: dict | list | None = None  # arguments of `Attention`, for its `layers` or for all
    moe: dict | None = None  # arguments of `MoE`, with `layers` and `aux_loss_scale`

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
        if self.moe is not None and not hasattr(self, "output_router_logits"):
            self.output_router_logits = False
        self.check()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(self) == vars(other)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fields and dict in get_args(self._fields[name].annotation):
            value = _with_integers(name, value)
        if name == "attn":
            value = _checked_attention(value, self.num_hidden_layers)
        elif name in self._fields:
            value = _coerced(name, value, self._fields[name].annotation)
        if name == "attnres_block_size" and value not in (None, 1) and (value < 2 or value % 2):
            raise ValueError(f"`attnres_block_size` must be None, 1 or a positive even number, got {value}")
        super().__setattr__(name, value)

    def check(self) -> None:
        """Rules that span fields. They run at construction, and again when a model is built."""
        if self.fuse_cross_entropy and self.fuse_linear_cross_entropy:
            raise ValueError("`fuse_cross_entropy` and `fuse_linear_cross_entropy` cannot both be set")
        for name in ("vocab_size", "hidden_size", "num_hidden_layers"):
            _require(_is_count(getattr(self, name)), name, "a positive integer", getattr(self, name))
        _checked_attention(self.attn, self.num_hidden_layers)
        for entry in _entries(self.attn_options):
            _checked_arguments("attn_options", entry, Attention, self.num_hidden_layers)
        if self.moe is not None:
            scale = _checked_arguments("moe", self.moe, MoE, self.num_hidden_layers, aux_loss_scale=0.0)[
                "aux_loss_scale"
            ]
            _require(0 <= scale < math.inf, "moe['aux_loss_scale']", "finite and not negative", scale)
        for name in self.lacks:
            _require(not getattr(self, name), name, f"left out for {self.model_type}", getattr(self, name))

    def build(
        self,
        layer: Callable[..., Built],
        layer_idx: int,
        only: Collection[str] | None = None,
        omit: Collection[str] = (),
        offered: dict[str, Any] | None = None,
        **changes: Any,
    ) -> Built:
        """`layer`, given the fields and `offered` values that it names (`attn_mode` as `mode`), and all `changes`."""
        fields = {name: getattr(self, name) for name in self._fields if only is None or name in only}
        fields = {"mode" if name == "attn_mode" else name: value for name, value in fields.items()}
        fields |= offered or {}
        taken = {name: fields[name] for name in inspect.signature(layer).parameters if name in fields}
        if layer is Attention:
            for entry in _entries(self.attn_options):
                changes |= self._arguments_at(layer_idx, "attn_options", entry, Attention) or {}
        return layer(**{name: x for name, x in taken.items() if name not in omit} | changes, layer_idx=layer_idx)

    def attention_at(self, layer_idx: int) -> dict[str, Any] | None:
        """The entry of `attn` that makes this layer softmax attention, if any."""
        return next((entry for entry in _entries(self.attn) if layer_idx in entry["layers"]), None)

    def build_experts(self, layer_idx: int) -> MoE | None:
        """What `moe` puts in place of this layer's MLP, if anything."""
        given = self.moe and self._arguments_at(layer_idx, "moe", self.moe, MoE, aux_loss_scale=0.0)
        return MoE(self.hidden_size, **given, initializer_range=self.initializer_range) if given else None

    def check_attention_layers(self, found: set[int]) -> None:
        """`attn_options` must not name other layers than those `found` to be `Attention`."""
        for entry in _entries(self.attn_options):
            fits = bool(found) and found >= set(entry.get("layers") or ())
            _require(fits, "attn_options", f"for the layers that have `Attention`, {sorted(found)}", entry)

    def _arguments_at(self, layer_idx: int, name: str, entry: dict, layer: type, **own: float) -> dict[str, Any] | None:
        given = _checked_arguments(name, entry, layer, self.num_hidden_layers, **own)
        return (
            {key: x for key, x in given.items() if key not in ("layers", *own)}
            if layer_idx in given["layers"]
            else None
        )


def _entries(field: Any) -> list[dict[str, Any]]:
    return field if isinstance(field, list) else [] if field is None else [field]


def _checked_arguments(name: str, entry: Any, layer: type, depth: int, **own: float) -> dict[str, Any]:
    """`entry` holds arguments of `layer`, the `layers` that get them, and maybe numbers whose defaults are `own`."""
    _require(isinstance(entry, dict), name, "a dict", entry)
    parameters = {key: p for key, p in inspect.signature(layer).parameters.items() if key not in _MODEL_WIDE}
    kinds = {key: p.annotation for key, p in parameters.items()} | dict.fromkeys(own, float)
    for key in entry.keys() - {"layers", *kinds}:
        raise ValueError(f"`{name}` has the unknown key {key!r}; the known ones are layers, {', '.join(kinds)}")
    for key in (key for key, p in parameters.items() if p.default is p.empty and key not in entry):
        raise ValueError(f"`{name}` needs the key {key!r}")
    layers = list(range(depth)) if entry.get("layers") is None else entry["layers"]
    fits = isinstance(layers, list | tuple) and all(type(index) is int and 0 <= index < depth for index in layers)
    _require(fits, f"{name}['layers']", f"a list of indices below {depth}", layers)
    given = {key: _coerced(f"{name}[{key!r}]", x, kinds[key]) for key, x in entry.items() if key != "layers"}
    return own | given | {"layers": layers}


def _collect_fields(cls: type[DecoderConfig]) -> dict[str, inspect.Parameter]:
    annotations: dict[str, Any] = {}
    for base in reversed(cls.__mro__):
        if issubclass(base, DecoderConfig):
            annotations.update(inspect.get_annotations(base))
    names = [name for name, kind in annotations.items() if get_origin(kind) is not ClassVar and name != "model_type"]
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return {
        name: inspect.Parameter(name, kind, default=getattr(cls, name), annotation=annotations[name])
        for name in (*cls.field_order.split(), *names)
    }


def _coerced(name: str, value: Any, annotation: Any) -> Any:
    """`value`, with 4.0 read as 4 where an integer is wanted."""
    kinds = get_args(annotation) or (annotation,)
    if float in kinds and hasattr(value, "__float__"):
        _require(math.isfinite(value), name, "finite", value)
    if not set(kinds) <= {int, float, bool, str, type(None)} or type(value) in kinds:
        return value
    if value is None and bool in kinds:
        return False
    if not isinstance(value, str | bool) and hasattr(value, "__float__"):
        if float in kinds:
            return value if type(value) is int else float(value)
        if float(value).is_integer() and (int in kinds or (bool in kinds and value in (0, 1))):
            return int(value) if int in kinds else bool(value)
    raise ValueError(f"`{name}` must be {getattr(annotation, '__name__', annotation)}, got {value!r}")


def _with_integers(name: Any, value: Any) -> Any:
    """Nested options, with 4.0 read as 4. Rotary settings stay floats, as transformers wants them."""
    if str(name).startswith("rope"):
        return value
    if type(value) is dict:
        return {key: _with_integers(key, entry) for key, entry in value.items()}
    if type(value) is list:
        return [_with_integers(name, entry) for entry in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _require(holds: bool, name: str, wanted: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"`{name}` must be {wanted}, got {value!r}")


def _checked_attention(attn: Any, depth: int) -> dict | list | None:
    """A copy of `attn` with its defaults filled in."""
    if attn is None:
        return None
    _require(isinstance(attn, dict | list), "attn", "None, a dict or a list of dicts", attn)
    entries, taken = [], set()
    for given in [attn] if isinstance(attn, dict) else attn:
        _require(isinstance(given, dict), "attn", "None, a dict or a list of dicts", attn)
        entry: dict[str, Any] = {**_ATTENTION_DEFAULTS, **copy.deepcopy(given)}
        layers, heads, theta = entry.get("layers"), entry.get("num_heads"), entry["rope_theta"]
        _require(isinstance(layers, list | tuple), "attn['layers']", "a list of layer indices", layers)
        for index in entry["layers"]:
            fresh = type(index) is int and 0 <= index < depth and index not in taken
            _require(fresh, "attn['layers']", f"indices below {depth}, each named once", layers)
            taken.add(index)
        entry["layers"] = list(entry["layers"])
        entry["num_kv_heads"] = heads if entry["num_kv_heads"] is None else entry["num_kv_heads"]
        for key in ("num_heads", "num_kv_heads", *(["window_size"] if entry["window_size"] is not None else [])):
            _require(_is_count(entry.get(key)), f"attn['{key}']", "a positive integer", entry.get(key))
        _require(type(entry["qkv_bias"]) is bool, "attn['qkv_bias']", "a bool", entry["qkv_bias"])
        _require(
            type(theta) in (int, float) and 0 < theta < math.inf, "attn['rope_theta']", "finite and positive", theta
        )
        entries.append(entry)
    return entries[0] if isinstance(attn, dict) else entries
