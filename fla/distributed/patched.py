"""Data and context parallelism for models of transformers that `fla.patch` has changed."""

from typing import Any

from torch import nn

from fla.interop.patch.decoder import find_decoder, outer_forward
from fla.interop.patch.layout import BOUNDARIES, document_starts, read_batch
from fla.interop.patch.loss import fused_forward
from fla.interop.patch.recipe import builder_of, facts_of
from fla.models.base.loss import IGNORED
from fla.utils.checks import INTEGERS, check_tensor


def is_patched(model: Any) -> bool:
    """Whether it is the outermost module of a patched model."""
    return builder_of(model) in (outer_forward, fused_forward)


def blocks(model: Any) -> list[nn.Module]:
    """Returns the blocks of the text model, each of which FSDP gathers on its own."""
    decoder = find_decoder(model) or model.get_decoder()
    return [block for stack in decoder.children() if isinstance(stack, nn.ModuleList) for block in stack]


def check(model: Any, sizes: dict[str, int]) -> None:
    """Raises a `ValueError` unless `model` can be spread over axes of these sizes."""
    name = type(model).__name__
    (head,) = facts_of(model)
    if head is None:
        raise ValueError(f"{name} must be patched with `loss=True`")
    for axis in ("pp", "ep", "tp"):
        if sizes[axis] > 1:
            raise ValueError(f"`{axis}` cannot split {name}: a patched model takes `dp_replicate`, `dp` and `cp`")
    if sizes["cp"] > 1 and builder_of(model) is not outer_forward:
        raise ValueError(f"`cp` cannot split {name}: it is no hybrid that was patched with `mixers=True`")
    if model.device.type == "meta":
        raise ValueError(f"{name} must hold its weights, and not be on the meta device")
    if getattr(model.config.get_text_config(), "output_router_logits", False):
        raise ValueError(f"the balancing loss of {name} would count one rank's tokens: turn `output_router_logits` off")
    # FSDP needs every rank to have gradients for the same parameters, each in one block.
    if any(path.endswith(".experts") and isinstance(module, nn.ModuleList) for path, module in model.named_modules()):
        raise ValueError(f"{name} has a module for each expert, which some ranks would skip: use transformers 5")
    parameters = [id(parameter) for block in blocks(model) for parameter in block.parameters()]
    if len(set(parameters)) < len(parameters):
        raise ValueError(f"the blocks of {name} share parameters, so they cannot be sharded one by one")


def prepare(model: Any, call: dict[str, Any], splits_sequences: bool) -> dict[str, Any]:
    """Returns the keywords of a micro-batch, with its documents read as the model would in one process."""
    for name, value in call.items():
        if name.startswith("pixel_values") and value is not None:
            raise ValueError(f"a step on a mesh takes text only, but the batch has `{name}`")
    if call.get("cu_seqlens") is not None:
        raise ValueError("a model of transformers takes no `cu_seqlens`: pass `position_ids` or `cu_seq_lens_q`")
    if builder_of(model) is not outer_forward or not (batch := read_batch(call["input_ids"], call)).documents:
        return call
    call = dict(call)
    if call.get("labels") is not None:  # a document's first token is no target for the document before it
        check_tensor("labels", call["labels"], call["input_ids"].shape, dtypes=INTEGERS)
        call["labels"] = call["labels"].masked_fill(document_starts(batch), IGNORED)
    if splits_sequences and batch.mask is None:  # `own_part` would miss a `seq_idx` beside `position_ids`
        call |= dict.fromkeys((*BOUNDARIES, "attention_mask")) | {"cu_seq_lens_q": batch.cu_seqlens}
    return call
