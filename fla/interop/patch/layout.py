"""Finds the padding and the packed documents of a call once, in the decoder, and hands them to its layers."""

from typing import Any

import torch
from torch import Tensor, nn

from fla.ops.cp.attention import continue_positions
from fla.ops.cp.context import FLACPContext, local_cu_seqlens
from fla.state.batch import Batch, token_positions

LAYOUT = "fla_layout"  # the keyword; a checkpointed block keeps its keywords for the backward pass
BOUNDARIES = ("position_ids", "cu_seq_lens_q", "seq_idx")
CACHE_NAMES = ("cache", "past_key_values", "past_key_value", "cache_params")


class Layout:
    """The sequences of one call. Not a dataclass, which FSDP would take apart and rebuild for each block.

    Attributes:
        batch: The padding and the documents.
        replaces_mask: Whether the softmax layers follow `batch`, because transformers' mask was not built.
        cp_context: This rank's share of the tokens under context parallelism.
        readers: The ids of the layers that have received this layout.
    """

    def __init__(self, batch: Batch, replaces_mask: bool = False, cp_context: FLACPContext | None = None) -> None:
        self.batch, self.replaces_mask, self.cp_context = batch, replaces_mask, cp_context
        self.readers: set[int] = set()

    def note_reader(self, module: nn.Module) -> None:
        if self.batch.documents and not torch.compiler.is_compiling():
            self.readers.add(id(module))

    def batch_for(self, layer: nn.Module, device: torch.device) -> Batch:
        """Returns the batch on `device`, and notes that `layer` follows it."""
        self.note_reader(layer)
        batch = self.batch
        return batch if batch.cu_seqlens is None or batch.cu_seqlens.device == device else batch.to(device)


def find_cache(arguments: dict[str, Any]) -> Any:
    """Returns the cache among a call's arguments, under any name that it has had, or None."""
    for name in CACHE_NAMES:
        if arguments.get(name) is not None:
            return arguments[name]
    return None


def is_padding_mask(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 2


def read_batch(x: Tensor, arguments: dict[str, Any]) -> Batch:
    """Finds the sequences in `x` [B, T, ...] from the arguments of a call to one of transformers' models."""
    rows, length = x.shape[:2]
    mask, cached = arguments.get("attention_mask"), find_cache(arguments) is not None
    if cached and length == 1:
        return Batch(rows, length)
    padding = mask if is_padding_mask(mask) else None
    seen = 0 if padding is None else max(padding.shape[1] - length, 0)
    boundaries = {name: arguments[name] for name in BOUNDARIES if arguments.get(name) is not None}
    # A static cache comes with masks that are built already, and the positions of its pads would look like restarts.
    if boundaries and not (cached and mask is not padding):
        return _read_documents(x, padding, seen, boundaries, cached)
    return Batch(rows, length) if padding is None else Batch.from_mask(x, padding, seen)


@torch.compiler.disable  # what the model does next depends on whether there are documents
def _read_documents(x: Tensor, padding: Tensor | None, seen: int, boundaries: dict[str, Any], cached: bool) -> Batch:
    positions = boundaries.get("position_ids")
    if positions is not None and positions.ndim == 3:
        if positions.shape[0] == 4:  # the text's own positions, then time, height and width
            boundaries["position_ids"] = positions[0]
        else:  # each axis stands still or falls back inside an image, but all are 0 only where a document starts
            del boundaries["position_ids"]
            boundaries.setdefault("seq_idx", (positions == 0).all(0).cumsum(-1))
    if cached and len(boundaries.get("cu_seq_lens_q", ())) == len(x) + 1:  # from `generate`: one sequence a row
        del boundaries["cu_seq_lens_q"]
    labels = boundaries.pop("seq_idx", None)
    batch = Batch.from_call(x, padding, seen, boundaries)
    if labels is not None and not batch.documents:  # `position_ids` may count through the documents
        batch = Batch.from_call(x, padding, seen, {"seq_idx": labels})
    if batch.documents and cached:
        raise ValueError(
            "packed documents cannot be combined with a cache, which holds one sequence for each row: "
            "pass no cache, or no boundaries in `position_ids`, `cu_seq_lens_q` and `seq_idx`"
        )
    return batch


def read_layout(x: Tensor, arguments: dict[str, Any]) -> Layout:
    """Finds the layout of a model's call on `x` [B, T, ...]. Under context parallelism it edits `arguments`."""
    context = arguments.pop("cp_context", None)
    if context is None:
        return Layout(read_batch(x, arguments))
    excluded = {name: arguments.get(name) for name in ("attention_mask", "cu_seq_lens_q", "seq_idx", *CACHE_NAMES)}
    cu_seqlens = local_cu_seqlens(context, x if x.ndim == 3 else x.float(), **excluded)  # it expects no token ids
    if arguments.get("labels") is not None and arguments.get("shift_labels") is None:
        raise ValueError("`cp_context` needs `shift_labels`: the target of this rank's last token is on the next rank")
    arguments.pop("cu_seqlens", None)  # the context has them
    if arguments.get("position_ids") is None:
        arguments["position_ids"] = continue_positions(token_positions(x, 0, cu_seqlens), context)
    return Layout(Batch(1, context.length, cu_seqlens, documents=True), cp_context=context)


def document_starts(batch: Batch) -> Tensor:
    """[B, T], true at the first token of each packed document."""
    assert batch.cu_seqlens is not None
    tokens = batch.rows * batch.length if batch.index is None else len(batch.index)
    starts = torch.zeros(tokens + 1, dtype=torch.bool, device=batch.cu_seqlens.device)
    return batch.unpack(starts.index_fill(0, batch.cu_seqlens.long(), True)[None, :-1])
