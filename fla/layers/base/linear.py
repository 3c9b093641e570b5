"""Base classes and building blocks of the linear-attention layers."""

import warnings
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.layers.base.heads import HeadShape, split_heads
from fla.layers.base.mixer import Mixer, whole_size
from fla.layers.base.plan import TensorParallelPlan
from fla.modules import init
from fla.modules.activations import ACT2FN
from fla.modules.convolution import ShortConvolution
from fla.modules.fused_blocks import gated_norm_linear, linears
from fla.ops.gated_delta_rule import fused_gdn_gate
from fla.state.protocol import MixerState
from fla.utils.checks import warn_unknown

Choice = TypeVar("Choice")
# The delta rules take q, k, g and beta as they are projected, and finish them in their kernels.
RAW_INPUTS = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
# The part of a tensor-parallel plan that covers a `MultiHeadMixer`'s projections and convolutions.
QKV_PLAN = TensorParallelPlan(
    counts=("num_heads",), by_head=("q_proj", "k_proj", "v_proj", "q_conv1d", "k_conv1d", "v_conv1d"), output="o_proj"
)


class LinearMixer(Mixer):
    """Base of the layers whose state has a fixed size.

    Their docstrings write N for sequences, H for heads, HV for value heads, and K and V for the key and value channels
    of one head. These arguments mean the same in every layer that takes them.

    Args:
        hidden_size: Channels of the input and the output.
        num_heads: Query heads.
        num_kv_heads: Key and value heads, each shared by a group of query heads. Defaults to `num_heads`.
        num_v_heads: Value heads, of which a group shares each query and key head. Defaults to `num_heads`.
        head_dim: Channels of one head, before `expand_k` and `expand_v`. Without this argument, it is
            `hidden_size / num_heads`.
        expand_k: Multiplies the channels of the queries and keys.
        expand_v: Multiplies the channels of the values.
        mode: "chunk", "fused_chunk", "fused_recurrent" or "parallel". The number of tokens chooses the kernel, so all
            give the same result.
        use_short_conv: Whether a causal depthwise convolution follows each input projection.
        conv_size: Kernel size of those convolutions.
        conv_bias: Whether they have a bias.
        use_gate: Whether a projection of the input gates the output.
        use_output_gate: Another name for `use_gate`.
        gate_fn: Activation of the output gate.
        gate_logit_normalizer: Divides the log decay, so larger values forget more slowly.
        gate_low_rank_dim: Rank of the low-rank gate projection.
        allow_neg_eigval: Doubles the delta rule's beta, which lets the state transition have eigenvalues down to -1.
        elementwise_affine: Whether the output norm has a learned weight.
        norm_eps: Epsilon of the output norm.
        fuse_norm: Whether one kernel computes the output norm and its gate.
        layer_idx: Index of the layer's entry in a cache.
        **kwargs: Ignored with a warning.
    """

    no_weight_decay: ClassVar[tuple[str, ...]] = ("A_log", "dt_bias")
    activations: ClassVar[dict[str, Callable[..., Tensor]]] = {n: f for n, f in ACT2FN.items() if n != "bias_gelu"}
    use_short_conv: bool = False
    elementwise_affine: bool = True

    def __init__(
        self, hidden_size: int, layer_idx: int | None, mode: str = "chunk", unknown_keywords: Iterable[str] = ()
    ) -> None:
        super().__init__(layer_idx)
        warn_unknown(type(self).__name__, unknown_keywords)
        self.mode = check_choice("mode", mode, ("chunk", "fused_chunk", "fused_recurrent", "parallel"))
        self.hidden_size = whole_size("`hidden_size`", hidden_size)

    def reset_parameters(self) -> None:
        init.apply_initialisers(self)


class MultiHeadMixer(LinearMixer):
    """A linear mixer with heads. A subclass creates the projections, and the convolutions if `use_short_conv`."""

    silu_without_conv: ClassVar[bool] = False  # whether q, k and v pass SiLU even when no convolution applies it
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    q_conv1d: ShortConvolution
    k_conv1d: ShortConvolution
    v_conv1d: ShortConvolution

    def __init__(
        self, hidden_size: int, heads: HeadShape, layer_idx: int | None, mode: str, unknown_keywords: Iterable[str] = ()
    ) -> None:
        super().__init__(hidden_size, layer_idx, mode, unknown_keywords)
        self.num_heads, self.head_k_dim, self.head_v_dim = heads.num_heads, heads.head_k_dim, heads.head_v_dim
        self.key_dim = heads.num_heads * heads.head_k_dim
        self.value_dim = heads.num_v_heads * heads.head_v_dim

    def project(self, x: Tensor, state: MixerState) -> list[Tensor]:
        """Returns q, k and v [B, T, heads, channels], each projected from `x` and convolved."""
        return self.project_with(x, state)

    def project_with(self, x: Tensor, state: MixerState, *others: nn.Module) -> list[Tensor]:
        """Returns q, k and v, then each of `others` applied to `x`. All share the matmuls of the backward pass."""
        convolutions = (self.q_conv1d, self.k_conv1d, self.v_conv1d) if self.use_short_conv else ()
        q, k, v, *rest = linears(x, (self.q_proj, self.k_proj, self.v_proj, *others), convolutions, state)
        if self.silu_without_conv and not convolutions:
            q, k, v = F.silu(q), F.silu(k), F.silu(v)
        q, k, v = split_heads(q, self.head_k_dim), split_heads(k, self.head_k_dim), split_heads(v, self.head_v_dim)
        return [q, k, v, *rest]


def short_conv(channels: int, conv_size: int, bias: bool, activation: str | None = "silu") -> ShortConvolution:
    """A causal depthwise convolution, followed by `activation`."""
    return ShortConvolution(channels, whole_size("`conv_size`", conv_size), bias, activation)


def low_rank(inputs: int, rank: int, outputs: int, bias: bool = False) -> nn.Sequential:
    """Two projections in a row. Only the second may have a bias."""
    return nn.Sequential(nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=bias))


def gated_output(o: Tensor, gate: Tensor | None, norm: nn.Module, o_proj: nn.Module) -> Tensor:
    """Normalises `o` [B, T, ...], merges its heads and projects it. With a `gate`, `norm` is a gated norm."""
    if gate is None:
        return o_proj(norm(o).flatten(2))
    return gated_norm_linear(norm, o, gate.reshape(o.shape), o_proj)


def log_decay(x: Tensor, A_log: Tensor, dt_bias: Tensor) -> Tensor:
    """Mamba's log decay, -exp(A_log) softplus(x + dt_bias), for the ops that do not compute it themselves."""
    return fused_gdn_gate(x, A_log, dt_bias, torch.promote_types(x.dtype, torch.float32))


def init_decay(layer: nn.Module, lowest_rate: float = 0, A_log: str = "A_log", dt_bias: str = "dt_bias") -> None:
    """Initialises the two parameters of `log_decay` as Mamba does, now and when a model initialises itself."""
    # Each call draws all of the layer's earlier values again, so joining the two would change what a seed gives.
    init.starts_as(layer, **{A_log: partial(init.decay_rate, low=lowest_rate)})
    init.starts_as(layer, **{dt_bias: init.step_bias})


def constant(value: Tensor | float) -> Callable[[Tensor], None]:
    """An initialiser for `init.starts_as`."""
    return partial(init.fill, values=value)


def check_choice(name: str, value: Choice, choices: Collection[str | None]) -> Choice:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def check_positive(name: str, value: float) -> float:
    if value is None or not value > 0:
        raise ValueError(f"`{name}` must be positive, got {value}")
    return value


def warn_ignored(owner: Any, **actual: Any) -> None:
    """Warns if a layer or config asks for other values than the `actual` ones that checkpoints were trained with."""
    kind = type(owner).__name__
    for name, value in actual.items():
        if getattr(owner, name) != value:
            warnings.warn(f"{kind} ignores `{name}`: checkpoints were trained with {value}", stacklevel=1)


def warn_fixed_eps(layer: nn.Module, eps: float) -> None:
    """Warns that the layer's norm uses `eps`, unless its `norm_eps` is the default of a layer or of a config."""
    if layer.norm_eps not in (1e-5, 1e-6):
        warn_ignored(layer, norm_eps=eps)


def output_norm_epsilon(layer: nn.Module, output_norm_eps: float | None) -> float:
    """The epsilon of an output norm that has 1e-5 in upstream FLA 0.6.0, and `norm_eps` in 0.6.2."""
    if output_norm_eps is not None:
        return check_positive("output_norm_eps", output_norm_eps)
    if layer.norm_eps not in (1e-5, 1e-6):  # the defaults of a layer and of a config
        warn_of_output_norm(type(layer).__name__, layer.norm_eps)
    return 1e-5


def warn_of_output_norm(owner: str, norm_eps: Any) -> None:
    warnings.warn(
        f"{owner} uses 1e-5 in the mixer's output norm, as flash-linear-attention 0.6.0 does, and not `norm_eps`. "
        f"Set `output_norm_eps` to {norm_eps} for a checkpoint of 0.6.2 or later, and otherwise to 1e-5",
        stacklevel=1,
    )
