"""The sequence and token classifiers that every type has."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from tests.models.table import PLAIN, each_slowly
from tests.support.compare import assert_near
from tests.support.tiny_models import left_mask, tiny_config, tokens
from tests.support.tolerances import EXACT


@each_slowly(PLAIN, quick=("gated_deltanet", "mamba2"))
@pytest.mark.parametrize("auto", [AutoModelForSequenceClassification, AutoModelForTokenClassification])
@torch.no_grad()
def test_a_causal_lm_loads_and_scores_padded_and_packed_sequences(case, auto, tmp_path):
    source, ids, lengths = case.model(), case.tokens(2), [case.length, 9]
    source.save_pretrained(tmp_path / "source")
    model = auto.from_pretrained(tmp_path / "source", num_labels=3)
    assert 0.05 < model.score.weight.std() < 0.2
    sequences, per_token = [ids[0], ids[1, :9]], auto is AutoModelForTokenClassification
    alone = [model.score(source.get_decoder()(x[None]).last_hidden_state[0]) for x in sequences]
    expected = torch.cat([x if per_token else x[-1:] for x in alone])
    packed = model(torch.cat(sequences)[None], position_ids=torch.cat([torch.arange(n) for n in lengths])[None]).logits
    assert_near(packed[0] if per_token else packed, expected, case.tolerance)
    left = left_mask(lengths, case.length)
    for mask in () if "padding" in case.lacks else (left, left.flip(1)):
        logits = model(ids.masked_scatter(mask.bool(), torch.cat(sequences)), mask).logits
        assert_near(logits[mask.bool()] if per_token else logits, expected, case.tolerance)
    model.save_pretrained(tmp_path / "own")
    for again in (auto.from_pretrained(tmp_path / "own"), pickle.loads(pickle.dumps(model))):
        assert type(again) is type(model) and torch.equal(again(ids).logits, model(ids).logits)


def test_without_a_mask_the_last_token_before_the_pads_is_scored():
    model, ids = AutoModelForSequenceClassification.from_config(tiny_config(pad_token_id=0)), tokens(2, 6)
    ids[1, 4:] = 0
    assert_near(model(ids).logits[1:], model(ids[1:, :4]).logits, EXACT)
    cu_seqlens = torch.tensor([0, 2, 2, 5])
    expected = torch.cat([model(ids[:1, :2]).logits, torch.zeros(1, 2), model(ids[:1, 2:5]).logits])
    assert_near(model(ids[:1], cu_seqlens=cu_seqlens).logits, expected, EXACT)


@pytest.mark.parametrize(
    ("labels", "formula"),
    [
        (torch.tensor([2, 0]), F.cross_entropy),
        (torch.tensor([[0.5], [-1.0]]), F.mse_loss),
        (torch.tensor([[1.0, 0, 1], [0, 0, 1]]), F.binary_cross_entropy_with_logits),
    ],
)
def test_sequence_losses(labels, formula):
    model = AutoModelForSequenceClassification.from_config(tiny_config(num_labels=1 if formula is F.mse_loss else 3))
    output = model(tokens(2, 5), labels=labels)
    assert_near(output.loss, formula(output.logits, labels), EXACT)
    with pytest.raises(ValueError, match="one entry for each of 3 sequences"):
        model(tokens(3, 5), labels=labels)


def test_the_token_loss_skips_ignored_labels_and_adds_the_balancing_loss():
    experts = {"num_experts": 4, "top_k": 2, "intermediate_size": 16, "aux_loss_scale": 0.5}
    model, ids = AutoModelForTokenClassification.from_config(tiny_config(moe=experts)), tokens(1, 4)
    labels = torch.tensor([[1, -100, 0, 1]])
    balance, _ = model.model.auxiliary_loss(model.model(ids).router_logits, torch.ones(4, dtype=torch.bool))
    output = model(ids, labels=labels)
    assert_near(output.loss, F.cross_entropy(output.logits[0], labels[0]) + 0.5 * balance, EXACT)
