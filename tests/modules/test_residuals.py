"""The residual modules against their formulas."""

import pytest
import torch

from fla.modules import AttentionResidual, StandardResidual


def norm(x, weight):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight


def run_stack(build, read):
    """Five sublayers and a final module. `read(module, outputs)` is what a module should make of the outputs so far."""
    modules, outputs = [build().double() for _ in range(6)], [torch.randn(2, 3, 8, dtype=torch.float64)]
    for parameter in torch.nn.ModuleList(modules).parameters():
        parameter.detach().normal_()
    state = modules[0].initialize(outputs[0])
    for module in modules[:-1]:
        y, context = module.pre(state)
        torch.testing.assert_close(y, norm(read(module, outputs), module.norm.weight))
        outputs.append(y.sin())
        state = module.post(outputs[-1], context)
    torch.testing.assert_close(modules[-1].readout(state), read(modules[-1], outputs))
    torch.testing.assert_close(modules[-1](state), norm(read(modules[-1], outputs), modules[-1].norm.weight))


@pytest.mark.parametrize("fuse_norm", [False, True])
@pytest.mark.parametrize("fuse_residual", [False, True])
def test_the_standard_residual_sums(fuse_norm, fuse_residual):
    run_stack(lambda: StandardResidual(8, fuse_norm=fuse_norm, fuse_residual=fuse_residual), lambda _, ys: sum(ys))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_the_attention_residual_weighs_blocks(size):
    def read(module, outputs):
        blocks = torch.stack([outputs[0], *(sum(outputs[n : n + size]) for n in range(1, len(outputs), size))])
        return ((norm(blocks, module.attnres_norm.weight) @ module.query.weight.T).softmax(0) * blocks).sum(0)

    run_stack(lambda: AttentionResidual(8, size), read)
    assert not AttentionResidual(8, size).query.weight.any()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="`block_size`"):
        AttentionResidual(8, 0)
    with pytest.raises(ValueError, match="`branch_output`"):
        StandardResidual(8).post(torch.ones(8), torch.ones(2, 8))
