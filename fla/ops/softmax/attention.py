"""Causal softmax attention on PyTorch's fused kernels, arranged so that no mask grows with the square of the length.

q is [B, T, H, d], and k and v are [B, S, H_kv, d]. A window of W shows W keys, the query's own included.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.softmax.sdpa import attend_visible, fused
from fla.ops.softmax.varlen import on_sequences
from fla.utils.checks import check_offset_values

_QUERY_BLOCK = 512


def attend_rows(q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """Each row is one sequence with no history."""
    rows, length = q.shape[:2]
    if window is None or length <= window:
        return fused(q, k, v, causal=True)
    # The first W queries are plainly causal. Each block of later ones sees the same band, so they share one mask.
    block = min(max(window, 64), 4 * _QUERY_BLOCK)
    span, spare = block + window - 1, (window - length) % block

    def blocks(x: Tensor, size: int) -> Tensor:
        return F.pad(x, (0, 0, 0, 0, 0, spare)).unfold(1, size, block).movedim(-1, 2).flatten(0, 1).contiguous()

    band = torch.ones(block, span, dtype=torch.bool, device=q.device).triu().tril(window - 1)
    first = fused(q[:, :window], k[:, :window], v[:, :window], causal=True)
    later = fused(blocks(q[:, window:], block), blocks(k[:, 1:], span), blocks(v[:, 1:], span), band)
    return torch.cat([first, later.reshape(rows, -1, *later.shape[2:])[:, : length - window]], 1)


def attend_packed(q: Tensor, k: Tensor, v: Tensor, bounds: list[int], window: int | None) -> Tensor:
    """One row of sequences with no history."""
    return on_sequences(lambda q, k, v, first: attend_rows(q, k, v, window).to(q.dtype), (q,), (k, v), bounds)


def attend_history(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, window: int | None) -> Tensor:
    """The queries are the last positions of the keys, of which row n's last `lengths[n]` are real."""
    steps, outputs = k.shape[1], []
    for start in range(0, q.shape[1], _QUERY_BLOCK):
        block = q[:, start : start + _QUERY_BLOCK]
        first = steps - q.shape[1] + start
        low, high = 0 if window is None else max(first - window + 1, 0), first + block.shape[1]
        visible = None
        if block.shape[1] > 1 or lengths is not None:
            keys = torch.arange(low, high, device=q.device)
            age = torch.arange(first, high, device=q.device)[:, None] - keys
            visible = ((age >= 0) & (age < (window or steps)))[None]
            if lengths is not None:  # a pad sees itself, since a softmax over nothing is NaN
                visible = (visible & (keys >= steps - lengths[:, None, None])) | (age == 0)
        outputs.append(attend_visible(block, k[:, low:high], v[:, low:high], visible))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


# How the work is divided depends on the lengths, so the compiler is given one opaque op.
_READS_ON_HOST = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
_TAGS: dict[str, Any] = {"tags": _READS_ON_HOST} if _READS_ON_HOST else {}


def _attend(q: Tensor, k: Tensor, v: Tensor, bounds: list[int] | None, window: int | None) -> Tensor:
    if bounds is None:
        return attend_rows(q, k, v, window).to(q.dtype)
    check_offset_values("cu_seqlens", bounds, q.shape[1])
    return attend_packed(q, k, v, bounds, window)


@torch.library.custom_op("fla::softmax_attention", mutates_args=(), **_TAGS)
def attend_compiled(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, window: int | None) -> Tensor:
    return _attend(q, k, v, None if cu_seqlens is None else cu_seqlens.tolist(), window).contiguous()


@torch.library.custom_op("fla::softmax_attention_backward", mutates_args=(), **_TAGS)
def _gradients(
    do: Tensor, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, window: int | None
) -> list[Tensor]:
    bounds = None if cu_seqlens is None else cu_seqlens.tolist()
    pull_back = torch.func.vjp(lambda *qkv: _attend(*qkv, bounds, window), q, k, v)[1]  # type: ignore[call-arg]
    return [gradient.contiguous() for gradient in pull_back(do)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.window = inputs[4]


attend_compiled.register_fake(lambda q, k, v, *_: q.new_empty(*q.shape[:3], v.shape[3]))
_gradients.register_fake(lambda do, q, k, v, *_: [x.new_empty(x.shape) for x in (q, k, v)])
attend_compiled.register_autograd(
    lambda ctx, do: (*_gradients(do, *ctx.saved_tensors, ctx.window), None, None), setup_context=_save
)
