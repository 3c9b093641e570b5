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

from fla._compat.signatures import reordered
from fla.layers.attn import Attention
from fla.models.base.block import EXPERT_LOGITS, Block, closed_sources, depth_scorer, mix_depths
from fla.models.base.cache import CACHE_KEY, Cache
from fla.models.base.generation import either_cache
from fla.models.base.loading import Loading
from fla.models.base.loss import balancing_loss
from fla.modules.init import apply_initialisers
from fla.state.batch import Batch
from fla.state.protocol import StateProvider
from fla.utils.checks import INTEGERS, check_tensor
from fla.utils.tree import map_tensors

CACHE_FIRST = "input_ids attention_mask past_key_values inputs_embeds"  # the `forward_order` of most softmax models
ROUTER_LOGITS = "router_logits"  # a block adds these for the model's output, not for later blocks


@dataclass
class DecoderOutput(BaseModelOutputWithPast):
    """The output of a model with routers: one [B * T, experts] for each of them, zero at the pads.

    Those of mixtures of experts come after those of mixers.
    """

    router_logits: tuple[Tensor, ...] | None = None


@dataclass
class Flow:
    """What passes from block to block, in the layout of `batch`."""

    x: Tensor
    batch: Batch
    cache: StateProvider | None
    use_cache: bool
    keywords: dict[str, Any] = field(default_factory=dict)
    inputs: list[Tensor] | None = None  # of each block, if they are wanted
    carried: dict[str, Tensor] = field(default_factory=dict)
    logits: dict[str, list[Tensor]] = field(default_factory=lambda: {ROUTER_LOGITS: [], EXPERT_LOGITS: []})

    def through(self, block: nn.Module, **own: Tensor) -> None:
        """`own` is carried to this block alone."""
        if self.inputs is not None:
            self.inputs.append(self.x)
        given = self.carried | own
        layout = (self.batch, self.cache, self.use_cache, tuple(given))
        self.x, names, *values = block(self.x, *layout, *given.values(), **self.keywords)
        for name, value in zip(names, values, strict=True):
            if name in self.logits:
                self.logits[name].append(value)
            else:
                self.carried[name] = value

    def rearrange(self, move: Callable[[Tensor], Tensor], batch: Batch) -> None:
        """Takes all that it holds to another layout."""
        self.x, self.inputs, self.carried, self.logits = map_tensors(
            move, (self.x, self.inputs, self.carried, self.logits)
        )
        self.batch = batch


class Pretrained(Loading):
    """What `Decoder` and `CausalLM` tell transformers, and how their weights start."""

    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _skip_keys_device_placement: ClassVar[list[str]] = ["past_key_values", "cache"]  # type: ignore[misc]
    forward_order: ClassVar[str] = ""  # the first parameters of `forward`, if their order is another

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "forward_order" in vars(cls):
            cls.forward = reordered(cls.forward, cls.forward_order)  # type: ignore[method-assign]

    def _initialize_weights(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        # A module on the meta device must not be marked as done: `post_init` comes again after `to_empty`.
        if not all(parameter.is_meta for parameter in (*module.parameters(False), *module.buffers(False))):
            super()._initialize_weights(module, *args, **kwargs)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        for buffer in (getattr(module, name) for name in getattr(module, "zeroed_buffers", ())):
            if buffer is not None and not getattr(buffer, "_is_hf_initialized", False):
                buffer.zero_()
        own = dict(module.named_parameters(recurse=False))
        loaded = {name: p for name, p in own.items() if getattr(p, "_is_hf_initialized", False)}
        if len(loaded) == len(own):
            return
        for name, parameter in loaded.items():  # initialisers write into stand-ins for what a checkpoint supplied
            setattr(module, name, nn.Parameter(torch.empty_like(parameter), requires_grad=False))
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Embedding):
            module.weight.normal_(0, self.config.initializer_range)
            if getattr(module, "bias", None) is not None:
                module.bias.zero_()  # type: ignore[union-attr, operator]
        elif hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]
        else:
            raise TypeError(f"{type(module).__name__} owns the parameters {list(own)}, so it needs `reset_parameters`")
        apply_initialisers(module)
        for name, parameter in loaded.items():
            setattr(module, name, parameter)

    def _returns_dict(self, return_dict: bool | None) -> bool:
        return self.config.return_dict is not False if return_dict is None else return_dict


class Decoder(Pretrained):
    """Subclasses name their `config_class` and `block_class`."""

    block_class: ClassVar[type[Block]]
    norm_name: ClassVar[str] = "norm"
    pads_embedding: ClassVar[bool] = True  # whether `pad_token_id` is the embedding's `padding_idx`
    sum_over_ranks: Callable[[Tensor], Tensor] | None = None  # where other ranks have other tokens of the batch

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
        self.build_layers(config)
        config.check_attention_layers({layer.layer_idx for layer in self.modules() if type(layer) is Attention})
        self.add_module(self.norm_name, self.block_class.build_norm(config))
        if config.attnres_block_size is not None:
            self.res_proj, self.res_norm = depth_scorer(config)
        stacks = nn.ModuleList(module for module in self.children() if isinstance(module, nn.ModuleList))
        shapes = sorted((name, list(p.shape)) for stack in stacks for name, p in stack.named_parameters())
        windows = [module.window_size for module in stacks.modules() if hasattr(module, "window_size")]
        self.cache_origin = (
            f"{config.model_type} with {config.num_hidden_layers} layers of width {config.hidden_size} "
            f"(shapes {zlib.crc32(str([shapes, windows]).encode()):08x})"
        )
        self.post_init()

    def build_layers(self, config: Any) -> None:
        """Whatever lies between the embeddings and the final norm. Its partner is `run_layers`."""
        self.layers = nn.ModuleList(self.block_class(config, index) for index in range(config.num_hidden_layers))

    def run_layers(self, flow: Flow) -> None:
        for block in self.layers:
            flow.through(block)

    def embed(self, input_ids: Tensor) -> Tensor:
        return self.embeddings(input_ids)

    @property
    def cache_slots(self) -> int:
        return self.config.num_hidden_layers

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings

    def set_input_embeddings(self, value: Any) -> None:
        self.embeddings = value

    def get_decoder(self) -> "Decoder":
        return self

    def check_cache(self, cache: Cache) -> None:
        """Raises if a model of another shape filled `cache`."""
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
        **kwargs: Any,
    ) -> BaseModelOutputWithPast | tuple:
        """Packed documents are marked by `cu_seqlens`, `cu_seq_lens_q`, `seq_idx` or restarting `position_ids`."""
        tokens = self._tokens(input_ids, inputs_embeds)
        if output_attentions or (output_attentions is None and self.config.output_attentions):
            warnings.warn("`output_attentions` is ignored: this model forms no attention weights", stacklevel=4)
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        cache, use_cache = self._cache(either_cache(past_key_values, kwargs.pop("cache", None)), use_cache)
        kwargs.pop("num_items_in_batch", None)
        wants_routers = kwargs.pop("output_router_logits", None) is not False
        batch = Batch.from_call(tokens, attention_mask, 0 if cache is None else cache.get_seq_length(), kwargs)
        x = batch.pack(tokens) if input_ids is None else self.embed(batch.pack(tokens))
        flow = Flow(x, batch, cache, use_cache, kwargs, [] if output_hidden_states else None)
        with nullcontext() if cache is None else cache.transaction():
            last = self.run_blocks(flow)
        if cache is not None and use_cache:
            cache.set_origin(self.cache_origin)
        states = tuple(flow.batch.unpack(state) for state in (*(flow.inputs or ()), last))
        fields = {CACHE_KEY: cache, "hidden_states": states if output_hidden_states else None}
        if routers := [x for logits in flow.logits.values() for x in logits if wants_routers]:
            fields[ROUTER_LOGITS] = tuple(flow.batch.unpack(x).flatten(0, 1) for x in routers)
        kind: Any = DecoderOutput if routers else BaseModelOutputWithPast
        output = kind(last_hidden_state=states[-1], **fields)
        return output if self._returns_dict(return_dict) else output.to_tuple()

    def run_blocks(self, flow: Flow) -> Tensor:
        """Returns the normalised final state."""
        self.run_layers(flow)
        x, earlier = flow.x, closed_sources(flow.carried)
        if earlier:
            x = mix_depths([*earlier, x], self.res_proj, self.res_norm)
        return getattr(self, self.norm_name)(x)

    def run_tokens(self, input_ids: Tensor, batch: Batch, states: StateProvider) -> Tensor:
        """The bare forward pass that CUDA graphs and the engine run: ids in the layout of `batch` to [B, T, D]."""
        return self.run_blocks(Flow(self.embed(input_ids), batch, states, True))

    def auxiliary_loss(self, router_logits: tuple[Tensor, ...], mask: Tensor) -> tuple[Tensor | None, float]:
        """The balancing loss of the mixtures of experts, and its factor. Sigmoid scores are scaled to a sum of 1."""
        moe = self.config.moe or {"layers": []}
        count = self.config.num_hidden_layers if moe.get("layers") is None else len(set(moe["layers"]))
        if count == 0:
            return None, 0.0
        logits = tuple(F.logsigmoid(x) if moe.get("scoring") == "sigmoid" else x for x in router_logits[-count:])
        return balancing_loss(logits, mask, int(moe["top_k"]), self.sum_over_ranks), moe.get("aux_loss_scale", 0.0)

    def _tokens(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        if input_ids is not None and inputs_embeds is None:
            check_tensor("input_ids", input_ids, ["B", "T"], dtypes=INTEGERS)
            return input_ids
        if inputs_embeds is not None and input_ids is None:
            check_tensor("inputs_embeds", inputs_embeds, ["B", "T", self.config.hidden_size])
            return inputs_embeds
        raise ValueError("give exactly one of `input_ids` and `inputs_embeds`")

    def _cache(self, given: Any, use_cache: bool | None) -> tuple[Cache | None, bool]:
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        if given is None and not use_cache:
            return None, False
        cache = Cache.from_legacy_cache(given)
        if cache is not given and isinstance(given, transformers.Cache):
            warnings.warn(
                f"the {type(given).__name__} stays empty: continue with the cache in the output", stacklevel=5
            )
        self.check_cache(cache)
        if self.training and torch.is_grad_enabled() and self.is_gradient_checkpointing:
            # The backward pass runs each block again, and would find the state advanced.
            if cache.batch_size is not None:
                raise ValueError("a filled cache cannot be used in training with gradient checkpointing")
            warnings.warn("`use_cache` is ignored in training with gradient checkpointing", stacklevel=5)
            return None, False
        return cache, use_cache
