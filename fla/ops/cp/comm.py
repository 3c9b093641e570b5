"""Differentiable communication between the ranks of a context-parallel group.

Every rank must reach each exchange in the backward pass too. So a result that a rank does not need is masked or empty,
but never left out of its graph.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from fla.ops.cp.context import FLACPContext

__all__ = ["conv_cp_send_recv_bwd", "conv_cp_send_recv_fwd"]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back, y = (received, sent, group), x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(y, x.contiguous(), received, sent, group)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return exchange(dy, *ctx.way_back), None, None, None


def exchange(x: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
    """Deals the rows of `x` to the ranks, `sent[r]` to rank r, and joins the `received[r]` that come from each."""
    return _Exchange.apply(x, sent, received, group)


def shift(x: Tensor, distance: int, group: Any) -> Tensor:
    """The `x` of the rank `distance` before this one, or zeros if there is none."""
    rank, ranks = dist.get_rank(group), range(dist.get_world_size(group))
    sent, received = ([int(other == rank + step) for other in ranks] for step in (distance, -distance))
    return exchange(x[None][: sum(sent)], sent, received, group).sum(0, dtype=x.dtype)


def conv_cp_send_recv_fwd(tails: Tensor, group: Any) -> Tensor:
    """The previous rank's `tails`. The first rank gets zeros."""
    return shift(tails, 1, group)


def conv_cp_send_recv_bwd(d_initial_state: Tensor, group: Any) -> Tensor:
    """The next rank's `d_initial_state`. The last rank gets zeros."""
    return shift(d_initial_state, -1, group)


def preceding(x: Tensor, context: FLACPContext, limit: int | None) -> Tensor:
    """The tokens of this rank's first sequence that come before `x` [1, T, ...]: all, or the last `limit`."""
    counts = [count if limit is None else min(count, limit) for count in context.earlier]
    if not any(counts):
        return x[:, :0]

    def supplied(giver: int, taker: int) -> int:  # always the giver's last tokens
        missing = counts[taker] - (taker - giver - 1) * context.length
        return min(max(missing, 0), context.length) if giver < taker else 0

    sent = [supplied(context.rank, taker) for taker in range(len(counts))]
    received = [supplied(giver, context.rank) for giver in range(len(counts))]
    rows = torch.cat([x[0, context.length - count :] for count in sent])
    return exchange(rows, sent, received, context.group)[None]


def for_first_sequence(state: Tensor, context: FLACPContext) -> Tensor:
    """`state` [1, ...], followed by zeros for this rank's other sequences."""
    return F.pad(state, (0, 0) * (state.ndim - 1) + (0, len(context.own_cu_seqlens) - 2))


def entering_states(maps: Tensor, width: int, context: FLACPContext) -> Tensor:
    """The initial states of this rank's sequences, by a prefix scan in log2(`reach`) rounds.

    `maps` [1, ..., K, width + m] is [N | M] for the tail's map S -> M S + N. One column stands for a diagonal M,
    and none is needed up to a `reach` of 1.
    """

    def arriving(x: Tensor, distance: int, wanted: bool) -> Tensor:
        return shift(x, distance, context.group).where(x.new_full((), wanted, dtype=torch.bool), 0)

    behind = context.pre_num_conv_tokens if len(context.own_cu_seqlens) == 2 else 0  # of the last sequence
    for distance in (2**level for level in range(max(context.reach - 1, 0).bit_length())):
        earlier = arriving(maps, distance, behind > (distance - 1) * context.length)
        added, factor = maps[..., :width], maps[..., width:]
        with torch.autocast(maps.device.type, enabled=False):
            carried = factor * earlier if factor.shape[-1] == 1 else factor @ earlier
        maps = carried + F.pad(added, (0, factor.shape[-1]))
    return for_first_sequence(arriving(maps[..., :width], 1, context.pre_num_conv_tokens > 0), context)


def entering_elementwise(final: Tensor, log_decay: Tensor, context: FLACPContext) -> Tensor:
    """`entering_states` for h -> exp(`log_decay`) h + `final`."""
    return entering_states(torch.stack([final, log_decay.exp().expand_as(final)], -1), 1, context)[..., 0]
