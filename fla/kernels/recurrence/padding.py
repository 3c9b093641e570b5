"""Brings tensors to the layout that the kernels need, and back."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.kernels.args import Inputs
from fla.kernels.common.rowwise import dense
from fla.kernels.recurrence.tiling import Sizes


def is_aligned(x: Inputs) -> bool:
    return not [t for t in x if t is not None and (t.data_ptr() % 16 or not t.is_contiguous())]


def pad_inputs(x: Inputs, sizes: Sizes, v_first: bool) -> Inputs:
    """All contiguous, and those with channels as `pad` leaves them."""
    key_shape, g, bias = (*x.q.shape[:3], sizes["K"]), x.g, x.dt_bias
    if x.by_channel:
        g = pad(g, (*x.v.shape[:3], sizes["K"]))
        if bias is not None and sizes["K"] != x.q.shape[3]:
            bias = F.pad(bias.reshape(x.v.shape[2], -1), (0, sizes["K"] - x.q.shape[3])).flatten()
    padded = Inputs(
        q=pad(x.q, key_shape),
        k=pad(x.k, key_shape),
        v=pad(x.v, (*x.v.shape[:3], sizes["V"])),
        g=dense(g),
        beta=dense(x.beta),
        A_log=dense(x.A_log),
        dt_bias=dense(bias),
        state=None,
        cu_seqlens=dense(x.cu_seqlens),
        probe=pad(x.probe, key_shape),
        direction=pad(x.direction, key_shape),
    )
    return padded._replace(state=pad(x.state, padded.state_shape(v_first)))


def pad(x: Tensor | None, shape: tuple[int, ...]) -> Any:
    """Contiguous, aligned to 16 bytes, and with zeros up to `shape` on the last two axes. None stays None."""
    if x is None:
        return None
    if x.shape != shape:
        x = F.pad(x, (0, shape[3] - x.shape[3], 0, shape[2] - x.shape[2]))
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


def crop(x: Tensor | None, shape: tuple[int, ...]) -> Any:
    """The reverse of `pad`."""
    if x is None or x.shape == shape:
        return x
    return x[..., : shape[2], : shape[3]].clone(memory_format=torch.contiguous_format)
