"""The helpers of `fla.ops.utils`, against loops over the sequences."""

import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fla.ops import utils

EDGES = [0, 5, 5, 6, 23]
CU_SEQLENS = torch.tensor(EDGES, dtype=torch.int32)
LAYOUTS = pytest.mark.parametrize("cu_seqlens", [None, CU_SEQLENS], ids=["dense", "packed"])


def tokens(cu_seqlens, *shape):
    return torch.randn(2 if cu_seqlens is None else 1, 23, *shape)


def chunks_of(x, size, cu_seqlens):
    spans = [(0, 23)] if cu_seqlens is None else pairwise(EDGES)
    return [x[:, first : min(first + size, end)] for start, end in spans for first in range(start, end, size)]


@LAYOUTS
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("shape", [(2,), (2, 3)], ids=["scalar", "vector"])
def test_cumsum(cu_seqlens, reverse, shape):
    x, kind = tokens(cu_seqlens, *shape).bfloat16(), "scalar" if len(shape) == 1 else "vector"

    def wanted(size):
        parts = chunks_of(x.float(), size, cu_seqlens)
        return 0.5 * torch.stack(
            [(c[:, t:] if reverse else c[:, : t + 1]).sum(1) for c in parts for t in range(c.shape[1])], 1
        )

    assert_close(getattr(utils, f"chunk_local_cumsum_{kind}")(x, 4, reverse, 0.5, cu_seqlens), wanted(4))
    assert_close(getattr(utils, f"chunk_global_cumsum_{kind}")(x, reverse, cu_seqlens, 0.5), wanted(23))
    assert utils.chunk_local_cumsum(x, 4, output_dtype=None, head_first=False).dtype == torch.bfloat16


@LAYOUTS
def test_mean_pooling(cu_seqlens):
    x = tokens(cu_seqlens, 2, 3).requires_grad_()
    found, wanted = (
        utils.mean_pooling(x, 4, cu_seqlens),
        torch.stack([c.mean(1) for c in chunks_of(x, 4, cu_seqlens)], 1),
    )
    assert_close(found, wanted)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, wanted)))


@LAYOUTS
def test_solve_tril(cu_seqlens):
    A = tokens(cu_seqlens, 2, 16) / 4
    inverses = chunks_of(utils.solve_tril(A, cu_seqlens), 16, cu_seqlens)
    for block, inverse in zip(chunks_of(A, 16, cu_seqlens), inverses, strict=True):
        size = block.shape[1]
        wanted = torch.linalg.inv(torch.eye(size) + block.transpose(1, 2)[..., :size].tril(-1))
        assert_close(inverse.transpose(1, 2), F.pad(wanted, (0, 16 - size)))


@pytest.mark.parametrize("on_host", [False, True])
def test_indices(on_host):
    cu_seqlens = torch.tensor([0, 3, 3, 8], dtype=torch.int32)
    host = cu_seqlens if on_host else None
    assert_close(utils.prepare_cu_seqlens_from_lens(utils.prepare_lens(cu_seqlens)), cu_seqlens)
    assert utils.prepare_lens(cu_seqlens).tolist() == [3, 0, 5]
    chunks = torch.tensor([[0, 0], [0, 1], [2, 0], [2, 1], [2, 2]], dtype=torch.int32)
    assert_close(utils.prepare_chunk_indices(cu_seqlens, 2, host), chunks)
    assert utils.prepare_token_indices(cu_seqlens, host)[2:5].tolist() == [[0, 2], [2, 0], [2, 1]]
    assert_close(utils.prepare_chunk_offsets(cu_seqlens, 2), torch.tensor([0, 2, 2, 5]))
    assert utils.get_max_num_splits(cu_seqlens, 2, host) == 3


@pytest.mark.parametrize(("side", "rows"), [("left", [[0, 0, 1], [2, 3, 4]]), ("right", [[1, 0, 0], [2, 3, 4]])])
def test_packing(side, rows):
    cu_seqlens, packed, rows = (
        torch.tensor([0, 1, 4]),
        torch.arange(1.0, 5)[:, None],
        torch.tensor(rows)[..., None] * 1.0,
    )
    assert_close(utils.pack_sequence(rows, cu_seqlens, side), packed)
    assert_close(utils.unpack_sequence(packed, cu_seqlens, side), rows)
    wider = F.pad(rows, (0, 0, 2, 0) if side == "left" else (0, 0, 0, 2))
    assert_close(utils.unpack_sequence(packed, cu_seqlens, side, wider.shape), wider)


def test_unpadding():
    mask, (q, k) = torch.tensor([[0, 1, 1], [1, 1, 1]]), torch.randn(2, 2, 3, 2, 4)
    packed, (keys,), indices, edges, longest = utils.unpad_input(q, (k,), mask, 3)
    assert_close((packed, keys), (q[mask.bool()], k[mask.bool()]))
    assert ([x.tolist() for x in edges], longest) == ([[0, 2, 5]] * 2, (3, 3))
    assert_close(utils.index_put_first_axis(packed, indices, 6), (q * mask[..., None, None]).flatten(0, 1))
    packed, (keys,), indices, edges, longest = utils.unpad_input(q[:, 2:], (k,), mask, 1, keepdim=True)
    assert_close((packed, keys), (q[None, :, 2], k[mask.bool()][None]))
    assert (indices.tolist(), edges[0].tolist(), longest) == ([0, 1], [0, 1, 2], (1, 3))


def test_matmuls():
    a, b, x = torch.randn(2, 3, 4), torch.randn(4, 5), torch.randn(5)
    product = (a[..., None] * b).sum(-2)
    assert_close(utils.matmul(a, b), product)
    assert_close(utils.matmul(a, b, "leaky_relu"), product.where(product > 0, product / 100))
    assert_close(utils.addmm(x, a, b, 2.0, 3.0), 2 * product + 3 * x)
    assert_close(utils.addmm(x, a, b), product + x)
    assert pytest.approx(math.e) == 2**utils.RCP_LN2


def test_sinkhorn():
    logits = torch.randn(2, 3, 3)
    wanted = logits.exp()
    for _ in range(2):
        wanted = F.normalize(F.normalize(wanted, 1, -2), 1, -1)
    assert_close(utils.sinkhorn(logits, 2), wanted)
    assert_close(utils.naive_sinkhorn(logits.double() + 1000, 2).float(), wanted)


def test_stochastic_rounding():
    step = 2.0**-7
    x = torch.tensor([1 + step / 4, -1 - step / 4, 0.0, math.inf, -math.inf, math.nan])
    for noise, away in ((0, step), (0x13FFF, step), (0x4000, 0), (-1, 0)):
        wanted = torch.cat([torch.tensor([1 + away, -1 - away]), x[2:]]).bfloat16()
        found = utils.fp32_to_bf16_sr(x, torch.full([6], noise, dtype=torch.int32))
        assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    assert utils.fp32_to_bf16_sr(x[:1].expand(20000)).double().mean() == pytest.approx(1 + step / 4, abs=step / 50)


def test_functions_for_other_peoples_kernels(kernel_device):
    from tests.compat.upstream.users_kernel import apply_each

    x = torch.tensor([-30.0, -10, -0.5, 0, 0.25, 3, 11, 50], device=kernel_device)
    found = x.new_empty(5, 8)
    apply_each[(1,)](x.half(), found)
    positive = x.abs() + 1
    wanted = torch.stack([x.exp(), x.exp2(), positive.log(), positive.log2(), F.softplus(x)])
    assert_close(found, wanted, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: utils.chunk_local_cumsum(x, 0), "`chunk_size`"),
        (lambda x: utils.chunk_local_cumsum(x[0, 0], 4), "`g`"),
        (lambda x: utils.chunk_global_cumsum(x, cu_seqlens=torch.tensor([0, 9])), "`cu_seqlens`"),
        (lambda x: utils.mean_pooling(x, 2, torch.tensor([0, 3, 2])), "`cu_seqlens`"),
        (lambda x: utils.pack_sequence(x, torch.tensor([0, 5])), "longer than the 4 columns"),
        (lambda x: utils.pack_sequence(x, torch.tensor([0, 2]), "both"), "`padding_side`"),
        (lambda x: utils.unpack_sequence(x[0], torch.tensor([0, 3])), "`cu_seqlens` ends at 3"),
        (lambda x: utils.unpad_input(x[:, :2], (x,), torch.ones(1, 4), 2), "`q_len`"),
        (lambda x: utils.matmul(x, x.mT, "gelu"), "`activation`"),
        (lambda x: utils.sinkhorn(x), "`logits`"),
    ],
)
def test_bad_input_is_named(call, named):
    with pytest.raises(ValueError, match=named):
        call(torch.randn(1, 4, 2, 3))
