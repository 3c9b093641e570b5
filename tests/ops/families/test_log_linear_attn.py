"""The levels of log-linear attention, across chunks and while decoding."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from fla import ops
from fla.ops.log_linear_attn import LOG_LINEAR_ATTN
from fla.runtime.cuda_graph import HostTraffic
from tests.ops.families import cases_composed, loops
from tests.ops.families.case import Sample
from tests.ops.families.support import assert_matches_float64, exact, sample_on
from tests.ops.families.table import BY_NAME


@pytest.mark.parametrize("cuts", [(), (64, 128, 256), (1, 200, 449, 450, 511, 512)], ids=str)
def test_log_linear_attention_over_many_chunks(cuts):
    sample, state, outputs = exact(BY_NAME["log_linear_attn"], length=600, K=4, V=3), None, []
    sample.tokens["g"] /= 50  # so that the first chunk still counts at the end
    for start, end in zip((0, *cuts), (*cuts, 600), strict=True):
        tokens = sample.span(start, end, []).tokens
        o, state = ops.chunk_log_linear_attn(**tokens, initial_state=state, output_final_state=True)
        outputs.append(o)
    assert_close(torch.cat(outputs, 1), cases_composed.log_linear([], **sample.tokens)[0])

    # 600 tokens are 8 + 1 whole chunks and 24 more.
    q, k, v, g, _ = (x[:, :576] for x in sample.tokens.values())
    writes = loops.outer(k, v) * (g.sum(1, keepdim=True) - g.cumsum(1)).exp()[..., None, None]
    none = torch.zeros_like(writes[:, 0])
    assert_close(state.ht, torch.stack([writes[:, 512:].sum(1), none, none, writes[:, :512].sum(1), none], 1))
    assert_close(state.q_prev, torch.cat([sample.tokens["q"][:, 576:], 0 * q[:, :40]], 1))
    assert state.offsets.tolist() == [600]


def test_log_linear_attention_decodes_rows_of_different_ages():
    sample = exact(BY_NAME["log_linear_attn"], length=200)
    prompts = {name: torch.cat([x[:, :127], x[:, 130:150]], 1) for name, x in sample.tokens.items()}
    _, state = ops.chunk_log_linear_attn(**prompts, output_final_state=True, cu_seqlens=torch.tensor([0, 127, 147]))
    rest = {name: torch.cat([x[:, 127:130], x[:, 150:153]]) for name, x in sample.tokens.items()}
    wanted = [cases_composed.log_linear([], **sample.span(*span, []).tokens)[0] for span in ((0, 130), (130, 153))]
    assert_close(ops.chunk_log_linear_attn(**rest, initial_state=state)[0], torch.cat([o[:, -3:] for o in wanted]))


def test_log_linear_attention_needs_a_level_for_each_bit():
    tokens = exact(BY_NAME["log_linear_attn"], length=8).tokens
    tokens["level_scales"] = tokens["level_scales"][..., :4]
    o, state = ops.chunk_log_linear_attn(**tokens, output_final_state=True, scale=None)
    assert_close(o, cases_composed.log_linear([], **tokens)[0] / 8**0.5)
    with pytest.raises(ValueError, match="`level_scales` has 4 levels, but a sequence of 16 tokens needs 5"):
        ops.chunk_log_linear_attn(**tokens, initial_state=state)


@pytest.mark.parametrize("rate", [0.02, pytest.param(100, marks=pytest.mark.slow)])
def test_the_kernels_over_many_chunks(kernel_device, rate):
    sample = sample_on("log_linear_attn", kernel_device, length=450, V=8)
    sample.tokens["g"] *= rate
    assert_matches_float64("log_linear_attn", sample)


@pytest.mark.slow
def test_log_linear_attention_with_groups_and_few_levels(kernel_device):
    sample = sample_on("log_linear_attn", kernel_device, length=8, batch=2, H=6, V=8)
    q, k, v, g, scales = sample.tokens.values()
    sample.tokens |= {"q": torch.cat([q, k], 2), "k": torch.cat([k, -q], 2), "level_scales": scales[..., :4]}
    assert_matches_float64("log_linear_attn", replace(sample, shared={"scale": 0.5}))
    for offsets in (None, torch.tensor([0, 1, 8], device=kernel_device)):
        with pytest.raises(ValueError, match="`level_scales` has 3 levels"):
            ops.chunk_log_linear_attn(q[:1], k[:1], v[:1], g[:1], scales[:1, ..., :3], cu_seqlens=offsets)


def test_log_linear_attention_decodes_across_chunks():
    sample = exact(BY_NAME["log_linear_attn"], length=270)
    sample.tokens["g"] /= 50
    ages, whole = (250, 127, 0, 60), ops.chunk_log_linear_attn(**sample.tokens)[0]

    def state_at(done):
        prompts = {name: torch.cat([x[:, : age + done] for age in ages], 1) for name, x in sample.tokens.items()}
        offsets = torch.tensor([0, *(age + done for age in ages)]).cumsum(0)
        return ops.chunk_log_linear_attn(**prompts, output_final_state=True, cu_seqlens=offsets)[1]

    def rows(x, start, end):
        return torch.cat([x[:, age + start : age + end] for age in ages])

    state = state_at(0)
    for start, end in ((0, 1), (1, 4), (4, 20)):
        tokens = [rows(x, start, end) for x in sample.tokens.values()]
        o, state = LOG_LINEAR_ATTN.recurrent(*tokens, initial_state=state, output_final_state=True)
        torch.testing.assert_close([o, *state], [rows(whole, start, end), *state_at(end)])
    with pytest.raises(ValueError, match="a sequence of 1036 tokens needs 12"):
        LOG_LINEAR_ATTN.recurrent(*tokens, initial_state=state._replace(offsets=state.offsets + 750))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_log_linear_attention_decodes_without_the_host(mode):
    tokens = Sample.of(BY_NAME["log_linear_attn"], length=1, batch=2).tokens
    _, state = LOG_LINEAR_ATTN.chunk(**tokens, output_final_state=True)
    with mode(), HostTraffic() as traffic:
        _, after = LOG_LINEAR_ATTN.recurrent(**tokens, initial_state=state, output_final_state=True)
        with pytest.raises(RuntimeError, match="too long for its `level_scales`"):
            LOG_LINEAR_ATTN.recurrent(**tokens, initial_state=state._replace(offsets=state.offsets + 1023))
    assert traffic.found == []
    assert [(x.shape, x.dtype) for x in after] == [(x.shape, x.dtype) for x in state]
