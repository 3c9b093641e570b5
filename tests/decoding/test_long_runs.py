"""1,000 fused steps against 1,000 unfused ones at real widths, in CUDA graphs, by logits and by final state."""

import copy

import pytest
import torch

from fla.runtime.cuda_graph import StepResult, capture
from fla.utils.tree import tensors_in
from tests.decoding.real_sizes import EXPERTS, SIZES, real_model
from tests.support.compare import assert_near, relative_error
from tests.support.pooled import PooledDecoder, without_kernels
from tests.support.tolerances import MODEL_BFLOAT16, OP_TOLERANCE

pytestmark = pytest.mark.gpu
STEPS = 1000
SLACK = 1.25  # the fused step rounds less often, but at other places


def decode(model, ids, length=1, state_dtype=None):
    """All logits and the final states. With a `length`, each step also verifies that many tokens less one in vain."""
    decoder = PooledDecoder(model, len(ids), STEPS + length, length, state_dtype)
    tokens = torch.full((len(ids), length), 7, device="cuda")
    accepted = None if length == 1 else torch.ones(len(ids), dtype=torch.long, device="cuda")
    tokens[:, 0] = ids[:, 0]
    first = capture(lambda: StepResult(decoder.step(tokens, accepted)[:, 0]), model.device)
    assert first.refusal is None
    logits = [first.output]
    for column in ids.T[1:]:
        tokens[:, 0] = column
        logits.append(first.replay())
    caches = (pages[decoder.where.page_table].flatten(1, 2)[:, :STEPS] for pages in tensors_in(decoder.pool.pages))
    return [torch.stack(logits), *tensors_in(decoder.pool.states), *caches]


@pytest.mark.parametrize(
    ("name", "rows", "length"),
    [
        *((name, 1, 1) for name in SIZES),
        *(("qwen", *shape) for shape in ((8, 1), (1, 5), (16, 1), (64, 1))),
        *(
            pytest.param(name, *shape, marks=pytest.mark.slow)
            for name in SIZES
            for shape in ((8, 1), (1, 5))
            if name != "qwen"
        ),
    ],
)
def test_a_thousand_steps_are_as_accurate_as_unfused_ones(name, rows, length, monkeypatch, fused):
    # Rounding flips a few near ties of a router, which would dominate the error of any short state after it.
    changes = {"moe": EXPERTS | {"layers": [1]}} if name == "experts" else {}
    model, ids = (
        real_model(name, "cuda", vocabulary=256, **changes),
        torch.randint(0, 256, (rows, STEPS), device="cuda"),
    )
    ours = decode(model, ids, length)
    assert len(fused) == {"qwen": 3, "experts": 3, "mamba2": 1}.get(name, 2)
    monkeypatch.setenv("FLA_FUSED_STEP", "0")
    unfused, exact = decode(model, ids), decode(copy.deepcopy(model).float(), ids)
    errors = [
        (relative_error(a, b), relative_error(a, c), relative_error(b, c))
        for a, b, c in zip(ours, unfused, exact, strict=True)
    ]
    print(f"\n{name} {rows}x{length}: fused to unfused, fused to float32, unfused to float32")
    print(
        "logits",
        *(f"{x:.4f}" for x in errors[0]),
        "worst state",
        *(f"{max(x):.4f}" for x in zip(*errors[1:], strict=True)),
    )
    for difference, error, unfused_error in errors:
        assert difference < MODEL_BFLOAT16 and error <= SLACK * unfused_error


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.1)])
def test_states_in_16_bits_stay_near_over_a_thousand_steps(dtype, tolerance, fused):
    """Float32 weights, so that the states' rounding is the only error."""
    model, ids = real_model("qwen", "cuda", torch.float32), torch.randint(0, 1024, (1, STEPS), device="cuda")
    (logits, state, *_), (exact, exact_state, *_) = decode(model, ids, state_dtype=dtype), decode(model, ids)
    errors = relative_error(logits[-100:], exact[-100:]), relative_error(state, exact_state)
    print(f"\n{dtype}: last 100 logits {errors[0]:.5f}, final state {errors[1]:.5f}")
    assert min(errors) > 0 and max(errors) < tolerance


@pytest.mark.parametrize("rows", [1, 8, 40])
def test_weights_that_exceed_the_l2_cache(rows, fused):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_v_heads": 32, "moe": None}
    model, ids = real_model("experts", "cuda", layers=1, **sizes), torch.randint(0, 1024, (rows, 4), device="cuda")
    logits = PooledDecoder(model, rows, 4).steps(ids)
    assert set(fused) == {"GatedDeltaNet", "GatedMLP"}
    with without_kernels():
        assert_near(logits, PooledDecoder(model.float(), rows, 4).steps(ids), OP_TOLERANCE[torch.bfloat16])
