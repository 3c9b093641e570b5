"""Context parallelism for models: each rank has some of the tokens, and a layer's past lies on earlier ranks."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.distributed.inheritance import check_inherited
from fla.layers.base.mixer import Mixer
from fla.ops.core.recurrence import Recurrence
from fla.ops.cp.attention import continue_positions, with_earlier_ranks
from fla.ops.cp.comm import preceding
from fla.ops.cp.context import FLACPContext
from fla.ops.softmax.attention import attention
from fla.ops.softmax.kv import KVView, Mask, PackedKV
from fla.ops.softmax.varlen import RowFunction, Tensors, each, on_sequences
from fla.state.batch import Batch
from fla.state.eager import EagerState


def check(model: nn.Module) -> None:
    """Raises a `ValueError` that names the first mixer whose sequence cannot be split."""
    for layer in model.modules():
        if isinstance(layer, Mixer):
            if not layer.context_parallel:
                raise ValueError(f"`cp` cannot split {type(layer).__name__}: it does not declare `context_parallel`")
            check_inherited("cp", layer, "context_parallel")


def own_part(keywords: dict[str, Any], group: Any, ignored: int) -> dict[str, Any]:
    """Packs the sequences of a model's call, pads them to a multiple of the ranks, and keeps this rank's part."""
    keywords = dict(keywords)
    tokens, targets = keywords.pop("input_ids"), keywords.pop("shift_labels")
    batch = Batch.from_call(tokens, keywords.pop("attention_mask", None), 0, keywords)
    if batch.mask is not None:
        raise ValueError("`cp` takes no padding in `attention_mask`: pack the documents, or pad with ignored labels")
    cu_seqlens = list(range(0, tokens.numel() + 1, batch.length)) if batch.cu_seqlens is None else batch.host_cu_seqlens
    spare = -tokens.numel() % group.size()
    context = FLACPContext([*cu_seqlens, tokens.numel() + spare], group, tokens)
    start = context.rank * context.length
    for name, x, filler in (("input_ids", tokens, 0), ("shift_labels", targets, ignored)):
        keywords[name] = F.pad(x.flatten(), (0, spare), value=filler)[None, start : start + context.length]
    real = context.cu_seqlens.clamp_max(max(cu_seqlens[-1] - start, 0))  # routers count only these
    return keywords | {"cu_seqlens": real, "cp_context": context}


def split_block(block: nn.Module) -> None:
    block.register_forward_pre_hook(_past_from_ranks, with_kwargs=True)


def _past_from_ranks(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...] | None:
    if kwargs.get("cp_context") is None:
        return None
    kwargs = dict(kwargs)
    hidden_states, batch, _cache, *rest = args  # of `Block.forward`
    return (hidden_states, batch, ContextParallelState(kwargs.pop("cp_context")), *rest), kwargs


class ContextParallelState(EagerState):
    """Both a block's `StateProvider` and the state that it opens. Nothing outlives the call."""

    def __init__(self, context: FLACPContext) -> None:
        super().__init__(Batch(1, context.length, context.cu_seqlens, documents=True))
        self.context = context

    def open_layer(self, layer_idx: int, batch: Batch, keep: bool) -> "ContextParallelState":
        return self

    def conv(self, convolution: nn.Module, x: Tensor, alone: bool = False) -> Tensor:
        return convolution(x, cp_context=self.context)[0]

    def recur(self, recurrence: Recurrence, *inputs: Any, initial_state: Any = None, **options: Any) -> Any:
        if initial_state is not None:
            raise ValueError("`cp` cannot split a layer that gives `state.recur` an `initial_state`")
        if recurrence.context_parallel is None:
            raise ValueError("`cp` cannot split this layer: its `Recurrence` has no `context_parallel` form")
        output, _ = recurrence.context_parallel(*inputs, cp_context=self.context, **options)
        return output

    def attend_with(
        self, function: RowFunction, queries: Tensors, steps: Tensors, window: int | None = None, append: bool = True
    ) -> Tensor:
        entries, cu_keys = self._from_sequence_start(steps, append)
        return on_sequences(function, queries, entries, self.context.own_cu_seqlens, cu_keys)

    def kv_view(
        self,
        entries: Tensors,
        window: int | None = None,
        append: bool = True,
        gathers_prefill: bool = False,
        follows_longest: bool = False,
    ) -> KVView:
        (k, v, *extras), cu_keys = self._from_sequence_start(entries, append)
        cu_seqlens = self.context.cu_seqlens
        return KVView(PackedKV(k, v, cu_seqlens.new_tensor(cu_keys)), tuple(extras), cu_seqlens)

    def _from_sequence_start(self, entries: Tensors, append: bool) -> tuple[list[Any], list[int]]:
        """Prepends all that earlier ranks hold of the first sequence. Returns that, and the new boundaries."""
        if not append:
            raise ValueError("`cp` cannot split a layer that computes its KV cache from the history (`append=False`)")
        joined = each(lambda x: torch.cat([preceding(x, self.context, None), x], 1), entries)
        return joined, [0, *(end + self.context.pre_num_conv_tokens for end in self.context.own_cu_seqlens[1:])]

    def history(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("`cp` cannot split a layer that calls `state.history`")

    def positions(self, x: Tensor) -> Tensor:
        return continue_positions(super().positions(x), self.context)

    def keys(self, k: Tensor, v: Tensor, window: int | None = None) -> Callable[[Tensor], Tensor]:
        kv = with_earlier_ranks(k, v, self.context, window)
        return lambda q: attention(q, kv, Mask(window=window), cu_seqlens=self.context.cu_seqlens)
