"""The shortcuts that a CPU takes without gradients give what the differentiable forms give."""

import pytest
import torch

from fla.ops import mamba
from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.nn.norm import normalize
from fla.ops.softmax.attention import attention
from fla.ops.softmax.kv import DenseKV, Mask


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def assert_same_without_gradients(function, *inputs, reference=None):
    before = [x.clone() for x in inputs]
    expected = (reference or function)(*(x.clone().requires_grad_() for x in inputs))
    with torch.no_grad():
        torch.testing.assert_close(function(*inputs), expected)
    torch.testing.assert_close(list(inputs), before, rtol=0, atol=0)


@pytest.mark.parametrize(("rows", "length", "edges"), [(2, 1, None), (2, 11, None), (1, 11, [0, 7, 7, 8, 10])])
def test_mamba_in_groups_of_tokens(monkeypatch, rows, length, edges):
    monkeypatch.setattr(mamba, "_STATES_AT_ONCE", 3 * rows * 6 * 4)
    cu_seqlens, sequences = (None, rows) if edges is None else (torch.tensor(edges), len(edges) - 1)
    u, delta, (B, C) = randn(rows, length, 6), randn(rows, length, 6).abs(), randn(2, rows, length, 4)
    inputs = (u, delta, -randn(6, 4).abs(), B, C, randn(6), randn(sequences, 6, 4))
    assert_same_without_gradients(lambda *x: mamba.mamba_scan(*x, True, cu_seqlens), *inputs)


@pytest.mark.parametrize("v_first", [False, True])
def test_one_token_of_the_delta_rule(v_first):
    def last_of(op, q, k, v, g, beta, state, tokens):
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, "state_v_first": v_first}
        outputs = []
        for part in zip(*(x.split(tokens, 1) for x in (q, k, v, g, beta)), strict=True):
            o, state = op(*part[:3], g=part[3], beta=part[4], initial_state=state, **options)
            outputs.append(o)
        return torch.cat(outputs, 1), state

    state = randn(2, 4, 5, 8) if v_first else randn(2, 4, 8, 5)
    assert_same_without_gradients(
        lambda *x: last_of(fused_recurrent_gated_delta_rule, *x, tokens=1),
        *(*randn(2, 2, 3, 2, 8), randn(2, 3, 4, 5), -randn(2, 3, 4).abs(), randn(2, 3, 4).sigmoid(), state),
        reference=lambda *x: last_of(chunk_gated_delta_rule, *x, tokens=3),
    )


@pytest.mark.parametrize("window", [None, 3, 9])
def test_one_query_of_grouped_heads(window):
    inputs = (randn(2, 1, 6, 5), *randn(2, 2, 9, 2, 5))
    assert_same_without_gradients(lambda q, k, v: attention(q, DenseKV(k, v), Mask(window=window)), *inputs)


@pytest.mark.parametrize("groups", [1, 3])
def test_norm_with_a_row_of_zeros(groups):
    x = torch.cat([randn(2, 12), torch.zeros(1, 12)])
    assert_same_without_gradients(lambda x, weight: normalize(x, weight, 1e-2, groups=groups), x, randn(12))
