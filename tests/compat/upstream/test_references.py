"""Upstream FLA's reference functions, against the token loops of the table of op cases."""

import inspect
from dataclasses import dataclass, field
from pkgutil import resolve_name

import pytest
import torch
import torch.nn.functional as F
from fla.ops.attn.naive import naive_attn_decoding
from fla.ops.nsa.naive import naive_nsa_compression, naive_nsa_selection, naive_nsa_topk
from torch.testing import assert_close

from fla import ops
from fla.ops.utils import mean_pooling
from fla.utils import hardware
from tests.ops.families.case import Draw, Sample, by_reference, results
from tests.ops.families.table import CASES
from tests.support.compare import assert_near

BY_NAME = {case.name: case for case in CASES}
NO_CONSTANT_DECAY = {"g_gamma": torch.zeros(2)}
LOW_RANK = {"a": "alpha", "b": "beta"}


@dataclass
class Row:
    case: str
    path: str  # below `fla.ops`
    renamed: dict = field(default_factory=dict)
    heads_first: bool = False
    more: dict = field(default_factory=dict)
    neutral: dict = field(default_factory=dict)  # idle values for the case's arguments that it lacks


ROWS = [
    Row("gla", "gla.naive:naive_recurrent_gla", {"g": "gk"}),
    Row("hgrn", "hgrn.naive:naive_recurrent_hgrn"),
    Row("hgrn", "hgrn.naive:naive_chunk_hgrn"),
    Row("gsa", "gsa.naive:naive_recurrent_gsa"),
    Row("gsa", "abc.naive:naive_recurrent_abc", heads_first=True),
    Row("kda", "kda:naive_recurrent_kda"),
    Row("kda", "kda.naive:naive_chunk_kda"),
    Row(
        "gdn2",
        "gdn2:naive_recurrent_gdn2_checkpointed",
        more={"chunk_size": 4},
        neutral={"use_qk_l2norm_in_kernel": False},
    ),
    Row("simple_gla", "simple_gla.naive:naive_recurrent_simple_gla", neutral=NO_CONSTANT_DECAY),
    Row("simple_gla", "simple_gla.naive:naive_chunk_simple_gla", neutral=NO_CONSTANT_DECAY),
    Row("simple_gla", "simple_gla.naive:naive_parallel_simple_gla", neutral=NO_CONSTANT_DECAY),
    Row("linear_attn", "linear_attn.naive:naive_recurrent_linear_attn"),
    Row("linear_attn-normalized", "linear_attn.naive:naive_chunk_linear_attn", more={"normalize": True}),
    Row("based", "based.naive:naive_parallel_based", heads_first=True),
    Row("retention", "retention.naive:naive_retention", heads_first=True),
    Row("rwkv6", "rwkv6.recurrent_naive:naive_recurrent_rwkv6", {"r": "q"}, True),
    Row("log_linear_attn", "log_linear_attn.naive:naive_log_linear_attn"),
    Row("delta_rule", "delta_rule.naive:delta_rule_recurrence", heads_first=True),
    Row("delta_rule", "delta_rule.naive:delta_rule_chunkwise", heads_first=True),
    Row("gated_delta_product", "gated_delta_product.chunk_ref:chunk_gated_delta_product_ref"),
    Row("gated_delta_product", "gated_delta_product:naive_recurrent_gated_delta_product", more={"scale": None}),
    *(
        Row(f"generalized_delta_rule-{kind}", f"generalized_delta_rule.{kind}.naive:{kind}_{form}", LOW_RANK, True)
        for kind in ("dplr", "iplr")
        for form in ("recurrence", "chunkwise")
    ),
    Row("ttt", "ttt.naive:chunk_ttt_linear_ref", {"chunk_size": "mini_batch_size"}),
    Row("titans", "titans.naive:chunk_titans_linear_ref"),
]


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    """As on a GPU, float32 would go to the kernels. Here any of them would fail."""
    monkeypatch.setattr(hardware, "KERNEL_DEVICES", {"cpu"})
    monkeypatch.setattr("triton.runtime.jit.KernelInterface.__getitem__", lambda *_: pytest.fail("a kernel ran"))


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.path.partition(":")[2])
def test_output_state_and_gradients(row):
    case, function = BY_NAME[row.case], resolve_name(f"fla.ops.{row.path}")
    sample, takes_state = Sample.of(case, length=9, batch=2), "initial_state" in inspect.signature(function).parameters
    sample.state = sample.state if takes_state else []
    sample.shared |= row.neutral

    def laid_out(x):
        return x.transpose(1, 2) if row.heads_first else x

    def compute(sample):
        given = {name: laid_out(x) for name, x in sample.tokens.items()} | sample.shared | row.more
        given = {name: x for name, x in given.items() if name not in row.neutral}
        given = {row.renamed.get(name, name): x for name, x in given.items()}
        if takes_state:
            first = sample.state if case.family == "gsa" else sample.state[0]
            given |= {"initial_state": first, "output_final_state": True}
            given |= {"initial_state_bias": sample.state[1]} if case.family == "ttt" else {}
        found = function(**given)
        o, *states = [found] if torch.is_tensor(found) else found
        return laid_out(o), states[0] if case.family == "gsa" else states

    found = results(compute, sample, through_state=takes_state)
    for name, wanted in results(by_reference(case), sample, torch.float64, takes_state).items():
        assert found[name].dtype == torch.float32
        assert_near(found[name], wanted, 2e-5, name)


def test_outputs_keep_their_dtype_and_states_are_float32_or_none():
    draw = Draw(length=3, dtype=torch.bfloat16)
    o, state = ops.gla.naive.naive_recurrent_gla(**draw.qkv(), gk=draw.decay(8), output_final_state=True)
    assert (o.dtype, state.dtype) == (torch.bfloat16, torch.float32)
    assert ops.gsa.naive.naive_recurrent_gsa(**draw.qkv(), s=draw.normal(2, 4))[1] is None
    assert ops.linear_attn.naive.naive_recurrent_linear_attn(**draw.qkv(), normalize=True)[1] is None


@pytest.mark.parametrize("use_norm", [False, True])
def test_rebased(use_norm):
    q, k, v = torch.randn(3, 2, 2, 9, 4)
    weights = (0.3 * q @ k.mT).square().tril()
    wanted = weights @ v / (weights.sum(-1, keepdim=True) + 1e-6 if use_norm else 1)
    assert_near(ops.rebased.naive.naive_parallel_rebased(q, k, v, 0.3, use_norm), wanted, 1e-5)


def test_gates():
    g, A_log, bias = torch.randn(5, 2, 4), torch.randn(2), torch.randn(8)
    x, rate = g + bias.view(2, 4), A_log.exp()[:, None]
    assert_close(ops.kda.naive_kda_gate(g, A_log, bias), -rate * F.softplus(x))
    assert_close(ops.kda.naive_kda_lowerbound_gate(g, A_log, bias), -5 * (rate * x).sigmoid())
    assert_close(ops.gated_delta_rule.naive_gdn_gate(g[..., 0], A_log), -rate[:, 0] * F.softplus(g[..., 0]))


def test_one_step_of_attention_with_a_window_a_gate_and_a_sink():
    q, (k, v), g, sink = torch.randn(1, 2, 2, 4), torch.randn(2, 1, 9, 1, 4), -torch.rand(1, 9, 2), torch.randn(2)
    o = naive_attn_decoding(q, k, v, g, 0.5, torch.tensor([0, 2, 9]), True, window_size=3, sink_bias=sink)
    for n, seen in enumerate([slice(0, 2), slice(6, 9)]):
        gates = g[0, seen].sum(0) - g[0, seen].cumsum(0)
        weights = torch.cat([0.5 * (k[0, seen, 0] @ q[0, n].T + gates), sink[None]]).softmax(0)[:-1]
        assert_close(o[0, n], weights.T @ v[0, seen, 0])


def test_the_parts_of_nsa():
    q, (k, v), cu_seqlens = torch.randn(1, 30, 4, 8, requires_grad=True), torch.randn(2, 1, 30, 2, 8), [0, 7, 30]
    edges = torch.tensor(cu_seqlens)
    k_cmp, v_cmp = (mean_pooling(x, 3, edges) for x in (k, v))
    compressed, lse = naive_nsa_compression(q, k_cmp, v_cmp, 3, 0.4, edges)
    indices = naive_nsa_topk(q, k_cmp, 4, 3, 0.4, edges)
    selected = naive_nsa_selection(q, k, v, indices, 3, 0.4, edges)
    assert torch.autograd.grad(compressed.sum(), q)[0].isfinite().all()
    for token in range(30):
        start = 7 * (token >= 7)
        t = token - start
        complete, own = (t + 1) // 3, t // 3
        means = [x[0, start : start + 3 * complete, 1].view(complete, 3, 8).mean(1) for x in (k, v)]
        scores = 0.4 * q[0, token, 2:] @ means[0].T
        assert_close(compressed[0, token, 2:], scores.softmax(1) @ means[1])
        assert_close(lse[0, token, 2:], scores.logsumexp(1))
        chosen = {0, max(own - 1, 0), own}
        chosen |= set(sorted(set(range(own)) - chosen, key=lambda c: -scores.softmax(1).sum(0)[c])[:1])
        assert set(indices[0, token, 1].tolist()) - {-1} == chosen
        keys = [start + s for s in range(t + 1) if s // 3 in chosen]
        assert_close(selected[0, token, 2:], (0.4 * q[0, token, 2:] @ k[0, keys, 1].T).softmax(1) @ v[0, keys, 1])
    last, pair = q[:, [6, 29]], (torch.tensor([0, 1, 2]), edges)
    assert_close(naive_nsa_compression(last, k_cmp, v_cmp, 3, 0.4, pair)[0], compressed[:, [6, 29]])
    counts = torch.tensor([[[4, 4], [2, 4]]])
    assert naive_nsa_topk(last, k_cmp, counts, 3, 0.4, pair)[0, 1].tolist() == [
        [7, 6, -1, -1],
        indices[0, 29, 1].tolist(),
    ]
