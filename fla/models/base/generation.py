"""`generate` for models whose cache is `Cache`, on every supported release of transformers.

Releases disagree on how to say which tokens are new. So one rule replaces them all: the attention mask covers the
whole history, the cache knows how much of it has been seen, and the rest is new.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin

from fla.models.base.cache import CACHE_KEY, Cache
from fla.models.base.wrappers import count_virtual_tokens, is_wrapped_by_trl
from fla.state.batch import check_mask_values

_NOT_FOR_FORWARD = (
    "labels",
    "cache_position",
    "next_sequence_length",
    "is_first_iteration",
    "tokenizer",
    "assistant_tokenizer",
)
_NO_PAGED_CACHE = (
    "`cache_implementation='paged'` and transformers' continuous batching cannot hold this model's states: "
    "use `fla.serving.Engine`"
)


class LoopCall(NamedTuple):
    """The arguments of one of transformers' decoding loops, on a cache.

    Attributes:
        options: The loop's own, such as `logits_processor`.
        keywords: Those for the model.
        chunk: `prefill_chunk_size`.
        cache_is_given: Whether the caller of `generate` passed the cache in.
    """

    input_ids: Tensor
    config: Any
    cache: Cache
    options: dict[str, Any]
    keywords: dict[str, Any]
    chunk: int | None
    speculates: bool
    may_use_graphs: bool
    cache_is_given: bool


def _around(loop: Callable[..., Any], speculates: bool = False, is_replaceable: bool = True) -> Callable[..., Any]:
    """One of transformers' decoding loops. If it fails, the cache is restored."""

    loop_parameters = frozenset(inspect.signature(loop).parameters)

    @wraps(loop)  # `generate` reads the signature
    def run(self: "FLAGenerationMixin", input_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        theirs = getattr(super(FLAGenerationMixin, self), loop.__name__)
        call = self._check_loop(input_ids, kwargs, loop_parameters, speculates)
        if call is None:
            return theirs(input_ids, *args, **kwargs)
        if is_replaceable and not args and (output := self.run_own_loop(call)) is not None:
            return output
        with self._stepping(call):
            return theirs(input_ids, *args, **kwargs)

    return run


class FLAGenerationMixin(GenerationMixin):
    """List it after the `PreTrainedModel` base. `forward` must accept the cache as `past_key_values`."""

    _sample = _around(GenerationMixin._sample)
    _beam_search = _around(GenerationMixin._beam_search, is_replaceable=False)
    _assisted_decoding = _around(GenerationMixin._assisted_decoding, speculates=True)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._supports_cache_class = True  # type: ignore[attr-defined]  # here, to outrank `PreTrainedModel`

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    @wraps(GenerationMixin.generate)
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        cache = either_cache(kwargs.pop("past_key_values", None), kwargs.pop("cache", None))
        return super().generate(*args, **kwargs, **({} if cache is None else {CACHE_KEY: cache}))  # type: ignore[misc]

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> NoReturn:
        """transformers' continuous batching pages keys and values only."""
        raise NotImplementedError(_NO_PAGED_CACHE)

    def generate_batch(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(_NO_PAGED_CACHE)

    def _prepare_cache_for_generation(  # type: ignore[override]
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        for option in ("penalty_alpha", "dola_layers"):
            if getattr(generation_config, option, None):
                raise ValueError(f"`{option}` selects a way of decoding that does not work on recurrent state")
        kind = generation_config.cache_implementation
        if kind == "paged":
            raise NotImplementedError(_NO_PAGED_CACHE)
        if kind not in (None, "dynamic", "dynamic_full", "offloaded"):
            warnings.warn(f"`cache_implementation={kind!r}` is ignored: this model has its own cache", stacklevel=4)
        given = either_cache(model_kwargs.pop("past_key_values", None), model_kwargs.pop("cache", None))
        cache = Cache.from_legacy_cache(given)
        generation_config._cache_is_given = cache is given  # type: ignore[attr-defined]  # this call's own copy
        if generation_config.use_cache is not False:
            cache.offloading |= kind == "offloaded"
            model_kwargs[CACHE_KEY] = cache
        elif cache.get_seq_length():
            raise ValueError("a filled cache was given with `use_cache=False`")

    def prepare_inputs_for_generation(  # type: ignore[override]
        self,
        input_ids: Tensor | None = None,
        past_key_values: Any = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = True,
        logits_to_keep: int | Tensor | None = None,
        cache: Any = None,
        position_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        cache = either_cache(past_key_values, cache)
        cache = None if cache is None else Cache.from_legacy_cache(cache)
        seen = 0 if cache is None else self._tokens_seen(cache)
        name, tokens = _prompt(input_ids, inputs_embeds, attention_mask)
        total = tokens.shape[1] if attention_mask is None else attention_mask.shape[1]
        new = total - seen
        if attention_mask is None:  # a caller's own loop, which may bring just its latest token
            new = kwargs.get("next_sequence_length") or (1 if total == 1 else new)
        if not 0 < new <= tokens.shape[1]:
            raise ValueError(
                f"{seen} cached tokens and {tokens.shape[1]} given ones do not make a history of {total}: "
                "pass the whole sequence with at least one new token, and an `attention_mask` over all of it"
            )
        inputs = {key: value for key, value in kwargs.items() if key not in _NOT_FOR_FORWARD}
        if position_ids is not None:
            inputs["position_ids"] = _last_positions(position_ids, total, new)
        if logits_to_keep is not None:
            inputs["logits_to_keep"] = logits_to_keep
        device = self.device  # type: ignore[attr-defined]  # "meta" if the weights are offloaded
        inputs[name] = tokens[:, -new:].to(tokens.device if device.type == "meta" else device)
        return {
            "input_ids": None,
            **inputs,
            # PEFT's prompt learning looks for the cache under the name that the installed transformers uses.
            CACHE_KEY if count_virtual_tokens(self) else "past_key_values": cache,
            "attention_mask": attention_mask,
            "use_cache": use_cache,
        }

    def _tokens_seen(self, cache: Cache) -> int:
        """Counts the cached tokens that the caller's mask covers."""
        return max(cache.get_seq_length() - count_virtual_tokens(self), 0)

    def _check_loop(
        self, input_ids: Tensor, kwargs: dict[str, Any], loop_parameters: frozenset[str], speculates: bool
    ) -> LoopCall | None:
        """Checks the cache against a decoding loop's `kwargs`, and edits those. Returns None without a cache."""
        config, cache = kwargs["generation_config"], kwargs.get(CACHE_KEY)
        chunk, config.prefill_chunk_size = config.prefill_chunk_size, None  # some releases replay a cache's history
        if cache is None:
            if speculates or chunk is not None:
                raise ValueError("speculative decoding and `prefill_chunk_size` need `use_cache=True`")
            return None
        if chunk is not None and chunk < 1:
            raise ValueError(f"`prefill_chunk_size` must be positive, got {chunk}")
        embeds = kwargs.get("inputs_embeds")
        tokens = input_ids if embeds is None else embeds
        if kwargs.get("attention_mask") is None:  # newer releases drop a mask of ones, and note its length
            length = getattr(config, "_mask_length", None) or tokens.shape[1]
            kwargs["attention_mask"] = input_ids.new_ones(len(tokens), length)
        length, drafts = kwargs["attention_mask"].shape[1], getattr(config, "is_assistant", False)
        if (positions := kwargs.get("position_ids")) is not None:  # like the mask, they must cover the history
            kwargs["position_ids"] = F.pad(positions, (max(length - positions.shape[-1], 0), 0))
        if count_virtual_tokens(self) and (speculates or drafts or chunk is not None or cache.get_seq_length()):
            raise ValueError(
                "PEFT's prompt learning feeds one token at a time after the prompt, so it cannot be combined with "
                "speculative decoding, `prefill_chunk_size` or a filled cache"
            )
        if speculates and (length != input_ids.shape[1] or embeds is not None):
            raise ValueError("speculative decoding needs the whole sequence as `input_ids`, and no `inputs_embeds`")
        if input_ids.shape[1] and embeds is not None and embeds.shape[1] != length:
            raise ValueError("beside `input_ids`, `inputs_embeds` must cover the whole `attention_mask`")
        if drafts and cache.get_seq_length() >= length:  # older releases say `crop(0)` for "keep nothing"
            cache.reset()
        if 0 < cache.get_seq_length() < length and not drafts:  # transformers itself keeps an assistant's cache in step
            check_mask_values(kwargs["attention_mask"])
            cache.check_history(input_ids, kwargs["attention_mask"])
        real, seen = kwargs["attention_mask"] != 0, cache.get_seq_length()
        if 0 < seen < length and (real[:, :seen].any(1) & ~real[:, seen:].any(1)).any():
            raise ValueError("`attention_mask` hides every new token of a row, so nothing predicts its next one")
        options = {name: value for name, value in kwargs.items() if name in loop_parameters}
        keywords = {name: value for name, value in kwargs.items() if name not in loop_parameters}
        may_use_graphs, is_given = self._may_use_graphs(config), getattr(config, "_cache_is_given", True)
        return LoopCall(input_ids, config, cache, options, keywords, chunk, speculates, may_use_graphs, is_given)

    @contextmanager
    def _stepping(self, call: LoopCall) -> Iterator[None]:
        """Prepares the cache for a loop of transformers."""
        cache, rolls_back = call.cache, call.speculates or getattr(call.config, "is_assistant", False)
        with cache.transaction(), ExitStack() as stack:
            # What is fed here is not recorded, so a long prompt costs speculation no memory.
            if call.chunk is not None or (rolls_back and not call.config.output_hidden_states):
                self.feed_ahead(call)
            if call.speculates and not cache.is_recording:
                stack.callback(cache.deactivate_past_recording)
            if rolls_back:
                cache.activate_past_recording()
            elif call.may_use_graphs:
                stack.enter_context(self.graph_decoding(cache))
            yield

    def _may_use_graphs(self, config: GenerationConfig) -> bool:
        if is_wrapped_by_trl(self):  # its rollouts always set `disable_compile`, against `torch.compile`
            config = self.generation_config  # type: ignore[attr-defined]
        return not config.disable_compile

    def graph_decoding(self, cache: Cache) -> AbstractContextManager[None]:
        """A context around the decoding loop, in which a model may run its one-token steps on `cache` faster."""
        return nullcontext()

    def runs_bare_steps(self) -> bool:
        """Whether a loop may run the model's decoder and head itself, in place of `forward`."""
        return False

    def run_own_loop(self, call: LoopCall) -> Any:
        """Lets a model return the loop's output by other means. None leaves the call to transformers."""

    def feed_ahead(self, call: LoopCall) -> None:
        """Runs the prompt in chunks, up to the first token that is the last real one of its row."""
        inputs, chunk = self.prepare_inputs_for_generation(call.input_ids, **call.keywords), call.chunk
        mask, seen = inputs["attention_mask"], inputs["past_key_values"].get_seq_length()
        end = mask.shape[1] - 1 - int((mask != 0).flip(1).int().argmax(1).max())
        per_token = [key for key in ("input_ids", "inputs_embeds", "position_ids") if inputs.get(key) is not None]
        for start in range(seen, end, chunk or end + 1):
            stop = min(start + (chunk or end), end)
            part = {key: inputs[key][:, start - seen : stop - seen] for key in per_token}
            self(**{**inputs, **part, "attention_mask": mask[:, :stop]})  # type: ignore[operator]


def either_cache(past_key_values: Any, cache: Any) -> Any:
    if past_key_values is not None and cache is not None and past_key_values is not cache:
        raise ValueError("`cache` is another name for `past_key_values`: give only one")
    return cache if past_key_values is None else past_key_values


def _prompt(input_ids: Tensor | None, inputs_embeds: Tensor | None, mask: Tensor | None) -> tuple[str, Tensor]:
    """Embeddings stand for the prompt until the first new token, which lengthens both `input_ids` and the mask."""
    if inputs_embeds is not None:
        is_whole_history = mask is not None and mask.shape[1] == inputs_embeds.shape[1]
        if is_whole_history or input_ids is None or input_ids.shape[1] == 0:
            return "inputs_embeds", inputs_embeds
    if input_ids is None:
        raise ValueError("give `input_ids` or `inputs_embeds`")
    return "input_ids", input_ids


def _last_positions(position_ids: Tensor, total: int, new: int) -> Tensor:
    missing = max(total - position_ids.shape[1], 0) if position_ids.shape[1] != new else 0
    continued = position_ids[:, -1:] + 1 + torch.arange(missing, device=position_ids.device)  # not all releases do it
    return torch.cat([position_ids, continued], 1)[:, -new:]
