"""One layer of a decoder: a token mixer and an MLP, each behind a norm."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from fla.layers.attn import Attention
from fla.layers.base.mixer import Mixer, open_state
from fla.models.base.config import DecoderConfig
from fla.modules.fused_blocks import norm_and_input
from fla.modules.init import starts_as
from fla.modules.mlp import GatedMLP
from fla.modules.norm import RMSNorm
from fla.ops.attnres import fused_attnres
from fla.state.batch import Batch
from fla.state.protocol import MixerState, StateProvider
from fla.utils.modules import is_plain
from fla.utils.precision import widen

SOURCE = "source"  # the closed sums of attention residuals are carried as source0, source1, ...
EXPERT_LOGITS = "expert_logits"  # not "router_logits", which a mixer of the same block may add


@dataclass
class Call:
    """What the sublayers of one block share during one call."""

    state: MixerState
    keywords: dict[str, Any]  # of the model's call
    carried: dict[str, Tensor]  # from the decoder and from earlier blocks
    added: dict[str, Tensor] = field(default_factory=dict)  # for later blocks, or for the model's output

    def run(self, layer: Any, x: Tensor, keywords: bool = False) -> Tensor:
        """A `Mixer` gets the state and the carried values that its `mix` names. Any other module gets `x` alone."""
        if not hasattr(layer, "_mix_keywords"):
            output = layer(x)
            if isinstance(output, tuple):  # from a mixture of experts
                output, self.added[EXPERT_LOGITS] = output
            return output
        wanted = {name: value for name, value in self.carried.items() if name in layer._mix_keywords}
        output, _, _, *extras = layer(
            hidden_states=x, state=self.state, **wanted, **(self.keywords if keywords else {})
        )
        self.added.update(zip(layer.extra_outputs, extras, strict=True))
        return output


class Block(GradientCheckpointingLayer):
    """Subclasses write `build_mixer`. One of another shape also overrides `transform`."""

    # The checkpoint's names for the first norm, the mixer, the second norm and the MLP. Without the last two, no MLP.
    names: ClassVar[tuple[str, ...]] = ("attn_norm", "attn", "mlp_norm", "mlp")

    def __init__(self, config: DecoderConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.group_size = config, layer_idx, config.attnres_block_size
        softmax = config.attention_at(layer_idx)
        self.add_module(self.names[0], self.build_norm(config))
        mixer = self.build_mixer(config, layer_idx) if softmax is None else self.build_attention(config, softmax)
        if not isinstance(mixer, Mixer):
            raise TypeError(f"`build_mixer` must return a `fla.layers.Mixer`, got {type(mixer).__name__}")
        self.add_module(self.names[1], mixer)
        experts = config.build_experts(layer_idx)
        if experts is not None and len(self.names) == 2:
            self.names = (*self.names, *Block.names[2:])  # type: ignore[misc]
        if len(self.names) > 2:
            self.add_module(self.names[2], self.build_norm(config))
            self.add_module(self.names[3], self.build_mlp(config, layer_idx) if experts is None else experts)
        if self.group_size is not None:
            self.attn_res_proj, self.attn_res_norm = depth_scorer(config)
            self.mlp_res_proj, self.mlp_res_norm = depth_scorer(config)

    @staticmethod
    def build_norm(config: Any) -> nn.Module:
        """Also the model's final norm."""
        return RMSNorm(config.hidden_size, eps=config.norm_eps)

    def build_mixer(self, config: Any, layer_idx: int) -> Mixer:
        raise NotImplementedError(f"{type(self).__name__} must define `build_mixer`")

    def build_attention(self, config: Any, entry: dict[str, Any]) -> Mixer:
        """The mixer of a layer that `config.attn` names."""
        options = {key: entry[key] for key in ("num_heads", "num_kv_heads", "qkv_bias", "window_size", "rope_theta")}
        return config.build(Attention, self.layer_idx, only=("hidden_size", "max_position_embeddings"), **options)

    def build_mlp(self, config: Any, layer_idx: int) -> nn.Module:
        return GatedMLP(
            config.hidden_size, config.hidden_ratio, config.intermediate_size, config.hidden_act, config.fuse_swiglu
        )

    def forward(
        self,
        hidden_states: Tensor,
        batch: Batch,
        cache: StateProvider | None,
        use_cache: bool,
        names: tuple[str, ...] = (),
        *carried: Tensor,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Returns the new `hidden_states`, then the names and the values that the block adds to those carried.

        Everything is positional, since checkpointing tracks only positional tensors and edits some keywords.
        """
        state = open_state(cache, self.layer_idx, batch, use_cache)
        call = Call(state, kwargs, dict(zip(names, carried, strict=True)))
        x = self.transform(hidden_states, call)
        state.commit()
        return x, tuple(call.added), *call.added.values()

    def transform(self, x: Tensor, call: Call) -> Tensor:
        mixer_norm, mixer, *rest = (getattr(self, name) for name in self.names)
        if not rest:
            return x + call.run(mixer, mixer_norm(x), True)
        mlp_norm, mlp = rest
        if self.group_size is None:
            y, x = norm_and_input(mixer_norm, x)
            y = call.run(mixer, y, True)
            fused = mlp.after_norm(mlp_norm, y, x) if self.config.fuse_norm and is_plain(mlp, GatedMLP) else None
            if fused is not None:
                return fused
            x, residual = mlp_norm(y, x, True)
            return residual + call.run(mlp, x)
        sources = [*closed_sources(call.carried), x]
        known = len(sources) - 1
        y = call.run(mixer, mixer_norm(mix_depths(sources, self.attn_res_proj, self.attn_res_norm)), True)
        sources = _with_output(sources, y, opens_group=2 * self.layer_idx % self.group_size == 0)
        y = call.run(mlp, mlp_norm(mix_depths(sources, self.mlp_res_proj, self.mlp_res_norm)))
        sources = _with_output(sources, y, opens_group=self.group_size == 1)
        call.added.update({f"{SOURCE}{n}": sources[n] for n in range(known, len(sources) - 1)})
        return sources[-1]


def closed_sources(carried: dict[str, Tensor]) -> list[Tensor]:
    return [x for name, x in carried.items() if name.startswith(SOURCE)]


def _with_output(sources: list[Tensor], y: Tensor, opens_group: bool) -> list[Tensor]:
    return [*sources, y] if opens_group else [*sources[:-1], sources[-1] + y]


def depth_scorer(config: DecoderConfig) -> tuple[nn.Linear, RMSNorm]:
    """The projection and norm with which attention residuals weigh their sources. They start as a plain mean."""
    projection = starts_as(nn.Linear(config.hidden_size, 1, bias=False), weight=Tensor.zero_)
    return projection, RMSNorm(config.hidden_size, eps=config.norm_eps)


def mix_depths(sources: Sequence[Tensor], projection: Any, norm: Any) -> Tensor:
    """A softmax-weighted sum of the sources, per token and in float32."""
    if is_plain(projection, nn.Linear) and is_plain(norm, RMSNorm):  # calling them would round to 16 bits
        return fused_attnres(projection.weight, sources, norm.weight, rms_eps=norm.eps)
    stacked = torch.stack(list(sources))
    return (widen(projection(norm(stacked))).softmax(0) * stacked).sum(0).to(stacked.dtype)
