"""HGRN: an elementwise scan, h <- exp(g) h + x, whose output is h. x, g and o are [B, T, D], and states [N, D]."""

from torch import Tensor

from fla.ops.core.linear_scan import scan
from fla.ops.core.recurrence import Recurrence
from fla.utils.checks import check_offsets, check_optional, check_tensor

__all__ = ["HGRN", "chunk_hgrn", "fused_recurrent_hgrn"]


def chunk_hgrn(
    x: Tensor,
    g: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns `(o, final_state)`."""
    return fused_recurrent_hgrn(x, g, initial_state, output_final_state, cu_seqlens)


def fused_recurrent_hgrn(
    x: Tensor,
    g: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The same as `chunk_hgrn`, and as fast at any length."""
    check_tensor("x", x, ("B", "T", "D"))
    check_tensor("g", g, x.shape, x.device)
    check_optional("initial_state", initial_state, (check_offsets(cu_seqlens, x), x.shape[2]), x.device)
    state = None if initial_state is None else initial_state.unsqueeze(1)
    o, state = scan(x.unsqueeze(2), g.unsqueeze(2), state, cu_seqlens)
    return o.squeeze(2), state.squeeze(1) if output_final_state else None


HGRN = Recurrence(chunk=chunk_hgrn)
