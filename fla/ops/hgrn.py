"""HGRN: an elementwise scan, h <- exp(g) h + x, whose output is h. x, g and o are [B, T, D], and states [N, D]."""

from typing import Any

from torch import Tensor

from fla.ops.core.arguments import check_head_first
from fla.ops.core.linear_scan import scan
from fla.ops.core.recurrence import Recurrence
from fla.ops.cp.comm import entering_elementwise
from fla.ops.cp.context import FLACPContext
from fla.utils.checks import check_cu_seqlens, check_optional, check_tensor
from fla.utils.precision import widen

__all__ = ["HGRN", "chunk_hgrn", "fused_recurrent_hgrn"]


def chunk_hgrn(
    x: Tensor,
    g: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Computes the elementwise scan h <- exp(g) h + x.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        x: Inputs [B, T, D].
        g: Log decays [B, T, D].
        initial_state: [N, D].

    Returns:
        `(o, final_state)`: o is each h, [B, T, D], and the state [N, D], or None unless `output_final_state`.
    """
    return fused_recurrent_hgrn(x, g, initial_state, output_final_state, cu_seqlens, head_first=head_first)


def fused_recurrent_hgrn(
    x: Tensor,
    g: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The same as `chunk_hgrn`, and as fast at any length."""
    check_head_first(head_first)
    check_tensor("x", x, ("B", "T", "D"))
    check_tensor("g", g, x.shape, x.device)
    check_optional("initial_state", initial_state, (check_cu_seqlens(cu_seqlens, x), x.shape[2]), x.device)
    state = None if initial_state is None else initial_state.unsqueeze(1)
    o, state = scan(x.unsqueeze(2), g.unsqueeze(2), state, cu_seqlens)
    return o.squeeze(2), state.squeeze(1) if output_final_state else None


def _across_ranks(x: Tensor, g: Tensor, *, cp_context: FLACPContext) -> tuple[Tensor, Tensor | None]:
    tail_g = cp_context.tail(g)
    final: Any = chunk_hgrn(cp_context.tail(x), tail_g, output_final_state=True)[1]
    entering = entering_elementwise(final, widen(tail_g).sum(1), cp_context)
    return chunk_hgrn(x, g, entering, cu_seqlens=cp_context.cu_seqlens)


HGRN = Recurrence(chunk=chunk_hgrn, context_parallel=_across_ranks)
