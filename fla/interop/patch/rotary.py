"""The rotary embedding, which an attention layer of transformers calls as a function of its file.

That one function is wrapped. The wrapper uses our kernel only for tables that a patched layer has marked, so other
instances of the model run transformers' code as before.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial, wraps
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from fla.interop.patch.recipe import Forward, Recipe, attempt, positional_names, random, same
from fla.modules.rotary import rotate_complex, rotate_pairs
from fla.utils.precision import matmul_dtype

_TABLES_ARGUMENT = "position_embeddings"
# How a table of angles [B, T, width] is laid out: the pairs that it turns, and the rows for their two members.
TABLES: dict[str, Callable[[Tensor], Tensor]] = {
    "halves": lambda table: table.unflatten(-1, (2, -1)),
    "alternating": lambda table: table.unflatten(-1, (-1, 2)).mT,
    "first half": lambda table: table[..., : table.shape[-1] // 2],
    "once": lambda table: table,
}


def _function(entry: Any) -> Any:
    """With the `kernels` package installed, transformers puts the function inside a module."""
    return entry.forward if isinstance(entry, nn.Module) else entry


def find_rotary(module: Any) -> Recipe:
    forward = inspect.unwrap(type(module).forward)
    for name in getattr(getattr(forward, "__code__", None), "co_names", ()):
        theirs = _function(forward.__globals__.get(name)) if "rotary" in name else None
        known = callable(theirs) and (hasattr(theirs, "follows_marks") or _rotation_like(theirs))
        if known and _TABLES_ARGUMENT in positional_names(forward):
            return rotary_forward, name
    return None


def _by_tables(layout: str, interleaved: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    cos, sin = TABLES[layout](cos), TABLES[layout](sin)
    return tuple(rotate_pairs(x.transpose(1, 2), cos, sin, interleaved).transpose(1, 2) for x in (q, k))


def _by_complex(q: Tensor, k: Tensor, freqs_cis: Tensor) -> tuple[Tensor, ...]:
    return rotate_complex(q, freqs_cis), rotate_complex(k, freqs_cis)


@cache
def _rotation_like(theirs: Forward) -> Forward | None:
    """A function that gives what `theirs` does, and hands it unmarked calls and forms that were not compared."""
    q, k = random(2, 3, 5, 16), random(2, 1, 5, 16)
    trials = [(q.transpose(1, 2), k.transpose(1, 2), torch.complex(*random(2, 2, 5, 8)))]
    candidates: list[tuple[Forward, list[Any]]] = [(_by_complex, trials)]
    for layout, interleaved in product(TABLES, (False, True)):
        widths = (8, 2) if layout == "once" else (16, 4)  # all channels, and a part of them
        candidates.append((partial(_by_tables, layout, interleaved), [(q, k, *random(2, 2, 5, n)) for n in widths]))
    for ours, trials in candidates:
        results = [(attempt(theirs, *trial), ours(*trial)) for trial in trials]
        if same(*results[0]) and all(pair[0] is None or same(*pair) for pair in results[1:]):
            break
    else:
        return None
    count, time = len(trials[0]), 1 if ours is _by_complex else 2

    @wraps(theirs, updated=())
    def rotate(*args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) == count == 3 and "freqs_cis" in kwargs:
            args, kwargs = (*args, kwargs["freqs_cis"]), {}
        fits = len(args) == count and not kwargs and all(isinstance(x, Tensor) for x in args)
        fits = fits and getattr(args[-1], "for_fla", False)
        fits = fits and [x.ndim for x in args] == [4, 4, 3, 3][:count] and args[-1].shape == args[2].shape
        fits = fits and all(x.shape[time] == args[2].shape[1] and args[2].shape[0] in (1, x.shape[0]) for x in args[:2])
        fits = fits and (count == 3 or matmul_dtype(args[0]) == matmul_dtype(args[2]))
        return ours(*args) if fits else theirs(*args, **kwargs)

    rotate.follows_marks = True  # type: ignore[attr-defined]
    return rotate


def _marked(tables: Any) -> Any:
    if isinstance(tables, tuple):
        return (*tables[:-1], _marked(tables[-1]))
    if isinstance(tables, Tensor):
        tables = tables.view_as(tables)
        tables.for_fla = True
    return tables


def rotary_forward(original: Forward, name: str) -> Forward:
    file, place = inspect.unwrap(original).__globals__, positional_names(original).index(_TABLES_ARGUMENT)
    theirs = _function(file[name])
    ours = theirs if hasattr(theirs, "follows_marks") else _rotation_like(theirs) or theirs
    if isinstance(file[name], nn.Module):
        file[name].forward = ours
    else:
        file[name] = ours

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if place < len(args):
            args = (*args[:place], _marked(args[place]), *args[place + 1 :])
        elif _TABLES_ARGUMENT in kwargs:
            kwargs[_TABLES_ARGUMENT] = _marked(kwargs[_TABLES_ARGUMENT])
        return original(self, *args, **kwargs)

    return forward
