"""Private names of PyTorch: they are used in one module, and results stay right when any of them is gone."""

import ast
import importlib
import operator
import subprocess
import sys
from functools import cache
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from fla._compat import torch_internals
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.utils import tensor_cache
from fla.utils.modules import is_plain, is_unmodified
from tests.support.processes import ROOT
from tests.support.tiny_models import tiny_model

NAMES = list(torch_internals.PROBED)
FUSED_LOSS = {"fuse_cross_entropy": False, "fuse_linear_cross_entropy": True}
# Methods that PyTorch calls on subclasses. We only override them, so nothing fails if a release stops calling them.
OVERRIDES = {"_apply", "_load_from_state_dict"}
ELSEWHERE = ("_orig_mod", "_schema", "_dynamo_marked_constant", "_local_tensor")  # on other objects of PyTorch


def probe_without(names):
    def attrgetter(path, real=operator.attrgetter):
        return real("no_such_name" if path in names else path)

    with mock.patch("operator.attrgetter", attrgetter):
        importlib.reload(torch_internals)
    assert not any(torch_internals.PROBED[name] for name in names)


@pytest.fixture(params=NAMES)
def one_name_gone(request):
    expected_results()
    probe_without([request.param])
    yield
    probe_without([])


def op_inputs():
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 5, 1, 16, generator=generator) / 4 for _ in range(3))
    return q.requires_grad_(), k, v, -torch.rand(1, 5, 1, generator=generator), torch.full((1, 5, 1), 0.5)


def op_results(function=chunk_gated_delta_rule):
    inputs = op_inputs()
    o, _ = function(*inputs)
    return o, torch.autograd.grad(o.square().sum(), inputs[0])


def results():
    """An op, a training step and `generate`."""
    torch.manual_seed(0)
    model, ids = tiny_model(num_hidden_layers=1, **FUSED_LOSS), torch.arange(3, 9)[None]
    generated = model.generate(ids, max_new_tokens=3, do_sample=False)
    loss = model.train()(ids, labels=ids).loss
    return op_results(), generated, loss, torch.autograd.grad(loss, list(model.parameters()))


expected_results = cache(results)


def compiled_loss():
    torch.compiler.reset()
    torch.manual_seed(0)
    model, ids = tiny_model(num_hidden_layers=1, **FUSED_LOSS).train(), torch.arange(3, 9)[None]
    loss = torch.compile(model, backend="aot_eager", fullgraph=True)(ids, labels=ids).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()))


def test_this_release_has_every_name():
    missing = [name for name, found in torch_internals.PROBED.items() if not found]
    assert missing == ([] if torch.backends.cuda.is_built() else ["_C._cuda_getDevice"])
    assert all(hasattr(nn.Module, name) for name in OVERRIDES)


def test_ops_training_and_generate_without_a_name(one_name_gone):
    torch.testing.assert_close(results(), expected_results())


def test_guards_hold_without_a_name(one_name_gone):
    with pytest.raises(RuntimeError, match="too long"):
        torch_internals.assert_on_device(torch.tensor(False), "too long")
    q, *rest = op_inputs()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        chunk_gated_delta_rule(forward_ad.make_dual(q.detach(), torch.ones_like(q)), *rest)

    x, total = torch.ones(2), tensor_cache(torch.sum)
    assert (total(x), total(x.add_(1))) == (2, 4)

    layer = nn.Linear(2, 2)
    weight = layer.weight
    with torch_internals.parameter_shown_as(layer, "weight", torch.zeros(2, 2)):
        assert torch.equal(layer(x), layer.bias)
    assert layer.weight is weight
    torch_internals.convert_own_tensors(layer, torch.Tensor.double)
    assert [p.dtype for p in layer.parameters()] == [torch.float64] * 2
    assert torch_internals.map_instances(int, str, ([1, 2.0], {"a": 3})) == (["1", 2.0], {"a": "3"})


@pytest.mark.slow
def test_compile_without_a_name(one_name_gone):
    torch.testing.assert_close(compiled_loss(), expected_results()[2:])


def test_a_process_that_starts_without_any_name(tmp_path):
    """Some choices are made as the ops are registered, so the names have to be gone before that."""
    script = f"""
import operator, sys, torch
real = operator.attrgetter
operator.attrgetter = lambda path: real("no_such_name")
from fla._compat import torch_internals
operator.attrgetter = real
assert not any(torch_internals.PROBED.values())
import {__name__} as here
torch.save((here.results(), here.compiled_loss()), sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "results.pt"], cwd=ROOT, check=True)
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), (expected_results(), expected_results()[2:]))


@pytest.mark.parametrize("names", [[], NAMES], ids=["present", "gone"])
def test_a_process_group_is_found_by_name(names):
    torch.distributed.init_process_group("gloo", rank=0, world_size=1, store=torch.distributed.HashStore())
    try:
        probe_without(names)
        group = torch.distributed.group.WORLD
        assert torch_internals.process_group_named(torch_internals.name_process_group(group)) is group
    finally:
        probe_without([])
        torch.distributed.destroy_process_group()


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_torch_names(source):
    """Private parts of paths that start at an import from torch, and private attributes of tensors and modules."""
    attributes = {name for name in (*dir(nn.Module()), *dir(torch.Tensor), *ELSEWHERE) if is_private(name)}
    nodes, from_torch = list(ast.walk(ast.parse(source))), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if path.split(".")[0] == "torch":
                from_torch.add(alias.asname or alias.name.split(".")[0])
                yield from filter(is_private, path.split("."))
    stored = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute) and type(node.ctx) is ast.Store}
    own = {path for path in stored if path.startswith("self.")}  # a class of ours may use the same name for itself
    for node in nodes:
        if isinstance(node, ast.Constant) and node.value in attributes:
            yield node.value
        elif isinstance(node, ast.Attribute) and is_private(node.attr) and ast.unparse(node) not in own:
            owner = ast.unparse(node.value)
            overrides = owner == "super()" and node.attr in OVERRIDES
            if owner.split(".")[0] in from_torch or (node.attr in attributes and not overrides):
                yield node.attr


@pytest.mark.parametrize(
    "source",
    [
        "import torch; torch._C.f()",
        "import torch.distributed as dist; dist.distributed_c10d._world",
        "from torch.utils._pytree import tree_map",
        "x._version",
        "self._parameters.items()",
        "getattr(module, '_forward_hooks')",
        "module._apply(f)",
    ],
)
def test_the_scan_finds(source):
    assert list(private_torch_names(source))


def test_no_other_file_uses_a_private_name():
    files = [file for file in (ROOT / "fla").rglob("*.py") if file.name != "torch_internals.py"]
    found = {str(file): names for file in files if (names := list(private_torch_names(file.read_text())))}
    assert not found


@pytest.mark.parametrize(
    "register",
    [
        nn.Module.register_forward_hook,
        nn.Module.register_forward_pre_hook,
        nn.Module.register_full_backward_hook,
        nn.Module.register_full_backward_pre_hook,
        lambda _, hook: nn.modules.module.register_module_forward_hook(hook),
        lambda _, hook: nn.modules.module.register_module_forward_pre_hook(hook),
        lambda _, hook: nn.modules.module.register_module_full_backward_pre_hook(hook),
    ],
)
def test_a_hook_modifies_a_module(register):
    layer = nn.Linear(2, 2)
    with register(layer, lambda *_: None):
        assert not is_unmodified(layer)
        assert not is_plain(layer)
    assert is_plain(layer)
