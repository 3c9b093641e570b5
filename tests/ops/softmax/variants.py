"""The variants of attention on a `KVView`, and a comparison with their PyTorch path in float64.

`test_ops.py` ties that path to the definitions.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F

from fla.ops.deltaformer import attend_to_corrected, corrected_values
from fla.ops.forgetting_attn import forgetting_attention
from fla.ops.parallax import parallax_attention
from fla.ops.path_attn import path_attention
from fla.ops.softmax.kv import DenseKV, KVView, PackedKV, PagedKV
from fla.ops.stickbreaking_attn import stickbreaking_attention
from fla.ops.wall_attn import wall_attention
from tests.ops.softmax.layouts import paged
from tests.support.compare import relative_error


class Variant(NamedTuple):
    call: Callable  # of the tensors by name, and the view
    tensors: str = ""  # beside q, k and v
    extras: tuple = ()  # the names of the view's
    window: int | None = None


def stick(x, view, **options):
    """The remainder is joined to the output, since after many keys it is too small for a relative error."""
    o, remainder = stickbreaking_attention(x["q"], view, **options)
    return torch.cat([o, remainder[..., None]], 3)


def deltaformer(x, view):
    """The queries' own values stay raw here, as those of a cache's last tokens."""
    if view.kv.keys.shape[:2] == x["q"].shape[:2] and not isinstance(view.kv, PagedKV):
        u = corrected_values(x["q"], x["strength"], view.kv.values, view)
        return u, attend_to_corrected(x["q"], view._replace(kv=view.kv._replace(values=u)))
    return corrected_values(x["q"], x["strength"], x["own_values"], view), attend_to_corrected(x["q"], view)


VARIANTS = {
    "forgetting": Variant(lambda x, view: forgetting_attention(x["q"], view), "gate", ("gate",)),
    "forgetting-window": Variant(lambda x, view: forgetting_attention(x["q"], view, 0.2, 70), "gate", ("gate",), 70),
    "parallax": Variant(lambda x, view: parallax_attention(x["q"], x["r"], view), "r"),
    "parallax-window": Variant(lambda x, view: parallax_attention(x["q"], x["r"], view, 0.2, 70), "r", (), 70),
    "stick": Variant(stick),
    "stick-own": Variant(partial(stick, scale=0.2, attend_current=True)),
    "wall": Variant(lambda x, view: wall_attention(x["q"], view), "g", ("g", None)),
    "wall-all": Variant(
        lambda x, view: wall_attention(x["q"], view, 0.2, 70, x["sink"]), "g gate sink", ("g", "gate"), 70
    ),
    "path": Variant(lambda x, view: path_attention(x["q"], view), "w beta", ("w", "beta", None)),
    "path-gate": Variant(lambda x, view: path_attention(x["q"], view, 0.2), "w beta gate", ("w", "beta", "gate")),
    "deltaformer": Variant(deltaformer, "strength"),
}
OF_QUERIES = ("q", "r", "strength", "own_values")
IN_FLOAT32 = ("gate", "g", "w", "beta", "sink")


def draw(name, shape, dtype, heads=(2, 1), widths=(24, 40)):
    """Float64 tensors [*shape, ...] that their dtypes hold exactly. Gates range from nearly open to strong."""
    (H, H_KV), (K, V) = heads, widths

    def normal(*size):
        return torch.randn(*shape, *size)

    kinds = {
        "q": lambda: normal(H, K),
        "k": lambda: normal(H_KV, K),
        "v": lambda: normal(H if name == "deltaformer" else H_KV, V),
        "r": lambda: normal(H, K) / K**0.5,
        "gate": lambda: -F.softplus(normal(H)) * torch.logspace(-3, -1, H),
        "g": lambda: -F.softplus(normal(H, K)) * torch.logspace(-4, 0, K),
        "w": lambda: F.normalize(normal(H_KV, K), dim=-1),
        "beta": lambda: 2 * normal(H_KV).sigmoid(),
        "strength": lambda: normal(H).sigmoid(),
        "sink": lambda: torch.randn(H),
    }
    names = f"q k v {VARIANTS[name].tensors}".split()
    return {n: kinds[n]().to(torch.float32 if n in IN_FLOAT32 else dtype).double() for n in names}


def offsets(counts):
    return torch.tensor([0, *accumulate(counts)], dtype=torch.int32)


def with_queries(given, index):
    """Keeps the queries at `index`."""
    if "strength" in given:
        given = given | {"own_values": given["v"]}
    return {name: x[index] if name in OF_QUERIES else x for name, x in given.items()}


def results(name, given, device, dtype, make_view, differentiates):
    """The outputs and then the gradients, by name. `make_view(k, v, to_device)` returns the keys and `cu_seqlens`."""
    variant, wide = VARIANTS[name], torch.promote_types(dtype, torch.float32)
    x = {
        n: t.to(device, wide if n in IN_FLOAT32 else dtype).detach().requires_grad_(differentiates)
        for n, t in given.items()
    }
    kv, cu_seqlens = make_view(x["k"], x["v"], lambda t: t.to(device))
    outputs = variant.call(x, KVView(kv, tuple(x.get(n) for n in variant.extras), cu_seqlens))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    assert all(o.dtype == dtype for o in outputs)
    found = {f"output {n}": o for n, o in enumerate(outputs)}
    if differentiates:
        generator = torch.Generator().manual_seed(1)
        weights = [torch.randn(o.shape, generator=generator).bfloat16().to(o) for o in outputs]
        gradients = torch.autograd.grad(outputs, list(x.values()), weights, materialize_grads=True)
        found |= {f"d{n}": gradient for n, gradient in zip(x, gradients, strict=True)}
    return found


def errors(name, given, device, dtype, make_view, differentiates=True):
    found, wanted = (results(name, given, device, t, make_view, differentiates) for t in (dtype, torch.float64))
    if not differentiates:  # by sequence, as the outputs of a short one are much larger
        return {f"{key} of {n}": relative_error(found[key][n], x) for key in wanted for n, x in enumerate(wanted[key])}
    return {key: relative_error(found[key], wanted[key]) for key in wanted}


def dense_errors(name, given, device, dtype):
    return errors(name, given, device, dtype, lambda k, v, to: (DenseKV(k, v), None))


def packed_errors(name, device, dtype, keys, queries=None, **sizes):
    """Three tokens of NaN follow the last sequence."""
    given, cu_keys = draw(name, (1, sum(keys) + 3), dtype, **sizes), offsets(keys)
    for x in given.values():
        if x.ndim > 1:
            x[:, -3:] = torch.nan
    if queries is None:
        return errors(name, given, device, dtype, lambda k, v, to: (PackedKV(k, v, to(cu_keys)), None))
    last = [t for end, count in zip(accumulate(keys), queries, strict=True) for t in range(end - count, end)]
    given = with_queries(given, (slice(None), last))
    return errors(
        name,
        given,
        device,
        dtype,
        lambda k, v, to: (PackedKV(k, v, to(cu_keys)), to(offsets(queries))),
        name != "deltaformer",
    )


def padded_errors(name, device, dtype, lengths, queries, differentiates=True, **sizes):
    """A cache that is padded on the left. Queries before a sequence's first key see nothing."""
    given = with_queries(draw(name, (len(lengths), max(lengths)), dtype, **sizes), (slice(None), slice(-queries, None)))
    if "own_values" in given:
        given["own_values"] = (
            given["own_values"] * (torch.arange(queries, 0, -1) <= torch.tensor(lengths)[:, None])[..., None, None]
        )
    differentiates = differentiates and name != "deltaformer"
    return errors(
        name, given, device, dtype, lambda k, v, to: (DenseKV(k, v, to(torch.tensor(lengths))), None), differentiates
    )


def in_pages(name, dtype, lengths, queries, page_size, **sizes):
    """The tensors, with NaN wherever no query looks, and the page table."""
    window, longest = VARIANTS[name].window, max(lengths)
    given = with_queries(draw(name, (len(lengths), longest), dtype, **sizes), (slice(None), slice(-queries, None)))
    if "own_values" in given:
        given["own_values"] = given["own_values"] * (torch.tensor(lengths) > 0)[:, None, None, None]
    seen = longest if window is None else window + queries - 1
    for key in given.keys() - {*OF_QUERIES, "sink"}:
        torch.manual_seed(2)  # the same pages for each
        histories = [x[longest - length :] for x, length in zip(given[key], lengths, strict=True)]
        given[key], table = paged(histories, page_size, -(-seen // page_size), [seen] * len(lengths))
    return given, table


def paged_errors(name, device, dtype, lengths, queries, page_size, **sizes):
    given, table = in_pages(name, dtype, lengths, queries, page_size, **sizes)
    counts = torch.tensor(lengths, dtype=torch.int32)
    return errors(name, given, device, dtype, lambda k, v, to: (PagedKV(k, v, to(table), to(counts)), None), False)
