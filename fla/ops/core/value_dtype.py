"""Values whose dtype differs from that of the queries and keys, for the ops that do more than call `run`."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])
_LIKE_QUERIES = ("q", "r", "k", "p", "b")


def any_value_dtype(op: Function) -> Function:
    """Lets `op` take a `v` of another dtype. It then computes in one that holds both, and o has the dtype of `v`."""
    names = tuple(inspect.signature(op).parameters)
    q_name = "q" if "q" in names else "r"
    q_place, v_place = names.index(q_name), names.index("v")

    @wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        q: Any = args[q_place] if q_place < len(args) else kwargs.get(q_name)
        v: Any = args[v_place] if v_place < len(args) else kwargs.get("v")
        if not _differ(q, v):
            return op(*args, **kwargs)
        dtype = torch.promote_types(q.dtype, v.dtype)

        def promoted(name: str, x: Any) -> Any:
            return x.to(dtype) if name == "v" or (name in _LIKE_QUERIES and getattr(x, "dtype", None) == q.dtype) else x

        result = op(*map(promoted, names, args), **{name: promoted(name, x) for name, x in kwargs.items()})
        return result.to(v.dtype) if isinstance(result, Tensor) else (result[0].to(v.dtype), *result[1:])

    return cast(Function, call)


def _differ(q: Any, v: Any) -> bool:
    """Under autocast they do not, as both take its dtype."""
    if not (isinstance(q, Tensor) and isinstance(v, Tensor)) or q.dtype == v.dtype:
        return False
    return q.is_floating_point() and v.is_floating_point() and not torch.is_autocast_enabled(q.device.type)
