"""The checks of the ops that compute something before they call `run`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fla.kernels.args import Inputs
from fla.ops.core.arguments import Kind, autocast, parse
from fla.utils.checks import check_tensor


def checked(
    name: str, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None = None, **keywords: Any
) -> tuple[Inputs, float]:
    """Checks q, k, v and the offsets as `run` will, and returns them with the scale."""
    q, k, v = autocast(q, k, v)
    x, options = parse(Kind(name), Inputs(q, k, v, None, None, None, None, None, cu_seqlens), **keywords)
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


def check_optional(name: str, x: object, shape: Sequence[int | str], device: torch.device) -> None:
    if x is not None:
        check_tensor(name, x, shape, device)


def allocate_tokens(like: Tensor, offsets: Tensor | None, dtype: torch.dtype | None = None) -> Tensor:
    """For a kernel that writes only the tokens of sequences."""
    return like.new_empty(like.shape, dtype=dtype) if offsets is None else like.new_zeros(like.shape, dtype=dtype)


def save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """For `register_autograd`, where the tensors come first."""
    count = sum(x is None or isinstance(x, Tensor) for x in inputs)
    ctx.set_materialize_grads(True)
    ctx.save_for_backward(*inputs[:count])
    ctx.settings = inputs[count:]
