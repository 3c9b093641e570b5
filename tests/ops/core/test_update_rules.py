"""The other compile-time variants of the kernels: no erase, a separate probe, low rank, and a decay by channel."""

from functools import partial

import pytest
import torch

from fla.kernels.recurrence import plan
from fla.utils import hardware
from tests.ops.core.cases import (
    GRID,
    as_a_layer_calls,
    assert_matches_token_loop,
    count_segments,
    for_kind,
    make,
    run_by_name,
)
from tests.ops.core.reference import results, token_loop
from tests.support.ahead_of_time import GPUS

each_kind = pytest.mark.parametrize("kind", GRID.values(), ids=GRID)
# On the CPU, the kinds that share most of their code with another go through the longer tests only among the slow ones.
MAIN = ("additive, head", "delta, channel", "low rank, channel")
BY_CHANNEL = {name: kind for name, kind in GRID.items() if kind.by_channel}
main_kinds, by_channel = (
    pytest.mark.parametrize(
        "kind", [pytest.param(GRID[name], id=name, marks=[] if name in MAIN else pytest.mark.slow) for name in names]
    )
    for names in (GRID, BY_CHANNEL)
)


def check_kind(kind, arguments):
    reference = partial(token_loop, erase=kind.erase, probe_first=kind.probe_first)
    return assert_matches_token_loop(partial(run_by_name, kind), arguments, reference=reference)


@main_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_each_dtype(kernel_device, kind, dtype):
    check_kind(kind, for_kind(kind, make(kernel_device, 70, dtype=dtype, offsets=[0, 1, 1, 70])))


@main_kinds
@pytest.mark.parametrize(("keys", "values", "value_heads"), [(128, 128, 1), (128, 16, 1), (99, 70, 2), (256, 64, 1)])
def test_head_sizes(kernel_device, kind, keys, values, value_heads):
    check_kind(kind, for_kind(kind, make(kernel_device, heads=1, value_heads=value_heads, keys=keys, values=values)))


@pytest.mark.parametrize(("keys", "dtype"), [(32, torch.float32), (192, torch.bfloat16)], ids=str)
def test_whole_tiles_of_padding(kernel_device, keys, dtype):
    kind = GRID["additive, channel"]
    check_kind(kind, for_kind(kind, make(kernel_device, 6, keys=keys, dtype=dtype)))


@each_kind
@pytest.mark.parametrize("stepwise", [False, True], ids=["chunk", "recurrent"])
def test_fused_activations_with_an_unused_tail(device, kind, stepwise):
    arguments = make(device, 40, heads=1, value_heads=2, keys=20, values=16, offsets=[0, 3, 30])
    check_kind(kind._replace(stepwise=stepwise), for_kind(kind, as_a_layer_calls(arguments)))


@pytest.mark.parametrize("name", ["additive, head", "low rank, head"])
def test_no_decay(kernel_device, name):
    kind = GRID[name]
    check_kind(kind, for_kind(kind, make(kernel_device)) | {"g": None})


@pytest.mark.parametrize("name", [name for name in GRID if name not in BY_CHANNEL])
def test_the_gradient_of_a_strong_decay_keeps_its_digits(kernel_device, name):
    arguments = for_kind(GRID[name], make(kernel_device, 70, offsets=[0, 1, 1, 70]))
    check_kind(GRID[name], arguments | {"g": arguments["g"] - 20})


@by_channel
@pytest.mark.parametrize("strength", [20, 200])
def test_channel_gates_of_any_strength(kernel_device, kind, strength):
    """Beside channels that keep everything are some that forget at once, for a token or for all."""
    arguments = for_kind(kind, make(kernel_device, 130, offsets=[0, 1, 130]))
    g = arguments["g"]
    g[..., ::4] = 0
    g[..., 1::4] -= strength
    g[:, 5::17, :, 2::4] = -torch.inf
    check_kind(kind, arguments)
    if strength == 20:  # every gradient of g is tiny, and still has its digits
        check_kind(kind, arguments | {"g": g.clamp_min(-1) - strength})


@by_channel
@pytest.mark.filterwarnings("ignore:.* in matmul")  # the products that the mask drops may overflow
@pytest.mark.parametrize("step", [1.25, 5.3])
def test_the_steepest_gates_of_each_block_size(kernel_device, kind, step):
    """At both ends of the range, with gradients as small as a long batch makes them."""
    arguments = for_kind(kind, make(kernel_device, 130, offsets=[0, 1, 130]))
    arguments["g"][..., 1::4] = -step
    check_kind(kind, arguments | {"v": arguments["v"] * 2**-40, "initial_state": arguments["initial_state"] * 2**-40})
    check_kind(kind, arguments | {"g": torch.full_like(arguments["g"], -step), "q": arguments["q"] * 2**20})


@by_channel
def test_later_gates_change_no_bit_of_earlier_outputs(kernel_device, kind):
    arguments = for_kind(kind, make(kernel_device, 64, offsets=[0, 1, 64]))
    wanted = run_by_name(kind, **arguments)[0]
    for first, step in ((50, -30), (40, -4), (20, -8)):
        arguments["g"][:, first:] = step
        assert torch.equal(run_by_name(kind, **arguments)[0][:, :first], wanted[:, :first])


@main_kinds
def test_time_split(kernel_device, monkeypatch, kind):
    monkeypatch.setattr(plan, "SEGMENT_CHUNKS", 1)
    monkeypatch.setattr(hardware, "gpu", lambda device: GPUS["sm_90"]._replace(sms=6, gluon=False))
    arguments = for_kind(kind, make(kernel_device, 300, heads=1, keys=128, values=128))
    assert count_segments(arguments, kind.erase) > 1
    check_kind(kind, arguments | {"g": 0.1 * arguments["g"]})


@pytest.mark.gpu
@each_kind
def test_same_bits_on_a_full_gpu(kind):
    arguments = for_kind(kind, make("cuda", 512, batch=64, heads=1, keys=128, values=128))
    first = results(partial(run_by_name, kind), arguments)
    for _ in range(5):
        assert all(torch.equal(x, first[name]) for name, x in results(partial(run_by_name, kind), arguments).items())
