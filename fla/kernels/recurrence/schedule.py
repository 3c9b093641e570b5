"""Tile rules: every launch setting follows from the shapes and the card, so nothing is tuned at run time."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.kernels.args import Inputs
from fla.kernels.common.launch import ceil_div, power_of_two
from fla.kernels.common.varlen import count_slots
from fla.kernels.recurrence.portable import tiles
from fla.utils import hardware

ROW_MULTIPLE = 8  # rows move 16 bytes at a time; Triton also miscompiles odd 16-bit rows on Hopper
SEGMENT_CHUNKS = 32  # a shorter segment saves less than its extra launches cost
MOST_PLANS = 256


class Tiling(NamedTuple):
    """The dicts hold the compile-time arguments of all kernels, and then those of each."""

    operand: torch.dtype  # of the workspaces, which feed the tensor cores
    may_split: bool
    hopper_keys: bool  # whether `fla.kernels.hopper` can make the pair matrices
    hopper_values: bool  # whether it can take the gradients
    rows: int  # V, as the workspaces pad it
    sizes: dict[str, Any]
    prepare: dict[str, Any]
    scan: dict[str, Any]
    pairs: dict[str, Any]
    keys: dict[str, Any]


@cache
def tiling(
    card: hardware.Card, dtype: torch.dtype, erase: bool, by_channel: bool, heads: int, value_heads: int, keys: int,
    values: int, probe: bool = False, writes: int = 1,
) -> Tiling:  # fmt: skip
    keys, values = (ceil_div(size, ROW_MULTIPLE) * ROW_MULTIPLE for size in (keys, values))
    width, kib = max(64, power_of_two(keys)), card.shared_bytes // 1024
    wide, roomy = width > 128, kib >= 200
    fast = dtype == torch.bfloat16
    hopper = card.gluon and fast and roomy and keys == 128 and not probe
    # float16 cannot hold a state's range, so each of its products is three in bfloat16.
    precision = "bf16" if fast else "bf16x3" if dtype == torch.float16 else "tf32x3" if card.arch else "ieee"
    if fast:
        chunk = rows = 32 if wide and (kib < 160 or by_channel or probe) else 64
        stages = 3 if roomy else 2 if kib >= 96 else 1
    elif precision == "bf16x3" and roomy and not wide:
        chunk, rows, stages = 64, 64, 1
    else:
        chunk, rows, stages = 16 if wide and kib < 96 else 32, 32, 1

    common: dict[str, Any] = {"PRECISION": precision, "num_warps": 4, "num_stages": stages}
    scan = common | {"BK": width, "BV": rows, "STAGES": stages}
    probe = probe or (erase and by_channel)  # as the scans see it
    if fast and roomy and chunk == 64 and (wide or (probe and width == 128 and writes == 1)):
        # Three stages do not fit, and two overlap nothing unless eight warps share them.
        scan |= {"BV": 128, "STAGES": 2, "num_warps": 8}
    elif fast and roomy and not erase and not by_channel and values > 64:
        scan |= {"BV": 128, "num_warps": 8}  # each program makes its own q k^T, so fewer are better
    # Separate probes and the low-rank update bring more tiles, and get the stages that these leave room for.
    tile_kib = chunk * ((2 + probe + writes - 1) * width + scan["BV"] + 2 * writes * chunk) * 2 // 1024
    if fast and (probe or writes == 2):
        scan["STAGES"] = scan["num_stages"] = max(1, min(scan["STAGES"], (kib - 10) // tile_kib))
    gram = common | {"BK": min(width, 128 if fast and roomy else chunk if fast else min(chunk, 32))}
    key_tiles = common | {"BK": min(chunk, 64), "BV": rows if fast else 32, "num_stages": min(stages, 2)}
    if fast and roomy and width == 128 and not by_channel:
        # Whole rows need no second pass for the norm.
        key_tiles |= {"BK": 128, "num_warps": 8, "num_stages": 3}
    prepare = gram | {"COLUMNS": width, "ERASE": erase, "WRITES": writes}
    if by_channel:
        prepare["BK"] = chunk
    elif fast and erase and card.arch == 90:
        prepare["maxnreg"] = 168  # three programs on a processor, not two
    return Tiling(
        operand=torch.bfloat16 if fast else torch.float32,
        may_split=fast and not wide and kib >= 96,
        hopper_keys=hopper and erase,
        hopper_values=hopper and values == 128 and not by_channel,
        rows=ceil_div(values, scan["BV"]) * scan["BV"],
        sizes={"H": heads, "HV": value_heads, "K": keys, "V": values, "CHUNK": chunk},
        prepare=prepare,
        scan=scan | {"ERASE": erase},
        pairs=gram | {"BV": key_tiles["BV"], "BY_CHANNEL": by_channel, "WRITES": writes},
        keys=key_tiles | {"WRITES": writes},
    )


class Plan:
    """The sizes of one call. It never branches on a length, so one compiled graph serves them all."""

    def __init__(self, x: Inputs, erase: bool) -> None:
        batch, self.length, heads, keys = x.q.shape
        card = hardware.card(x.q.device)
        self.writes, shape = 1 if x.direction is None else 2, map(int, (heads, x.v.shape[2], keys, x.v.shape[3]))
        self.tiling = tiling(card, x.q.dtype, erase, x.by_channel, *shape, x.probe is not None, self.writes)
        sizes, rows, width = self.tiling.sizes, self.tiling.scan["BV"], self.tiling.scan["BK"]
        self.heads, self.sequences, self.processors = sizes["HV"], x.sequences, card.processors
        self.padded = (sizes["K"], sizes["V"]) != (int(keys), int(x.v.shape[3]))
        self.slots = count_slots(batch, self.length, x.offsets, sizes["CHUNK"])
        self.cells = self.slots * self.heads
        self.slices = self.tiling.rows // rows
        self.map_slices = self.slices + ceil_div(width, rows)
        self.factor_size = self.cells * tiles.FACTORS.value * tiles.PITCH.value
        self.pair_size = self.cells * 2 * sizes["CHUNK"] ** 2
        self.operand_size = self.writes * self.pair_size if erase or x.by_channel else 0
        if x.by_channel:
            self.operand_size += self.cells * (1 + erase + self.writes) * sizes["CHUNK"] * width

        # Finding the segments' maps costs about a scan, so time is split only in three or more.
        sequences = torch.sym_max(self.sequences, 1)
        room, most = card.processors // (sequences * self.heads), self.slots // (sequences * SEGMENT_CHUNKS)
        parts = torch.sym_min(room // self.slices, most)
        split = torch.sym_min(parts // 3, 1) * int(self.tiling.may_split)
        if self.tiling.hopper_values and erase:  # their programs take a whole head, where a scan's take half
            parts = torch.sym_min(room, most)
        self.segments = 1 + split * (parts - 1)
        self.map_size = split * parts * self.sequences * self.heads * self.map_slices * rows * width

    def workspaces(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """What the forward pass keeps: pair matrices, then any decayed q and k; and factors, then any maps."""
        pairs = like.new_empty(self.operand_size, dtype=self.tiling.operand)
        return pairs, like.new_empty(self.factor_size + self.map_size, dtype=torch.float32)


_plans: dict[tuple[Any, ...], Plan] = {}


def shared_plan(x: Inputs, erase: bool) -> Plan:
    """For real tensors, as symbolic sizes have no hash. The key holds all that a plan is made from."""
    q, _, v, _, _, _, _, _, offsets, probe, direction = x
    key = (
        q.shape, v.shape, q.dtype, None if offsets is None else offsets.shape, erase, x.by_channel, probe is None,
        direction is None, hardware.card(q.device), SEGMENT_CHUNKS,
    )  # fmt: skip
    plan = _plans.get(key)
    if plan is None:
        if len(_plans) >= MOST_PLANS:
            _plans.clear()
        plan = _plans[key] = Plan(x, erase)
    return plan
