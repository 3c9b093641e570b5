"""The sizes of one call and of its workspaces."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.kernels.args import Inputs
from fla.kernels.common import triton_internals
from fla.kernels.common.launch import ceil_div
from fla.kernels.common.varlen import count_slots
from fla.kernels.recurrence.portable import tiles
from fla.kernels.recurrence.tiling import Shape, tiling
from fla.utils import hardware

SEGMENT_CHUNKS = 32  # a shorter segment saves less than its extra launches cost


class Cuts(NamedTuple):
    """Sequences of more than `longest` chunks are cut after every `span`. There are at most `number` cuts."""

    number: int
    span: int
    longest: int


class Plan:
    """It never branches on a length, so one compiled graph serves them all. A cell is one chunk of one value head."""

    def __init__(self, x: Inputs, erase: bool) -> None:
        batch, self.length, heads, keys = x.q.shape
        gpu = hardware.gpu(x.q.device)
        self.writes = 1 if x.direction is None else 2
        self.shape = shape = Shape(
            dtype=x.q.dtype,
            heads=int(heads),
            value_heads=int(x.v.shape[2]),
            key_size=int(keys),
            value_size=int(x.v.shape[3]),
            erase=erase,
            by_channel=x.by_channel,
            probe=x.probe is not None,
            writes=self.writes,
        )
        self.tiling = tiling(gpu, shape)
        sizes, rows, width = self.tiling.sizes, self.tiling.scan["BV"], self.tiling.scan["BK"]
        self.heads, self.sequences, self.sms = sizes["HV"], x.sequences, gpu.sms
        self.padded = (sizes["K"], sizes["V"]) != (shape.key_size, shape.value_size)

        hopper = gpu.gluon and gpu.tile_kib >= 200 and triton_internals.has_gluon()
        self.hopper_keys = hopper and shape.dtype == torch.bfloat16 and sizes["K"] == 128 and not shape.probe
        self.hopper_heads = self.hopper_keys and sizes["V"] == 128 and not shape.by_channel
        delta_by_head = shape.dtype == torch.bfloat16 and erase and not shape.by_channel and not shape.probe
        whole_tiles = sizes["K"] in (64, 128, 256) and sizes["V"] == self.tiling.rows
        self.hopper_other_heads = hopper and delta_by_head and whole_tiles and not self.hopper_heads

        self.slots = count_slots(batch, self.length, x.cu_seqlens, sizes["CHUNK"])
        self.cells = self.slots * self.heads
        self.slices = self.tiling.rows // rows
        self.map_slices = self.slices + ceil_div(width, rows)
        self.pair_size = self.cells * 2 * self.tiling.matrix_size(sizes["CHUNK"], sizes["CHUNK"])
        self.operand_size = self.writes * self.pair_size if erase or x.by_channel else 0
        if x.by_channel:
            self.operand_size += self.cells * (1 + erase + self.writes) * sizes["CHUNK"] * width

        # Packed sequences are planned as one, since any of them may hold nearly all the tokens. While tracing, these
        # integers are symbolic.
        chunks: Any = torch.sym_max(ceil_div(self.length, sizes["CHUNK"]), 1)
        room, most = gpu.sms // (torch.sym_max(batch, 1) * self.heads), chunks // SEGMENT_CHUNKS
        # Finding the segments' maps costs about a scan, so time is split only in three or more.
        parts: Any = torch.sym_min(room // self.slices, most)
        split: Any = torch.sym_min(parts // 3, 1) * int(self.tiling.may_split)
        if self.hopper_heads and erase:  # their programs take a whole head, where a scan's take half
            parts = torch.sym_min(room, most)
        span = ceil_div(chunks, 1 + split * (parts - 1))
        # Beside other sequences, one of up to two spans ends sooner uncut.
        longest: Any = span if x.cu_seqlens is None else span * torch.sym_min(torch.sym_max(self.sequences, 1), 2)
        self.cuts = Cuts(split * (torch.sym_max(self.slots - 1, 0) // span), span, longest)
        self.least_segments: Any = torch.sym_max(self.sequences, ceil_div(batch * chunks, longest))
        states = self.cuts.number * self.heads
        factor_size = self.cells * tiles.FACTORS.value * tiles.PITCH.value
        self.float_sizes = factor_size, states * sizes["V"] * sizes["K"], states * width * width

    def workspaces(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """The forward pass's two: intra-chunk matrices, then any decayed q and k; and float32.

        The second holds the factors, then the states at the cuts, then the segments' transitions.
        """
        pairs = like.new_empty(self.operand_size, dtype=self.tiling.operand)
        return pairs, like.new_empty(sum(self.float_sizes), dtype=torch.float32)
