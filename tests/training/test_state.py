"""Streams, learned first states and shared prompts."""

import re

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from fla.models.utils import Cache
from fla.training import InitialState, completion_log_probs
from tests.models.table import CASES, PLAIN, each_slowly
from tests.support.compare import assert_near
from tests.support.tiny_models import left_mask, tiny_model, tokens, uncached
from tests.support.tolerances import EXACT

WITHOUT_RECURRENCE = "bitnet cat deltaformer forgetting_transformer mla moba nsa parallax path_attn"
WITHOUT_RECURRENCE += " stickbreaking_attn transformer wall_transformer memory_attn"


def gradient(loss, module):
    parts = torch.autograd.grad(loss, list(module.parameters()), materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


def in_training(model):
    """With the random and scheduled parts of training turned off."""
    for module in model.modules():
        if hasattr(module, "add_gumbel_noise"):
            module.add_gumbel_noise = False
    if hasattr(model.config, "train_chunk_size_schedule"):
        model.config.train_chunk_size_schedule = None
    return model.train()


@each_slowly(PLAIN, "cache")
def test_checkpointing_on_a_cache_gives_the_gradients_of_one_pass(case):
    model, ids, cache = in_training(case.model()), case.tokens(2), Cache()
    expected = gradient(model(ids).logits.square().sum(), model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    logits = [model(piece, past_key_values=cache, use_cache=True).logits for piece in ids.tensor_split([7, 13], 1)]
    assert_near(gradient(torch.cat(logits, 1).square().sum(), model), expected, 5 * case.tolerance)  # backward too
    assert cache.get_seq_length() == case.length


def test_reentrant_checkpointing_leaves_an_empty_cache_unused_and_refuses_a_filled_one():
    model, ids, cache = tiny_model("hybrid").train(), tokens(1, 4), Cache()
    expected, filled = gradient(model(ids, labels=ids).loss, model), model(ids, use_cache=True).past_key_values
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.warns(UserWarning, match="`use_cache` is ignored"):
        output = model(ids, labels=ids, past_key_values=cache, use_cache=True)
    output.loss.backward()
    assert_near(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]), expected, EXACT)
    assert output.past_key_values is None and cache.get_seq_length() == 0
    with pytest.raises(ValueError, match="use_reentrant=False"):
        model(ids, past_key_values=filled)
    assert filled.get_seq_length() == 4


@each_slowly(PLAIN, "cache")
def test_detach_keeps_the_values_and_cuts_the_gradients(case):
    model, (first, second), results = case.model(), case.tokens(2).tensor_split([9], 1), []
    for tracks in (True, False):
        with torch.set_grad_enabled(tracks):
            cache = model(first, use_cache=True).past_key_values
        logits = model(second, past_key_values=cache.detach() if tracks else cache).logits
        results.append(gradient(logits.square().sum(), model))
    assert_near(*results, 5 * case.tolerance)  # backward too


@each_slowly(PLAIN, "cache", "padding")
@torch.no_grad()
def test_a_reset_row_starts_anew_and_the_others_continue(case):
    model, ids, cache = case.model(), case.tokens(2), Cache()
    model(ids[:, :9], past_key_values=cache, use_cache=True)
    after = model(ids[:, 9:15], past_key_values=cache, use_cache=True, reset_rows=torch.tensor([False, True])).logits
    logits = torch.cat([after, model(ids[:, 15:], past_key_values=cache, use_cache=True).logits], 1)
    assert_near(logits[:1], uncached(model, ids[:1])[:, 9:], case.tolerance)
    assert_near(logits[1:], uncached(model, ids[1:, 9:]), case.tolerance)


@pytest.mark.parametrize("window", [3, 4, 7])
def test_packed_documents_continue_across_calls(window):
    model, ids, cache = tiny_model("hybrid").train(), tokens(2, 12), Cache()
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in ([4, 8], [1, 5, 6])])
    pieces = []
    for part, places in zip(ids.split(window, 1), positions.split(window, 1), strict=True):
        logits = model(part, position_ids=places, reset_rows=places[:, 0] == 0, past_key_values=cache).logits
        logits.sum().backward()
        cache.detach()
        pieces.append(logits)
    assert_near(torch.cat(pieces, 1), model(ids, position_ids=positions).logits, EXACT)
    with pytest.raises(ValueError, match="mark packed documents by `position_ids`"):
        model(ids[:1], cu_seqlens=torch.tensor([0, 5, 12]), reset_rows=torch.tensor([True]))


@each_slowly(PLAIN, "cache", quick=("gated_deltanet", "transformer", "rodimus", "log_linear_mamba2"))
def test_an_initial_state_starts_neutral_learns_alone_and_is_saved(case, tmp_path):
    model, ids = case.model().requires_grad_(False), case.tokens(2)
    if case.name in WITHOUT_RECURRENCE.split():
        with pytest.raises(ValueError, match="no recurrent state"):
            InitialState(model)
        return
    state = InitialState(model)
    first = model(ids, labels=ids, past_key_values=state(2))
    assert_near(first.logits, uncached(model, ids), case.tolerance)
    first.loss.backward()
    torch.nn.utils.clip_grad_norm_(state.parameters(), 1.0)
    torch.optim.SGD(state.parameters(), lr=1e-2).step()
    save_file(state.state_dict(), tmp_path / "state")
    loaded = InitialState(model)
    loaded.load_state_dict(load_file(tmp_path / "state"))
    assert model(ids, labels=ids, past_key_values=loaded(2)).loss < first.loss


@pytest.mark.parametrize("name", ["hybrid", "rodimus", "log_linear_mamba2", "transformer-side-by-side"])
def test_generate_starts_from_an_initial_state_with_padding(name):
    model = tiny_model(name) if name == "hybrid" else next(case for case in CASES if case.name == name).model()
    ids, mask = tokens(2, 6) % model.config.vocab_size, left_mask([6, 4], 6)
    state = InitialState(model)
    for parameter in state.parameters():
        parameter.data.normal_()
    scored = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(ids, attention_mask=mask, past_key_values=state(2), **scored)
    logits, history = torch.stack(output.logits, 1)[1:], output.sequences[1:, 2:-1]
    assert_near(logits, model(history, past_key_values=state(1)).logits[:, -3:], EXACT)
    assert not torch.allclose(logits, uncached(model, history)[:, -3:], atol=1e-2)


def test_an_initial_state_is_neutral_over_several_levels_and_under_autocast():
    log_linear, rodimus = (case.model() for case in PLAIN if case.name in ("log_linear_mamba2", "rodimus"))
    ids = tokens(1, 200) % 64
    for model in (log_linear, rodimus):
        state = InitialState(model)
        assert_near(model(ids, past_key_values=state(1)).logits, uncached(model, ids), 10 * EXACT)
        with torch.autocast("cpu", torch.bfloat16):
            model(ids[:, :9], labels=ids[:, :9], past_key_values=state(1)).loss.backward()
        assert all(parameter.grad.any() for parameter in state.parameters())


@each_slowly(PLAIN, "cache", "padding", quick=("gated_deltanet", "transformer"))
def test_a_shared_prompt_gives_the_values_and_gradients_of_full_passes(case):
    model, prompts, completions = case.model(), case.tokens(2)[:, :12], case.tokens(4)[:, :5].view(2, 2, 5)
    in_prompt, in_completion = left_mask([12, 7], 12), left_mask([5, 2, 1, 4], 5).flip(1).view(2, 2, 5)
    shared = completion_log_probs(model, prompts, completions, in_prompt, in_completion)
    full = []
    for row, number in torch.ones(2, 2).nonzero().tolist():
        ids = torch.cat([prompts[row][in_prompt[row].bool()], completions[row, number]])
        full.append(-F.cross_entropy(model(ids[None]).logits[0, -6:-1], ids[-5:], reduction="none"))
    expected, weights = torch.stack(full).view(2, 2, 5) * in_completion, torch.randn(2, 2, 5)
    assert_near(shared, expected, case.tolerance)
    gradients = (gradient((x * weights).sum(), model) for x in (shared, expected))
    assert_near(*gradients, 5 * case.tolerance)  # backward too


def test_masks_that_a_shared_prompt_cannot_follow_are_refused():
    model, prompt, completions = tiny_model(), tokens(1, 3), tokens(1, 2)[None]
    with pytest.raises(ValueError, match="pads on the right"):
        completion_log_probs(model, prompt, completions, completion_mask=torch.tensor([[[0, 1]]]))
    with pytest.raises(ValueError, match="needs a real token"):
        completion_log_probs(model, prompt, completions, torch.zeros(1, 3))


def test_the_stream_example(script):
    printed = script("train_stream.py --tokens 1500 --window 150")
    lines = re.findall(r"([\d,]+) tokens: loss ([\d.]+), state of (\S+)", printed)
    assert lines[-1][0] == "1,500" and float(lines[-1][1]) < float(lines[0][1]) - 1
    assert len({size for _, _, size in lines}) == 1
