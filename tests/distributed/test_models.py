"""Each kind of parallelism gives the loss and the gradients of one process."""

import math

import pytest
import torch

from fla._catalog import MODEL_TYPES
from fla.distributed import parallelize
from fla.modules.moe import expert_loads, update_correction_bias
from tests.distributed.compare import FULL, MOE, assert_matches_one_process, batch_of, seeded_model, whole_loss
from tests.distributed.ranks import mesh_of, on_ranks
from tests.models.case import HYBRID
from tests.models.cases_mixed import BOTH_LINEAR
from tests.support.compare import assert_near

BALANCED = {"moe": MOE | {"aux_loss_scale": 0.5}}
GROUPS = {"n_groups": 2, "use_bias": True, "D_has_hdim": True}
BY_HEAD = ["gated_deltanet", "kda", "gla", "delta_net", "mamba2", "transformer", "comba", "mla"]
BY_HEAD_ONLY = ["gka", "gsa2", "iso_kdn"]
BY_TIME = ["retnet", "gated_deltaproduct", "hgrn", "hgrn2", "mamba", "samba", "rwkv7", "bitnet"]
BY_TIME += ["precond_gated_deltanet", "precond_kda", "memory_attn"]
WITHOUT_MODELS = ["GatedDeltaNet2", "SimpleGatedLinearAttention"]
NEEDS = {
    "mamba2": GROUPS,
    "gla": {"precision": torch.float64},  # in float32, one process's gradient is itself 2e-4 off
    "raven": {"add_gumbel_noise": False},
}


def case(sizes, model_type="gated_deltanet", changes=None, slow=False, **options):
    name = "-".join([*(f"{axis}{size}" for axis, size in sizes.items()), model_type, *(changes or ()), *options])
    return pytest.param(sizes, model_type, changes, options, id=name, marks=[pytest.mark.slow] * slow)


def compare_with(sizes, model_type, changes, options):
    assert_matches_one_process(sizes, model_type, changes, **options)


@pytest.mark.parametrize(
    ("sizes", "model_type", "changes", "options"),
    [
        case({"dp": 2}, changes=HYBRID | BALANCED, count=2),
        case({"tp": 2}, changes=HYBRID | {"tie_word_embeddings": True, "pad_token_id": 40, "num_v_heads": 4}),
        case({"tp": 2}, "mamba2", GROUPS),
        case({"tp": 2}, "kda", recompute=True),
        case({"ep": 2}, changes=BALANCED),
        case({"pp": 2}, changes=HYBRID | {"moe": MOE}, count=3),
        case({"cp": 2}, changes=HYBRID | BALANCED),
        case({"cp": 4}, changes=FULL, recompute=True),
        case({"cp": 4}, "gla", HYBRID | {"use_short_conv": True}),
        case({"dp": 2, "tp": 2}, changes=HYBRID),
        case({"dp": 2, "ep": 2}, changes=BALANCED),
        case({"dp": 2, "cp": 2}, changes=FULL),
        case({"pp": 2, "dp": 2}, count=2),
        case({"cp": 4}, changes=FULL, packed=False, slow=True),
        case({"pp": 2}, count=1, packed=False, recompute=True, slow=True),
        case({"pp": 2}, "mamba2", count=2, slow=True),
        case({"ep": 4}, changes=BALANCED, recompute=True, slow=True),
        case({"tp": 2}, changes=FULL | {"attnres_block_size": 2, "use_l2warp": True}, slow=True),
        case({"tp": 2}, "gla", {"use_short_conv": True, "num_heads": 4, "num_kv_heads": 2}, slow=True),
        case({"dp_replicate": 2, "dp": 2}, slow=True),
        case({"dp_replicate": 2, "ep": 2}, changes=BALANCED, slow=True),
        case({"cp": 2, "tp": 2}, changes=FULL, slow=True),
        case({"cp": 2, "tp": 2}, "transformer", {"layer_overrides": {"mixer": BOTH_LINEAR}}, slow=True),
        case({"cp": 2, "ep": 2}, changes=BALANCED, slow=True),
        case({"ep": 2, "tp": 2}, changes=BALANCED, slow=True),
        case({"pp": 2, "tp": 2}, count=2, slow=True),
        case({"pp": 2, "cp": 2}, count=2, slow=True),
        case({"pp": 2, "ep": 2}, changes={"moe": MOE}, count=2, slow=True),
        case({"pp": 2, "tp": 2}, count=2, param_dtype=torch.bfloat16, slow=True),
        *[case({"tp": 2}, name, NEEDS.get(name), slow=True) for name in BY_HEAD[1:] + BY_HEAD_ONLY],
        *[case({"cp": 2, "tp": 2}, changes={"mixer": name}, slow=True) for name in WITHOUT_MODELS],
        *[case({"cp": 4}, name, slow=True) for name in BY_HEAD[1:] + BY_TIME],
        *[case({"dp": 2}, name, NEEDS.get(name), packed=False, slow=True) for name in MODEL_TYPES],
    ],
)
def test_loss_and_gradients(sizes, model_type, changes, options):
    on_ranks(math.prod(sizes.values()), compare_with, sizes, model_type, changes, options)


def evaluate():
    for sizes in ({"tp": 2}, {"pp": 2}, {"cp": 2}):
        whole, parallel = seeded_model("gated_deltanet"), parallelize(seeded_model("gated_deltanet"), mesh_of(**sizes))
        with torch.no_grad():
            assert_near(parallel.step(batch_of(0, 0), batch_of(0, 1)), whole_loss(whole, 1, 2), 1e-5)
            if "pp" not in sizes:
                ids = batch_of(0, 0)["input_ids"]
                assert_near(parallel.model(ids).logits, whole(ids).logits, 1e-5)
        assert all(parameter.grad is None for parameter in parallel.model.parameters())


def test_evaluation():
    on_ranks(2, evaluate)


def steer():
    changes = {"moe": MOE | {"correction_bias": True}}
    whole, parallel = (
        seeded_model("gated_deltanet", **changes),
        parallelize(seeded_model("gated_deltanet", **changes), mesh_of(ep=2)),
    )
    outputs = [whole(**batch_of(part, 0), output_router_logits=True) for part in range(2)]
    update_correction_bias(whole, sum(expert_loads(whole, output.router_logits) for output in outputs), 0.1)
    parallel.step(batch_of(parallel.data_rank, 0), bias_rate=0.1)
    for name, bias in whole.named_buffers():
        assert bias.any() and torch.equal(parallel.model.get_buffer(name), bias)

    for model in (whole, parallel.model):  # rank 1's experts get no token at all
        model.zero_grad()
        for bias in model.buffers():
            bias[:2] = 10
    whole_loss(whole, 2, 1).backward()
    parallel.step(batch_of(parallel.data_rank, 0))
    for name, parameter in parallel.model.named_parameters():
        assert_near(parameter.grad.full_tensor(), whole.get_parameter(name).grad, 1e-4, name)


def test_correction_bias_and_idle_experts():
    on_ranks(2, steer)


def refuse():
    for axis, model_type, changes, message in [
        ("tp", "gated_deltanet", {"num_heads": 3}, "do not divide GatedDeltaNet's num_heads=3"),
        ("tp", "gated_deltanet", {"attn": {"layers": [0], "num_heads": 2, "num_kv_heads": 1}}, "num_kv_heads=1"),
        ("tp", "gated_deltanet", {"vocab_size": 63}, "vocab_size=63"),
        ("tp", "gated_deltanet", {"intermediate_size": 33}, "intermediate_size=33"),
        ("tp", "mamba2", {"n_groups": 3, "expand": 3, "head_dim": 16}, "n_groups=3"),
        ("tp", "retnet", {}, "cannot split MultiScaleRetention"),
        ("pp", "memory_attn", {}, "gives its blocks the token ids"),
        ("cp", "mesa_net", {}, "cannot split MesaNet"),
        ("cp", "yoco", {}, "cannot split YOCO"),
        ("ep", "gated_deltanet", {}, "needs a mixture of experts"),
        ("ep", "gated_deltanet", {"moe": MOE | {"num_experts": 3}}, "num_experts=3"),
        ("pp", "gated_deltanet", {"num_hidden_layers": 3}, "num_hidden_layers=3"),
        ("pp", "gated_deltanet", {"tie_word_embeddings": True}, "ties its head"),
        ("pp", "gated_deltanet", {"attnres_block_size": 2}, "attention residuals"),
        ("pp", "gated_deltanet", BALANCED, "balancing loss"),
        ("pp", "mom", {}, "balancing loss"),
        ("pp", "rwkv7", {}, "more than the hidden states"),
        ("pp", "hgrn", {}, "more than the hidden states"),
        ("data", "gated_deltanet", {}, "must name its axes"),
    ]:
        with torch.device("meta"):
            model = seeded_model(model_type, **changes)
        with pytest.raises(ValueError, match=message):
            parallelize(model, mesh_of(**{axis: 2}))
        assert all(type(parameter) is torch.nn.Parameter and parameter.is_meta for parameter in model.parameters())

    parallel = parallelize(seeded_model("gated_deltanet"), mesh_of(cp=2))
    with pytest.raises(ValueError, match="sharded already"):
        parallelize(parallel.model, mesh_of(dp=2))
    with pytest.raises(ValueError, match="`attention_mask`"):
        parallel.step(batch_of(0, 0, packed=False) | {"attention_mask": torch.ones(3, 8).tril()})
    with pytest.raises(ValueError, match="`bias_rate`"):
        parallel.step(batch_of(0, 0), bias_rate=0.1)
    with pytest.raises(TypeError, match="`labels`"):
        parallel.step({"input_ids": batch_of(0, 0)["input_ids"]})


def test_what_cannot_be_split_is_refused_before_anything_is_allocated():
    on_ranks(2, refuse)
