"""Launches each kernel of the recurrences, for `tests.support.ahead_of_time`."""

from functools import partial

import torch

from fla.ops.core.arguments import RecurrenceVariant
from tests.ops.core.cases import GRID, as_a_layer_calls, for_kind, make, run_by_name
from tests.ops.core.reference import results

DELTA = RecurrenceVariant("delta", erase=True)


def launch(kind, length=70, **shape):
    arguments = for_kind(kind, as_a_layer_calls(make("cpu", length, **{"heads": 1, **shape})))
    results(partial(run_by_name, kind), arguments)
    run_by_name(kind._replace(stepwise=True), **arguments)


def run():
    """Each kernel, and the variants that need the most shared memory."""
    launch(DELTA, 8192, keys=128, values=128, offsets=[0, 8192])  # long enough to be split
    launch(GRID["low rank, channel"], keys=128, values=128, offsets=[0, 70])


def run_grid():
    launch(DELTA, keys=256, values=512, value_heads=2)
    for kind in GRID.values():
        launch(kind, keys=128, values=128, offsets=[0, 70])


def run_rest():
    for kind in (DELTA, *GRID.values()):
        for keys, values in ((256, 256), (128, 64), (64, 128)):
            launch(kind, keys=keys, values=values)
        for dtype in (torch.float16, torch.float32):
            for size in (128, 256):
                launch(kind, keys=size, values=size, dtype=dtype)


def run_hopper():
    """Each arrangement of the Gluon kernels."""
    sizes = {"keys": 128, "values": 128, "offsets": [0, 70]}
    for kind in (DELTA, GRID["additive, head"]):
        launch(kind, heads=96, **sizes)
        launch(kind, value_heads=2, **sizes)


def run_hopper_by_channel():
    launch(GRID["delta, channel"], keys=128, values=128, offsets=[0, 70])


def run_hopper_sizes():
    launch(DELTA, keys=64, values=64, offsets=[0, 70])
    launch(DELTA, keys=128, values=256, offsets=[0, 70])
    launch(DELTA, keys=256, values=512, offsets=[0, 70])
