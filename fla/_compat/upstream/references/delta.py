"""References of the delta rule and its relatives."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fla import ops
from fla._compat.upstream.references.exact import heads_first, in_pytorch, time_first
from fla.utils.checks import check_counts, check_tensor


def delta_rule_recurrence(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, initial_state: Tensor | None = None, output_final_state: bool = True
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_delta_rule` with heads before time."""
    tokens = time_first(q=q, k=k, v=v, beta=beta)
    o, state = in_pytorch(ops.fused_recurrent_delta_rule, v, *tokens, None, initial_state, output_final_state)
    return heads_first(o), state


def delta_rule_chunkwise(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, chunk_size: int = 32
) -> tuple[Tensor, Tensor | None]:
    """`delta_rule_recurrence` from a state of zero."""
    check_counts(chunk_size=chunk_size)
    return delta_rule_recurrence(q, k, v, beta)


def naive_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_kda`."""
    return in_pytorch(ops.chunk_kda, v, q, k, v, g, beta, scale, initial_state, output_final_state)


def naive_chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    chunk_size: int = 64,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_kda`."""
    check_counts(chunk_size=chunk_size)
    return naive_recurrent_kda(q, k, v, g, beta, scale, initial_state, output_final_state)


def naive_recurrent_gdn2_checkpointed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    chunk_size: int = 1024,
) -> tuple[Tensor, Tensor | None]:
    """`naive_recurrent_gdn2` that stores one state for each `chunk_size` tokens, and computes the rest again."""
    check_counts(chunk_size=chunk_size)
    tokens = dict(q=q, k=k, v=v, g=g, b=b, w=w)
    for name, x in tokens.items():
        check_tensor(name, x, ("B", "T" if name == "q" else q.shape[1], "heads", "channels"))
    advance, state, outputs = partial(checkpoint, ops.naive_recurrent_gdn2, use_reentrant=False), initial_state, []
    for piece in zip(*(x.split(chunk_size, 1) for x in tokens.values()), strict=True):
        o, state = advance(*piece, scale, state, True)
        outputs.append(o)
    return torch.cat(outputs, 1), state if output_final_state else None


def chunk_gated_delta_product_ref(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    num_householder: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_product`."""
    options = (num_householder, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens)
    return in_pytorch(ops.chunk_gated_delta_product, v, q, k, v, g, beta, *options)


def naive_recurrent_gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    num_householder: int = 1,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_gated_delta_product`. The state is returned even without `output_final_state`."""
    return chunk_gated_delta_product_ref(q, k, v, g, beta, num_householder, scale, initial_state, True, cu_seqlens)


def dplr_recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alpha: Tensor,
    beta: Tensor,
    gk: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_dplr_delta_rule` with heads before time. `alpha` and `beta` are its a and b."""
    tokens = time_first(q=q, k=k, v=v, alpha=alpha, beta=beta, gk=gk)
    o, state = in_pytorch(ops.chunk_dplr_delta_rule, v, *tokens, None, initial_state, output_final_state)
    return heads_first(o), state


def dplr_chunkwise(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alpha: Tensor,
    beta: Tensor,
    gk: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    chunk_size: int = 32,
) -> tuple[Tensor, Tensor | None]:
    """`dplr_recurrence`."""
    check_counts(chunk_size=chunk_size)
    return dplr_recurrence(q, k, v, alpha, beta, gk, initial_state, output_final_state)


def iplr_recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alpha: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """`chunk_iplr_delta_rule` with heads before time. `alpha` and `beta` are its a and b."""
    tokens = time_first(q=q, k=k, v=v, alpha=alpha, beta=beta)
    o, state = in_pytorch(ops.chunk_iplr_delta_rule, v, *tokens, None, initial_state, output_final_state)
    return heads_first(o), state


def iplr_chunkwise(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alpha: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
    chunk_size: int = 32,
) -> tuple[Tensor, Tensor | None]:
    """`iplr_recurrence`."""
    check_counts(chunk_size=chunk_size)
    return iplr_recurrence(q, k, v, alpha, beta, initial_state, output_final_state)
