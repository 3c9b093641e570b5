"""The kernels of NSA, MoBA and DSA, against one sequence at a time in float64."""

from itertools import accumulate, pairwise

import pytest
import torch

from fla import ops
from fla.ops.dsa import naive_dsa_indexer
from fla.ops.softmax import sparse
from fla.ops.softmax.kv import DenseKV, KVView, PackedKV, PagedKV
from tests.ops.softmax import reference
from tests.ops.softmax.layouts import NAN, cases, draw, offsets, paged
from tests.support.compare import HALF, assert_near
from tests.support.tolerances import ATTENTION_TOLERANCE

DTYPES = [HALF, pytest.param(torch.float16 if torch.bfloat16 == HALF else torch.bfloat16, marks=pytest.mark.gpu)]


def expected(q, k, v, indices, size):
    """q [T, H, K] holds the last tokens of k [S, H_kv, K], and `indices` [T, choosers, ·] is a set."""
    position, key = torch.arange(len(k) - len(q), len(k)), torch.arange(len(k))
    is_listed = (indices[..., None] == key // size).any(2).transpose(0, 1)
    visible = is_listed.repeat_interleave(q.shape[1] // len(is_listed), 0) & (key <= position[:, None])
    return reference.read(reference.softmax(reference.dots(q, k), visible), v)


def spans(sizes):
    return [(0, slice(*span)) for span in pairwise([0, *accumulate(sizes)])]


def check_attention(device, dtype, route, layout, lengths, counts, heads, choosers, size, count, widths=(64, 64)):
    """`counts` are the queries of each sequence. The choices hold repeats, negative blocks and future ones."""
    from fla.kernels.sparse.problem import SparseProblem

    query_shape, query_spans = (1, sum(counts) + 2), spans(counts)
    key_shape, key_spans = (1, sum(lengths) + 3), spans(lengths)
    if layout is not PackedKV:
        key_shape = len(lengths), max(lengths)
        key_spans = [(n, slice(max(lengths) - length, None)) for n, length in enumerate(lengths)]
    q = draw(*query_shape, heads[0], widths[0], dtype=dtype)
    k, v = (draw(*key_shape, heads[1], width, dtype=dtype) for width in widths)
    for x in (q, k, v) if layout is PackedKV else (q,):
        x[:, -2:] = NAN
    blocks = max(lengths) // size + 1
    indices = torch.randint(-1, blocks, (*query_shape, choosers, count))
    ours = [x.to(device, dtype).requires_grad_(layout is not PagedKV) for x in (q, k, v)]
    exact, wanted = [x.requires_grad_() for x in (q, k, v)], torch.zeros(*q.shape[:3], widths[1]).double()
    for at, keys in zip(query_spans, key_spans, strict=True):
        wanted[at] = expected(q[at], k[keys], v[keys], indices[at], size)

    on_device = torch.tensor(lengths).int().to(device)
    if layout is PagedKV:
        histories = [torch.cat([k[keys], v[keys]], -1).detach() for keys in key_spans]
        pool, table = paged(histories, 24, max(lengths) // 24 + 1, lengths)
        kv = PagedKV(*pool.to(device, dtype).split(widths, -1), table.to(device), on_device)
    else:
        kv = layout(*ours[1:], offsets(lengths, device) if layout is PackedKV else on_device)
    view, choice = KVView(kv, (), offsets(counts, device)), sparse.as_choice(indices.to(device), blocks)
    problem = SparseProblem(ours[0], *kv[:2], choice, *sparse.layout_of(kv, view.cu_seqlens), 1.0, size)
    assert problem.route == route
    o = sparse.attend_to_blocks(ours[0], view, choice, size, widths[0] ** -0.5)
    assert_near(o, wanted, ATTENTION_TOLERANCE[dtype])
    if layout is not PagedKV:
        do = draw(*o.shape, dtype=dtype)
        gradients = torch.autograd.grad(o, ours, do.to(o)), torch.autograd.grad(wanted, exact, do)
        for name, x, y in zip("qkv", *gradients, strict=True):
            assert_near(x, y, 2 * ATTENTION_TOLERANCE[dtype], name)


# The route, the layout, each sequence's keys and queries, the heads, the choosers, and a block's size and count.
ATTENTION = {
    "by query": ("query", PackedKV, [150, 0, 1, 70], [24, 0, 1, 9], (16, 2), 2, 64, 2),
    "by query, small blocks": ("query", DenseKV, [90, 2], [15, 2], (6, 2), 2, 5, 7, (88, 24)),
    "by query, single keys": ("query", PackedKV, [140, 3], [15, 3], (4, 2), 1, 1, 4),
    "by block": ("block", PackedKV, [200, 0, 1, 70], [100, 0, 1, 70], (2, 1), 2, 64, 3),
    "by block, teams": ("block", DenseKV, [170, 30], [40, 30], (6, 2), 1, 80, 2),
    "bits": ("bits", PackedKV, [150, 0, 1, 40], [150, 0, 1, 40], (2, 2), 1, 1, 20),
    "bits, padded": ("bits", DenseKV, [170, 77], [40, 30], (4, 2), 1, 4, 9),
    "decode": ("query", PagedKV, [300, 0, 1], [1, 1, 1], (2, 1), 2, 64, 4),
    "prefill by block": ("block", PagedKV, [200, 9], [40, 9], (2, 1), 2, 64, 3),
    "prefill under bits": ("bits", PagedKV, [300, 9], [40, 9], (4, 2), 1, 4, 9),
    "wide by query": ("query", PackedKV, [100], [12], (80, 1), 1, 64, 2, (256, 256)),
    "wide by block": ("block", PackedKV, [200], [70], (1, 1), 1, 64, 2, (256, 256)),
}
SLOW = ATTENTION.keys() - {"by query", "by block", "bits, padded", "decode"}


@pytest.mark.parametrize("name", cases(ATTENTION, slow=SLOW))
def test_attention_to_chosen_blocks(kernel_device, name):
    check_attention(kernel_device, HALF, *ATTENTION[name])


@pytest.mark.gpu
def test_decoding_in_float16():
    check_attention(torch.device("cuda"), torch.float16, *ATTENTION["decode"])


@pytest.mark.parametrize("heads", [8, 1], ids=["by query", "by block"])
def test_blocks_that_are_left_out_are_not_read(kernel_device, heads):
    q, k, v = (torch.randn(1, *shape, 64).to(kernel_device, HALF) for shape in [(9, heads), (192, 1), (192, 1)])
    k[:, 64:128] = v[:, 64:128] = NAN
    inputs, choice = [x.requires_grad_() for x in (q, k, v)], torch.tensor([2, 0]).int().expand(1, 9, 1, 2)
    o = sparse.attend_to_blocks(q, KVView(DenseKV(k, v)), choice.to(kernel_device), 64, 0.125)
    gradients = torch.autograd.grad(o.square().sum(), inputs)
    assert all(x.isfinite().all() and x.any() for x in (o, *gradients))
    assert not any(x[:, 64:128].any() for x in gradients[1:])


def test_a_long_list_is_cut_into_chunks(kernel_device, monkeypatch):
    monkeypatch.setattr("fla.kernels.sparse.backward.ROWS_FOR_EACH_KEY", 1)
    check_attention(kernel_device, HALF, "block", PackedKV, [70], [70], (4, 1), 1, 64, 2)


def packed_inputs(lengths, dtype, **shapes):
    """Each [1, T, *shape], with NaN in two tokens after the last sequence."""
    given = {name: draw(1, sum(lengths) + 2, *shape, dtype=dtype) for name, shape in shapes.items()}
    for x in given.values():
        x[:, -2:] = NAN
    return given


def check_op(device, dtype, op, given, lengths, chosen=None, **options):
    """Against the op itself in float64, which `test_ops.py` ties to the definition.

    A near tie may go either way, so a long input gives that op the kernels' choice, under the name `chosen`.
    """
    ours = {name: x.to(device, dtype).requires_grad_("idx" not in name) for name, x in given.items()}
    exact = {name: x.requires_grad_("idx" not in name) for name, x in given.items()}
    found = op(**ours, cu_seqlens=offsets(lengths, device), **options)
    wanted = op(**exact, cu_seqlens=offsets(lengths, "cpu"), **options)
    if isinstance(found, tuple):
        assert found[1].dtype == wanted[1].dtype
        assert (found[1].cpu() != wanted[1]).double().mean() <= (1e-3 if chosen else 0)
        if chosen:
            wanted = op(**exact, cu_seqlens=offsets(lengths, "cpu"), **options, **{chosen: found[1].cpu()})
        found, wanted = found[0], wanted[0]
    assert_near(found, wanted, ATTENTION_TOLERANCE[dtype])
    do, names = draw(*found.shape, dtype=dtype), [name for name in given if "idx" not in name]
    gradients = [torch.autograd.grad(o, [x[n] for n in names], do.to(o)) for o, x in ((found, ours), (wanted, exact))]
    for name, x, y in zip(names, *gradients, strict=True):
        assert_near(x, y, 2 * ATTENTION_TOLERANCE[dtype], name)


def check_nsa(device, dtype, lengths, heads, width, **options):
    gates = dict.fromkeys(["g_cmp", "g_slc", "g_swa"], (heads,))
    given = packed_inputs(lengths, dtype, q=(heads, width), k=(1, width), v=(1, width), **gates)
    check_op(device, dtype, ops.naive_nsa, given, lengths, return_block_indices=True, **options)


def check_moba(device, dtype, lengths, heads, width, **options):
    given = packed_inputs(lengths, dtype, q=(heads[0], width), k=(heads[1], width), v=(heads[1], width))
    check_op(device, dtype, ops.parallel_moba, given, lengths, max_seqlen=None, **options)


def check_dsa(device, dtype, lengths, width, **options):
    indexer = {"q_idx": (3, 24), "k_idx": (24,), "w_idx": (3,)}
    given = packed_inputs(lengths, dtype, q=(4, width), k=(2, width), v=(2, width), **indexer)
    check_op(device, dtype, ops.naive_dsa, given, lengths, return_indices=True, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nsa(kernel_device, dtype):
    check_nsa(kernel_device, dtype, [1, 0, 29, 5], 3, 24, block_size=4, block_counts=5, window_size=6)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_moba(kernel_device, dtype):
    check_moba(kernel_device, dtype, [1, 0, 210], (2, 1), 64, chunk_size=64, topk=2)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dsa(kernel_device, dtype, monkeypatch):
    """The ReLU leaves ties at 0. The scores take several launches, and a query's several tiles."""
    monkeypatch.setattr("fla.kernels.sparse.indexer.MOST_SCORES", 2 * 64 * 64)
    monkeypatch.setattr("fla.kernels.sparse.indexer.SEARCH_TILE", 16)
    check_dsa(kernel_device, dtype, [1, 0, 20], 64, topk=12)


@pytest.mark.parametrize("layout", [DenseKV, PagedKV])
def test_means_after_a_history(kernel_device, layout):
    """More blocks than one tile holds, behind padding that is no multiple of a block."""
    lengths, size = [135, 0, 28], 2
    q, k = draw(3, 1, 2, 16, dtype=HALF), draw(3, 135, 1, 16, dtype=HALF)
    histories = [k[n, 135 - length :] for n, length in enumerate(lengths)]
    ours, on_device = q.to(kernel_device, HALF), torch.tensor(lengths).int().to(kernel_device)
    pool, table = paged(histories, 7, 20, lengths) if layout is PagedKV else (k, None)
    pool = pool.to(ours)
    kv = DenseKV(pool, pool, on_device) if table is None else PagedKV(pool, pool, table.to(on_device), on_device)
    means, starts = sparse.block_means(pool, kv, size), sparse.block_starts(kv, size)
    o = sparse.attend_to_means(ours, KVView(kv), means, means, size, 0.25)
    choice = sparse.choose_blocks(ours, KVView(kv), means, size, 6, 0.25)
    assert not o[1].any() and (choice[1] == -1).all()
    for n in (0, 2):
        history, ones = histories[n][None], torch.ones(1, 1, 2).double()
        wanted, indices = ops.naive_nsa(
            q[n, None], history, history, ones, 0 * ones, block_counts=6, block_size=size, return_block_indices=True
        )
        assert_near(o[n], wanted[0], ATTENTION_TOLERANCE[HALF])
        assert choice[n].tolist() == indices[0].tolist()
        assert_near(means[n][starts[n] == 10], history[:, 10:12].mean(1), 1e-6)


def test_the_indexer_without_weights_or_an_activation(kernel_device):
    q, k = draw(2, 7, 2, 16, dtype=HALF), draw(2, 7, 16, dtype=HALF)
    found = naive_dsa_indexer(q.to(kernel_device, HALF), k.to(kernel_device, HALF), topk=5)
    assert torch.equal(found.cpu(), naive_dsa_indexer(q, k, topk=5))


def test_offsets_that_do_not_fit_are_refused(kernel_device):
    q = torch.randn(1, 9, 2, 16).to(kernel_device, HALF)
    with pytest.raises(ValueError, match="`cu_seqlens` has 2 values for the queries and 3"):
        ops.parallel_moba(q, q, q, (offsets([9], q.device), offsets([4, 5], q.device)), None, 2, 2)
    with pytest.raises(ValueError, match="more than the 4 keys"):
        ops.parallel_nsa(q, q[:, :4], q[:, :4], q[..., 0])


@pytest.mark.parametrize("fault", ["no such page", "too few columns"])
def test_a_table_that_does_not_fit_gives_nan_to_its_sequence(fault, kernel_device):
    q, pool = (torch.randn(*shape, 64).to(kernel_device, HALF) for shape in [(2, 1, 2), (4, 64, 1)])
    table, lengths = ([[4, 1], [2, 3]], [100, 70]) if fault == "no such page" else ([[0, 1], [2, 3]], [129, 70])
    kv = PagedKV(pool, pool, *(torch.tensor(x).int().to(kernel_device) for x in (table, lengths)))
    choice = torch.tensor([1, 0]).int().expand(2, 1, 1, 2).to(kernel_device)
    o = sparse.attend_to_blocks(q, KVView(kv), choice, 64, 0.125)
    assert o[0].isnan().all() and o[1].isfinite().all()
    assert sparse.block_means(pool, kv, 64).isnan().flatten(1).any(1).tolist() == [fault == "no such page", False]


@pytest.mark.gpu
def test_long_inputs_on_a_gpu():
    """Pipelined loops run for many tiles, at the widths and block sizes of real models."""
    device = torch.device("cuda")
    check_nsa(device, HALF, [1500, 300], 16, 128, chosen="block_indices", block_counts=8, window_size=512)
    check_dsa(device, HALF, [2300, 300], 128, chosen="indices", topk=512)
    check_attention(device, HALF, "block", PackedKV, [2100, 300], [2100, 300], (2, 2), 2, 256, 4, (128, 128))
