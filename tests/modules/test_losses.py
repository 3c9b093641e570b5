from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks.meters import peak_mib
from fla.modules import FusedCrossEntropyLoss, FusedKLDivLoss, FusedLinearCrossEntropyLoss
from fla.modules.fused_cross_entropy import cross_entropy_loss
from fla.modules.fused_linear_cross_entropy import token_log_probs
from tests.modules.support import assert_matches, each_dtype, evaluate, random
from tests.support.compare import HALF, assert_near, relative_error
from tests.support.tolerances import MODULE_TOLERANCE

EVERYTHING = {"label_smoothing": 0.2, "logit_scale": 0.7, "logit_softcapping": 3.0, "lse_square_scale": 0.05}


def formula(
    logits,
    target,
    reduction="mean",
    label_smoothing=0.0,
    logit_scale=1.0,
    logit_softcapping=None,
    lse_square_scale=0.0,
    class_weight=None,
    ignore_index=-100,
    use_l2warp=False,
    l2_penalty_factor=0.0,
):
    z, target = logits * logit_scale, target.to(logits.device)
    z = z if logit_softcapping is None else logit_softcapping * torch.tanh(z / logit_softcapping)
    weight, counted = z.new_ones(z.shape[-1]) if class_weight is None else class_weight.to(z), target != ignore_index
    rows = F.cross_entropy(z, target, weight, None, ignore_index, None, "none", label_smoothing)
    rows = rows + lse_square_scale * z.logsumexp(1).square() * counted
    value = {"none": rows, "sum": rows.sum(), "mean": rows.sum() / weight[target[counted]].sum()}[reduction]
    penalty = l2_penalty_factor / 2 * logits.amax(1).square().mean()
    return value + penalty - penalty.detach() if use_l2warp else value


def head(rows, classes, device="cpu", dtype=torch.float32, width=16):
    shapes = {"x": (rows, width), "weight": (classes, width), "bias": (classes,)}
    inputs = {name: random(*shape, device=device, dtype=dtype).mul_(0.5) for name, shape in shapes.items()}
    target = torch.randint(classes, (rows,), device=device)
    target[:1] = -100
    return inputs, target


def assert_head_matches(inputs, target, num_chunks=3, **options):
    ours = partial(FusedLinearCrossEntropyLoss(num_chunks=num_chunks, **options), target=target)
    return assert_matches(
        ours, lambda x, weight, bias=None: formula(F.linear(x, weight, bias), target, **options), inputs
    )


@each_dtype
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("everything", [False, True])
def test_both_losses_match_pytorch(device, dtype, reduction, everything):
    inputs, target = head(8, 15, device, dtype)
    options = {"reduction": reduction}
    if everything:
        options |= EVERYTHING | {"class_weight": torch.rand(15, device=device)}
    (loss,), _ = assert_head_matches(inputs, target, **options)
    assert loss.dtype == torch.float32
    ours, logits = FusedCrossEntropyLoss(**options), {"logits": random(8, 15, device=device, dtype=dtype)}
    assert_matches(lambda logits: ours(logits, target), partial(formula, target=target, **options), logits)


def test_wide_rows_with_masked_classes_and_strides(device):
    logits, target = random(3, 9010, device=device)[:, 3:9004].mul_(20), torch.tensor([9000, 5000, 7], device=device)
    logits[:2, :4500] = -torch.inf
    assert_matches(
        lambda x: cross_entropy_loss(x, target.int())[0],
        lambda x: F.cross_entropy(x, target.cpu(), reduction="none"),
        {"x": logits},
    )


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_l2warp_and_another_ignored_label(device, reduction):
    inputs, target = head(7, 15, device)
    warp = {"use_l2warp": True, "l2_penalty_factor": 0.5, "reduction": reduction}
    assert_head_matches(inputs, target.clamp_min(3), ignore_index=3, **warp, **EVERYTHING)


@pytest.mark.parametrize("trained", ["x", "weight", "bias"])
def test_frozen_inputs(trained):
    inputs, target = head(8, 15)
    expected = evaluate(lambda x, weight, bias: formula(F.linear(x, weight, bias), target), inputs, [torch.ones(())])
    inputs[trained].requires_grad_()
    FusedLinearCrossEntropyLoss()(target=target, **inputs).backward()
    assert_near(inputs[trained].grad, expected[1][trained], 2e-6)


@pytest.mark.parametrize("rows", [4, 0])
def test_no_target_gives_zeros(device, rows):
    inputs, target = head(rows, 15, device)
    target.fill_(-100)
    for loss in (
        partial(FusedLinearCrossEntropyLoss(), target=target),
        lambda x, **_: FusedCrossEntropyLoss()(x, target),
    ):
        (value,), gradients, _ = evaluate(loss, inputs)
        assert value == 0 and not any(gradient.any() for gradient in gradients.values())


def test_z_loss_accuracy_and_log_probabilities(device):
    inputs, target = head(8, 15, device)
    logits = F.linear(*inputs.values())
    target[1:4] = logits[1:4].argmax(1)
    z_loss = 0.1 * logits[1:].logsumexp(1).square().mean()
    loss = FusedLinearCrossEntropyLoss(lse_square_scale=0.1, return_z_loss=True, return_token_accuracy=True)
    _, z, accuracy = loss(target=target, **inputs)
    assert_near(z, z_loss, 2e-6)
    assert accuracy.item() == pytest.approx((logits.argmax(1) == target).sum().item() / 7)
    assert_near(FusedCrossEntropyLoss(lse_square_scale=0.1, return_z_loss=True)(logits, target)[1], z_loss, 2e-6)
    inputs["x"] = inputs["x"].view(2, 4, 16)
    found = token_log_probs(target=target.view(2, 4), temperature=0.5, logit_softcapping=2.0, **inputs)
    assert_near(found, -F.cross_entropy(4 * (logits / 2).tanh(), target, reduction="none").view(2, 4), 2e-6)


@pytest.mark.parametrize("inplace", [False, True])
def test_logits_are_overwritten_only_if_allowed(device, inplace):
    x, target = random(4, 15, device=device).requires_grad_(), torch.arange(4, device=device)
    logits = x * 1
    FusedCrossEntropyLoss(inplace_backward=inplace)(logits, target).backward()
    assert_near(x.grad, torch.autograd.grad(F.cross_entropy(x, target), x)[0], 2e-6)
    assert torch.equal(logits, x.grad if inplace else x)


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_small_weights_do_not_underflow_float16(reduction):
    inputs, target = head(8, 15)
    loss = partial(FusedLinearCrossEntropyLoss(reduction=reduction), target=target)
    expected = evaluate(lambda **kw: 1e-9 * loss(**kw).sum(), inputs)
    found = evaluate(torch.autocast("cpu", torch.float16)(lambda **kw: 1e-9 * loss(**kw).sum()), inputs, expected[2])
    for name, gradient in found[1].items():
        assert gradient.dtype == torch.float32
        assert_near(gradient, expected[1][name], 2e-3, name)


@pytest.mark.parametrize(
    ("where", "rows", "classes"), [("cpu", 512, 200), pytest.param("cuda", 8192, 32000, marks=pytest.mark.gpu)]
)
def test_many_chunks_lose_no_accuracy(where, rows, classes):
    inputs, target = head(rows, classes, where, torch.bfloat16, 64)
    exact = {name: x.double() for name, x in inputs.items()}
    expected = evaluate(lambda **kw: formula(F.linear(*kw.values()), target), exact, [torch.ones(())])[1]["weight"]

    def error(**options):
        loss = partial(FusedLinearCrossEntropyLoss(**options), target=target)
        return relative_error(evaluate(loss, inputs, [torch.ones(())])[1]["weight"], expected)

    assert error(num_chunks=64) <= 1.01 * error(num_chunks=1) < error(num_chunks=64, accumulate_grad_in_fp32=False)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_full_logits_never_exist(reduction):
    inputs, target = head(1024, 1024)
    loss = partial(FusedLinearCrossEntropyLoss(reduction=reduction), target=target)
    assert peak_mib(lambda: evaluate(loss, inputs), "cpu") < 2  # of the 4 that they would take


@each_dtype
def test_kl_divergence(device, dtype):
    (student, _), (teacher, _) = head(20, 15, device, dtype), head(20, 15, device, dtype, 8)
    del student["bias"]
    log_p = F.linear(teacher["x"], teacher["weight"]).cpu().double().log_softmax(1)
    ours = partial(FusedKLDivLoss(), target_x=teacher["x"], target_weight=teacher["weight"])
    expected = partial(F.kl_div, target=log_p, reduction="batchmean", log_target=True)
    assert_matches(ours, lambda x, weight: expected(F.linear(x, weight).log_softmax(1)), student)
    teacher["x"].requires_grad_()
    with pytest.raises(RuntimeError, match="detach"):
        ours(**student)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_losses_compile_whole(backend):
    def losses(x, weight, bias, target):
        total = FusedCrossEntropyLoss(inplace_backward=True)(x @ weight.T, target)
        total = total + FusedKLDivLoss()(x, x.detach().flip(0), weight, weight.detach())
        return total + linear(x, target, weight), token_log_probs(x, target, weight, bias)

    linear = FusedLinearCrossEntropyLoss(use_l2warp=True)
    compiled = torch.compile(losses, fullgraph=True, backend=backend)
    inputs, target = head(9, 15, dtype=HALF)
    inputs = {name: x.clone() for name, x in inputs.items()}
    expected = evaluate(partial(losses, target=target), inputs)
    found = evaluate(partial(compiled, target=target), inputs, expected[2])
    for actual, wanted in zip([*found[0], *found[1].values()], [*expected[0], *expected[1].values()], strict=True):
        assert_near(actual, wanted, MODULE_TOLERANCE[HALF])


def split_classes(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    (inputs, target), own = head(8, 14), slice(7 * rank, 7 * rank + 7)
    shard = {name: x if name == "x" else x[own] for name, x in inputs.items()}
    options = EVERYTHING | {"class_weight": torch.rand(14)}
    for more in ({"use_l2warp": True, "l2_penalty_factor": 0.5}, {"reduction": "none"}):
        whole = evaluate(partial(FusedLinearCrossEntropyLoss(**options, **more), target=target), inputs)
        split = FusedLinearCrossEntropyLoss(process_group=dist.group.WORLD, **options, **more)
        (value,), gradients, _ = evaluate(partial(split, target=target), shard, whole[2])
        assert_near(value, whole[0][0], 2e-6)
        for name, gradient in gradients.items():
            assert_near(gradient, whole[1][name] if name == "x" else whole[1][name][own], 2e-6, name)
    split, logits = FusedCrossEntropyLoss(process_group=dist.group.WORLD, **options), random(8, 14)
    whole = evaluate(lambda z: formula(z, target, **options), {"z": logits})
    (value,), gradients, _ = evaluate(lambda z: split(z, target), {"z": logits[:, own]}, whole[2])
    assert_near(value, whole[0][0], 2e-6)
    assert_near(gradients["z"], whole[1]["z"][:, own], 2e-6)
    with pytest.raises(RuntimeError, match="as many classes"):
        cross_entropy_loss(logits[:, : 7 + rank], target, process_group=dist.group.WORLD)
    dist.destroy_process_group()


@pytest.mark.slow
def test_classes_split_over_two_ranks(tmp_path):
    torch.multiprocessing.spawn(split_classes, (tmp_path / "store",), 2)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({}, {"target": torch.tensor([0, 15])}, "`target` holds 15"),
        ({}, {"target": torch.tensor([-1, 0])}, "`target` holds -1"),
        ({}, {"target": torch.tensor([0])}, "`target` must have shape"),
        ({}, {"weight": torch.zeros(15, 16).half()}, "must agree"),
        ({}, {"bias": torch.zeros(1)}, "`bias`"),
        ({"reduction": "max"}, {}, "`reduction`"),
        ({"reduction": "none", "use_l2warp": True}, {}, "`use_l2warp`"),
        ({"num_chunks": 0}, {}, "`num_chunks`"),
        ({"logit_softcapping": 0}, {}, "`logit_softcapping`"),
        ({"class_weight": torch.ones(3)}, {}, "`class_weight`"),
    ],
)
def test_bad_input_is_named(options, change, message):
    inputs, target = head(2, 15)
    with pytest.raises((TypeError, ValueError), match=message):
        FusedLinearCrossEntropyLoss(**options)(**inputs | {"target": target} | change)


@pytest.mark.gpu
@pytest.mark.parametrize("classes", [50257, 4096])
def test_the_host_never_waits_and_the_bits_repeat(classes):
    inputs, target = head(700, classes, "cuda", torch.bfloat16, 64)
    _, expected = assert_head_matches(inputs, target, reduction="sum", logit_scale=0.3)
    loss = partial(FusedLinearCrossEntropyLoss(return_token_accuracy=True), target=target)
    one = [torch.ones((), device="cuda")]
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, second = (evaluate(lambda **kw: loss(**kw)[0], inputs, one)[1] for _ in range(2))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(first[name], second[name]) for name in expected)
