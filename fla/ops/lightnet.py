"""LightNet: each row of the state is the average of the values so far, under the softmax over time of a channel of k.

q and k are [B, T, H, K], v and o [B, T, H, V]. The state is the pair (S, z): S is [N, H, K, V], and z [N, 1, H, K] is
the log of the softmax's denominator. z is returned even if S is not asked for.
"""

from typing import Any

from torch import Tensor

from fla.ops.core.arguments import RecurrenceVariant, check_head_first, parse_qkv, state_parts
from fla.ops.core.dispatch import run
from fla.ops.core.linear_scan import running_softmax
from fla.ops.core.recurrence import Recurrence
from fla.ops.core.value_dtype import any_value_dtype
from fla.utils.checks import check_optional, check_tensor

__all__ = ["LIGHTNET", "chunk_lightnet", "fused_recurrent_lightnet"]
_CHUNK = RecurrenceVariant("chunk_lightnet", by_channel=True)
_RECURRENT = RecurrenceVariant("fused_recurrent_lightnet", by_channel=True, stepwise=True)
State = tuple[Tensor | None, Tensor | None]


@any_value_dtype
def chunk_lightnet(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, State]:
    """Computes LightNet's attention, in chunks: for training and prompts.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Logits [B, T, H, K] of the softmax over time.
        v: Values [B, T, H, V].
        initial_state: `(S, z)`, [N, H, K, V] and [N, 1, H, K].

    Returns:
        `(o, (S, z))`: o is [B, T, H, V]. S is None unless `output_final_state`.
    """
    check_head_first(head_first)
    keywords = {"scale": scale, "output_final_state": output_final_state, "state_v_first": state_v_first}
    return _attend(_CHUNK, q, k, v, initial_state, cu_seqlens, keywords)


@any_value_dtype
def fused_recurrent_lightnet(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    head_first: bool = False,
) -> tuple[Tensor, State]:
    """Computes LightNet's attention, token by token: for decoding.

    `fla.ops` describes the shapes' letters and the arguments that all recurrences share.

    Args:
        q: Queries [B, T, H, K].
        k: Logits [B, T, H, K] of the softmax over time.
        v: Values [B, T, H, V].
        initial_state: `(S, z)`, [N, H, K, V] and [N, 1, H, K].

    Returns:
        `(o, (S, z))`: o is [B, T, H, V]. S is None unless `output_final_state`.
    """
    check_head_first(head_first)
    keywords = {"scale": scale, "output_final_state": output_final_state, "state_v_first": state_v_first}
    return _attend(_RECURRENT, q, k, v, initial_state, cu_seqlens, keywords)


def _attend(
    variant: RecurrenceVariant,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: State | None,
    cu_seqlens: Tensor | None,
    keywords: dict[str, Any],
) -> tuple[Tensor, State]:
    x, _ = parse_qkv(variant.name, q, k, v, cu_seqlens)
    check_tensor("v", v, (*q.shape[:3], "V"))
    memory, z = state_parts(state, "S", "z")
    check_optional("initial_state[1]", z, (x.sequences, 1, *q.shape[2:]), q.device)
    weights, decay, z = running_softmax(x.k, z, cu_seqlens)
    o, memory = run(variant, x.q, weights, x.v, decay, initial_state=memory, cu_seqlens=cu_seqlens, **keywords)
    return o, (memory, z)


LIGHTNET = Recurrence(chunk_lightnet, recurrent=fused_recurrent_lightnet, keys=("recurrent_state", "ffn_state"))
