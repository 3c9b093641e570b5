"""Calls of ops and modules that upstream FLA, or the code of its users, makes."""

import pytest
import torch
import torch.nn.functional as F

import fla.ops
from fla.modules import RotaryEmbedding
from fla.modules.feature_map import HedgehogFeatureMap
from fla.modules.rotary import rotary_embedding
from fla.ops.gated_delta_rule import GATED_DELTA_RULE
from tests.ops.families.case import Draw, Sample
from tests.ops.families.table import CASES
from tests.ops.softmax import cases as softmax
from tests.support.compare import assert_near

NO_HEADS = ("atk", "titans")  # a stage of other ops, and the op that honours both values
FORMS = [pytest.param(c, form, id=f"{c.name}-{form}") for c in CASES for form in c.forms if c.family not in NO_HEADS]
WITH_VALUES = [
    pytest.param(case, form, id=f"{case.name}-{form}")
    for case in CASES
    for form in case.forms
    if "v" in case.tokens(Draw(length=1)) and not form.startswith("naive_")
]


@pytest.mark.parametrize(("case", "form"), FORMS)
@pytest.mark.filterwarnings("error")
def test_head_first_false_is_accepted_and_true_is_refused(case, form):
    sample, op = Sample.of(case, length=3), getattr(fla.ops, form)

    def call(**more):
        return case.call(op, sample.arguments() | more, sample.state)[0]

    assert torch.equal(call(head_first=False), call())
    with pytest.raises(DeprecationWarning, match="`head_first=True`"):
        call(head_first=True)


@pytest.mark.parametrize("name", ["attn", "forgetting", "nsa", "path"])
def test_head_first_in_softmax_attention(name):
    case = softmax.BY_NAME[name]
    given = case.inputs(1, 5)
    assert torch.equal(case.run(given, head_first=False)[0], case.run(given)[0])
    with pytest.raises(DeprecationWarning, match="`head_first=True`"):
        case.run(given, head_first=True)


@pytest.mark.parametrize("form", ["fused_recurrent_gated_delta_rule", "chunk_gated_delta_rule"])
def test_values_in_a_dtype_of_their_own(device, form):
    draw, op = Draw(length=3, K=16, V=16), getattr(fla.ops, form)
    given = {n: x.to(device) for n, x in (draw.qkv() | {"g": draw.decay(), "beta": draw.fraction()}).items()}
    v = given.pop("v").half().requires_grad_()
    o, state = op(**given, v=v, output_final_state=True)
    wanted, wanted_state = op(**given, v=v.float(), output_final_state=True)
    torch.testing.assert_close((o, state), (wanted.half(), wanted_state), rtol=0, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), v) for y in (o, wanted)))
    with torch.no_grad():
        torch.testing.assert_close(GATED_DELTA_RULE.step(**given, v=v, state=torch.zeros_like(state)), o)


@pytest.mark.parametrize(("case", "form"), WITH_VALUES)
def test_every_recurrence_takes_narrower_or_wider_values(case, form):
    sample, op = Sample.of(case, length=3), getattr(fla.ops, form)
    given = sample.arguments()
    for narrow in (["v"], [name for name in ("q", "r", "k", "p", "a", "b", "kk") if name in given]):
        mixed = given | {name: given[name].half() for name in narrow}
        wanted, _ = case.call(op, mixed | {name: mixed[name].float() for name in narrow}, sample.state)
        found, _ = case.call(op, mixed, sample.state)
        assert found.dtype == mixed["v"].dtype
        assert_near(found, wanted, 1e-3)


def test_titans_takes_either_layout():
    tokens, rates, (w, b) = torch.randn(3, 1, 5, 2, 4), torch.rand(3, 1, 5, 2, 1), torch.randn(2, 2, 4)
    options = (1e-6, 2, None, True)
    o, state = fla.ops.chunk_titans_linear(*tokens.transpose(2, 3), w, b, *rates.transpose(2, 3), *options)
    found = fla.ops.chunk_titans_linear(*tokens, w, b, *rates, *options, head_first=False)
    torch.testing.assert_close(found, (o.transpose(1, 2), state))


@pytest.mark.parametrize(
    "form",
    [f"{prefix}_{family}" for prefix in ("chunk", "fused_recurrent") for family in ("gdn", "kda", "precond_kda")],
)
def test_a_log_in_the_shape_of_older_checkpoints(form):
    draw, A_log = Draw(length=3), torch.randn(1, 1, 2, 1, requires_grad=True)
    given = draw.qkv() | {"g": draw.decay(*([draw.K] if "kda" in form else [])), "beta": draw.fraction()}
    given |= {"g_atk": draw.decay(), "beta_atk": draw.fraction()} if "precond" in form else {}
    found, wanted = (
        getattr(fla.ops, form)(**given, use_gate_in_kernel=True, A_log=x)[0] for x in (A_log, A_log.view(2))
    )
    assert torch.equal(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(o.sum(), A_log) for o in (found, wanted)))
    g = draw.decay()
    assert torch.equal(fla.ops.fused_gdn_gate(g, A_log), fla.ops.fused_gdn_gate(g, A_log.view(2)))


def test_the_gradient_of_mesa_nets_first_covariance_is_that_of_the_exact_solve():
    q, k, v = (F.normalize(torch.randn(1, 5, 1, 4, dtype=torch.float64), dim=-1) for _ in range(3))
    g, beta, lamb = -torch.rand(1, 5, 1).double(), torch.rand(1, 5, 1).double(), torch.ones(1, 4).double()
    root, upstream = torch.randn(2, 1, 1, 4, 4, dtype=torch.float64)
    first = (root @ root.mT / 4).requires_grad_()
    chunked = fla.ops.chunk_mesa_net(100 * q, k, v, g, beta, lamb, first, output_final_state=True)
    exact = fla.ops.naive_mesa_net_exact(100 * q, k, v, g, lamb, beta, first)
    found, wanted = (torch.autograd.grad(o.sum() + (C * upstream).sum(), first)[0] for o, C, _ in (chunked, exact))
    assert_near(found, wanted, 1e-3)
    assert (wanted - wanted.mT).norm() > 0.1 * wanted.norm()


def test_hedgehog_starts_as_the_identity():
    x = torch.randn(3, 16)
    assert torch.equal(HedgehogFeatureMap(16).layer(x), x)


@pytest.mark.parametrize("scale_base", [None, 64.0])
def test_rotary_tables_cover_the_positions_called_so_far(scale_base):
    rotary, x = RotaryEmbedding(8, scale_base=scale_base), torch.randn(1, 5, 2, 8)
    assert rotary._cos_cached is None
    q, _ = rotary(x, x, seqlen_offset=3)
    rotary(x[:, :2], x[:, :2])
    assert rotary._cos_cached.shape == rotary._sin_cached.shape == (8, 4)
    torch.testing.assert_close(rotary_embedding(x, rotary._cos_cached, rotary._sin_cached, seqlen_offsets=3), q)
    rotary(x.half(), x.half(), max_seqlen=20)
    assert (rotary._sin_cached.shape, rotary._sin_cached.dtype) == ((20, 4), torch.float16)
