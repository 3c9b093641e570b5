"""Softmax attention under context parallelism. Only a rank's first sequence has tokens on earlier ranks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.ops.cp.comm import preceding
from fla.ops.cp.context import FLACPContext
from fla.ops.softmax.kv import PackedKV


def with_earlier_ranks(k: Tensor, v: Tensor, context: FLACPContext, window: int | None) -> PackedKV:
    """Prepends the keys and values that earlier ranks hold to this rank's `k` and `v`, each [1, T, H_kv, width]."""
    limit = None if window is None else window - 1
    keys, values = (torch.cat([preceding(x, context, limit), x], 1) for x in (k, v))
    fetched = keys.shape[1] - context.length
    return PackedKV(keys, values, F.pad(context.cu_seqlens.to(k.device)[1:] + fetched, (1, 0)))


def continue_positions(positions: Tensor, context: FLACPContext) -> Tensor:
    """Adds the tokens on earlier ranks to the first sequence's `positions` [1, T], in place."""
    positions[:, : context.own_cu_seqlens[1]] += context.pre_num_conv_tokens
    return positions
