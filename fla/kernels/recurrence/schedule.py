"""The one place that chooses between the portable and the Hopper kernels."""

from typing import Literal, NamedTuple

from fla.kernels.args import Inputs
from fla.kernels.recurrence import plan
from fla.utils import hardware
from fla.utils.lru import LRUCache

MOST_SCHEDULES = 256
# The least occupancy at which a fused kernel beats the separate ones, which divide the work further.
FUSED_FORWARD_OCCUPANCY = 2 / 3
FUSED_BACKWARD_OCCUPANCY = 0.4


class Schedule(NamedTuple):
    """The kernels of one call.

    Attributes:
        prepare: `prepare_pairs` on Hopper, or the portable `prepare_chunks`.
        forward: `fused_forward` alone, or split into the preparation and `scan_forward`.
        backward: `fused_backward` with its own scan; the same after `scan_backward`; or the portable kernels alone.
            At other head sizes, `chunk_gradients` after the scan.
        scans: `scan_slices` on Hopper, or the portable `scan_forward` and `scan_backward`.

    "channel" stands for the Hopper kernels of the delta rule with a decay per channel.
    """

    prepare: Literal["hopper", "channel", "portable"]
    forward: Literal["fused", "split"]
    backward: Literal["fused", "split", "chunks", "channel", "portable"]
    scans: Literal["hopper", "channel", "portable"] = "portable"


def occupancy(sizes: plan.Plan) -> float:
    """The fused kernels' programs, one for each segment and head, over the number of SMs."""
    return sizes.least_segments * sizes.heads / sizes.sms


def _for_other_sizes(sizes: plan.Plan) -> Schedule:
    """With keys of 64, the portable scans are as fast as `scan_slices`."""
    shape = sizes.shape
    backward: Literal["chunks", "portable"] = "chunks" if shape.value_heads == shape.heads else "portable"
    return Schedule("hopper", "split", backward, "portable" if sizes.tiling.sizes["K"] == 64 else "hopper")


def schedule(sizes: plan.Plan) -> Schedule:
    if sizes.hopper_other_heads and sizes.length and sizes.sequences:
        return _for_other_sizes(sizes)
    if not (sizes.hopper_keys and sizes.length and sizes.sequences):  # TMA cannot describe an empty tensor
        return Schedule("portable", "split", "portable")
    if sizes.shape.erase and sizes.shape.by_channel:
        rest: Literal["channel", "portable"] = "channel" if sizes.tiling.sizes["V"] == 128 else "portable"
        return Schedule("channel", "split", rest, rest)
    prepare: Literal["hopper", "portable"] = "hopper" if sizes.shape.erase else "portable"
    if not sizes.hopper_heads:
        return Schedule(prepare, "split", "portable")
    # Sequences that are cut must be prepared beforehand, so only the others gain from the fused forward pass.
    mostly_whole = sizes.least_segments == sizes.sequences
    fused_forward = sizes.shape.erase and mostly_whole and occupancy(sizes) >= FUSED_FORWARD_OCCUPANCY
    grouped = sizes.shape.value_heads != sizes.shape.heads  # they would need a sum across programs
    fused_backward = not grouped and occupancy(sizes) >= FUSED_BACKWARD_OCCUPANCY
    return Schedule(
        prepare,
        forward="fused" if fused_forward else "split",
        backward="fused" if fused_backward else "split",
        scans="hopper" if sizes.shape.erase else "portable",
    )


_known: LRUCache[tuple[plan.Plan, Schedule]] = LRUCache(MOST_SCHEDULES)


def plan_and_schedule(x: Inputs, erase: bool) -> tuple[plan.Plan, Schedule]:
    """Cached, for real tensors only, as symbolic sizes have no hash. The key holds all that the two are made from."""
    key = (
        x.q.shape,
        x.v.shape,
        x.q.dtype,
        None if x.cu_seqlens is None else x.cu_seqlens.shape,
        erase,
        x.by_channel,
        x.probe is None,
        x.direction is None,
        hardware.gpu(x.q.device),
        plan.SEGMENT_CHUNKS,
    )
    if (found := _known.get(key)) is None:
        sizes = plan.Plan(x, erase)
        _known.put(key, found := (sizes, schedule(sizes)))
    return found
