"""One layer of a decoder: a token mixer and an MLP, each behind a norm."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from fla.decoding.choice import fused_sublayers
from fla.layers.attn import Attention
from fla.layers.base.mixer import Mixer, open_state
from fla.models.base.config import DecoderConfig
from fla.models.base.handoff import Handoff
from fla.models.base.layer_spec import LayerSpec, attention_arguments
from fla.modules.fused_blocks import norm_and_input
from fla.modules.mlp import GatedMLP
from fla.modules.norm import RMSNorm
from fla.modules.residual_streams import StreamGate, add_to_streams
from fla.modules.residuals import depth_scorer, mix_depths, with_output
from fla.state.batch import Batch
from fla.state.protocol import MixerState, StateProvider
from fla.utils.modules import is_plain

TOKEN_IDS = "input_ids"  # among a `Handoff`'s `mixer_inputs`, if a mixer names it or a block has n-gram embeddings


@dataclass
class Call:
    """The context that the sublayers of one block share during one call."""

    state: MixerState
    keywords: dict[str, Any]  # of the model's call
    received: Handoff  # from the decoder and from earlier blocks
    produced: Handoff = field(default_factory=lambda: Handoff())  # for later blocks, or for the model's output
    output_scale: float = 1  # of each sublayer
    fused: Any = None  # the `FusedSublayers` of a decode step that has them

    def run(self, layer: Any, x: Tensor, keywords: bool = False) -> Tensor:
        """Calls a sublayer. A `Mixer` also gets the state, the inputs that it names, and maybe the call's keywords."""
        output = self._output_of(layer, x, keywords)
        return output if self.output_scale == 1 else output * self.output_scale

    def _output_of(self, layer: Any, x: Tensor, keywords: bool) -> Tensor:
        if self.fused is not None and (output := self.fused.run(layer, x)) is not None:
            return output
        if not hasattr(layer, "extra_inputs"):  # not `isinstance`, which would miss a mixer inside a wrapper
            output = layer(x)
            if isinstance(output, tuple):  # from a mixture of experts
                output, logits = output
                self.produced.expert_logits.append(logits)
            return output
        wanted = {name: value for name, value in self.received.mixer_inputs.items() if name in layer.extra_inputs}
        output, _, _, *extras = layer(
            hidden_states=x, state=self.state, **wanted, **(self.keywords if keywords else {})
        )
        for name, value in zip(layer.extra_outputs, extras, strict=True):
            if name == "router_logits":
                self.produced.router_logits.append(value)
            else:
                self.produced.mixer_inputs[name] = value
        return output


class Block(GradientCheckpointingLayer):
    """A mixer and an MLP, each behind a norm and inside a residual connection.

    Subclasses write `build_mixer`. One of another shape also overrides `transform`.

    Args:
        config: The model's.
        layer_idx: The block's place in the model, from 0.
    """

    # The checkpoint's names for the first norm, the mixer, the second norm and the MLP. Without the last two, the
    # type has no MLP of its own.
    names: ClassVar[tuple[str, ...]] = ("attn_norm", "attn", "mlp_norm", "mlp")

    def __init__(self, config: DecoderConfig, layer_idx: int) -> None:
        super().__init__()
        self.config, self.layer_idx, self.group_size = config, layer_idx, config.attnres_block_size
        spec = config.layer_spec(layer_idx)
        self.input_scale = config.multiplier("embedding") if layer_idx == 0 else 1
        self.residual_scale, self.post_norm = config.multiplier("residual"), spec.post_norm
        self.streams = 0 if config.residual_streams is None else config.residual_streams["count"]
        if (self.post_norm or self.streams) and type(self).transform is not Block.transform:
            raise ValueError(f"{type(self).__name__} has its own shape, without `post_norm` or `residual_streams`")
        if self.post_norm and self.residual_scale != 1:
            raise ValueError("`post_norm` would undo the `residual` multiplier")
        self.has_mixer = spec.mixer is not None
        self.has_mlp = spec.mlp is not None and (spec.mlp.module is not None or len(self.names) > 2)
        if not (self.has_mixer or self.has_mlp):
            raise ValueError(f"`layer_overrides` leaves layer {layer_idx} empty: {config.model_type} has no mlp itself")
        if self.has_mlp and len(self.names) == 2:
            self.names = (*self.names, *Block.names[2:])  # type: ignore[misc]
        self.ngrams: nn.Module | None = None
        if spec.ngrams is not None:
            options = {"streams": self.streams, **spec.ngrams.options}
            self.ngrams = config.build_from_spec(replace(spec.ngrams, options=options), layer_idx)
        if self.has_mixer:
            self.add_module(self.names[0], stream_gate(config) or self.build_norm(config))
            self.add_module(self.names[1], self._chosen_mixer(spec))
        if self.has_mlp:
            self.add_module(self.names[2], stream_gate(config) or self.build_norm(config))
            self.add_module(self.names[3], self._chosen_mlp(spec))
        if self.group_size is not None:
            self.attn_res_proj, self.attn_res_norm = depth_scorer(config.hidden_size, config.norm_eps)
            self.mlp_res_proj, self.mlp_res_norm = depth_scorer(config.hidden_size, config.norm_eps)

    def _chosen_mixer(self, spec: LayerSpec) -> nn.Module:
        assert spec.mixer is not None
        if (entry := self.config.attention_at(self.layer_idx)) is not None:
            return self.build_attention(self.config, entry)
        if spec.mixer.module is not None:
            return self.config.build_from_spec(spec.mixer, self.layer_idx)
        mixer = self.build_mixer(self.config, self.layer_idx)
        if not isinstance(mixer, Mixer):
            raise TypeError(f"`build_mixer` must return a `fla.layers.Mixer`, got {type(mixer).__name__}")
        return mixer

    def _chosen_mlp(self, spec: LayerSpec) -> nn.Module:
        assert spec.mlp is not None
        if spec.mlp.module is None:
            return self.build_mlp(self.config, self.layer_idx)
        return self.config.build_from_spec(spec.mlp, self.layer_idx)

    def mixer_parts(self) -> tuple[Any, Any]:
        """Returns the mixer's norm and the mixer, in a block that `has_mixer`."""
        return getattr(self, self.names[0]), getattr(self, self.names[1])

    def mlp_parts(self) -> tuple[Any, Any]:
        """Returns the MLP's norm and the MLP, in a block that `has_mlp`."""
        return getattr(self, self.names[2]), getattr(self, self.names[3])

    @staticmethod
    def build_norm(config: Any) -> nn.Module:
        """Constructs a norm of the block, or the model's final one."""
        return RMSNorm(config.hidden_size, eps=config.norm_eps)

    def build_mixer(self, config: Any, layer_idx: int) -> Mixer:
        """Constructs the model type's own mixer."""
        raise NotImplementedError(f"{type(self).__name__} must define `build_mixer`")

    def build_attention(self, config: Any, entry: dict[str, Any]) -> Mixer:
        """Constructs the mixer of a layer that `entry` of `config.attn` names."""
        options = attention_arguments(entry)
        return config.build(Attention, self.layer_idx, only=("hidden_size", "max_position_embeddings"), **options)

    def build_mlp(self, config: Any, layer_idx: int) -> nn.Module:
        """Constructs the model type's own feed-forward module."""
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
        """Returns the new `hidden_states`, then the names and the values of the `Handoff` that the block produces.

        `names` and `carried` are the flat form of the `Handoff` that it receives. Everything is positional, since
        checkpointing tracks only positional tensors and edits some keywords.

        Args:
            hidden_states: [B, T, D].
            batch: Where the sequences lie in them.
            cache: The model's, or None.
            use_cache: Whether to keep the new state in it.
        """
        state = open_state(cache, self.layer_idx, batch, use_cache)  # also without a mixer, to count the tokens
        call = Call(state, kwargs, Handoff(), output_scale=self.residual_scale)
        call.received.add_flattened(names, carried)
        if not kwargs:
            call.fused = fused_sublayers(state, hidden_states, call.received.mixer_inputs, call.produced.mixer_inputs)
        x = self.transform(hidden_states if self.input_scale == 1 else hidden_states * self.input_scale, call)
        state.commit()
        produced_names, produced = call.produced.flatten()
        return x, produced_names, *produced

    def transform(self, x: Tensor, call: Call) -> Tensor:
        """Maps the residual stream [B, T, D] to its next value, running each sublayer through `call.run`."""
        if self.streams and self.layer_idx == 0:
            x = x.repeat(1, 1, self.streams)
        if self.streams and self.ngrams is not None:
            x = x + self.ngrams(x, call.received.mixer_inputs[TOKEN_IDS], call.state)
        if self.post_norm or self.streams or not (self.has_mixer and self.has_mlp) or self._fuses_norms(x, call):
            x = self._add_sublayer(x, call, *self.mixer_parts(), keywords=True) if self.has_mixer else x
            return self._add_sublayer(x, call, *self.mlp_parts(), keywords=False) if self.has_mlp else x
        if self.group_size is not None:
            return self._with_attention_residuals(x, call, self.group_size)
        (mixer_norm, mixer), (mlp_norm, mlp) = self.mixer_parts(), self.mlp_parts()
        y, x = norm_and_input(mixer_norm, x)
        y = call.run(mixer, y, True)
        fuses = torch.is_grad_enabled() and self.config.fuse_norm and self.residual_scale == 1
        fused = mlp.after_norm(mlp_norm, y, x) if fuses and is_plain(mlp, GatedMLP) else None
        if fused is not None:
            return fused
        x, residual = mlp_norm(y, x, True)
        return residual + call.run(mlp, x)

    def _fuses_norms(self, x: Tensor, call: Call) -> bool:
        """Whether a decode step may fold both norms away. If not, their hooks see the calls that a prefill makes."""
        if call.fused is None or self.group_size is not None:
            return False
        return all(call.fused.knows_norm(norm, x) for norm, _ in (self.mixer_parts(), self.mlp_parts()))

    def _add_sublayer(self, x: Tensor, call: Call, norm: nn.Module, sublayer: nn.Module, keywords: bool) -> Tensor:
        if self.streams:
            mean, shares = norm(x)
            return add_to_streams(x, call.run(sublayer, mean, keywords), shares)
        if self.post_norm:
            return x + norm(call.run(sublayer, x, keywords))
        fused = None if call.fused is None else call.fused.add(norm, sublayer, x, call.output_scale)
        return x + call.run(sublayer, norm(x), keywords) if fused is None else fused

    def _with_attention_residuals(self, x: Tensor, call: Call, group_size: int) -> Tensor:
        """`x` and the result are the sum of the unfinished group of sublayers."""
        (mixer_norm, mixer), (mlp_norm, mlp) = self.mixer_parts(), self.mlp_parts()
        sources = [*call.received.sources, x]
        y = call.run(mixer, mixer_norm(mix_depths(sources, self.attn_res_proj, self.attn_res_norm)), True)
        sources = with_output(sources, y, opens_group=2 * self.layer_idx % group_size == 0)
        y = call.run(mlp, mlp_norm(mix_depths(sources, self.mlp_res_proj, self.mlp_res_norm)))
        sources = with_output(sources, y, opens_group=group_size == 1)
        call.produced.sources.extend(sources[len(call.received.sources) : -1])
        return sources[-1]


def stream_gate(config: DecoderConfig, writes: bool = True) -> StreamGate | None:
    """Builds the gate that replaces a norm if the config has `residual_streams`."""
    if config.residual_streams is None:
        return None
    return StreamGate(config.hidden_size, **config.residual_streams, eps=config.norm_eps, writes=writes)
