"""Padded and packed inputs give what each sequence gives alone."""

import pytest
import torch

from fla.models.utils import Cache
from tests.support.compare import assert_near
from tests.support.tiny_models import left_mask, tiny_model, tokens, uncached
from tests.support.tolerances import EXACT_FLOAT64

BOUNDS = [0, 5, 14, 20]
POSITIONS = torch.cat([torch.arange(5), torch.arange(9), torch.arange(6)])[None]
BOUNDARIES = {
    "cu_seqlens": {"cu_seqlens": torch.tensor(BOUNDS)},
    "cu_seq_lens_q": {"cu_seq_lens_q": torch.tensor(BOUNDS, dtype=torch.int32), "max_length_q": 9},
    "position_ids": {"position_ids": POSITIONS.int()},
    "seq_idx": {"seq_idx": (POSITIONS == 0).cumsum(1)},
}


@pytest.fixture(params=["recurrent", "hybrid", "attnres"])
def model(request):
    return tiny_model(request.param).double()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("boundaries", BOUNDARIES.values(), ids=BOUNDARIES)
def test_documents_stay_apart(model, boundaries):
    ids = tokens(1, 20)
    embeds = model.get_input_embeddings()(ids).detach().requires_grad_()
    logits = model(inputs_embeds=embeds, **boundaries).logits
    assert_near(logits, torch.cat([uncached(model, piece) for piece in ids.split([5, 9, 6], 1)], 1), EXACT_FLOAT64)
    logits[:, 5:14].square().sum().backward()
    reached = embeds.grad[0].abs().sum(1) > 0
    assert reached.tolist() == [False] * 5 + [True] * 9 + [False] * 6


def test_position_ids_split_padded_rows(model):
    ids, mask = tokens(2, 8), torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 1, 0]])
    positions = torch.tensor([[1, 1, 0, 1, 0, 1, 2, 3], [3, 4, 5, 0, 0, 1, 2, 0]])
    logits = model(ids, mask, position_ids=positions).logits
    for row, start, end in [(0, 2, 4), (0, 4, 8), (1, 0, 3), (1, 3, 4), (1, 4, 7)]:
        assert_near(logits[row, start:end], uncached(model, ids[row : row + 1, start:end])[0], EXACT_FLOAT64)


@pytest.mark.parametrize("rows", [[[0, 0, 0, 1, 1, 1, 1, 1]], [[1, 1, 1, 0, 0, 0, 0, 0], [0, 1, 1, 0, 1, 1, 0, 1]]])
def test_padding_and_the_next_step_equal_the_unpadded_run(model, rows):
    mask = torch.tensor(rows)
    ids, following = tokens(*mask.shape), tokens(len(rows), 1)
    with torch.no_grad():
        first = model(ids.masked_fill(mask == 0, -7), mask)
        longer = torch.cat([mask, torch.ones_like(following)], 1)
        second = model(following, longer, past_key_values=first.past_key_values)
    for row, real in enumerate(mask.bool()):
        expected = uncached(model, torch.cat([ids[row, real], following[row]])[None])[0]
        assert_near(torch.cat([first.logits[row, real], second.logits[row]]), expected, EXACT_FLOAT64)


def test_a_call_of_nothing_but_padding_changes_nothing(model):
    ids, mask, cache = tokens(2, 9), left_mask([2, 6], 9), Cache()
    with torch.no_grad():
        logits = [model(ids[:, a : a + 3], mask[:, : a + 3], past_key_values=cache).logits for a in (0, 3, 6)]
    assert_near(torch.cat(logits, 1)[0, 7:], uncached(model, ids[:1, 7:])[0], EXACT_FLOAT64)
    assert_near(torch.cat(logits, 1)[1, 3:], uncached(model, ids[1:, 3:])[0], EXACT_FLOAT64)


def test_unused_tail_adds_nothing_to_the_gradients(model):
    ids, bounds, gradients = tokens(1, 128), torch.tensor([0, 50, 100]), []
    for length in (128, 100):
        model.zero_grad()
        torch.full((1 << 18,), torch.nan)
        model(ids[:, :length], cu_seqlens=bounds, use_cache=False).logits[:, :100].square().sum().backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert_near(*gradients, EXACT_FLOAT64)


@pytest.mark.parametrize("first, second", [(12, 8), (70, 80)])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_several_tokens_on_a_filled_cache(model, first, second, with_gradients):
    ids, cache = tokens(2, first + second), Cache()
    with torch.set_grad_enabled(with_gradients):
        logits = torch.cat([model(part, past_key_values=cache).logits for part in ids.split([first, second], 1)], 1)
    assert_near(logits, uncached(model, ids), EXACT_FLOAT64)
    if with_gradients:
        table = model.get_input_embeddings().weight
        whole = model(ids, use_cache=False).logits
        assert_near(*(torch.autograd.grad(x[:, -3:].square().sum(), table)[0] for x in (logits, whole)), EXACT_FLOAT64)


def test_packed_sequences_continue_from_their_cache(model):
    a, b, cache = tokens(1, 14), tokens(1, 9), Cache()
    with torch.no_grad():
        model(torch.cat([a[:, :10], b[:, :3]], 1), cu_seqlens=torch.tensor([0, 10, 13]), past_key_values=cache)
        model(b[:, 3:5], cu_seqlens=torch.tensor([0, 0, 2]), past_key_values=cache)
        last = model(torch.cat([a[:, 10:], b[:, 5:]], 1), cu_seqlens=torch.tensor([0, 4, 8]), past_key_values=cache)
    assert_near(last.logits, torch.cat([uncached(model, a)[:, 10:], uncached(model, b)[:, 5:]], 1), EXACT_FLOAT64)


@pytest.mark.parametrize(
    "error, message, arguments",
    [
        (ValueError, "exactly one of", {"inputs_embeds": torch.zeros(2, 4, 64)}),
        (ValueError, "`input_ids` must have shape", {"input_ids": torch.ones(4, dtype=torch.long)}),
        (TypeError, "`input_ids` must have dtype", {"input_ids": torch.ones(2, 4)}),
        (ValueError, "4 columns, but needs one for each of the 6 cached", {"attention_mask": torch.ones(2, 4)}),
        (ValueError, "`attention_mask` must have shape", {"attention_mask": torch.ones(2, 1, 4, 10)}),
        (ValueError, "only 0 and 1", {"attention_mask": torch.full((2, 10), 2)}),
        (ValueError, "batch size of 1", {"cu_seqlens": torch.tensor([0, 4, 8])}),
        (ValueError, "restart at 0", {"position_ids": torch.arange(4)[None]}),
        (ValueError, "holds 2 sequences, but the input has 3", {"input_ids": torch.ones(3, 4, dtype=torch.long)}),
        (ValueError, "`labels` must have shape", {"labels": torch.ones(2, 3, dtype=torch.long)}),
        (ValueError, "`labels` holds 100", {"labels": torch.full((2, 4), 100)}),
    ],
)
def test_bad_input_is_named_and_leaves_the_cache_usable(error, message, arguments):
    model, ids, cache = tiny_model("hybrid").double(), tokens(2, 10), Cache()
    with torch.no_grad():
        model(ids[:, :6], past_key_values=cache)
        with pytest.raises(error, match=message):
            model(**{"input_ids": ids[:, 6:], **arguments}, past_key_values=cache)
        assert_near(model(ids[:, 6:], past_key_values=cache).logits, uncached(model, ids)[:, 6:], EXACT_FLOAT64)


def test_unknown_keyword_warns_by_name():
    with pytest.warns(UserWarning, match="cu_seqlen`"):
        tiny_model()(tokens(1, 4), cu_seqlen=torch.tensor([0, 4]))
