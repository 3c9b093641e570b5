"""Checks the keywords that the recurrences share, and turns them into `Inputs` and `Options`."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fla.kernels.args import Inputs, Options
from fla.utils.checks import check_cu_seqlens, check_tensor, warn_unknown

# These only trade speed for memory in other implementations. Here they have nothing to choose.
TUNING_KEYWORDS = (
    "chunk_size",
    "chunk_indices",
    "checkpoint_level",
    "disable_recompute",
    "use_graph",
    "max_num_seqs",
    "solve_tril_precision",
)


class RecurrenceVariant(NamedTuple):
    """The update rule, decay shape and algorithm that an op selects."""

    name: str  # of the public function, for messages
    erase: bool = False  # the delta rule; otherwise the update is additive
    by_channel: bool = False  # `g` is [B, T, HV, K], not [B, T, HV]
    stepwise: bool = False  # token by token, which also allows `gk`, `gv` and a beta shaped like v
    probe_first: bool = False  # the read key, `probe`, reads the state before the token's decay


def parse(
    variant: RecurrenceVariant,
    x: Inputs,
    *,
    scale: float | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    lower_bound: float | None = None,
    safe_gate: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    transpose_state_layout: bool | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    **others: Any,
) -> tuple[Inputs, Options]:
    if others:
        warn_others(variant.name, others)
    if cp_context is not None:
        raise ValueError(f"this form of {variant.name} takes no `cp_context`")
    if not variant.erase and (x.beta is not None or use_qk_l2norm_in_kernel):
        raise ValueError(f"{variant.name} takes neither `beta` nor `use_qk_l2norm_in_kernel`")
    if x.probe is not None and (use_qk_l2norm_in_kernel or not variant.erase):
        raise ValueError(f"{variant.name} takes a `probe` only for an erase, and without `use_qk_l2norm_in_kernel`")
    if x.direction is not None and (x.probe is None or x.beta is not None or use_gate_in_kernel):
        raise ValueError("a `direction` needs a `probe`, and excludes `beta` and `use_gate_in_kernel`")
    if transpose_state_layout is not None:
        if state_v_first:
            raise ValueError("`transpose_state_layout` is the former name of `state_v_first`: pass only one of them")
        if not torch.compiler.is_compiling():
            warnings.warn("`transpose_state_layout` is now called `state_v_first`", DeprecationWarning, stacklevel=4)
        state_v_first = transpose_state_layout
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("`allow_neg_eigval` needs `use_beta_sigmoid_in_kernel`; without it, pass 2 * beta")
    if not use_gate_in_kernel:
        gate = "given"
        if x.A_log is not None or x.dt_bias is not None:
            x = x._replace(A_log=None, dt_bias=None)
    elif x.g is None:
        raise ValueError("`use_gate_in_kernel` needs `g`")
    elif safe_gate and (lower_bound is None or not -5 <= lower_bound < 0):
        raise ValueError(f"`safe_gate` with `use_gate_in_kernel` needs -5 <= `lower_bound` < 0, got {lower_bound}")
    elif lower_bound is None and x.A_log is None:
        raise ValueError("`use_gate_in_kernel` needs `A_log` or `lower_bound`")
    else:
        gate = "softplus" if lower_bound is None else "bounded"
        if isinstance(x.A_log, Tensor) and x.A_log.dim() == 4:
            x = x._replace(A_log=flatten_heads(x.A_log))
    _check_tensors(variant, x, state_v_first, cu_seqlens_cpu)
    if isinstance(scale, bool) or not isinstance(scale, int | float | None):
        raise TypeError(f"`scale` must be a number or None, got {type(scale).__name__}")
    beta_range = 0.0 if x.beta is None or not use_beta_sigmoid_in_kernel else 2.0 if allow_neg_eigval else 1.0
    scale = 1 / math.sqrt(x.q.shape[3]) if scale is None else float(scale)
    normalize, v_first, keep_state = bool(use_qk_l2norm_in_kernel), bool(state_v_first), bool(output_final_state)
    lower_bound, probe_first = float(lower_bound or 0), variant.probe_first and x.probe is not None
    return x, Options(variant.erase, scale, normalize, gate, lower_bound, beta_range, v_first, keep_state, probe_first)


def parse_qkv(
    name: str, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None = None, **keywords: Any
) -> tuple[Inputs, float]:
    """Checks q, k, v and `cu_seqlens` for an op that has work to do before `run`. Also returns the scale."""
    q, k, v = autocast(q, k, v)
    x, options = parse(RecurrenceVariant(name), Inputs(q, k, v, cu_seqlens=cu_seqlens), **keywords)
    return x, options.scale


def state_parts(state: Any, *names: str) -> tuple[Any, ...]:
    """The parts of an `initial_state` that has several."""
    if state is None:
        return (None,) * len(names)
    if not isinstance(state, tuple | list) or len(state) != len(names):
        got = f"{len(state)} parts" if isinstance(state, tuple | list) else type(state).__name__
        raise TypeError(f"`initial_state` must be a tuple ({', '.join(names)}), got {got}")
    return tuple(state)


def head_numbers(v: Tensor) -> Tensor:
    """0, 1, ... for the heads of v, from which some ops fix their decays."""
    check_tensor("v", v, ("B", "T", "HV", "V"))
    return torch.arange(v.shape[2], dtype=torch.promote_types(v.dtype, torch.float32), device=v.device)


def check_head_first(head_first: bool) -> None:
    """Published models still pass `head_first=False`."""
    if head_first:
        raise DeprecationWarning("`head_first=True` was removed: pass tensors as [batch, time, heads, channels]")


def warn_others(callee: str, others: dict[str, Any]) -> None:
    check_head_first(others.get("head_first", False))
    warn_unknown(callee, [name for name in others if name != "head_first" and name not in TUNING_KEYWORDS])


def flatten_heads(A_log: Any) -> Any:
    """Older checkpoints hold `A_log` as [1, 1, HV, 1]."""
    is_padded = isinstance(A_log, Tensor) and A_log.dim() == 4 and A_log.numel() == A_log.shape[2]
    return A_log.flatten() if is_padded else A_log


def _check_tensors(variant: RecurrenceVariant, x: Inputs, v_first: bool, cu_seqlens_cpu: Tensor | None) -> None:
    check_tensor("q", x.q, ("B", "T", "H", "K"))
    batch, length, key_heads, key_size = x.q.shape
    device, dtypes = x.q.device, (x.q.dtype,)
    check_tensor("k", x.k, x.q.shape, device, dtypes)
    for name, tensor in (("probe", x.probe), ("direction", x.direction)):
        if tensor is not None:
            check_tensor(name, tensor, x.q.shape, device, dtypes)
    check_tensor("v", x.v, (batch, length, "HV", "V"), device, dtypes)
    heads, value_size = x.v.shape[2:]
    if 0 in (key_heads, key_size, heads, value_size):
        raise ValueError(f"`q` and `v` need heads and channels, got shapes {list(x.q.shape)} and {list(x.v.shape)}")
    if heads % key_heads:
        raise ValueError(f"`v` has {heads} heads, which is no multiple of the {key_heads} heads of `q` and `k`")
    check_cu_seqlens(x.cu_seqlens, x.q, cu_seqlens_cpu)
    channels = (key_size,) if variant.by_channel else ()
    wide_beta = variant.stepwise and isinstance(x.beta, Tensor) and x.beta.dim() == 4
    for name, tensor, shape in (
        ("g", x.g, (batch, length, heads, *channels)),
        ("beta", x.beta, x.v.shape if wide_beta else (batch, length, heads)),
        ("A_log", x.A_log, (heads,)),
        ("dt_bias", x.dt_bias, (heads * key_size if variant.by_channel else heads,)),
        ("initial_state", x.state, x.state_shape(v_first)),
    ):
        if tensor is not None:
            check_tensor(name, tensor, shape, device)


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """Under autocast, q, k and v may arrive in different types: they take the autocast type, as attention's do."""
    dtype = getattr(tensors[0], "dtype", None)
    for tensor in tensors:
        if tensor is not None and getattr(tensor, "dtype", None) != dtype:
            break
    else:
        return tensors
    given = [t for t in tensors if t is not None]
    if not all(isinstance(t, Tensor) and t.is_floating_point() for t in given):
        return tensors
    device_type = given[0].device.type
    if torch.is_autocast_enabled(device_type):
        return tuple(None if t is None else t.to(torch.get_autocast_dtype(device_type)) for t in tensors)
    return tensors


def promote_values(q: Any, k: Any, v: Any, probe: Any, direction: Any) -> tuple[Any, ...]:
    """For a `v` whose dtype differs from that of the others: all of them in a dtype that holds both."""
    check_tensor("q", q)
    check_tensor("v", v)
    for name, tensor in (("k", k), ("probe", probe), ("direction", direction)):
        if tensor is not None:
            check_tensor(name, tensor, dtypes=(q.dtype,))
    dtype = torch.promote_types(q.dtype, v.dtype)
    return tuple(None if t is None else t.to(dtype) for t in (q, k, v, probe, direction))


def time_reversal(x: Inputs) -> Callable[[Any], Any]:
    """A function that flips each sequence of a per-token tensor, and so undoes itself."""
    length = x.q.shape[1]
    source = torch.arange(length, device=x.q.device)
    if x.cu_seqlens is None:
        source = length - 1 - source
    else:
        edges = x.cu_seqlens.long().clamp(0, length)
        owner = (torch.searchsorted(edges, source, right=True) - 1).clamp(0, x.sequences - 1)
        flipped = (edges[owner] + edges[owner + 1] - 1 - source).clamp(0, length - 1)
        source = flipped.where(source < edges[-1], source)
    return lambda t: None if t is None else t.index_select(1, source)
