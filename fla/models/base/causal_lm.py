"""A decoder with a language-model head."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from fla._compat.signatures import original
from fla._compat.torch_internals import unwrap_compiled
from fla.models.base import loss
from fla.models.base.cache import CACHE_KEY, Cache
from fla.models.base.decode_graph import DecodeGraphs
from fla.models.base.decoder import Decoder, WithDecoder
from fla.models.base.device_loop import generate_on_device
from fla.models.base.generation import FLAGenerationMixin, LoopCall, either_cache
from fla.models.base.kept_tensors import add_kept_tensors
from fla.models.base.outputs import CausalLMOutput
from fla.models.base.registry import register as register
from fla.models.base.wrappers import inherits_method
from fla.modules.fused_linear_cross_entropy import FusedLinearCrossEntropyLoss
from fla.modules.l2warp import l2_warp


class CausalLM(WithDecoder, FLAGenerationMixin):  # type: ignore[misc]
    """A decoder with a language-model head, built from a `config`. Subclasses name their `model_class`.

    A module assigned to `criterion` replaces the loss.
    """

    auto_name = "AutoModelForCausalLM"
    trains_without_logits: ClassVar[bool] = False  # whether `fuse_cross_entropy` selects the fused head in training
    forward_for_labels: ClassVar[Any] = None  # a subclass's `forward` that changes only calls with labels

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "model_class" in vars(cls):
            cls._tied_weights_keys = {"lm_head.weight": f"{cls.base_model_prefix}.embeddings.weight"}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        add_kept_tensors(self, config.kept_tensors)
        self.criterion: nn.Module | None = None
        self._decode_graphs = DecodeGraphs()
        self.post_init()

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def set_output_embeddings(self, new_embeddings: Any) -> None:
        self.lm_head = new_embeddings

    @property
    def num_experts_per_tok(self) -> int:
        """Where TRL reads the config's value on transformers 4."""
        return self.config.num_experts_per_tok

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        past_key_values: Any = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        logits_to_keep: int | Tensor | None = 0,
        num_items_in_batch: int | Tensor | None = None,
        *,
        cache: Any = None,
        num_logits_to_keep: int | Tensor | None = None,
        output_router_logits: bool | None = None,
        skip_logits: bool | None = None,
        return_token_accuracy: bool | None = False,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast | tuple:
        """Computes logits, and with targets the loss. `Decoder.forward` describes the other arguments.

        Args:
            labels: [B, T], shifted here. Targets of -100 do not count.
            logits_to_keep: The number of last positions that get logits (0 for all), or their indices [n]. Targets may
                cover just those; with targets for all positions it is disregarded.
            num_items_in_batch: The divisor of the summed loss, by default the number of targets.
            num_logits_to_keep: The older name of `logits_to_keep`, a number or [n].
            output_router_logits: Whether the output has the routers' logits.
            skip_logits: With targets, whether to leave `logits` out, so that they never exist all at once.
            return_token_accuracy: With targets, adds the share of them that have the largest logit.
            **kwargs: `shift_labels` [B, T] gives targets that are shifted already. The rest goes to the decoder.

        Returns:
            A `CausalLMOutput`, with `logits` [B, T, vocabulary].
        """
        cache = either_cache(past_key_values, cache)
        # Not a parameter: `Trainer` evaluates no loss unless a batch has every parameter with "label" in its name.
        shift_labels = kwargs.pop("shift_labels", None)
        if isinstance(num_logits_to_keep, Tensor) or num_logits_to_keep:
            logits_to_keep = num_logits_to_keep
        if labels is not None or shift_labels is not None:
            self.check_keywords_for_loss(kwargs)
        elif skip_logits:
            raise ValueError("`skip_logits` needs `labels` or `shift_labels`")
        only_logits = labels is None and shift_labels is None and not (output_hidden_states or kwargs)
        plain_step = only_logits and use_cache and return_dict and not isinstance(logits_to_keep, Tensor)
        if plain_step and isinstance(cache, Cache) and cache.graph_steps is not None:  # inside `generate`
            is_step = input_ids is not None and input_ids.shape[1:] == (1,)
            is_prompt = logits_to_keep == 1 and not output_attentions  # the decoder warns of those
            logits = cache.graph_steps(self, input_ids, attention_mask) if is_step or is_prompt else None
            if logits is not None:
                carried: dict[str, Any] = {CACHE_KEY: cache}
                return CausalLMOutput(logits=logits, **carried)
        with cache.transaction() if isinstance(cache, Cache) else nullcontext():
            output = self.get_decoder()(
                input_ids,
                attention_mask,
                inputs_embeds=inputs_embeds,
                past_key_values=cache,
                use_cache=use_cache,
                output_attentions=output_attentions,
                output_hidden_states=output_hidden_states,
                return_dict=True,
                **kwargs,
            )
            hidden, routers = output.last_hidden_state, getattr(output, "router_logits", None)
            fields = {CACHE_KEY: getattr(output, CACHE_KEY), "hidden_states": output.hidden_states}
            cu_seqlens = kwargs.get("cu_seqlens", kwargs.get("cu_seq_lens_q"))
            mask, value = attention_mask if cu_seqlens is None else None, None
            if labels is None and shift_labels is None:
                logits = self.lm_head(_kept_positions(hidden, logits_to_keep, mask))
            else:
                ignored = getattr(self.criterion, "ignore_index", loss.IGNORED)
                given = labels if shift_labels is None else shift_labels
                covers_all = not isinstance(given, Tensor) or given.shape[1:] == hidden.shape[1:2]
                scored = hidden if covers_all else _kept_positions(hidden, logits_to_keep, None)
                targets = loss.next_tokens(scored, labels, shift_labels, ignored)
                counted = targets if ignored == loss.IGNORED else targets.masked_fill(targets == ignored, loss.IGNORED)
                own = loss.TokenLoss(
                    counted,
                    num_items_in_batch,
                    bool(return_token_accuracy),
                    self.config.use_l2warp,
                    self.config.fuse_cross_entropy or self.config.fuse_linear_cross_entropy,
                )
                if skip_logits is None and self.config.fuse_linear_cross_entropy:
                    # `Trainer` predicts from the logits in evaluation. In a tuple they would shift the later entries.
                    skip_logits = self.training or not self._returns_dict(return_dict)
                value, fields["token_accuracy"], logits = self._loss(scored, targets, own, skip_logits)
        if routers and (value is not None or output_router_logits):
            fields["aux_loss"], factor = self.auxiliary_loss(routers, loss.real_tokens(hidden, mask, cu_seqlens))
            if value is not None and fields["aux_loss"] is not None:
                value = value + (factor * loss.share(counted, num_items_in_batch) * fields["aux_loss"]).to(value.device)
        if getattr(self.config, "output_router_logits", True) if output_router_logits is None else output_router_logits:
            fields["router_logits"] = routers
        result = CausalLMOutput(loss=value, logits=logits, **fields)  # type: ignore[arg-type]
        return result if self._returns_dict(return_dict) else result.to_tuple()

    def check_keywords_for_loss(self, keywords: dict[str, Any]) -> None:
        """Lets a subclass refuse keywords of its decoder that rule out a loss."""

    def auxiliary_loss(self, router_logits: tuple[Tensor, ...], mask: Tensor) -> tuple[Tensor | None, float]:
        """Returns the routers' loss over the tokens that `mask` [B * T] marks as real, and its factor in the loss."""
        experts = getattr(self.get_decoder(), "auxiliary_loss", None)
        return (None, 0.0) if experts is None else experts(router_logits, mask)

    def _loss(self, hidden: Tensor, targets: Tensor, own: loss.TokenLoss, skips: bool | None) -> tuple[Any, Any, Any]:
        """Returns the loss, the token accuracy and the logits."""
        config, head, criterion = self.config, self.lm_head, self.criterion
        fused = config.fuse_linear_cross_entropy
        fused = fused or (self.trains_without_logits and self.training and config.fuse_cross_entropy)
        skips = fused if skips is None else skips
        logits = None if skips else head(hidden)

        def builtin() -> tuple[Tensor, Tensor | None]:
            return own.of_hidden(head, hidden) if logits is None else own.of_logits(logits)

        if criterion is None:
            return *builtin(), logits
        if fused or isinstance(criterion, FusedLinearCrossEntropyLoss):
            if type(unwrap_compiled(head)) is not nn.Linear:
                raise TypeError("a `criterion` that takes the head's weight needs `lm_head` to be a plain Linear")
            value = loss.custom_loss(criterion, (hidden, targets, head.weight, head.bias), own.items)
        else:
            scores = head(hidden) if logits is None else logits
            value = loss.custom_loss(criterion, (scores.flatten(0, 1), targets.flatten().to(scores.device)), own.items)
            if own.l2warp:
                value = l2_warp(value, scores, loss.l2_penalty_factor(targets, own.items))
        with torch.no_grad():
            return value, builtin()[1] if own.accuracy else None, logits

    def graph_decoding(self, cache: Cache) -> AbstractContextManager[None]:
        """A context in which short prompts and one-token calls on `cache` replay CUDA graphs, where they can."""
        return self._decode_graphs.attached(self, cache) if self._has_plain_forward() else nullcontext()

    def _has_plain_forward(self) -> bool:
        """A graph runs `Decoder.run_tokens`, so it would miss whatever a subclass adds to either `forward`."""
        is_plain = original(type(self).forward) in (CausalLM.forward, self.forward_for_labels)
        return is_plain and original(type(self.get_decoder()).forward) is Decoder.forward

    def runs_bare_steps(self) -> bool:
        """Whether a step of `generate` is `Decoder.run_tokens` and the head, with nothing that a user adds."""
        hooks = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
        return self._has_plain_forward() and all(inherits_method(self, CausalLM, name) for name in hooks)

    def run_own_loop(self, call: LoopCall) -> Any:
        return generate_on_device(self, self._decode_graphs, call)

    def release_decode_graphs(self) -> None:
        """Frees the CUDA graphs that `generate` keeps between calls, with their state buffers."""
        self._decode_graphs.clear()

    def train(self, mode: bool = True) -> "CausalLM":
        if mode:
            self.release_decode_graphs()
        return super().train(mode)

    def _apply(self, *args: Any, **kwargs: Any) -> "CausalLM":
        self.release_decode_graphs()
        return super()._apply(*args, **kwargs)


def _kept_positions(hidden: Tensor, keep: int | Tensor | None, attention_mask: Tensor | None) -> Tensor:
    if isinstance(keep, Tensor):
        return hidden[:, keep]
    if keep is not None and keep < 0:
        raise ValueError(f"`logits_to_keep` must not be negative, got {keep}")
    length = hidden.shape[1]
    if not keep or attention_mask is None or length <= 1:
        return hidden[:, -(keep or 0) :]
    # A pad stands for the real token before it, so that `generate` continues right-padded sequences correctly.
    real = attention_mask[:, -length:].to(hidden.device) != 0
    latest = (torch.arange(length, device=hidden.device) * real).cummax(1).values
    return hidden.take_along_dim(latest[:, -keep:, None], 1)
