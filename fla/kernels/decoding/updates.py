"""What the kernels that update a pool share. Each runs in one of three ways.

| Tokens | `accepted` | Outputs | The state advances by |
|---|---|---|---|
| 1 | None | Yes | 1 |
| T | None | Yes | 0: the step is tentative |
| T | [N] | No | `accepted`: a replay |

The inputs of a replay were complete before the first replay began. So all layers' replays can run at once.
"""

import triton
import triton.language as tl

from fla.kernels.common.chain import start_next, wait_for_inputs


@triton.jit
def slot_of(slots, sequence):
    """Without `slots`, sequence n has slot n."""
    if slots is not None:
        sequence = tl.load(slots + sequence)
    return sequence.to(tl.int64)


@triton.jit
def begin_update(accepted, sequence, T: tl.constexpr, CHAINED: tl.constexpr):
    """Returns the number of tokens to run, once the inputs are ready."""
    if accepted is None:
        wait_for_inputs(CHAINED)
        count = T
    else:
        start_next(CHAINED)
        count = tl.minimum(tl.load(accepted + sequence), T).to(tl.int32)
    return count


@triton.jit
def end_update(places, state, mask, accepted, T: tl.constexpr, CHAINED: tl.constexpr):
    if accepted is not None or T == 1:
        tl.debug_barrier()  # several threads may have loaded one element
        tl.store(places, state, mask)
    if accepted is not None:
        wait_for_inputs(CHAINED)  # so that the end of the last replay is the end of all
