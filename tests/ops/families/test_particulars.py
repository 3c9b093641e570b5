"""What only one family or a few have."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fla import ops
from fla.ops.delta_rule import DELTA_RULE
from fla.ops.gla import GLA
from fla.ops.kda import KDA
from fla.ops.retention import RETENTION
from fla.ops.simple_gla import SIMPLE_GLA
from tests.ops.core.reference import token_loop
from tests.ops.families import cases_composed, loops
from tests.ops.families.case import Draw, Sample, by_op, by_reference, results
from tests.ops.families.table import BY_NAME
from tests.support.compare import assert_near

close = torch.testing.assert_close
LAYER_FORMS = {"delta_rule": DELTA_RULE, "gla": GLA, "kda": KDA, "retention": RETENTION, "simple_gla": SIMPLE_GLA}


def exact(name, **sizes):
    return Sample.of(BY_NAME[name], **sizes).map(torch.Tensor.double)


@pytest.mark.parametrize("name", LAYER_FORMS)
def test_the_step_of_a_layer_updates_its_state_in_place(name):
    sample, recurrence = exact(name, length=3, offsets=[0, 1, 3]), LAYER_FORMS[name]
    wanted = by_reference(BY_NAME[name])(sample)
    inputs, options = sample.tokens.values(), sample.shared | {"cu_seqlens": torch.tensor(sample.offsets)}
    close(recurrence.chunk(*inputs, initial_state=sample.state[0], **options)[0], wanted[0])
    close((recurrence.step(*inputs, state=sample.state[0], **options), sample.state), wanted)


def test_the_kda_gate_in_each_form():
    g, A_log, bias = torch.randn(2, 5, 3, 4).bfloat16(), torch.randn(3), torch.randn(12)
    x, rate = g.float() + bias.view(3, 4), A_log.exp()[:, None]
    close(ops.fused_kda_gate(g, A_log, bias), -rate * F.softplus(x))
    close(ops.fused_kda_gate(g.flatten(2), A_log.view(1, 1, 3, 1), 4, g_bias=bias), -rate * F.softplus(x))
    close(ops.fused_kda_gate(g, A_log, bias, lower_bound=-5.0), -5 * (rate * x).sigmoid())
    close(ops.fused_kda_gate(g, None, lower_bound=-2, output_dtype=torch.bfloat16), -2 * g.sigmoid())


def test_kda_reports_the_state_that_enters_each_chunk():
    sample = exact("kda")
    _, _, states = ops.chunk_kda(**sample.tokens, initial_state=sample.state[0], return_intermediate_states=True)
    _, (second,) = by_reference(BY_NAME["kda"])(sample.span(0, 64, sample.state))
    close(states, torch.stack([sample.state[0], second], 1))


@pytest.mark.parametrize("names", [("gk", "gv"), ("gv",), ()], ids=str)
def test_gla_with_a_decay_on_either_side(names):
    q, k, v, g = exact("gla", length=9).tokens.values()
    decays = {name: {"gk": g, "gv": -torch.rand_like(v)}[name] for name in names}
    close(
        ops.fused_recurrent_gla(q, k, v, **decays, output_final_state=True), token_loop(q, k, v, erase=False, **decays)
    )


@pytest.mark.parametrize("name", ["simple_gla", "retention"])
def test_the_parallel_forms_give_their_weights(name):
    tokens, parallel = exact(name, batch=2).tokens, getattr(ops, f"parallel_{name}")
    o, weights = parallel(**tokens, output_attentions=True)
    close(o, getattr(ops, f"chunk_{name}")(**tokens)[0])
    close(torch.einsum("bhts,bshv->bthv", weights, tokens["v"]), o)
    assert not weights.triu(1).any() and parallel(**tokens)[1] is None


def test_linear_attention_keeps_its_normaliser_exact_and_always_returns_it():
    q = k = v = torch.ones(1, 3, 1, 4, dtype=torch.float16)
    start = torch.full((1, 1, 1, 4), 2.0**17)  # past float16's range, and its steps
    o, (memory, z) = ops.chunk_linear_attn(q, k, v, initial_state=(start.mT.expand(1, 1, 4, 4), start))
    assert memory is None and (z == start + 3).all() and (o == 1).all()
    bare = torch.randn(1, 1, 4, 4)
    close(*(ops.chunk_linear_attn(q, k, v, initial_state=state) for state in (bare, (bare, 0 * start))))


def test_lightnet_takes_either_layout_and_half_a_state():
    sample = exact("lightnet", length=9)
    memory, z = sample.state
    o, (final, last) = ops.chunk_lightnet(**sample.tokens, initial_state=(memory.mT, None), state_v_first=True)
    q, k, v = sample.tokens.values()
    weights, decay, _ = loops.running_softmax(k, None)
    assert final is None
    close((o, last), (loops.recur([memory], q, weights, v, decay)[0], k.logsumexp(1, keepdim=True)))
    close(*(ops.chunk_lightnet(**sample.tokens, initial_state=(first, z)) for first in (None, 0 * memory)))


@pytest.mark.parametrize("offsets", [None, [0, 33, 70]], ids=["dense", "packed"])
@pytest.mark.parametrize(("name", "logits"), [("lightnet", "k"), ("abc", "s")])
def test_extreme_logits(name, logits, offsets):
    case = BY_NAME[name]
    sample = replace(Sample.of(case, offsets=offsets), state=[])
    sample.tokens[logits] *= 100
    sample.tokens[logits][:, 5:9] = -torch.inf
    compute = by_op(case, getattr(ops, case.forms[0]))
    actual = results(compute, sample)
    assert all(value.isfinite().all() for value in actual.values())
    # Float32 holds a logit of 300 to within 2e-5.
    assert_near(actual["o"], by_reference(case)(sample.map(torch.Tensor.double))[0], 5e-5)


def test_slot_attention_with_two_parts_of_a_state_starts_its_softmax_afresh():
    sample = exact("abc", length=9)
    o, state = ops.chunk_abc(**sample.tokens, initial_state=tuple(sample.state[:2]), output_final_state=True)
    close((o, list(state)), cases_composed.gsa(sample.state[:2], **sample.tokens))
    assert ops.chunk_abc(**sample.tokens)[1] is None and ops.chunk_gsa(**sample.tokens)[1] == [None, None]


@pytest.mark.parametrize("size", [1, 7, 24])
def test_the_options_of_the_polynomial_ops(size):
    q, k, v = exact("based", length=20, K=size).tokens.values()
    c, heads = torch.einsum("bthk,bshk->bhts", q, k), v.transpose(1, 2)
    close(ops.parallel_based(q, k, v, -0.5, False).transpose(1, 2), (1 - c / 2 + c * c / 8).tril() @ heads)
    sums, weights = (c * c).tril() @ heads, (c * c).tril().sum(-1)
    close(ops.parallel_rebased(q, k, v, use_scale=False, return_both=True), (sums, weights))
    close(ops.parallel_rebased(q, k, v, use_normalize=False).transpose(1, 2), sums / size)
    close(ops.parallel_rebased(q, k, v, 0.5, False).transpose(1, 2), sums / (weights[..., None] + 0.5))


@pytest.mark.parametrize("flag", ["use_q_l2norm", "use_k_l2norm", "use_qk_l2norm_in_kernel"])
@pytest.mark.parametrize("value", [False, True])
def test_oja_with_its_norms_grouped_heads_and_no_gates(flag, value):
    q, k, v, gv, beta = exact("gated_oja_rule", length=9).tokens.values()
    given = {"q": 3 * q[:, :, :1], "k": k[:, :, :1]}
    seen = [
        (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() if value and name in flag.split("_")[1] else x)
        for name, x in given.items()
    ]
    wanted = cases_composed.oja([], *(x.expand_as(q) for x in seen), v, 0 * gv, 1 + 0 * beta)[0]
    close(ops.fused_recurrent_gated_oja_rule(**given, v=v, **{flag: value}), (wanted, None))


def test_mesa_net_with_all_its_iterations():
    case = BY_NAME["mesa_net"]
    sample = Sample.of(case, length=40, K=16)
    sample.shared["max_CG_iteration"] = 30
    actual = results(by_op(case, ops.chunk_mesa_net), sample)
    for name, value in results(by_reference(case), sample, torch.float64).items():
        assert_near(actual[name], value, 3e-5, name)


def test_mesa_net_normalises_on_request():
    q, k, *rest = exact("mesa_net", length=9).tokens.values()
    lamb, unit = torch.ones(2, 8), [3 * x / (9 * x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k)]
    actual = ops.chunk_mesa_net(3 * q, 3 * k, *rest, lamb, use_qk_l2norm_in_kernel=True)
    close(actual, (ops.chunk_mesa_net(*unit, *rest, lamb)[0], None, None))


@pytest.mark.parametrize(
    ("name", "damping"), [("mesa_net_decoding_one_step", 1e-5), ("naive_mesa_net_decoding_one_step", 0)]
)
def test_mesa_net_decodes(name, damping):
    def solve(system, q):
        return cases_composed.descend(system, q, q / (system.diagonal(dim1=-2, dim2=-1) + damping), 2)

    sample = exact("mesa_net", length=1, batch=2)
    o, state = cases_composed.mesa_net(sample.state, **sample.arguments(), solve=solve)
    token = {key: x[:, 0] for key, x in sample.tokens.items()}
    actual = getattr(ops, name)(**token, **sample.shared, prev_h_kk=sample.state[0], prev_h_kv=sample.state[1])
    close(actual, (o[:, 0], *state), rtol=0, atol=1e-12)


def test_the_exact_mesa_net():
    sample = exact("mesa_net", length=9, batch=2)
    o, state = cases_composed.mesa_net(sample.state, **sample.arguments(), solve=torch.linalg.solve)
    h_kk, h_kv = sample.state
    close(
        ops.naive_mesa_net_exact(**sample.tokens, lamb=sample.shared["lamb"], h_kk_init=h_kk, h_kv_init=h_kv),
        (o, *state),
    )


def test_a_late_clock_keeps_its_digits():
    case = BY_NAME["cyfa"]
    sample = Sample.of(case, length=2000)
    sample.state[2] += 1e6
    assert_near(by_op(case, ops.chunk_cyfa)(sample)[0], by_reference(case)(sample.map(torch.Tensor.double))[0], 1e-5)


@pytest.mark.parametrize("cuts", [(), (64, 128, 256), (1, 200, 449, 450, 511, 512)], ids=str)
def test_log_linear_attention_over_many_chunks(cuts):
    sample, state, outputs = exact("log_linear_attn", length=600, K=4, V=3), None, []
    sample.tokens["g"] /= 50  # so that the first chunk still counts at the end
    for start, end in zip((0, *cuts), (*cuts, 600), strict=True):
        tokens = sample.span(start, end, []).tokens
        o, state = ops.chunk_log_linear_attn(**tokens, initial_state=state, output_final_state=True)
        outputs.append(o)
    close(torch.cat(outputs, 1), cases_composed.log_linear([], **sample.tokens)[0])

    # 600 tokens are 8 + 1 whole chunks and 24 more.
    q, k, v, g, _ = (x[:, :576] for x in sample.tokens.values())
    writes = loops.outer(k, v) * (g.sum(1, keepdim=True) - g.cumsum(1)).exp()[..., None, None]
    none = torch.zeros_like(writes[:, 0])
    close(state.ht, torch.stack([writes[:, 512:].sum(1), none, none, writes[:, :512].sum(1), none], 1))
    close(state.q_prev, torch.cat([sample.tokens["q"][:, 576:], 0 * q[:, :40]], 1))
    assert state.offsets.tolist() == [600]


def test_log_linear_attention_decodes_rows_of_different_ages():
    sample = exact("log_linear_attn", length=200)
    prompts = {name: torch.cat([x[:, :127], x[:, 130:150]], 1) for name, x in sample.tokens.items()}
    _, state = ops.chunk_log_linear_attn(**prompts, output_final_state=True, cu_seqlens=torch.tensor([0, 127, 147]))
    rest = {name: torch.cat([x[:, 127:130], x[:, 150:153]]) for name, x in sample.tokens.items()}
    wanted = [cases_composed.log_linear([], **sample.span(*span, []).tokens)[0] for span in ((0, 130), (130, 153))]
    close(ops.chunk_log_linear_attn(**rest, initial_state=state)[0], torch.cat([o[:, -3:] for o in wanted]))


def test_log_linear_attention_needs_a_level_for_each_bit():
    tokens = exact("log_linear_attn", length=8).tokens
    tokens["level_scales"] = tokens["level_scales"][..., :4]
    o, state = ops.chunk_log_linear_attn(**tokens, output_final_state=True, scale=None)
    close(o, cases_composed.log_linear([], **tokens)[0] / 8**0.5)
    with pytest.raises(ValueError, match="`level_scales` has 4 levels, but a sequence of 16 tokens needs 5"):
        ops.chunk_log_linear_attn(**tokens, initial_state=state)


REFUSALS = {
    "`A_log` or `lower_bound`": lambda q, k, v: ops.fused_recurrent_kda(q, k, v, k, None, use_gate_in_kernel=True),
    "needs `A_log` or `lower_bound`": lambda q, k, v: ops.fused_kda_gate(k, None),
    "`head_dim` must divide": lambda q, k, v: ops.fused_kda_gate(k, torch.ones(2), 3),
    "`g_bias` is the former": lambda q, k, v: ops.fused_kda_gate(k, torch.ones(2), k, g_bias=k),
    "`g_bias` by name": lambda q, k, v: ops.fused_kda_gate(k, torch.ones(2), 4, k),
    "`use_gate_in_kernel` cannot": lambda q, k, v: ops.chunk_retention(q, k, v, use_gate_in_kernel=True),
    "`output_attentions`": lambda q, k, v: ops.parallel_retention(q, k, v, None, True, torch.tensor([0, 4])),
    "`layer_idx` must not exceed": lambda q, k, v: ops.chunk_lightning_attn(q, k, v, 3, 2),
    "`num_layers`": lambda q, k, v: ops.chunk_lightning_attn(q, k, v, 0, 0),
    "`num_householder`": lambda q, k, v: ops.chunk_gated_delta_product(q, k, v, None, None, 0),
    r"`v` must have shape \[1, 8": lambda q, k, v: ops.chunk_gated_delta_product(q, k, v, None, None, 2),
    r"tuple \(S, z\)": lambda q, k, v: ops.chunk_lightnet(q, k, v, initial_state=q),
    "`q` has 1 heads": lambda q, k, v: ops.chunk_gsa(q[:, :, :1], k, v, k),
    "P odd": lambda q, k, v: ops.chunk_cyfa(q, k, v, *[q[..., 0]] * 3, torch.ones(2, 4, 4), *torch.ones(2, 8), 1, 1),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSALS[message](*Draw(length=4).qkv().values())
