"""The whole model is one graph, for any length."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from benchmarks.meters import peak_mib
from fla.models.base.loss import TokenLoss
from tests.support.compare import assert_near
from tests.support.tiny_models import left_mask, tiny_model, tokens, uncached
from tests.support.tolerances import EXACT

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
WINDOWED = {"attn": {"layers": [1], "num_heads": 4, "num_kv_heads": 2, "window_size": 8}}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def inputs(layout, length, device="cpu"):
    if layout in ("dense", "padded"):
        mask = left_mask([length, length // 3], length, device) if layout == "padded" else None
        return tokens(2, length, device), {"attention_mask": mask}
    ids, cut = tokens(1, length, device), length // 3
    if layout == "packed":
        return ids, {"cu_seqlens": torch.tensor([0, cut, cut + 9, length], device=device)}
    return ids, {"position_ids": torch.arange(length, device=device)[None] % 40}


def assert_one_graph(model, layout, backend, tolerance=EXACT):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for length in (64, 100, 130):
        ids, keywords = inputs(layout, length, model.device)
        labels, results = ids.clone(), []
        for x in (ids, labels, *keywords.values()):
            if x is not None and x.ndim == 2:
                torch._dynamo.mark_dynamic(x, 1)  # or the first length would get a static graph of its own
        for run in (compiled, model):
            model.zero_grad()
            loss = run(ids, labels=labels, **keywords).loss
            loss.backward()
            results.append((loss, torch.cat([parameter.grad.flatten() for parameter in model.parameters()])))
        for name, actual, expected in zip(("loss", "gradients"), *results, strict=True):
            assert_near(actual, expected, tolerance, f"{name} at length {length}")
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "layout, checkpointing",
    [("dense", False), ("dense", True), ("packed", False), ("packed", True), ("padded", False), ("positions", False)],
)
def test_training_is_one_graph(layout, checkpointing):
    model = tiny_model(**WINDOWED).train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_one_graph(model, layout, "aot_eager")


def test_a_compiled_model_fills_and_continues_a_cache():
    model, ids, mask = tiny_model(**WINDOWED), tokens(2, 12), left_mask([12, 7], 12)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        cache = compiled(ids[:, :11], mask[:, :11]).past_key_values
        logits = compiled(ids[:, 11:], mask, past_key_values=cache).logits
    assert cache.get_seq_length() == 12
    assert_near(logits[1], uncached(model, ids[1:, 5:])[0, -1:], EXACT)


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_inductor_with_heads_of_128(where):
    model = tiny_model(head_dim=128, **WINDOWED).train().to(where)
    assert_one_graph(model, "packed", "inductor", 1e-4)


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, EXACT), (torch.bfloat16, 2**-7)])
def test_returned_logits_keep_their_own_gradient(kernel_device, dtype, tolerance):
    def losses(x):
        logits = 2 * x
        return TokenLoss(targets, items=3).of_logits(logits)[0], logits

    x = torch.randn(2, 5, 40, device=kernel_device, dtype=dtype, requires_grad=True)
    targets, upstream = torch.randint(40, (2, 5), device=kernel_device), torch.randn_like(x) / 40
    targets[0, 1] = -100
    loss, logits = torch.compile(losses, fullgraph=True, backend="aot_eager")(x)
    wide = x.detach().double().requires_grad_()
    expected = F.cross_entropy(2 * wide.flatten(0, 1), targets.flatten(), reduction="sum") / 3
    assert_near(loss, expected, tolerance)
    (found,) = torch.autograd.grad([7 * loss, logits], x, [None, upstream])
    assert_near(found, torch.autograd.grad(7 * expected + (2 * wide * upstream).sum(), wide)[0], tolerance)


@pytest.mark.slow
def test_compiling_needs_no_room_for_a_gradient_of_the_returned_logits(kernel_device):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "num_hidden_layers": 1, "vocab_size": 4096}
    model, ids, peaks = tiny_model(**sizes).train().to(kernel_device), tokens(1, 256, kernel_device), []
    for run in (model, torch.compile(model, fullgraph=True)):

        def step(run=run):
            loss, logits = run(ids, labels=ids)[:2]
            if run is not model:  # the eager step keeps them, or it would reuse their memory for their gradient
                del logits
            gc.collect()  # Triton's interpreter keeps a kernel's arguments in a cycle
            loss.backward()
            model.zero_grad()

        step()
        peaks.append(peak_mib(step, kernel_device.type))
    assert peaks[1] < peaks[0] + 1  # the logits take 4
