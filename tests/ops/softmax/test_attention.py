"""`attention` over each layout of keys, on each back end, against one sequence at a time in float64."""

from itertools import accumulate, pairwise

import pytest
import torch

from fla.ops.attn import naive_parallel_attn, parallel_attn
from fla.ops.softmax.attention import attention
from fla.ops.softmax.kv import DenseKV, Mask, PackedKV, PagedKV
from fla.utils import hardware
from tests.ops.softmax.layouts import NAN, cases, draw, offsets, paged
from tests.support.compare import HALF, assert_near
from tests.support.tolerances import ATTENTION_TOLERANCE


def expected(q, k, v, mask, gate=None, sink=None):
    """q [T, H, K] holds the last tokens of k [S, H_kv, K]."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("thd,shd->hts", q, k) * q.shape[2] ** -0.5
    own = torch.arange(len(k) - len(q), len(k))
    age = own[:, None] - torch.arange(len(k))
    if gate is not None and len(k):
        totals = gate.clamp_min(-1e5).cumsum(0).T
        scores = scores + totals[:, own.clamp_min(0), None] - totals[:, None]
    visible = ((age >= 0) & (age < (mask.window or len(k))) if mask.causal else own[:, None] >= 0).expand_as(scores)
    last = torch.full((q.shape[1],), -1e30).double() if sink is None else sink
    scores = torch.cat([scores.where(visible, -torch.inf), last[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hts,shd->thd", scores.softmax(-1)[..., :-1], v)


def check_paged(device, dtype, lengths, counts, page_size, window=None, sink=False, heads=(4, 2), widths=(64, 64)):
    """`counts` is the number of queries of every sequence, or a list for packed queries."""
    is_packed, (key_width, value_width) = isinstance(counts, list), widths
    counts = counts if is_packed else [counts] * len(lengths)
    is_latent = key_width > 256  # its values are the keys' first channels
    width, values = (key_width, slice(value_width)) if is_latent else (sum(widths), slice(key_width, None))
    histories = [draw(length, heads[1], width, dtype=dtype) for length in lengths]
    queries = [draw(count, heads[0], key_width, dtype=dtype) for count in counts]
    seen = [window + count - 1 for count in counts] if window else lengths
    pool, table = paged(histories, page_size, -(-max(seen) // page_size), seen)
    pool, mask, sink = pool.to(device, dtype), Mask(window=window), draw(heads[0], dtype=dtype) if sink else None
    kv = PagedKV(pool[..., :key_width], pool[..., values], table.to(device), torch.tensor(lengths).int().to(device))
    unused = torch.full((2, heads[0], key_width), NAN)
    q = torch.cat([*queries, unused])[None] if is_packed else torch.stack(queries)
    options = {"cu_seqlens": offsets(counts, device)} if is_packed else {}
    o = attention(q.to(device, dtype), kv, mask, sink=None if sink is None else sink.to(device, dtype), **options)
    *found, rest = o.flatten(0, 1).tensor_split(list(accumulate(counts)))
    assert o.dtype == dtype and not rest.any()
    for n, (x, history) in enumerate(zip(queries, histories, strict=True)):
        wanted = expected(x, history[..., :key_width], history[..., values], mask, sink=sink)
        assert_near(found[n], wanted, ATTENTION_TOLERANCE[dtype], f"sequence {n}")


PAGED = {
    "decode": {"lengths": [700, 0, 1, 65], "counts": 1, "page_size": 16},
    "speculation in a ring": {"lengths": [333, 2, 40], "counts": 3, "page_size": 7, "window": 40, "sink": True},
    "prefill": {"lengths": [600, 9, 1, 70], "counts": [70, 0, 1, 70], "page_size": 128},
    "windowed prefill": {"lengths": [300, 90], "counts": [40, 2], "page_size": 128, "window": 50},
    "odd sizes": {"lengths": [300], "counts": 2, "page_size": 5, "heads": (3, 1), "widths": (88, 24)},
    "wide": {"lengths": [520, 3], "counts": 1, "page_size": 64, "heads": (8, 2), "widths": (256, 256)},
    "latent": {"lengths": [150, 3], "counts": 1, "page_size": 16, "heads": (20, 1), "widths": (576, 512)},
}


@pytest.mark.parametrize("name", cases(PAGED, slow=("prefill", "wide")))
def test_paged(device, name):
    check_paged(device, HALF, **PAGED[name])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_paged_in_each_dtype(device, dtype):
    check_paged(device, dtype, **PAGED["decode"])


def check_gradients(
    device, dtype, layout, lengths, counts=None, mask=None, extras=False, heads=(4, 2), widths=(64, 64)
):
    """`counts` are the queries of each sequence, if not all its tokens. `extras` adds a gate and a sink."""
    mask, is_packed = mask or Mask(), layout is PackedKV
    if is_packed:
        key_shape, query_shape = (1, sum(lengths) + 3), (1, sum(counts or lengths) + 3)
        key_spans, query_spans = (
            [(0, slice(*span)) for span in pairwise([0, *accumulate(sizes)])] for sizes in (lengths, counts or lengths)
        )
    else:
        key_shape, query_shape = (len(lengths), max(lengths)), (len(lengths), counts or max(lengths))
        key_spans = [(n, slice(max(lengths) - length, None)) for n, length in enumerate(lengths)]
        query_spans = [(n, slice(None)) for n in range(len(lengths))]
    exact = {
        "q": draw(*query_shape, heads[0], widths[0], dtype=dtype),
        "k": draw(*key_shape, heads[1], widths[0], dtype=dtype),
        "v": draw(*key_shape, heads[1], widths[1], dtype=dtype),
    }
    if extras:
        exact |= {"gate": -draw(*key_shape, heads[0], dtype=dtype).abs() / 16, "sink": draw(heads[0], dtype=dtype)}
        exact["gate"][0, key_shape[1] // 2, 0] = -torch.inf
    for name in exact.keys() - {"sink"} if is_packed else ():
        exact[name][:, -3:] = NAN
    ours = {name: x.to(device, dtype if x.ndim == 4 else torch.float32).requires_grad_() for name, x in exact.items()}
    q, k, v, gate, sink = (exact[name].requires_grad_() if name in exact else None for name in [*"qkv", "gate", "sink"])
    wanted = torch.zeros(*q.shape[:3], widths[1]).double()
    for at, keys in zip(query_spans, key_spans, strict=True):
        wanted[at] = expected(q[at], k[keys], v[keys], mask, gate[keys] if extras else None, sink)
    kv = layout(ours["k"], ours["v"], offsets(lengths, device) if is_packed else torch.tensor(lengths).int().to(device))
    cu_seqlens = offsets(counts, device) if is_packed and counts else None
    o = attention(ours["q"], kv, mask, gate=ours.get("gate"), sink=ours.get("sink"), cu_seqlens=cu_seqlens)
    assert_near(o, wanted, ATTENTION_TOLERANCE[dtype])
    do = draw(*o.shape, dtype=dtype)
    found = torch.autograd.grad(o, list(ours.values()), do.to(o))
    for name, x, y in zip(exact, found, torch.autograd.grad(wanted, list(exact.values()), do), strict=True):
        assert_near(x, y, 2 * ATTENTION_TOLERANCE[dtype], name)


TRAINING = {
    "packed": {"layout": PackedKV, "lengths": [1, 0, 200, 33]},
    "packed window": {"layout": PackedKV, "lengths": [290, 1, 20], "mask": Mask(window=150)},
    "packed history": {"layout": PackedKV, "lengths": [150, 0, 9, 4], "counts": [40, 2, 9, 0]},
    "gate and sink": {"layout": PackedKV, "lengths": [1, 0, 170, 33], "mask": Mask(window=90), "extras": True},
    "padded": {"layout": DenseKV, "lengths": [140, 0, 37]},
    "padded history": {"layout": DenseKV, "lengths": [600, 5], "counts": 9, "extras": True},
    "not causal": {"layout": DenseKV, "lengths": [140, 37], "mask": Mask(causal=False)},
    "odd sizes": {"layout": PackedKV, "lengths": [70, 9], "heads": (3, 1), "widths": (88, 24)},
    "wide": {"layout": PackedKV, "lengths": [140, 9], "heads": (4, 1), "widths": (256, 256)},
}


@pytest.mark.parametrize("name", cases(TRAINING, slow=("packed", "padded history", "not causal", "wide")))
def test_outputs_and_gradients(device, name):
    check_gradients(device, HALF, **TRAINING[name])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_gradients_in_each_dtype(device, dtype):
    check_gradients(device, dtype, PackedKV, [1, 0, 70])


def test_key_gradients_summed_on_chip(kernel_device, monkeypatch):
    """With enough programs to fill the GPU, one takes all query heads of a group."""
    gpu = hardware.gpu(kernel_device)._replace(sms=1)
    monkeypatch.setattr(hardware, "gpu", lambda device: gpu)
    check_gradients(kernel_device, HALF, PackedKV, [1, 0, 70])


@pytest.mark.parametrize("sequences", cases([130], slow=[130]))
def test_more_sequences_than_one_scan_of_the_lengths(kernel_device, monkeypatch, sequences):
    gpu = hardware.gpu(kernel_device)._replace(sms=100)
    monkeypatch.setattr(hardware, "gpu", lambda device: gpu)
    check_paged(kernel_device, HALF, [0] * (sequences - 2) + [5, 700], 1, 16, heads=(2, 1))


@pytest.mark.gpu
def test_long_inputs_on_a_gpu():
    """Pipelined loops run for many tiles, and a history has many splits."""
    device, wide = torch.device("cuda"), {"heads": (8, 2), "widths": (256, 256)}
    check_paged(device, HALF, [33000], 1, 64, **wide)
    check_paged(device, HALF, [3000, 70], [200, 1], 64, **wide)
    check_gradients(device, HALF, PackedKV, [1100, 300], heads=(4, 1), widths=(256, 256))
    check_gradients(device, HALF, PackedKV, [1100, 300], mask=Mask(window=500), widths=(128, 128))


@pytest.mark.gpu
def test_one_cuda_graph_serves_all_lengths():
    q, kv = small_pool([[0, 1, 2, 3] * 16] * 2, [1, 1], "cuda")
    attention(q, kv, Mask())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = attention(q, kv, Mask())
    for lengths in ([1000, 3], [0, 517]):
        kv.lengths.copy_(torch.tensor(lengths))
        graph.replay()
        assert torch.equal(o, attention(q, kv, Mask()))


def small_pool(table, lengths, device="cpu"):
    pool = torch.randn(4, 16, 2, 64).to(device, HALF)
    kv = PagedKV(pool, pool.clone(), *(torch.tensor(x, dtype=torch.int32, device=device) for x in (table, lengths)))
    return torch.randn(len(lengths), 1, 4, 64).to(pool), kv


@pytest.mark.parametrize(
    ("table", "lengths", "cause"),
    [
        ([[0, 4]], [17], "page 4, but the pool has 4"),
        ([[-1, 0]], [3], "page -1"),
        ([[0, 1]], [33], "room for 32 tokens"),
        ([[0, 1]], [-1], "`lengths` must not be negative"),
        ([[0, 1]], [3, 3], "`page_table` must have shape"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(table, lengths, cause):
    with pytest.raises(ValueError, match=cause):
        attention(*small_pool(table, lengths), Mask())


def test_a_table_that_the_host_cannot_read_gives_nan_where_it_does_not_fit(device, monkeypatch):
    monkeypatch.setattr("fla.ops.softmax.checks.is_on_host", lambda x: False)
    o = attention(*small_pool([[0, 2**30], [-1, 0], [0, 1], [3, -1]], [17, 3, 33, 16], device), Mask())
    assert o[:3].isnan().all() and o[3].isfinite().all()


def test_other_bad_input_is_named():
    q, k = torch.randn(1, 6, 2, 8), torch.randn(1, 6, 1, 8)
    with pytest.raises(ValueError, match="needs `causal`"):
        attention(q, DenseKV(k, k), Mask(causal=False, window=2))
    with pytest.raises(TypeError, match="`kv`"):
        attention(q, (k, k), Mask())
    with pytest.raises(ValueError, match="`cu_seqlens` ends at 7"):
        attention(q, PackedKV(k, k, torch.tensor([0, 7])), Mask())
    with pytest.raises(ValueError, match="4 queries, but only 2 keys"):
        attention(q, PackedKV(k, k, torch.tensor([0, 2, 6])), Mask(), cu_seqlens=torch.tensor([0, 4, 6]))


def test_traces_as_one_graph(device):
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    q, kv = small_pool([[0, 1], [3, 2]], [20, 3], device)
    assert_near(compiled(q, kv, Mask()), attention(q, kv, Mask()), ATTENTION_TOLERANCE[HALF])
    q, k = (torch.randn(1, 20, heads, 64).to(q).requires_grad_() for heads in (4, 2))
    results = [f(q, PackedKV(k, k, offsets([7, 13], device)), Mask(window=5)) for f in (compiled, attention)]
    for x, y in zip(*((o, *torch.autograd.grad(o.sum(), (q, k))) for o in results), strict=True):
        assert_near(x, y, ATTENTION_TOLERANCE[HALF])


@pytest.mark.parametrize("window", [None, 1, 70, 650])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value_width", [8, 16], ids=["under a mask", "in two parts"])
def test_a_long_prefill_after_a_history_on_the_cpu(dtype, window, value_width):
    check_paged("cpu", dtype, [700, 3, 0, 590], [530, 3, 0, 40], 16, window, widths=(16, value_width))


@pytest.mark.parametrize("has_kernel", [True, False])
def test_one_long_prompt_in_pages_on_the_cpu(has_kernel, monkeypatch):
    if not has_kernel:
        monkeypatch.setattr("fla._compat.torch_internals.cpu_attention_with_log_sums", None)
    check_paged("cpu", torch.float32, [300], 40, 16, widths=(16, 16))


def test_a_window_of_zero_sees_only_the_sink():
    inputs = q, k, v, sink = [torch.randn(shape, requires_grad=True) for shape in [(1, 5, 2, 8)] * 3 + [(2,)]]
    o = parallel_attn(q, k, v, window_size=0, sink_bias=sink)
    assert o.shape == v.shape and not any(x.any() for x in (o, *torch.autograd.grad(o.sum(), inputs)))
    o, largest = naive_parallel_attn(q, k, v, window_size=0, sink_bias=sink)
    assert not o.any() and torch.equal(largest, sink.expand(1, 5, 2))
    with pytest.raises(ValueError, match="`window_size`"):
        parallel_attn(q, k, v, window_size=0)
