"""The stack of blocks between the embeddings and the final norm."""

import warnings
import zlib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast

from fla.decoding.choice import apply_final_norm
from fla.layers.attn import Attention
from fla.layers.base.mixer import Mixer
from fla.layers.memory_attn import MemoryAttention
from fla.models.base.block import TOKEN_IDS, Block, stream_gate
from fla.models.base.cache import CACHE_KEY, Cache
from fla.models.base.checkpointing import RepeatableStates
from fla.models.base.generation import either_cache
from fla.models.base.handoff import Handoff
from fla.models.base.loss import balancing_loss
from fla.models.base.outputs import DecoderOutput
from fla.models.base.pretrained import Pretrained
from fla.models.base.unread_fields import check_fields_are_read
from fla.models.base.vocabulary import follow_vocabulary
from fla.modules.residuals import depth_scorer, mix_depths
from fla.state.batch import Batch
from fla.state.origin import Origin, describe_settings
from fla.state.protocol import StateProvider
from fla.utils.checks import INTEGERS, check_tensor


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Asked outside the trace, as inside it torch 2.10 answers True under `torch.compile` too."""
    return torch.compiler.is_exporting()


@dataclass
class Flow:
    """One forward pass on its way through the blocks. Its tensors are in the layout of `batch`."""

    x: Tensor
    batch: Batch
    cache: StateProvider | None
    use_cache: bool
    keywords: dict[str, Any] = field(default_factory=dict)
    inputs: list[Tensor] | None = None  # of each block, if they are wanted
    handoff: Handoff = field(default_factory=lambda: Handoff())  # the compiler cannot trace the class

    @property
    def carried(self) -> dict[str, Tensor]:
        """The tensors that each mixer gets if it names them."""
        return self.handoff.mixer_inputs

    @carried.setter
    def carried(self, inputs: dict[str, Tensor]) -> None:
        self.handoff.mixer_inputs = inputs

    def through(self, block: nn.Module, **own: Tensor) -> None:
        """Runs `block` on `x`. `own` holds further inputs for its mixer alone."""
        if self.inputs is not None:
            self.inputs.append(self.x)
        names, values = Handoff(self.carried | own, self.handoff.sources).flatten()
        self.x, names, *produced = block(
            self.x, self.batch, self.cache, self.use_cache, names, *values, **self.keywords
        )
        self.handoff.add_flattened(names, produced)

    def rearrange(self, move: Callable[[Tensor], Tensor], batch: Batch) -> None:
        """Applies `move` to all its tensors, which takes them to the layout of `batch`."""
        self.x, self.handoff, self.batch = move(self.x), self.handoff.map(move), batch
        if self.inputs is not None:
            self.inputs = [move(x) for x in self.inputs]


class Decoder(Pretrained):
    """Embeddings, blocks and a final norm, built from a `config`. Subclasses name `config_class` and `block_class`."""

    block_class: ClassVar[type[Block]]
    norm_name: ClassVar[str] = "norm"
    pads_embedding: ClassVar[bool] = True  # whether `pad_token_id` is the embedding's `padding_idx`
    sum_over_ranks: Callable[[Tensor], Tensor] | None = None  # where other ranks have other tokens of the batch
    reads_token_ids = False  # whether blocks get the ids too
    longest_sequence: int | None = None  # the most tokens that a sequence may have, if there is a limit

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if hasattr(cls, "block_class"):
            cls._no_split_modules = [cls.block_class.__name__]

    def __init__(self, config: Any) -> None:
        config.check()
        super().__init__(config)
        self.embeddings = nn.Embedding(
            config.vocab_size, config.hidden_size, config.pad_token_id if self.pads_embedding else None
        )
        self.output_scale = config.multiplier("logits")  # applied before the head, which keeps the fused loss
        self.build_layers(config)
        named = {name for mixer in self.modules() if isinstance(mixer, Mixer) for name in mixer.extra_inputs}
        self.reads_token_ids = TOKEN_IDS in named or any(spec.ngrams for spec in config.layer_specs())
        softmax = [layer.layer_idx for layer in self.modules() if type(layer) is Attention]
        config.check_attention_layers({index for index in softmax if index is not None})  # None inside another mixer
        self.add_module(self.norm_name, stream_gate(config, writes=False) or self.block_class.build_norm(config))
        if config.attnres_block_size is not None:
            self.res_proj, self.res_norm = depth_scorer(config.hidden_size, config.norm_eps)
        stacks = nn.ModuleList(module for module in self.children() if isinstance(module, nn.ModuleList))
        shapes = sorted((name, list(p.shape)) for stack in stacks for name, p in stack.named_parameters())
        # Any module's counts, as saved caches hold this checksum for users' own layers too.
        windows = [module.window_size for module in stacks.modules() if hasattr(module, "window_size")]
        shape = (
            f"{config.model_type} with {config.num_hidden_layers} layers of width {config.hidden_size} "
            f"(shapes {zlib.crc32(str([shapes, windows]).encode()):08x})"
        )
        check_fields_are_read(config, self)
        settings = {name: getattr(config, name) for name in config.field_names()}
        self.cache_origin = Origin(shape, describe_settings(settings))
        self.post_init()

    def build_layers(self, config: Any) -> None:
        """Adds the modules between the embeddings and the final norm, which `run_layers` then runs."""
        self.layers = nn.ModuleList(self.block_class(config, index) for index in range(config.num_hidden_layers))

    def run_layers(self, flow: Flow) -> None:
        for block in self.layers:
            flow.through(block)

    def embed(self, input_ids: Tensor) -> Tensor:
        return self.embeddings(input_ids)

    @property
    def cache_slots(self) -> int:
        return self.config.num_hidden_layers

    @property
    def num_sparse_layers(self) -> int:
        """The number of layers with a mixture of experts."""
        moe = self.config.moe or {"layers": []}
        return self.config.num_hidden_layers if moe.get("layers") is None else len(set(moe["layers"]))

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings

    def set_input_embeddings(self, value: Any) -> None:
        self.embeddings = value
        for layer in self.modules():
            if isinstance(layer, MemoryAttention):
                follow_vocabulary(layer.m_proj, value)

    def get_decoder(self) -> "Decoder":
        return self

    def check_cache(self, cache: Cache) -> None:
        """Raises if a model of another shape or config filled `cache`."""
        cache.check_origin(self.cache_origin, self.cache_slots)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        *,
        cache: Any = None,
        output_router_logits: bool | None = None,
        num_items_in_batch: int | Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast | tuple:
        """Runs the decoder.

        Args:
            input_ids: [B, T]. Give either this or `inputs_embeds`.
            attention_mask: [B, cached + T], 0 at the pads.
            inputs_embeds: [B, T, D].
            past_key_values: A `Cache` to continue from. It is updated in place.
            use_cache: Whether to keep the new state. By default, the config's value outside training,
                and true for a cache that was passed empty.
            output_attentions: Only warns, since no attention weights are formed.
            output_hidden_states: Whether the output has the hidden states between the blocks.
            return_dict: False gives a tuple.
            cache: Another name for `past_key_values`.
            output_router_logits: False leaves the routers' logits out.
            num_items_in_batch: Trainers pass it to every model. A decoder has no loss to scale by it.
            **kwargs: The boundaries of packed documents (`cu_seqlens`, `cu_seq_lens_q`, `seq_idx` or restarting
                `position_ids`), and keywords for the mixers. `reset_rows` [B] is true for the rows that start
                anew although the cache is filled.

        Returns:
            `last_hidden_state` [B, T, D], the cache, and any `hidden_states` and `router_logits`.
        """
        tokens = self._tokens(input_ids, inputs_embeds)
        if output_attentions or (output_attentions is None and self.config.output_attentions):
            warnings.warn("`output_attentions` is ignored: this model forms no attention weights", stacklevel=4)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        cache, use_cache = self._cache(either_cache(past_key_values, cache), use_cache)
        batch = Batch.from_call(tokens, attention_mask, 0 if cache is None else cache.get_seq_length(), kwargs)
        tokens = batch.pack(tokens)
        x = tokens if input_ids is None else self.embed(tokens)
        provider = RepeatableStates(cache) if cache is not None and self._repeats_blocks() else cache
        flow = Flow(x, batch, provider, use_cache, kwargs, [] if output_hidden_states else None)
        if self.reads_token_ids:
            flow.carried[TOKEN_IDS] = tokens
        with nullcontext() if cache is None else cache.transaction():
            last = self.run_blocks(flow)
        if isinstance(provider, RepeatableStates) and provider.ignores_cache:
            cache = None
        if cache is not None and use_cache:
            cache.set_origin(self.cache_origin)
            cache.log_input(input_ids, batch)
        states = tuple(flow.batch.unpack(state) for state in (*(flow.inputs or ()), last))
        fields = {CACHE_KEY: cache, "hidden_states": states if output_hidden_states else None}
        routers = [] if output_router_logits is False else [*flow.handoff.router_logits, *flow.handoff.expert_logits]
        if routers:
            fields["router_logits"] = tuple(flow.batch.unpack(x).flatten(0, 1) for x in routers)
        output = DecoderOutput(last_hidden_state=states[-1], **fields)  # type: ignore[arg-type]
        return output if self._returns_dict(return_dict) else output.to_tuple()

    def run_blocks(self, flow: Flow) -> Tensor:
        """Returns the normalised final state."""
        self.run_layers(flow)
        x, earlier = flow.x, flow.handoff.sources
        if earlier:
            x = mix_depths([*earlier, x], self.res_proj, self.res_norm)
        x = apply_final_norm(flow.cache, getattr(self, self.norm_name), x)
        return x if self.output_scale == 1 else x * self.output_scale

    def run_tokens(self, input_ids: Tensor, batch: Batch, states: StateProvider) -> Tensor:
        """The bare forward pass that CUDA graphs and the engine run: ids in the layout of `batch` to [B, T, D]."""
        flow = Flow(self.embed(input_ids), batch, states, True)
        if self.reads_token_ids:
            flow.carried[TOKEN_IDS] = input_ids
        return self.run_blocks(flow)

    def auxiliary_loss(self, router_logits: tuple[Tensor, ...], mask: Tensor) -> tuple[Tensor | None, float]:
        """Returns the balancing loss of the mixtures of experts, and its factor. Sigmoid scores are normalised."""
        moe, count = self.config.moe or {}, self.num_sparse_layers
        if count == 0:
            return None, 0.0
        logits = tuple(F.logsigmoid(x) if moe.get("scoring") == "sigmoid" else x for x in router_logits[-count:])
        return balancing_loss(logits, mask, int(moe["top_k"]), self.sum_over_ranks), moe.get("aux_loss_scale", 0.0)

    def _tokens(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if input_ids is not None and inputs_embeds is None:
            check_tensor("input_ids", input_ids, ["B", "T"], dtypes=INTEGERS)
            return input_ids
        if inputs_embeds is not None and input_ids is None:
            if self.reads_token_ids:
                raise ValueError("n-gram embeddings and `MemoryAttention` need `input_ids`, not `inputs_embeds`")
            check_tensor("inputs_embeds", inputs_embeds, ["B", "T", self.config.hidden_size])
            return inputs_embeds
        raise ValueError("give exactly one of `input_ids` and `inputs_embeds`")

    def _cache(self, given: Any, use_cache: bool | None) -> tuple[Cache | None, bool]:
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training and not _is_exporting()
            if not use_cache and isinstance(given, Cache):  # an empty one can only have been passed to be filled
                use_cache = given.advances_by_default = given.advances_by_default or given.batch_size is None
        if given is None and not use_cache:
            return None, False
        is_foreign = isinstance(given, transformers.Cache) and not isinstance(given, Cache)
        if is_foreign and given.get_seq_length() > 0:
            return self._from_prefix(given), use_cache
        if is_foreign:
            warnings.warn(
                f"the {type(given).__name__} stays empty: continue with the cache in the output", stacklevel=5
            )
        if (given is None or is_foreign) and self._repeats_blocks():
            warnings.warn(
                "`use_cache` is ignored in training with gradient checkpointing: pass a `Cache`", stacklevel=5
            )
            return None, False
        cache = Cache.from_legacy_cache(given)
        self.check_cache(cache)
        return cache, use_cache

    def _repeats_blocks(self) -> bool:
        if not (self.training and torch.is_grad_enabled()):
            return False
        return any(module.gradient_checkpointing for module in self.modules() if isinstance(module, Block))

    def _from_prefix(self, prefix: Any) -> Cache:
        """Converts a cache of transformers with keys and values [B, heads, T, width], as prefix tuning makes."""
        layers = [module for module in self.modules() if isinstance(module, Mixer)]
        if len(prefix) != len(layers) or any(type(layer) is not Attention for layer in layers):
            raise TypeError(
                f"a filled {type(prefix).__name__} cannot stand for a `fla.models.utils.Cache` unless every layer is "
                "plain `Attention`. In place of prefix tuning, use `fla.training.InitialState`"
            )
        cache = Cache()
        for index, (keys, values, *_) in enumerate(prefix):
            cache.update(attn_state=[x.transpose(1, 2).flatten(2) for x in (keys, values)], layer_idx=index)
        return cache


class WithDecoder(Pretrained):
    """The base of the models that put a head on a decoder. Subclasses name their `model_class`."""

    model_class: ClassVar[type[Decoder]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "model_class" in vars(cls):
            cls.config_class, cls._no_split_modules = cls.model_class.config_class, cls.model_class._no_split_modules
            cls.base_model_prefix = cls.model_class.base_model_prefix

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.add_module(self.base_model_prefix, self.model_class(config))

    def get_input_embeddings(self) -> nn.Module:
        return self.get_decoder().get_input_embeddings()

    def set_input_embeddings(self, value: Any) -> None:
        self.get_decoder().set_input_embeddings(value)

    def get_decoder(self) -> Decoder:
        return getattr(self, self.base_model_prefix)
