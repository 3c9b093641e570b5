"""Recognises norms, gated MLPs and rotary embeddings by what they compute on small inputs, whatever their names.

Each `find_*` returns None, or the function that builds a module's new `forward` and that function's arguments.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fla.modules.activations import GATES
from fla.modules.mlp import project_gated
from fla.modules.norm import rms_norm
from fla.modules.rotary import rotate_complex, rotate_pairs
from fla.utils.precision import product_dtype, widen

Forward = Callable[..., Any]
Recipe = tuple[Any, ...] | None
# How a table of angles [B, T, width] is laid out: the pairs that it turns, and the rows for their two members.
TABLES: dict[str, Callable[[Tensor], Tensor]] = {
    "halves": lambda table: table.unflatten(-1, (2, -1)),
    "alternating": lambda table: table.unflatten(-1, (-1, 2)).mT,
    "first half": lambda table: table[..., : table.shape[-1] // 2],
    "once": lambda table: table,
}


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, device="cpu", dtype=torch.float32)


def _spread(width: int) -> Tensor:
    """Rows from tiny, where an epsilon shows, to huge, where a clamp does."""
    return _random(2, 9, width) * torch.logspace(-5, 3, 9, device="cpu", dtype=torch.float32)[:, None]


def _attempt(function: Forward, *inputs: Any) -> Any:
    try:
        return function(*inputs)
    except Exception:  # whatever cannot take these inputs is not what is being looked for
        return None


def _same(theirs: Any, ours: Any) -> bool:
    if isinstance(ours, tuple):
        return isinstance(theirs, tuple) and len(theirs) == len(ours) and all(map(_same, theirs, ours))
    if not (isinstance(theirs, Tensor) and isinstance(ours, Tensor) and theirs.shape == ours.shape):
        return False
    return bool(((theirs - ours).norm(dim=-1) <= 1e-5 * ours.norm(dim=-1)).all())


def _stand_in(module: nn.Module, **parts: Any) -> Forward:
    """The `forward` of a copy that has `parts` in place of its own, in training mode so that dropout shows."""
    other = copy.copy(module)
    vars(other).update(parts, training=True)
    return partial(type(module).forward, other)


def _or_original(original: Forward, ours: Forward) -> Forward:
    """`ours` serves calls with one argument, unless it returns None."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = ours(self, *args) if len(args) == 1 and not kwargs else None
        return original(self, *args, **kwargs) if result is None else result

    return forward


def find_norm(module: Any) -> Recipe:
    eps = next((name for name in ("variance_epsilon", "eps") if isinstance(vars(module).get(name), float)), None)
    names = [name for name, _ in (*module.named_parameters(), *module.named_buffers(), *module.named_children())]
    if eps is None or names != ["weight"] or module.weight.ndim != 1:
        return None
    x, weight = _spread(module.weight.shape[0] or 8), _random(module.weight.shape[0] or 8)
    theirs = _attempt(_stand_in(module, weight=weight), x)
    offsets = [n for n in (0, 1) if _same(theirs, rms_norm(x, weight + n, eps=getattr(module, eps)))]
    return (_norm_forward, eps, offsets[0]) if offsets else None


def _norm_forward(original: Forward, eps: str, offset: int) -> Forward:
    def ours(self: Any, x: Tensor) -> Tensor | None:
        if x.dtype != self.weight.dtype or hasattr(self.weight, "to_local"):  # models differ in what they then return
            return None
        return rms_norm(x, widen(self.weight) + offset if offset else self.weight, eps=getattr(self, eps))

    return _or_original(original, ours)


def find_mlp(module: Any) -> Recipe:
    children = dict(module.named_children())
    inputs = ("gate_up_proj",) if "gate_up_proj" in children else ("gate_proj", "up_proj")
    projections = {*inputs, "down_proj"}
    owners = {name.split(".")[0] for name, _ in (*module.named_parameters(), *module.named_buffers())}
    if owners != projections or not projections <= set(children) or len(children) > len(projections) + 1:
        return None
    if any(isinstance(child, nn.Dropout) for child in children.values()):
        return None
    x, scales = _spread(16), _random(3, 16)
    gate, up, down = (partial(torch.mul, scale) for scale in scales)
    parts = {"gate_proj": gate, "up_proj": up, "down_proj": down}
    theirs = _attempt(_stand_in(module, **parts, gate_up_proj=lambda x: torch.cat([gate(x), up(x)], -1)), x)
    kinds = [kind for kind, activation in GATES.items() if _same(theirs, down(activation(gate(x)) * up(x)))]
    return (_mlp_forward, len(inputs) == 1, kinds[0]) if kinds else None


def _mlp_forward(original: Forward, joined: bool, kind: str) -> Forward:
    def ours(self: Any, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1) if joined else (self.gate_proj(x), self.up_proj(x))
        return project_gated(gate, up, self.down_proj, kind)

    return _or_original(original, ours)


def find_rotary(module: Any) -> Recipe:
    """Attention calls a function of its file. Its `forward` is rebuilt with other globals, and the file left alone."""
    forward = inspect.unwrap(type(module).forward)
    for name in getattr(getattr(forward, "__code__", None), "co_names", ()):
        theirs = forward.__globals__.get(name) if "rotary" in name else None
        if callable(theirs) and _rotation_like(theirs):
            return _rotary_forward, name
    return None


def _by_tables(layout: str, interleaved: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    cos, sin = TABLES[layout](cos), TABLES[layout](sin)
    return tuple(rotate_pairs(x.transpose(1, 2), cos, sin, interleaved).transpose(1, 2) for x in (q, k))


def _by_complex(q: Tensor, k: Tensor, freqs_cis: Tensor) -> tuple[Tensor, ...]:
    return rotate_complex(q, freqs_cis), rotate_complex(k, freqs_cis)


@cache
def _rotation_like(theirs: Forward) -> Forward | None:
    """A function that gives what `theirs` does, and hands it the calls of any form that was not compared."""
    q, k = _random(2, 3, 5, 16), _random(2, 1, 5, 16)
    trials = [(q.transpose(1, 2), k.transpose(1, 2), torch.complex(*_random(2, 2, 5, 8)))]
    candidates: list[tuple[Forward, list[Any]]] = [(_by_complex, trials)]
    for layout, interleaved in product(TABLES, (False, True)):
        widths = (8, 2) if layout == "once" else (16, 4)  # all channels, and a part of them
        candidates.append((partial(_by_tables, layout, interleaved), [(q, k, *_random(2, 2, 5, n)) for n in widths]))
    for ours, trials in candidates:
        results = [(_attempt(theirs, *trial), ours(*trial)) for trial in trials]
        if _same(*results[0]) and all(pair[0] is None or _same(*pair) for pair in results[1:]):
            break
    else:
        return None
    count, time = len(trials[0]), 1 if ours is _by_complex else 2

    def rotate(*args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) == count == 3 and "freqs_cis" in kwargs:
            args, kwargs = (*args, kwargs["freqs_cis"]), {}
        fits = len(args) == count and not kwargs and all(isinstance(x, Tensor) for x in args)
        fits = fits and [x.ndim for x in args] == [4, 4, 3, 3][:count] and args[-1].shape == args[2].shape
        fits = fits and all(x.shape[time] == args[2].shape[1] and args[2].shape[0] in (1, x.shape[0]) for x in args[:2])
        fits = fits and (count == 3 or product_dtype(args[0]) == product_dtype(args[2]))
        return ours(*args) if fits else theirs(*args, **kwargs)

    return rotate


def _rotary_forward(original: Any, name: str) -> Forward:
    """A decorator is rebuilt round the new function."""
    scope, cells = original.__globals__, original.__closure__
    if hasattr(original, "__wrapped__"):
        inner = _rotary_forward(original.__wrapped__, name)
        cells = cells and tuple(CellType(inner) if c.cell_contents is original.__wrapped__ else c for c in cells)
    else:
        scope = {**scope, name: _rotation_like(scope[name])}
        del scope["__name__"]  # or the compiler would look the names up in the file
    forward = FunctionType(original.__code__.replace(), scope, original.__name__, original.__defaults__, cells)
    forward.__kwdefaults__ = original.__kwdefaults__
    return forward
