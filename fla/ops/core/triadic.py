"""The triadic recurrences as Kimi Delta Attention, with the key k2 ⊗ k of E K channels."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from fla.ops.core.arguments import RecurrenceVariant, parse_qkv
from fla.utils.checks import check_optional, check_tensor
from fla.utils.precision import widen


class Triads(NamedTuple):
    """The checked inputs of a call."""

    q: Tensor
    k: Tensor
    v: Tensor
    k2: Tensor
    q2: Tensor
    g: Tensor
    beta: Tensor
    state: Tensor | None
    cu_seqlens: Tensor | None
    scale: float


def parse_triads(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k2: Tensor,
    q2: Tensor,
    g: Tensor,
    beta: Tensor | None,
    scale: float | None,
    state: Tensor | None,
    cu_seqlens: Tensor | None = None,
    gate_name: str = "g",
) -> Triads:
    x, scale = parse_qkv(name, q, k, v, cu_seqlens, scale=scale)
    check_tensor("v", v, (*q.shape[:3], "V"))
    check_tensor("k2", k2, (*q.shape[:3], "E"), q.device)
    if k2.shape[3] == 0:
        raise ValueError(f"`k2` needs at least one channel, got shape {list(k2.shape)}")
    check_tensor("q2", q2, k2.shape, q.device)
    check_tensor(gate_name, g, k2.shape, q.device)
    check_optional("beta", beta, q.shape[:3], q.device)
    check_optional("initial_state", state, (x.sequences, *k2.shape[2:], q.shape[3], v.shape[3]), q.device)
    beta = q.new_ones(q.shape[:3]) if beta is None else beta
    return Triads(x.q, x.k, x.v, k2, q2, g, beta, state, cu_seqlens, scale)


def as_kda(
    form: Callable[..., Any], name: str, x: Triads, keep: bool, gk: Tensor | None = None, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    """Runs `form`, which is `run` or `run_in_pytorch`. `gk` [B, T, H, K] is a further log decay."""
    q, k, v = widen(x.q), widen(x.k), widen(x.v)
    slices, key_size = x.k2.shape[3], k.shape[3]
    g = widen(x.g).repeat_interleave(key_size, 3)
    o, state = form(
        RecurrenceVariant(name, erase=True, by_channel=True),
        (x.q2[..., None].to(q.dtype) * q[..., None, :]).flatten(3),
        (x.k2[..., None].to(k.dtype) * k[..., None, :]).flatten(3),
        v,
        g if gk is None else g + gk.repeat(1, 1, 1, slices),
        x.beta,
        scale=x.scale,
        initial_state=None if x.state is None else x.state.flatten(2, 3),
        output_final_state=keep,
        **keywords,
    )
    return o.to(x.v.dtype), None if state is None else state.unflatten(2, (slices, key_size))
