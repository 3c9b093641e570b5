"""`ZeroCenteredRMSNorm`, alone and inside a block's fused steps."""

import torch

from fla.modules.zero_centered_norm import ZeroCenteredRMSNorm
from tests.support.compare import assert_near
from tests.support.op_recorder import OpRecorder
from tests.support.tiny_models import gradients, tiny_model, tokens
from tests.support.tolerances import EXACT


def test_a_bfloat16_weight_is_added_to_one_in_float32():
    norm = ZeroCenteredRMSNorm(4, eps=0).bfloat16()
    assert not norm.weight.any()
    norm.weight.data.fill_(2**-12)
    assert norm(torch.ones(1, 4)).eq(1 + 2**-12).all()


def test_a_model_equals_one_that_stores_the_sums(kernel_device):
    plain, centered = (tiny_model(num_hidden_layers=1, zero_centered_norm=flag) for flag in (False, True))
    centered.load_state_dict(plain.state_dict())
    for name, module in centered.named_modules():
        if isinstance(module, ZeroCenteredRMSNorm):
            plain.get_submodule(name).weight.data = module.weight.data.normal_(0, 0.2) + 1
    ids, results, operators = tokens(1, 3, kernel_device), [], []
    for model in (plain, centered):
        with OpRecorder() as recorder:
            results.append(gradients(model.to(kernel_device), ids))
        operators.append([op for op, _ in recorder.calls])
    assert operators[0] == operators[1]  # the same fusions
    for name, gradient in results[0].items():
        assert_near(results[1][name], gradient, EXACT, name)
