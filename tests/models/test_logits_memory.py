"""The logits' gradient takes their memory, but only once nothing else can read them."""

import pytest
import torch

from tests.support.tiny_models import tiny_model, tokens


@pytest.mark.parametrize("holder", [None, "the output", "a view", "a detached tensor", "another loss", "the graph"])
def test_only_logits_that_nothing_holds_are_overwritten(kernel_device, holder):
    model, ids = tiny_model(num_hidden_layers=1).train(), tokens(2, 5, kernel_device)
    model.model.layers = model.model.layers[:0]
    weight = model.to(kernel_device).lm_head.weight
    whole = model(ids).logits
    expected = torch.nn.functional.cross_entropy(whole[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    expected = expected + whole.square().mean() if holder == "another loss" else expected

    addresses = []

    def watch(module, inputs, logits):
        addresses.append(logits.data_ptr())
        logits.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))

    model.lm_head.register_forward_hook(watch)
    before = model.lm_head.register_forward_hook(lambda _, __, logits: others.append(logits.square().mean()))
    others = []
    if holder != "another loss":
        before.remove()
    output = model(ids, labels=ids)
    loss = output.loss + sum(others)
    held = {"the output": output.logits, "a view": output.logits[:], "a detached tensor": output.logits.detach()}
    held = held.get(holder)
    del output
    if holder == "the graph":
        torch.autograd.grad(loss, weight, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, weight), torch.autograd.grad(expected, weight))
    if holder != "another loss":  # whose gradient is added to ours
        assert (addresses[0] == addresses[1]) == (holder is None)
    if held is not None:
        assert torch.equal(held, whole)
