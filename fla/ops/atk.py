"""The preconditioner of keys. It damps the channels that recent keys have used most, by a factor between 1/x and x:

    A <- exp(g) A + beta k^2;    r = ln(A + eps) - log_atk_scale;    m = x^(-r / (1 + |r|))

k is [B, T, H, K], g and beta [B, T, H], `log_atk_scale` [H], and A [N, H, K]. `chunk_size` changes no result.
"""

import torch
from torch import Tensor

from fla.ops.core.composed_checks import check_optional
from fla.ops.core.key_preconditioner import DEFAULT_LOG_SCALE, precondition
from fla.utils.checks import check_tensor
from fla.utils.precision import widen

__all__ = ["chunk_atk_bwd", "chunk_atk_fwd", "recompute_atk_fwd"]


def chunk_atk_fwd(
    k: Tensor,
    beta: Tensor,
    log_g: Tensor | None = None,
    chunk_size: int = 64,
    initial_A_state: Tensor | None = None,
    output_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns `(m k, final A)`. It is differentiable, so the other two functions are never needed."""
    operands = (k, log_g, beta, log_atk_scale, initial_A_state, cu_seqlens, x, eps)
    scaled, state, _ = precondition(*operands, False, ("log_g", "beta"), lean=True)
    return scaled, state if output_final_state else None


def recompute_atk_fwd(
    k: Tensor,
    beta: Tensor,
    log_g: Tensor | None,
    chunk_size: int = 64,
    initial_A_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | None = None,
) -> tuple[Tensor, None, None, None]:
    """Returns m k, and the workspaces `ac`, `a` and `sa` for `chunk_atk_bwd`, which here needs none."""
    scaled, _ = chunk_atk_fwd(k, beta, log_g, chunk_size, initial_A_state, False, cu_seqlens, x, eps, log_atk_scale)
    return scaled, None, None, None


def chunk_atk_bwd(
    k: Tensor,
    g_raw: Tensor,
    beta: Tensor,
    dk_precond: Tensor,
    ac: Tensor | None,
    a: Tensor | None,
    sa: Tensor | None,
    chunk_size: int = 64,
    initial_A_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    x: float = 1.5,
    eps: float = 1e-6,
    log_atk_scale: Tensor | None = None,
    dat: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """From the gradients of m k and of the final A, those of k, beta, g, `log_atk_scale` and any initial A."""
    check_tensor("k", k, ("B", "T", "H", "K"))
    check_tensor("dk_precond", dk_precond, k.shape, k.device)
    if log_atk_scale is None:
        log_atk_scale = widen(k.new_zeros(k.shape[2])) + DEFAULT_LOG_SCALE
    given = {"k": k, "beta": beta, "g_raw": g_raw, "log_atk_scale": log_atk_scale}
    given |= {} if initial_A_state is None else {"initial_A_state": initial_A_state}
    for name, tensor in given.items():
        check_tensor(name, tensor)
    with torch.enable_grad():
        leaves = [widen(tensor.detach()).requires_grad_() for tensor in given.values()]
        (k, beta, g, log_scale), state = leaves[:4], None if initial_A_state is None else leaves[4]
        scaled, final, _ = precondition(k, g, beta, log_scale, state, cu_seqlens, x, eps, False, ("g_raw", "beta"))
    check_optional("dat", dat, final.shape, final.device)
    outputs, upstream = ([scaled], [dk_precond]) if dat is None else ([scaled, final], [dk_precond, dat])
    return (*torch.autograd.grad(outputs, leaves, upstream), None)[:5]
