"""The choice of keys in sparse attention. A choice is a list of indices, in which -1 stands for none."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.softmax.blockwise import Block
from fla.utils.precision import widen


def block_means(x: Tensor, first: Tensor | None, size: int) -> Tensor:
    """[N, H, blocks, d] for x [N, S, H, d]: the mean of every `size` tokens. Those past a sequence's end are junk."""
    count = x.shape[1] // size
    if first is not None:
        columns = first[:, None] + torch.arange(count * size, device=x.device)
        x = x.take_along_dim(columns.clamp_max(x.shape[1] - 1)[:, :, None, None], 1)
    return widen(x[:, : count * size]).unflatten(1, (count, size)).mean(2).transpose(1, 2)


def best(scores: Tensor, allowed: Tensor, count: int) -> Tensor:
    """At most `count` indices, best first. Ties go to the lower, so the layout of a batch changes no choice."""
    index = scores.detach().where(allowed, -torch.inf).argsort(dim=-1, descending=True, stable=True)[..., :count]
    return index.where(allowed.expand_as(scores).gather(-1, index), -1)


def filled(index: Tensor, count: int) -> Tensor:
    return F.pad(index, (0, count - index.shape[-1]), value=-1)


def chosen_keys(block: Block, index: Tensor, size: int = 1) -> Tensor:
    """[N, heads, T, S]: whether a key lies in one of the runs of `size` keys that `index` [N, heads, T, ·] lists."""
    runs = -(-block.keys.stop // size)
    table = index.new_zeros(*index.shape[:3], runs + 1, dtype=torch.bool)
    table.scatter_(-1, index.where((index >= 0) & (index < runs), runs).long(), True)
    run_of_key = block.positions(block.keys).clamp_min(0)[:, :, None] // size
    return table.gather(-1, run_of_key.expand(*index.shape[:3], -1))
