"""A model on a mesh against the same model in one process."""

import copy

import torch
import torch.distributed as dist

from fla import layers
from fla.distributed import parallelize
from tests.distributed.ranks import mesh_of
from tests.models.case import VOCABULARY, Case
from tests.support.compare import assert_near, relative_error

# On four ranks the second document covers a whole rank and both its neighbours' borders; 23 divides by nothing.
BOUNDS = [0, 3, 20, 21, 23]
MOE = {"num_experts": 4, "top_k": 2, "intermediate_size": 16, "shared_size": 16}
FULL = {"attn": {"layers": [1], "num_heads": 4, "num_kv_heads": 2}}


def seeded_model(model_type, precision=torch.float32, mixer=None, **changes):
    """`mixer` names a layer that no model type has."""
    torch.manual_seed(0)
    model = Case(model_type).model(**{"tie_word_embeddings": False} | changes)
    if mixer:
        model.model.layers[0].attn = getattr(layers, mixer)(hidden_size=model.config.hidden_size, num_heads=2)
    return model.to(precision).train()


def batch_of(part, number, packed=True):
    """The parts of the data differ in their numbers of targets, so that a mean of means is wrong."""
    ids = torch.randint(VOCABULARY, (1, 23) if packed else (3, 8), generator=torch.manual_seed(100 * part + number))
    labels = ids.clone()
    labels[:, 2 : 3 + 2 * part + number] = -100
    return {"input_ids": ids, "labels": labels} | ({"cu_seqlens": torch.tensor(BOUNDS)} if packed else {})


def whole_loss(model, parts, count, packed=True):
    """Gradient accumulation over `count` batches, each of which joins the `parts`."""
    calls = []
    for number in range(count):
        batches = [batch_of(part, number, packed) for part in range(parts)]
        targets = [torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100) for batch in batches]
        ids = torch.cat([batch["input_ids"] for batch in batches], int(packed))
        calls.append({"input_ids": ids, "shift_labels": torch.cat(targets, int(packed))})
        if packed:
            calls[-1]["cu_seqlens"] = torch.tensor([0] + [23 * n + end for n in range(parts) for end in BOUNDS[1:]])
    items = sum((call["shift_labels"] != -100).sum() for call in calls)
    return sum(model(**call, num_items_in_batch=items).loss for call in calls)


def assert_matches_one_process(sizes, model_type, changes=None, **options):
    return compare_model(sizes, seeded_model(model_type, **changes or {}), **options)


def clipped_gradients(model, parts, count, packed):
    """One process's loss, the length of its gradient, and each clipped gradient, by name."""
    loss = whole_loss(model, parts, count, packed)
    loss.backward()
    results = {"loss": loss, "length": torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)}
    return results | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def rounding_tolerance(alone, exact):
    """The measure is one process's own error in that dtype.

    On pp=2, tp=2 in bfloat16, its gradients are 0.018 to 0.075 off and the mesh's at most 1.35 times as far. A single
    number, such as the gradient's length (0.0025 against 0.0070), can be near by luck, hence the constant.
    """
    return 0.01 + 1.5 * relative_error(alone, exact)


def compare_model(sizes, whole, count=1, packed=True, recompute=False, param_dtype=None):
    model, rounded = copy.deepcopy(whole), param_dtype and copy.deepcopy(whole).to(param_dtype)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    parallel = parallelize(model, mesh_of(**sizes), param_dtype=param_dtype)
    batches = [batch_of(parallel.data_rank, number, packed) for number in range(count)]
    expected = clipped_gradients(whole, parallel.data_ranks, count, packed)
    tolerances = dict.fromkeys(expected, 1e-4) | {"loss": 1e-5}
    if param_dtype is not None:
        alone = clipped_gradients(rounded, parallel.data_ranks, count, packed)
        tolerances = {name: rounding_tolerance(alone[name], exact) for name, exact in expected.items()}

    actual = {"loss": parallel.step(*batches), "length": parallel.clip_grad_norm(0.1)}
    held = dict(model.named_parameters())
    actual |= {name: parameter.grad.full_tensor() for name, parameter in held.items() if name in expected}
    for name, result in actual.items():
        assert_near(result, expected[name], tolerances[name], name)
    holders = torch.tensor([name in held for name, _ in whole.named_parameters()]).int()
    dist.all_reduce(holders)
    assert (holders == dist.get_world_size() // sizes.get("pp", 1)).all()
    return parallel, whole
