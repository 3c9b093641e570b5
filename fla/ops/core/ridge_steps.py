"""Gated KalmaNet token by token on a GPU, without gradients: two kernels that read the inputs in their own dtypes."""

from typing import Any

from torch import Tensor

from fla.kernels.args import Inputs, Options
from fla.kernels.common.replay import replayed
from fla.ops.core.custom_op import Op
from fla.ops.core.linear_scan import allocate_state
from fla.ops.core.ridge_chunks import allocate_states
from fla.utils.allocation import allocate_like


@replayed
def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    gk: Tensor,
    alpha: Tensor | None,
    first_a: Tensor | None,
    first_u: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    ratio: float,
    steps: int,
) -> tuple[Tensor, Tensor, Tensor]:
    from fla.kernels.families.ridge_solve import token_by_token
    from fla.kernels.recurrence import decode

    mixed, _, last_a = token_by_token(q, k, gk, alpha, first_a, cu_seqlens, ratio, steps)
    additive = Options(erase=False, scale=scale)
    last_u = allocate_state(k, cu_seqlens, v.shape[3])
    return decode.run(Inputs(mixed, k, v, g, state=first_u, cu_seqlens=cu_seqlens), additive, last_u), last_a, last_u


def _fake(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, cu_seqlens, _, _, _ = rest
    return allocate_like(v), *allocate_states(k, v, cu_seqlens)


_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor gk, Tensor? alpha, Tensor? first_a, Tensor? first_u, "
    "Tensor? cu_seqlens, float scale, float ratio, SymInt steps"
)
# Returns o, and the final A and U.
ridge_steps = Op("ridge_steps", f"({_INPUTS}) -> (Tensor, Tensor, Tensor)", _run, _fake)
