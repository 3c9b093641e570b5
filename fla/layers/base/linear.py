"""What the linear-attention layers share: their sizes, the way into the recurrence and the way out of it."""

import warnings
from collections.abc import Callable, Collection
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.mixer import Mixer, whole_size
from fla.modules import init
from fla.modules.activations import ACT2FN
from fla.modules.convolution import ShortConvolution
from fla.modules.fused_blocks import gated_norm_linear, linears
from fla.modules.norm import FusedRMSNormGated, RMSNorm
from fla.ops.gated_delta_rule import fused_gdn_gate
from fla.state.protocol import MixerState
from fla.utils.checks import warn_unknown

Silu = Literal["always", "with_conv", "never"]
# The delta rules take q, k, g and beta as they are projected, and finish them in their kernels.
RAW_INPUTS = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}


class LinearMixer(Mixer):
    """A constructor passes its `locals()`, which become attributes, and then adds the parts that it needs.

    `mode` names an algorithm, not a result: the kernel is chosen by the number of tokens.
    """

    no_weight_decay: ClassVar[tuple[str, ...]] = ("A_log", "dt_bias")
    activations: ClassVar[dict[str, Callable[..., Tensor]]] = {n: f for n, f in ACT2FN.items() if n != "bias_gelu"}

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__(arguments.get("layer_idx"))
        settings = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        warn_unknown(type(self).__name__, settings.pop("kwargs", ()))
        vars(self).update({"mode": "chunk", "use_short_conv": False, "elementwise_affine": True} | settings)
        self.check_choice("mode", ("chunk", "fused_chunk", "fused_recurrent", "parallel"))
        self.check_sizes("hidden_size", *(name for name in settings if name.endswith("_rank_dim") and settings[name]))
        if self.use_short_conv:
            self.check_sizes("conv_size")
        if not settings.get("gate_logit_normalizer", 1) > 0:
            raise ValueError(f"`gate_logit_normalizer` must be positive, got {self.gate_logit_normalizer}")
        self.inputs: dict[str, tuple[tuple[int, ...], Silu]] = {}

    def check_choice(self, name: str, choices: Collection[str | None]) -> None:
        if getattr(self, name) not in choices:
            raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, got {getattr(self, name)!r}")

    def check_sizes(self, *names: str) -> None:
        for name in names:
            setattr(self, name, whole_size(f"`{name}`", getattr(self, name)))

    def size_by_ratio(self) -> None:
        """The heads share `hidden_size` times `expand_k` and `expand_v`. Keys and values may have fewer heads."""
        shared = self._count_heads("num_kv_heads")
        whole_size("`num_heads` / `num_kv_heads`", self.num_heads / shared)
        width = self.hidden_size / self.num_heads
        key_size = whole_size("`hidden_size` * `expand_k` / `num_heads`", width * self.expand_k)
        value_size = whole_size("`hidden_size` * `expand_v` / `num_heads`", width * self.expand_v)
        self.set_sizes(key_size, value_size, self.num_heads)
        self.shapes |= {"k": (shared, key_size), "v": (shared, value_size)}

    def size_by_head(self) -> None:
        """Each head has `head_dim` times `expand_k` and `expand_v`. Values may have more heads."""
        heads = self._count_heads("num_v_heads")
        whole_size("`num_v_heads` / `num_heads`", heads / self.num_heads)
        self.check_sizes("head_dim")
        key_size = whole_size("`head_dim` * `expand_k`", self.head_dim * getattr(self, "expand_k", 1))
        self.set_sizes(key_size, whole_size("`head_dim` * `expand_v`", self.head_dim * self.expand_v), heads)

    def size_by_expansion(self, heads: int | None) -> None:
        """K is `expand_ratio`. Whichever of it and `heads` is None fills `hidden_size`, which the values share."""
        if heads is None and self.expand_ratio is None:
            raise ValueError("`num_heads` and `expand_ratio` cannot both be None")
        if heads is None:
            heads = self.hidden_size // whole_size("`expand_ratio`", self.expand_ratio)
        self.num_heads = whole_size("`num_heads`, or `hidden_size` // `expand_ratio`,", heads)
        key_size = whole_size("`expand_ratio`", self.expand_ratio or self.hidden_size // heads)
        self.set_sizes(key_size, whole_size("`hidden_size` / `num_heads`", self.hidden_size / heads), self.num_heads)

    def set_sizes(self, key_size: int, value_size: int, value_heads: int) -> None:
        self.head_k_dim, self.head_v_dim = key_size, value_size
        self.key_dim, self.value_dim = self.num_heads * key_size, value_heads * value_size
        self.shapes: dict[str, tuple[int, ...]] = dict.fromkeys("qk", (self.num_heads, key_size))
        self.shapes["v"] = (value_heads, value_size)

    def _count_heads(self, name: str) -> int:
        if getattr(self, name, None) is None:
            setattr(self, name, self.num_heads)
        self.check_sizes("num_heads", name)
        return getattr(self, name)

    def linear(self, width: int, bias: bool = False) -> nn.Linear:
        return nn.Linear(self.hidden_size, width, bias)

    def low_rank(self, rank: int, width: int, bias: bool = False) -> nn.Sequential:
        return nn.Sequential(self.linear(rank), nn.Linear(rank, width, bias))

    def add_parameter(self, name: str, start: Callable[[Tensor], Any] | float, *shape: int) -> None:
        self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        init.starts_as(self, **{name: start if callable(start) else partial(init.fill, values=start)})

    def add_decay(self, heads: int, channels: int = 1, lowest_rate: float = 0, suffix: str = "") -> None:
        """The parameters of Mamba's log decay, -exp(A_log) softplus(x + dt_bias)."""
        self.add_parameter(f"A_log{suffix}", partial(init.decay_rate, low=lowest_rate), heads)
        self.add_parameter(f"dt_bias{suffix}", init.step_bias, heads * channels)

    def reset_parameters(self) -> None:
        init.apply_initialisers(self)

    def add_inputs(self, silu: Silu, names: str = "qkv") -> None:
        """A projection to each of these `shapes`. `project` follows it with its convolution, if any, and with SiLU."""
        for name in names:
            self.inputs[name] = (self.shapes[name], silu)
            self.add_module(f"{name}_proj", self.linear(prod(self.shapes[name])))

    def add_convolutions(self) -> None:
        for name, (shape, silu) in self.inputs.items() if self.use_short_conv else ():
            activation = None if silu == "never" else "silu"
            self.add_module(f"{name}_conv1d", ShortConvolution(prod(shape), self.conv_size, self.conv_bias, activation))

    def project(self, x: Tensor, state: MixerState) -> list[Tensor]:
        """The inputs in the order in which they were added, split into heads."""
        return self.project_with(x, state)

    def project_with(self, x: Tensor, state: MixerState, *others: nn.Module) -> list[Tensor]:
        """The inputs, and then `others` applied to `x`. All share the products of the backward pass."""
        layers = [*(getattr(self, f"{name}_proj") for name in self.inputs), *others]
        convolutions = [getattr(self, f"{name}_conv1d") for name in self.inputs] if self.use_short_conv else []
        projected = linears(x, layers, convolutions, state)
        results = [
            (F.silu(y) if silu == "always" and not convolutions else y).unflatten(-1, shape)
            for (shape, silu), y in zip(self.inputs.values(), projected, strict=False)
        ]
        return [*results, *projected[len(results) :]]

    def add_output(
        self,
        norm: str | None,
        gate: nn.Module | None = None,
        activation: str = "swish",
        *,
        gate_name: str = "g_proj",
        wide: bool = False,
        fuse: bool = True,
        eps: float | None = None,
    ) -> None:
        """`output` is o_proj(norm(o) * activation(gate(x))). A `wide` norm spans all heads; `norm` is its name."""
        self.norm_name, self.wide_norm, self.gate_activation = norm, wide, activation
        self.gate_name = None if gate is None else gate_name
        self.fused_gate = fuse and gate is not None and norm is not None and activation in ("swish", "silu", "sigmoid")
        if eps is not None and self.norm_eps not in (1e-5, 1e-6):  # the defaults of layers and of models
            warn_ignored(self, norm_eps=eps)
        if gate is not None:
            self.add_module(gate_name, gate)
        if norm is not None:
            kind: Any = partial(FusedRMSNormGated, activation=activation) if self.fused_gate else RMSNorm
            width = self.value_dim if wide else self.head_v_dim
            self.add_module(norm, kind(width, self.elementwise_affine, eps=self.norm_eps if eps is None else eps))
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def add_delta_output(self, gated: bool, activation: str = "swish") -> None:
        self.add_output("o_norm", self.linear(self.value_dim) if gated else None, activation)

    def add_low_rank_output(self) -> None:
        self.add_output("o_norm", self.low_rank(self.head_v_dim, self.value_dim, bias=True), "sigmoid")

    def output(self, o: Tensor, x: Tensor, gate: Any = None) -> Tensor:
        """`gate` is the gate's projection of `x`, if that is known already."""
        o = o.flatten(2) if self.wide_norm else o
        if self.gate_name is not None:
            gate = (getattr(self, self.gate_name)(x) if gate is None else gate).reshape(o.shape)
        if self.norm_name is not None:
            norm = getattr(self, self.norm_name)
            if self.fused_gate:
                return gated_norm_linear(norm, o, gate, self.o_proj)
            o = norm(o)
        if gate is not None:
            o = o * self.activations[self.gate_activation](gate)
        return self.o_proj(o.flatten(2))


def warn_ignored(owner: Any, **actual: Any) -> None:
    """For the settings that checkpoints were trained without: warns if a layer or config asks for another value."""
    kind = type(owner).__name__
    for name, value in actual.items():
        if getattr(owner, name) != value:
            warnings.warn(f"{kind} ignores `{name}`: checkpoints were trained with {value}", stacklevel=1)


def log_decay(x: Tensor, A_log: Tensor, dt_bias: Tensor) -> Tensor:
    """Mamba's, for the ops that do not compute it themselves."""
    return fused_gdn_gate(x, A_log, dt_bias, torch.promote_types(x.dtype, torch.float32))


def repeat_heads(heads: int, *tensors: Tensor) -> list[Tensor]:
    """Each of [B, T, H, ...] with its heads repeated in place until there are `heads`."""
    return [x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2) for x in tensors]
