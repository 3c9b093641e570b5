"""The loss, the other outputs, and training."""

import math

import pytest
import torch
import torch.nn.functional as F

from fla.modules import FusedLinearCrossEntropyLoss
from tests.support.compare import assert_near
from tests.support.tiny_models import VOCABULARY, left_mask, tiny_model, tokens, uncached
from tests.support.tolerances import EXACT

UNFUSED = {"fuse_cross_entropy": False}


def gradients(model, *losses):
    return torch.cat([g.flatten() for g in torch.autograd.grad(sum(losses), list(model.parameters()))])


@pytest.mark.parametrize("flags", [{}, UNFUSED, {**UNFUSED, "fuse_linear_cross_entropy": True}])
def test_loss_is_the_mean_over_next_tokens(flags):
    model, ids = tiny_model(**flags), tokens(2, 9)
    labels = ids.masked_fill(ids % 3 == 0, -100)
    logits = uncached(model, ids)
    expected = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    output = model(ids, labels=labels, logits_to_keep=1)
    output.loss.backward()
    assert_near(output.loss, expected, EXACT)
    assert_near(model(ids, shift_labels=F.pad(labels[:, 1:], (0, 1), value=-100)).loss, expected, EXACT)
    assert_near(output.logits, logits, EXACT)
    trained = model.train()(ids, labels=labels)
    assert_near(trained.loss, expected, EXACT)
    assert (trained.logits is None) == model.config.fuse_linear_cross_entropy


def test_accumulation_equals_the_joined_batch():
    model, ids = tiny_model(), tokens(2, 14)
    labels = ids.clone()
    labels[0, 4:] = -100

    def parts():
        return [model(ids[i : i + 1], labels=labels[i : i + 1], num_items_in_batch=16).loss for i in range(2)]

    assert_near(gradients(model, *parts()), gradients(model, model(ids, labels=labels).loss), EXACT)
    model.lm_head.weight.data.zero_()
    assert sum(parts()).item() == pytest.approx(math.log(VOCABULARY))


def test_no_target_gives_zero_gradients():
    model, ids = tiny_model(), tokens(1, 5)
    assert not gradients(model, model(ids, labels=torch.full_like(ids, -100)).loss).any()


@pytest.mark.parametrize("items", [None, 5])
@pytest.mark.parametrize("path", ["logits", "fused", "hooked", "criterion"])
def test_l2warp_changes_only_the_gradient(items, path):
    model, ids = tiny_model().train(), tokens(2, 6)
    plain = model(ids, labels=ids, num_items_in_batch=items)
    penalty = gradients(model, 1e-4 / (2 * (items or 12)) * plain.logits.amax(-1).square().sum())
    model.config.use_l2warp = True
    assert model(ids, labels=ids, num_items_in_batch=items).loss == plain.loss
    model.config.fuse_linear_cross_entropy = path != "logits"
    if path == "hooked":
        model.lm_head.register_forward_hook(lambda *_: None)
    if path == "criterion":
        model.criterion = FusedLinearCrossEntropyLoss(use_l2warp=True)
    assert_near(model(ids, labels=ids, num_items_in_batch=items).loss, plain.loss, EXACT)
    only_penalty = model(ids, labels=torch.full_like(ids, -100), num_items_in_batch=items).loss
    assert_near(gradients(model, only_penalty), penalty, EXACT)


def test_criterion_replaces_the_loss():
    model, ids = tiny_model(), tokens(2, 6)
    model.criterion = torch.nn.CrossEntropyLoss(ignore_index=int(ids[0, 2]), label_smoothing=0.3)
    arguments = uncached(model, ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten()
    counted = (arguments[1] != ids[0, 2]).sum()
    assert_near(model(ids, labels=ids).loss, model.criterion(*arguments), EXACT)
    assert_near(model(ids, labels=ids, num_items_in_batch=2 * counted).loss, model.criterion(*arguments) / 2, EXACT)
    assert model.criterion.reduction == "mean"

    class FromHidden(torch.nn.Module):
        def forward(self, hidden, targets, weight, bias):
            return F.cross_entropy(F.linear(hidden, weight, bias).flatten(0, 1), targets.flatten())

    model.config.fuse_linear_cross_entropy, model.criterion = True, FromHidden()
    assert_near(model(ids, labels=ids).loss, F.cross_entropy(*arguments), EXACT)


@pytest.mark.parametrize("head", ["plain", "wrapped", "criterion"])
@pytest.mark.parametrize("skips", [False, True])
def test_skip_logits_and_token_accuracy(head, skips):
    model, ids = tiny_model(**UNFUSED, fuse_linear_cross_entropy=head != "criterion" and not skips), tokens(2, 6)
    if head == "wrapped":
        model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Tanh())
    model.criterion = torch.nn.CrossEntropyLoss() if head == "criterion" else None
    logits = model(ids).logits
    targets = torch.cat([logits.argmax(-1)[:, :2], logits.argmin(-1)[:, 2:5], torch.full((2, 1), -100)], 1)
    output = model(ids, shift_labels=targets, skip_logits=skips, return_token_accuracy=True)
    assert (output.logits is None) == skips and output.token_accuracy.item() == pytest.approx(0.4)
    expected = gradients(model, F.cross_entropy(logits.flatten(0, 1), targets.flatten()))
    assert_near(gradients(model, output.loss), expected, EXACT)
    with pytest.raises(ValueError, match="`skip_logits` needs"):
        model(ids, skip_logits=True)


def test_the_routers_loss_counts_real_tokens_and_accumulates():
    model = tiny_model(moe={"num_experts": 4, "top_k": 2, "intermediate_size": 16, "aux_loss_scale": 0.5})
    ids, labels = tokens(1, 8), tokens(1, 8).index_fill(1, torch.arange(4), -100)
    padded = model(ids, left_mask([5], 8), labels=labels, output_router_logits=True)
    alone = model(ids[:, 3:], labels=labels[:, 3:], output_router_logits=False)
    assert [x.shape for x in padded.router_logits] == [(8, 4)] * 2 and alone.router_logits is None
    assert_near(padded.aux_loss, alone.aux_loss, EXACT)
    assert_near(alone.loss, F.cross_entropy(alone.logits[0, :-1], labels[0, 4:]) + 0.5 * alone.aux_loss, EXACT)
    assert_near(model(ids[:, 3:], labels=labels[:, 3:], num_items_in_batch=12).loss, alone.loss / 3, EXACT)


def test_logits_to_keep():
    model, ids = tiny_model(), tokens(2, 6)
    logits = uncached(model, ids)
    assert_near(model(ids, logits_to_keep=2).logits, logits[:, -2:], EXACT)
    assert model(ids, logits_to_keep=2, num_logits_to_keep=0).logits.shape[1] == 2
    assert_near(model(ids, num_logits_to_keep=3).logits, logits[:, -3:], EXACT)
    assert_near(model(ids, logits_to_keep=torch.tensor([4, 0])).logits, logits[:, [4, 0]], EXACT)


def test_return_values():
    model, ids = tiny_model(), tokens(2, 6)
    output = model(ids, left_mask([6, 4], 6), output_hidden_states=True)
    assert [state.shape for state in output.hidden_states] == [(2, 6, 64)] * 3
    assert torch.equal(output.hidden_states[0][0], model.get_input_embeddings()(ids[0]))
    assert torch.equal(model.lm_head(output.hidden_states[-1]), output.logits)
    assert len(model(ids, labels=ids, return_dict=False)) == 3
    with pytest.warns(UserWarning, match="output_attentions"):
        assert model(ids, output_attentions=True).attentions is None
    assert model.train()(ids).past_key_values is None


def test_without_use_cache_a_cache_is_read_but_not_advanced():
    model, ids = tiny_model("hybrid"), tokens(2, 11)
    with torch.no_grad():
        cache = model(ids[:, :10]).past_key_values
        model(tokens(2, 1), cache=cache, use_cache=False)
        assert_near(model(ids[:, 10:], cache=cache, use_cache=False).logits, uncached(model, ids)[:, 10:], EXACT)
    assert cache.get_seq_length() == 10


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("variant", ["hybrid", "attnres"])
def test_checkpointing_keeps_the_gradients(variant, reentrant):
    model, ids, mask, runs = tiny_model(variant).train(), tokens(2, 12), left_mask([12, 7], 12), []
    expected = gradients(model, model(ids, mask, labels=ids).loss)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[1].attn.register_forward_hook(lambda *_: runs.append(1))
    with pytest.warns(UserWarning, match="use_cache"):
        model(ids, mask, labels=ids, use_cache=True).loss.backward()
    assert len(runs) == 2
    assert_near(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]), expected, EXACT)


@pytest.mark.parametrize("size", [1, 2, 4])
def test_attention_residuals_follow_their_definition(size):
    decoder, ids = tiny_model("attnres", attnres_block_size=size).model, tokens(1, 5)
    outputs = []

    def mixed(projection, norm):
        groups = [sum(outputs[start : start + size]) for start in range(0, len(outputs), size)]
        sources = torch.stack([decoder.embeddings(ids), *groups])
        return (projection(norm(sources)).softmax(0) * sources).sum(0)

    for block in decoder.layers:
        outputs.append(block.attn(block.attn_norm(mixed(block.attn_res_proj, block.attn_res_norm)))[0])
        outputs.append(block.mlp(block.mlp_norm(mixed(block.mlp_res_proj, block.mlp_res_norm))))
    assert_near(decoder(ids).last_hidden_state, decoder.norm(mixed(decoder.res_proj, decoder.res_norm)), EXACT)


@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_16_bits_stay_close_to_float32(precision):
    model, ids, mask = tiny_model("hybrid", attnres_block_size=2), tokens(2, 12), left_mask([12, 7], 12)
    expected = model(ids, mask, labels=ids).loss
    model = model.bfloat16() if precision == "bfloat16" else model
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        loss = model(ids, mask, labels=ids).loss
        assert model.generate(ids, attention_mask=mask, max_new_tokens=3).shape == (2, 15)
    assert_near(loss, expected, 1e-2)
    assert gradients(model, loss).isfinite().all()


def test_an_adapter_on_any_linear_changes_the_output():
    peft = pytest.importorskip("peft")
    model, ids = tiny_model("hybrid", attnres_block_size=2), tokens(1, 6)
    names = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=names, init_lora_weights=False))
    adapted(ids, labels=ids).loss.backward()
    unused = [name for name, p in adapted.named_parameters() if p.requires_grad and not p.grad.any()]
    assert all("layers.0.attn_res_proj" in name for name in unused)  # the first layer has one source to weigh
