"""Tentative decode steps, and recurrent states in 16 bits."""

import pytest
import torch

from fla.utils.tree import tensors_in
from tests.models.table import CASES, each_slowly
from tests.support.compare import assert_near, relative_error
from tests.support.pooled import PooledDecoder
from tests.support.tiny_models import tiny_model, tokens, uncached


@each_slowly(CASES, "cache", quick=("gated_deltanet", "samba", "rwkv7", "mla-window"))
def test_a_tentative_step_keeps_only_the_accepted_tokens(case):
    model, ids = case.model(), case.tokens(3)
    wanted, decoder = uncached(model, ids), PooledDecoder(model, 3, case.length + 4, drafts=3)
    rows = torch.arange(3)[:, None]
    for counts in ([4, 4, 4], [4, 0, 2], [1, 3, 4], [2, 4, 0]):
        positions, accepted = decoder.seen[:, None] + torch.arange(4), torch.tensor(counts)
        is_kept = torch.arange(4) < accepted[:, None]
        logits = decoder.step(ids[rows, positions].where(is_kept, 5), accepted)
        assert_near(logits[is_kept], wanted[rows, positions][is_kept], case.tolerance)
    positions = decoder.seen[:, None].clone()
    assert_near(decoder.step(ids[rows, positions]), wanted[rows, positions], case.tolerance)


def test_drafts_that_would_overwrite_a_window_are_refused():
    decoder = PooledDecoder(tiny_model("hybrid"), 2, 16, drafts=1)
    with pytest.raises(ValueError, match="its ring has 9 of 10 places"):
        decoder.step(tokens(2, 3))
    with pytest.raises(ValueError, match="`accepted` needs"):
        decoder.step(tokens(2, 1), torch.tensor([1, 1]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 3e-3), (torch.bfloat16, 3e-2)])
def test_states_in_16_bits_cost_only_their_rounding(dtype, tolerance):
    model, ids = tiny_model("hybrid"), tokens(2, 12)
    decoder = PooledDecoder(model, 2, 16, drafts=3, state_dtype=dtype)
    logits = torch.cat([decoder.steps(ids[:, :4]), decoder.step(ids[:, 4:8]), decoder.steps(ids[:, 8:])], 1)
    assert tolerance / 100 < relative_error(logits, uncached(model, ids)) < tolerance
    assert decoder.pool.states[1]["recurrent_state"].dtype == dtype
    assert {x.dtype for x in tensors_in(decoder.pool.gather(torch.tensor([1])))} == {torch.float32}


def test_a_state_dtype_that_cannot_be_honoured_is_refused():
    with pytest.raises(ValueError, match="`state_dtype` must be"):
        PooledDecoder(tiny_model(), 1, 4, state_dtype=torch.int8)
    with pytest.raises(ValueError, match="`state_dtype` has no effect"):
        PooledDecoder(tiny_model("softmax"), 1, 4, state_dtype=torch.float16)
