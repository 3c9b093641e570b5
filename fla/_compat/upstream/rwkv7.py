"""The elementwise steps of RWKV-7. They are plain PyTorch, so each is also its own reference."""

import torch
from torch import Tensor

from fla.modules.activations import sqrelu
from fla.utils.checks import check_cu_seqlens, check_tensor
from fla.utils.precision import widen


def fused_addcmul_rwkv7(
    hidden_states: Tensor,
    delta: Tensor,
    xr: Tensor,
    xw: Tensor,
    xk: Tensor,
    xv: Tensor,
    xa: Tensor,
    xg: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Computes hidden_states + delta * x, [B, T, D], for each of the six x [1, 1, D]. The last may be None."""
    check_tensor("hidden_states", hidden_states)
    check_tensor("delta", delta, hidden_states.shape, hidden_states.device)
    mixes = (xr, xw, xk, xv, xa, xg)
    return tuple(None if x is None else hidden_states.addcmul(delta, x).to(hidden_states.dtype) for x in mixes)


def fused_k_rwkv7(
    k: Tensor, a: Tensor, ka: Tensor, cu_seqlens: Tensor | None = None, cu_seqlens_cpu: Tensor | None = None
) -> Tensor:
    """Computes k (1 + (a - 1) ka) for k and a [B, T, D], and ka [D]. No result depends on the boundaries."""
    check_tensor("k", k)
    check_tensor("a", a, k.shape, k.device)
    check_cu_seqlens(cu_seqlens, k, cu_seqlens_cpu)
    return (k * (1 + (widen(a) - 1) * ka)).to(k.dtype)


def gate_output_correction(o: Tensor, r: Tensor, k: Tensor, r_k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    """Computes (o + sum(r k r_k) v) g.

    Args:
        o: [B, T, H * V].
        r: [B, T, H, K].
        k: [B, T, H, K].
        r_k: [H, K].
        v: [B, T, H, V].
        g: [B, T, H * V].

    Returns:
        [B, T, H * V].
    """
    check_tensor("r", r, ("B", "T", "H", "K"))
    check_tensor("k", k, r.shape, r.device)
    check_tensor("r_k", r_k, r.shape[2:], r.device)
    check_tensor("v", v, (*r.shape[:3], "V"), r.device)
    bonus = ((widen(r) * k * r_k).sum(-1, keepdim=True) * v).flatten(2)
    check_tensor("o", o, bonus.shape, r.device)
    check_tensor("g", g, bonus.shape, r.device)
    return ((o + bonus) * g).to(o.dtype)


def channel_mixing_rwkv7(
    x: Tensor, x_prev: Tensor, x_k: Tensor, key_weight: Tensor, value_weight: Tensor, inplace: bool = False
) -> tuple[Tensor, Tensor]:
    """Computes RWKV-7's MLP on a mixture of each token and the one before.

    Args:
        x: [B, T, D].
        x_prev: The token before each row, [B, D] or [B, 1, D].
        x_k: The share of the earlier token, [D] or [1, 1, D].
        key_weight: [D, I].
        value_weight: [I, D].
        inplace: Allows other implementations to overwrite their inputs. This one never does.

    Returns:
        The output [B, T, D], and the last token [B, D].
    """
    check_tensor("x", x, ("B", "T", "D"))
    check_tensor("x_prev", x_prev)
    x_prev = x_prev.squeeze(1) if x_prev.ndim == 3 else x_prev
    check_tensor("x_prev", x_prev, (x.shape[0], x.shape[2]), x.device)
    tokens = torch.cat([x_prev[:, None].to(x.dtype), x], 1)
    mixed = (x + (widen(tokens[:, :-1]) - x) * x_k).to(x.dtype)
    return sqrelu(mixed @ key_weight) @ value_weight, tokens[:, -1].clone()


naive_addcmul_rwkv7 = torch_addcmul_rwkv7 = fused_addcmul_rwkv7
k_update_ref = fused_k_rwkv7
gate_output_correction_ref = naive_gate_output_correction = gate_output_correction
channel_mixing_rwkv7_torch = channel_mixing_rwkv7
