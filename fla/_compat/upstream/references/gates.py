"""References of the gates that `use_gate_in_kernel` computes. The `fused_` functions are plain PyTorch already."""

import torch
from torch import Tensor

from fla.ops.gated_delta_rule import fused_gdn_gate
from fla.ops.kda import fused_kda_gate

naive_gdn_gate = fused_gdn_gate


def naive_kda_gate(
    g: Tensor, A_log: Tensor | None = None, dt_bias: Tensor | None = None, output_dtype: torch.dtype = torch.float32
) -> Tensor:
    """Computes -exp(A_log) softplus(g + dt_bias) for g [..., HV, K]."""
    return fused_kda_gate(g, A_log, dt_bias, None, output_dtype)


def naive_kda_lowerbound_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float = -5.0,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Computes lower_bound sigmoid(exp(A_log) (g + dt_bias)) for g [..., HV, K]."""
    return fused_kda_gate(g, A_log, dt_bias, lower_bound, output_dtype)
