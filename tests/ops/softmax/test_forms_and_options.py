"""The naive and decoding forms of the softmax ops, and the options that only some of them have."""

import math
from itertools import pairwise

import pytest
import torch
from fla.ops.attn.decoding import attn_decoding_one_step
from fla.ops.parallax.decode import parallax_decode, parallax_decode_one_step

from fla import ops
from fla.ops.dsa import naive_dsa_indexer
from tests.ops.softmax import reference
from tests.ops.softmax.cases import BY_NAME, cut, tensors
from tests.support.compare import assert_near
from tests.support.tolerances import EXACT_FLOAT64

pytestmark = pytest.mark.usefixtures("small_blocks")


@pytest.mark.parametrize(
    ("name", "naive"),
    [
        ("attn-all", "naive_parallel_attn"),
        ("forgetting", "naive_forgetting_attn"),
        ("path", "naive_path_attn"),
        ("nsa", "naive_nsa"),
        ("deltaformer", "naive_deltaformer_attn"),
        ("wall-all", "naive_wall_attn"),
        ("parallax-window", "naive_parallax"),
        ("stick-own", "naive_stickbreaking_attn"),
    ],
)
def test_naive_forms(name, naive):
    case = BY_NAME[name]
    given, options = case.inputs(1, 30), {key: x for key, x in case.options.items() if key != "C"}
    assert_near(
        tensors(getattr(ops, naive)(**given, **options))[0][0], case.expected(given, [(0, 0, 30)])[0], EXACT_FLOAT64
    )


@pytest.mark.parametrize("causal", [True, False])
def test_largest_logit_and_attention_in_both_directions(causal):
    given = BY_NAME["attn-all"].inputs(1, 30)
    q, k, v, g, sink = cut(given, 0).values()
    o, largest = ops.naive_parallel_attn(**given, window_size=4, causal=causal)
    scores, visible = reference.dots(q, k) + reference.between(g), reference.seen(q, 4) | (not causal)
    assert_near(o[0], reference.read(reference.softmax(scores, visible, sink), v), EXACT_FLOAT64)
    assert_near(largest[0], scores.where(visible, -torch.inf).amax(-1).T.maximum(sink), EXACT_FLOAT64)
    given, options = BY_NAME["parallax"].inputs(1, 30), {"window_size": 4, "causal": causal}
    assert_near(
        ops.naive_parallax(**given, **options)[0], reference.parallax(**cut(given, 0), **options), EXACT_FLOAT64
    )


@pytest.mark.parametrize("scaled", [False, True])
def test_one_decoding_step(scaled):
    q, k, v, g = BY_NAME["forgetting"].inputs(1, 50).values()
    bounds = torch.tensor([0, 20, 20, 21, 50])
    o = attn_decoding_one_step(q[:, bounds[1:] - 1], k, v, g, 0.3, bounds, scaled)
    assert not o[0, 1].any()
    for n, (start, end) in enumerate(pairwise(bounds.tolist())):
        if end > start:
            parts = (x[0, start:end] for x in (q, k, v, g * 0.3 if scaled else g))
            assert_near(o[0, n], reference.attn(*parts, 0.3)[-1], EXACT_FLOAT64)
    with pytest.raises(ValueError, match="`cu_seqlens`"):
        attn_decoding_one_step(q[:, :4], k, v)


@pytest.mark.parametrize("name", ["forgetting", "path", "wall"])
@pytest.mark.parametrize("gate", [-1e9, -torch.inf])
def test_a_closed_gate_costs_no_precision(name, gate):
    case = BY_NAME[name]
    given = case.inputs(1, 40)
    given["g"][:, 18] = gate
    narrow = {key: x.float().requires_grad_() for key, x in given.items()}
    o = case.run(narrow)[0]
    given["g"][:, 18] = -1e3  # the reference subtracts totals. Wall's older keys remain, with a score of 0
    wanted = case.expected(given, [(0, 0, 40)] if name == "wall" else [(0, 0, 18), (0, 18, 40)])[0]
    assert_near(o[0], wanted, 2e-6)
    assert all(x.isfinite().all() for x in torch.autograd.grad(o.square().sum(), list(narrow.values())))


@pytest.mark.parametrize("window", [None, 9])
def test_wall_decoding(window):
    given = BY_NAME["wall-all"].inputs(1, 45)
    q, k, v, g, g_scalar, sink = given.values()
    totals, scalar_totals = (x.cumsum(1) / math.log(2) for x in (g, g_scalar))
    keys, anchors = ops.build_wall_kv_cache(k, totals, 8)
    assert torch.equal(anchors, totals[:, ::8])
    assert_near(keys[0, 11], (reference.spread(k[0], q[0]) * (totals[0, 8] - totals[0]).exp2())[11], EXACT_FLOAT64)
    o, lse = ops.parallel_wall_attn_decode(
        q[:, 25:], v, totals[:, 25:], keys, anchors, sink, 0.3, 8, scalar_totals, window
    )
    assert_near(o[0], reference.wall(**cut(given, 0), scale=0.3, window_size=window)[25:], EXACT_FLOAT64)
    terms = reference.wall_scores(q[0], k[0], g[0], g_scalar[0], 0.3).exp() * reference.seen(q[0], window)
    assert_near(lse[0], (terms.sum(-1).T + sink.exp()).log2()[25:], EXACT_FLOAT64)


@pytest.mark.parametrize(("decode", "queries"), [(parallax_decode, 5), (parallax_decode_one_step, 1)])
def test_parallax_decoding_starts_at_each_rows_first_key(decode, queries):
    q, k, v, r = (given := BY_NAME["parallax"].inputs(3, 20)).values()
    k[1, :7] = v[1, :7] = torch.nan
    o = decode(q[:, -queries:], r[:, -queries:], k, v, window_size=15, cache_start=torch.tensor([0, 7, 20]))
    for row, start in enumerate([0, 7]):
        assert_near(
            o[row],
            reference.parallax(**cut(given, (row, slice(start, None))), window_size=15)[-queries:],
            EXACT_FLOAT64,
        )
    assert not o[2].any()


def test_returned_indices_are_the_choice():
    bounds = torch.tensor([0, 30, 39])
    given = BY_NAME["nsa"].inputs(1, 40) | {"block_size": 4, "window_size": 3, "cu_seqlens": bounds}
    o, indices = ops.naive_nsa(**given, block_counts=5, return_block_indices=True)
    assert indices[0, 34].tolist() == [[1, 0, -1, -1, -1]] * 2 and (indices[0, 39] == -1).all()
    assert_near(ops.parallel_nsa(**given, block_indices=indices), o, EXACT_FLOAT64)

    given = BY_NAME["dsa"].inputs(1, 40) | {"cu_seqlens": bounds}
    o, indices = ops.naive_dsa(**given, topk=4, return_indices=True)
    assert sorted(indices[0, 31].tolist()) == [-1, -1, 0, 1] and (indices[0, 39] == -1).all()
    assert_near(ops.naive_dsa(**given, indices=indices), o, EXACT_FLOAT64)
    scores = reference.dots(given["q_idx"][0], given["k_idx"][0, :, None]).sum(0)
    assert torch.equal(naive_dsa_indexer(given["q_idx"], given["k_idx"], topk=4)[0, -1], scores[-1].topk(4).indices)


def test_nsa_needs_what_its_branches_read():
    given = BY_NAME["nsa"].inputs(1, 9)
    for name in ("g_cmp", "g_swa"):
        with pytest.raises(ValueError, match=name):
            ops.parallel_nsa(**given | {name: None}, window_size=4)
    with pytest.raises(ValueError, match="5 queries, but only 2 keys"):
        ops.parallel_nsa(**given, cu_seqlens=(torch.tensor([0, 5, 9]), torch.tensor([0, 2, 9])))


def test_deltaformer_leaves_pads_out():
    case = BY_NAME["deltaformer"]
    given, mask = case.inputs(2, 25), torch.ones(2, 25, dtype=torch.bool)
    mask[0, :6] = mask[1, 20:] = False
    o = case.run(given, attention_mask=mask.long())[0]
    assert_near(o[mask], case.expected(given, [(0, 6, 25), (1, 0, 20)])[0], EXACT_FLOAT64)
    assert not o[~mask].any()
