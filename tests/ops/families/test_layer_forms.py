"""The `Recurrence` of each family, called as a layer calls it."""

import pytest
import torch
from torch.testing import assert_close

from fla.ops.abc import ABC
from fla.ops.comba import COMBA
from fla.ops.cyfa import CYFA
from fla.ops.delta_rule import DELTA_RULE
from fla.ops.gated_delta_product import GATED_DELTA_PRODUCT
from fla.ops.gdn2 import GDN2
from fla.ops.gla import GLA
from fla.ops.gsa import GSA
from fla.ops.kda import KDA
from fla.ops.linear_attn import LINEAR_ATTN
from fla.ops.retention import RETENTION
from fla.ops.rwkv6 import RWKV6
from fla.ops.simple_gla import SIMPLE_GLA
from tests.ops.families.case import by_op, by_reference
from tests.ops.families.support import exact, sample_on
from tests.ops.families.table import BY_NAME

WITH_A_STEP = {"delta_rule": DELTA_RULE, "gla": GLA, "kda": KDA, "retention": RETENTION, "simple_gla": SIMPLE_GLA}
LAYER_FORMS = {
    "abc": ABC,
    "cyfa": CYFA,
    "gated_delta_product": GATED_DELTA_PRODUCT,
    "gsa": GSA,
    "linear_attn-normalized": LINEAR_ATTN,
    "rwkv6": RWKV6,
}


def as_a_layer_calls(name, form):
    function = getattr(LAYER_FORMS[name], form)

    def cyfa(q, k, v, g, delta, beta, readout, **options):
        return function(q, k, v, g, delta, beta, readout=readout.flatten(0, 1), **options)

    def product(q, k, v, g, beta, num_householder, **options):
        k, v, beta = (x.unflatten(1, (-1, num_householder)) for x in (k, v, beta))
        return function(q, k, v, g, beta, **options)

    return by_op(BY_NAME[name], {"cyfa": cyfa, "gated_delta_product": product}.get(name, function))


@pytest.mark.parametrize("name", WITH_A_STEP)
def test_the_step_of_a_layer_updates_its_state_in_place(name):
    sample, recurrence = exact(BY_NAME[name], length=3, offsets=[0, 1, 3]), WITH_A_STEP[name]
    wanted = by_reference(BY_NAME[name])(sample)
    inputs, options = sample.tokens.values(), sample.shared | {"cu_seqlens": torch.tensor(sample.offsets)}
    assert_close(recurrence.chunk(*inputs, initial_state=sample.state[0], **options)[0], wanted[0])
    assert_close((recurrence.step(*inputs, state=sample.state[0], **options), sample.state), wanted)


@pytest.mark.parametrize(("name", "recurrence"), [("comba", COMBA), ("gdn2", GDN2)])
def test_in_place_step(name, recurrence):
    sample = exact(BY_NAME[name], length=2)
    wanted, (final,) = by_reference(BY_NAME[name])(sample)
    o = recurrence.step(*sample.tokens.values(), state=sample.state[0], **sample.shared)
    torch.testing.assert_close((o, sample.state[0]), (wanted, final))


@pytest.mark.parametrize("form", ["chunk", "recurrent"])
@pytest.mark.parametrize("name", LAYER_FORMS)
@torch.no_grad()
def test_the_forms_of_a_layer(name, form):
    sample = exact(BY_NAME[name], length=2, batch=2)
    torch.testing.assert_close(as_a_layer_calls(name, form)(sample), by_reference(BY_NAME[name])(sample))


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYER_FORMS)
@torch.no_grad()
def test_a_cuda_graph_replays_one_token(name):
    step, graph = as_a_layer_calls(name, "recurrent"), torch.cuda.CUDAGraph()
    sample = sample_on(name, "cuda", length=1, batch=2)
    step(sample)
    with torch.cuda.graph(graph):
        actual = step(sample)
    sample.tokens["v"].neg_()
    graph.replay()
    torch.testing.assert_close(actual, step(sample))
