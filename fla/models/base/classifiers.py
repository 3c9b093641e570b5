"""Decoders with a classification head. `register` derives one of each kind for every model type."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForSequenceClassificationLoss, ForTokenClassification

from fla.models.base.cache import CACHE_KEY
from fla.models.base.decoder import WithDecoder
from fla.models.base.generation import either_cache
from fla.models.base.loss import real_tokens
from fla.models.base.outputs import ClassifierOutput
from fla.state.batch import Batch
from fla.utils.checks import INTEGERS, check_tensor


class Classifier(WithDecoder):
    """A decoder and a linear head, `score`, with `config.num_labels` outputs."""

    accepts_loss_kwargs = False  # the loss is a mean, which `Trainer` then averages over its micro-batches
    has_bias: ClassVar[bool]
    _keys_to_ignore_on_load_unexpected: ClassVar[list[str]] = [r"^lm_head\.", r"^mtp\."]  # type: ignore[misc]

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=self.has_bias)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        *,
        cache: Any = None,
        **kwargs: Any,
    ) -> ClassifierOutput | tuple:
        """Computes logits, and with labels the loss. `Decoder.forward` describes the other arguments.

        Args:
            labels: One for each row of logits. `config.problem_type` selects the loss, as in transformers.
            use_cache: By default, no cache is made.
        """
        cache = either_cache(past_key_values, cache)
        use_cache = False if use_cache is None and cache is None else use_cache
        decoder, kwargs = self.get_decoder(), {**kwargs, "position_ids": position_ids}
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "inputs_embeds": inputs_embeds}
        output = decoder(**inputs, past_key_values=cache, use_cache=use_cache, return_dict=True, **kwargs)
        hidden, loss = output.last_hidden_state, None
        logits = self.score(self.features(hidden, input_ids, attention_mask, kwargs))
        if labels is not None:
            loss = self.loss_of(logits, labels)
            if output.router_logits:
                cu_seqlens = kwargs.get("cu_seqlens", kwargs.get("cu_seq_lens_q"))
                real = real_tokens(hidden, attention_mask if cu_seqlens is None else None, cu_seqlens)
                balance, factor = decoder.auxiliary_loss(output.router_logits, real)
                loss = loss if balance is None else loss + factor * balance.to(loss.device)
        fields = {"loss": loss, "logits": logits, CACHE_KEY: getattr(output, CACHE_KEY)}
        result = ClassifierOutput(**fields, hidden_states=output.hidden_states)
        return result if self._returns_dict(return_dict) else result.to_tuple()

    def features(self, hidden: Tensor, ids: Tensor | None, mask: Tensor | None, keywords: dict[str, Any]) -> Tensor:
        """Maps the decoder's output [B, T, D] to the head's input."""
        raise NotImplementedError

    def loss_of(self, logits: Tensor, labels: Tensor) -> Tensor:
        raise NotImplementedError


class SequenceClassifier(Classifier):
    """Scores the last real token of each sequence, or of each packed document. It serves as a reward model.

    Without an `attention_mask`, trailing tokens that equal `pad_token_id` count as padding.
    """

    has_bias = False

    def features(self, hidden: Tensor, ids: Tensor | None, mask: Tensor | None, keywords: dict[str, Any]) -> Tensor:
        length, pad = hidden.shape[1], self.config.pad_token_id
        batch = Batch.from_call(hidden, None if mask is None else mask[:, mask.shape[1] - length :], 0, dict(keywords))
        if mask is None and not batch.documents and ids is not None and pad is not None:
            last = (torch.arange(length, device=ids.device) * (ids != pad)).amax(1).to(hidden.device)
            return hidden.take_along_dim(last[:, None, None], 1)[:, 0]
        cu_seqlens = batch.cu_seqlens_on(hidden.device).to(hidden.device)
        zero_then_tokens = F.pad(batch.pack(hidden).flatten(0, 1), (0, 0, 1, 0))
        return zero_then_tokens[torch.where(cu_seqlens.diff() > 0, cu_seqlens[1:], 0)]

    def loss_of(self, logits: Tensor, labels: Tensor) -> Tensor:
        if labels.shape[:1] != logits.shape[:1]:
            raise ValueError(f"`labels` needs one entry for each of {len(logits)} sequences, got {list(labels.shape)}")
        return ForSequenceClassificationLoss(labels=labels, pooled_logits=logits.float(), config=self.config)


class TokenClassifier(Classifier):
    """Scores every token. Labels [B, T] are not shifted, and those of -100 do not count."""

    has_bias = True

    def features(self, hidden: Tensor, ids: Tensor | None, mask: Tensor | None, keywords: dict[str, Any]) -> Tensor:
        return F.dropout(hidden, getattr(self.config, "classifier_dropout", None) or 0.0, self.training)

    def loss_of(self, logits: Tensor, labels: Tensor) -> Tensor:
        check_tensor("labels", labels, logits.shape[:-1], dtypes=INTEGERS)
        return ForTokenClassification(logits=logits, labels=labels.long().contiguous(), config=self.config)
