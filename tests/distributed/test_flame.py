"""What the flame trainer imports, and what it assumes of a model."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, parallelize_module
from transformers import AutoModelForCausalLM

from fla.modules.fused_linear_cross_entropy import FusedLinearCrossEntropyLoss, LinearLossParallel
from fla.modules.mlp import GatedMLP, SwiGLULinearParallel
from fla.modules.parallel import PrepareModuleWeight
from fla.ops.utils import prepare_position_ids, prepare_sequence_ids
from tests.distributed.compare import batch_of, whole_loss
from tests.distributed.ranks import mesh_of, on_ranks
from tests.models.case import Case
from tests.support.compare import assert_near

NAMES = "attn_norm mlp_norm attn.q_proj attn.k_proj attn.v_proj attn.o_proj"
NAMES += " mlp.gate_proj mlp.up_proj mlp.down_proj mlp.swiglu_linear"


def test_positions_and_sequences():
    offsets = torch.tensor([0, 2, 2, 5], dtype=torch.int32)
    assert prepare_position_ids(offsets).tolist() == [0, 1, 0, 1, 2]
    assert prepare_sequence_ids(offsets).tolist() == [0, 0, 2, 2, 2]
    with pytest.raises(ValueError, match="must not decrease"):
        prepare_position_ids(torch.tensor([0, 3, 2]))


def assert_same_gradients(model, whole):
    for name, parameter in model.named_parameters():
        assert_near(parameter.grad.full_tensor(), whole.get_parameter(name.replace("._orig_mod", "")).grad, 1e-4, name)


def train_as_flame_does(model_type, compiled):
    config = Case(model_type).config(fuse_cross_entropy=False)
    config.fuse_norm, config.fuse_linear_cross_entropy, config.vocab_size = False, True, 72
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
        model.criterion = FusedLinearCrossEntropyLoss(num_chunks=4)
        model.apply(lambda module: setattr(module, "_is_hf_initialized", False))
    for name in (NAMES + " attn.g_proj attn.g_norm" * (model_type == "gla")).split():
        model.model.layers[0].get_submodule(name)
    if compiled:
        for name in ("model.layers.0", "model.layers.1", "model.embeddings", "model.norm", "lm_head"):
            module = torch.compile(model.get_submodule(name), backend="aot_eager", fullgraph="layers" not in name)
            model.set_submodule(name, module)
    mesh, named = mesh_of(dp=2), []
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    model.post_init()
    if not compiled:
        attention = model.model.layers[0].attn
        attention.register_forward_pre_hook(lambda _, args, kwargs: named.extend(kwargs), with_kwargs=True)

    whole = AutoModelForCausalLM.from_config(config)
    whole.load_state_dict({name.replace("._orig_mod", ""): x.full_tensor() for name, x in model.state_dict().items()})
    batch, expected = batch_of(0, 0), whole_loss(whole, 1, 1)
    loss = model(**batch, position_ids=prepare_position_ids(batch["cu_seqlens"]).int()[None]).loss
    assert_near(loss, expected, 1e-5)
    assert compiled or "hidden_states" in named
    (loss + expected).backward()
    assert_same_gradients(model, whole)


@pytest.mark.parametrize(
    ("model_type", "compiled"),
    [("gla", False), ("transformer", False), pytest.param("gla", True, marks=pytest.mark.slow)],
)
def test_what_flame_assumes_of_a_model(model_type, compiled):
    on_ranks(2, train_as_flame_does, model_type, compiled)


def use_the_styles():
    whole = torch.nn.ModuleDict({"mlp": GatedMLP(16, intermediate_size=24), "lm_head": torch.nn.Linear(16, 30)})
    whole["criterion"] = FusedLinearCrossEntropyLoss()
    plan = {
        "mlp": PrepareModuleInput(input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),)),
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(output_layouts=Shard(1)),
        "mlp.swiglu_linear": SwiGLULinearParallel(output_layouts=Shard(1)),
        "lm_head": PrepareModuleWeight(layouts=Replicate()),
        "criterion": LinearLossParallel(),
    }
    model = parallelize_module(copy.deepcopy(whole), mesh_of(tp=2), plan)
    model.mlp.down_proj.forward = None  # the fused product must be the one that runs
    x, targets = torch.randn(2, 6, 16, requires_grad=True), torch.randint(30, (2, 6))
    targets[:, :2] = -100
    own = x.detach().chunk(2, 1)[dist.get_rank()].requires_grad_()
    actual, expected = (m.criterion(m.mlp(y), targets, *m.lm_head.parameters()) for m, y in ((model, own), (whole, x)))
    assert_near(actual.full_tensor(), expected, 1e-5)
    actual.backward()
    expected.backward()
    assert_near(own.grad, x.grad.chunk(2, 1)[dist.get_rank()], 1e-5)
    assert_same_gradients(model, whole)
    with pytest.raises(ValueError, match="plain mean or sum"):
        parallelize_module(FusedLinearCrossEntropyLoss(reduction="none"), mesh_of(tp=2), LinearLossParallel())


def test_the_tensor_parallel_styles():
    on_ranks(2, use_the_styles)
