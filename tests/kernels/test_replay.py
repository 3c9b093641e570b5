"""A replayed call gives what its Python would have, and a call that does anything else is never replayed."""

import ctypes
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from benchmarks.suites import inputs, passes
from fla import ops
from fla.kernels.common import launch, replay, triton_internals
from fla.kernels.common.replay import replayed
from fla.ops import chunk_gated_delta_rule, parallel_nsa
from fla.utils import hardware
from tests.ops.families.case import by_op
from tests.ops.families.support import sample_on
from tests.ops.families.table import BY_NAME
from tests.support.ahead_of_time import GPUS
from tests.support.tiny_models import tiny_model, tokens
from tests.support.transformers_models import gradients


def at(address, like):
    """A tensor like `like` on the memory at `address`."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    memory = (ctypes.c_byte * (extent * like.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=like.dtype).as_strided(like.shape, like.stride())


class HostLauncher:
    """A `Launcher` on the CPU, for `run(programs, args)`."""

    def __init__(self, run):
        self.run, self.profiled = run, False

    def __call__(self, programs, args, values=None):
        with torch.DisableTorchFunction():  # a GPU's launch asks nothing of PyTorch
            self.run(programs, args)

    def is_profiled(self):
        return self.profiled

    def bind(self, programs, args, locate):
        places = {n: locate(x) for n, x in enumerate(args) if torch.is_tensor(x)}
        args = [x.new_empty_strided(x.shape, x.stride(), device="meta") if torch.is_tensor(x) else x for x in args]

        def bound(addresses):
            moved = {n: at(addresses[index] + offset, args[n]) for n, (index, offset) in places.items()}
            self.run(programs, [moved.get(n, x) for n, x in enumerate(args)])

        return bound


ADD = HostLauncher(lambda programs, args: torch.add(args[0], args[1], alpha=args[2], out=args[3]))
TABLE = torch.arange(4.0)


def add(x, y, factor, out, launcher=ADD):
    replay.note_launch(launcher, 1, (x, y, factor, out))
    ADD(1, (x, y, factor, out))
    return out


def counted(function):
    """`function` replayed, and a mock that counts the calls of its Python."""
    python = mock.Mock(side_effect=function, __name__="function")
    return replayed(python), python


@pytest.fixture(autouse=True)
def record_the_second_call(monkeypatch):
    monkeypatch.setattr(replay, "CALLS_BEFORE_RECORDING", 1)


def chain(x, others, factor):
    """Views, two temporaries, a list and an absent result."""
    first = add(x[1], others[0], factor, x.new_empty(3, 4)[2])
    second = add(first, x[0], 1, torch.empty_like(first))
    return add(second, first, 1, x.new_empty(4)), None, add(first, others[1], 1, x.new_empty(4))


def test_a_replay_reads_the_new_tensors_and_returns_new_ones():
    function, python = counted(chain)
    same = torch.randn(4)
    calls = [(torch.randn(2, 4), [same, same] if n < 2 else [*torch.randn(2, 4)], 3) for n in range(5)]
    results = [function(*arguments) for arguments in calls]
    assert python.call_count == 2
    for arguments, result in zip(calls, results, strict=True):
        torch.testing.assert_close(result, chain(*arguments), rtol=0, atol=0)


def test_each_signature_has_its_own_recording():
    function, python = counted(lambda x, factor: add(x, x, factor, x.new_empty(x.shape)))
    x = torch.randn(16)
    signatures = [(x[:4], 1), (x[:4], 2), (x[:5], 1), (x[:8:2], 1), (x[1:5], 1), (x[:4].double(), 1)]
    for _ in range(3):
        for y, factor in signatures:
            assert torch.equal(function(y, factor), y + factor * y)
    assert python.call_count == 2 * len(signatures)


@pytest.mark.parametrize(
    "other",
    [
        lambda x: add(x, x, 1, x.new_empty(4)).mul_(2),
        lambda x: add(x, x.new_zeros(4), 1, x.new_empty(4)),
        lambda x: add(x, x.view(2, 2).T.reshape(4), 1, x.new_empty(4)),
        lambda x: add(x, x, x[0].item(), x.new_empty(4)),
        lambda x: add(x, x, 1, x.new_empty(5)[1:]),
        lambda x: add(x, TABLE, 1, x.new_empty(4)),
        lambda x: add(x, x, 1, x.new_empty(4), launcher=None),
    ],
    ids=["arithmetic", "zeros", "a copy", "a value", "returns a view", "a global tensor", "Triton's own launch"],
)
def test_other_work_is_never_replayed(other):
    function, python = counted(other)
    for x in torch.randn(4, 4):
        torch.testing.assert_close(function(x), other(x), rtol=0, atol=0)
    assert python.call_count == 4


def test_a_profiler_and_another_thread_get_the_python(monkeypatch):
    (function, python), x = counted(lambda x: add(x, x, 1, torch.empty_like(x))), torch.ones(4)
    for _ in range(3):
        function(x)
    thread = threading.Thread(target=function, args=[x])
    thread.start()
    thread.join()
    monkeypatch.setattr(ADD, "profiled", True)
    function(x)
    assert python.call_count == 4


def test_a_recording_keeps_no_tensor_alive():
    function, x = replayed(chain), torch.ones(2, 4)
    function(x, [*x], 1)
    memory = [weakref.ref(y.untyped_storage()) for y in (x, function(x, [*x], 1)[0])]
    del x
    assert [storage() for storage in memory] == [None, None]


def test_an_error_ends_the_recording():
    results = iter([None, ValueError("once"), None, None])

    def flaky(x):
        if error := next(results):
            raise error
        return add(x, x, 1, torch.empty_like(x))

    (function, python), x = counted(flaky), torch.ones(4)
    function(x)
    with pytest.raises(ValueError, match="once"):
        function(x)
    assert [function(x).tolist() for _ in range(2)] == [[2] * 4] * 2
    assert python.call_count == 3


@pytest.fixture
def spy(monkeypatch):
    """Counts the replays."""
    spy = mock.create_autospec(replay._Recording.replay, side_effect=replay._Recording.replay)
    monkeypatch.setattr(replay._Recording, "replay", spy)
    return spy


@pytest.fixture
def replays(kernel_device, spy, monkeypatch):
    """The `spy`, where kernels run. Without a GPU, the interpreter stands for the compiled kernels."""
    if kernel_device.type == "cpu":
        from triton.runtime.interpreter import InterpretedFunction

        def relauncher(kernel, compiled, device, given, constants):
            return HostLauncher(lambda programs, args: kernel[(programs,)](*args, **constants))

        run = InterpretedFunction.run
        monkeypatch.setattr(InterpretedFunction, "run", lambda *args, **kwargs: run(*args, **kwargs) or "compiled")
        monkeypatch.setattr(triton_internals, "relauncher", relauncher)
        monkeypatch.setattr(launch._launched, "kernels", {})
    elif not triton_internals.is_trusted() or torch.version.hip:
        pytest.skip("needs the direct launch")
    return spy


def assert_replay_changes_no_bit(run, replays, count):
    """`run(seed)` is recorded on other values than it is replayed on."""
    expected = run(0)
    run(1)
    replays.reset_mock()
    torch.testing.assert_close(run(0), expected, rtol=0, atol=0)
    assert replays.call_count == count


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_the_delta_rule(kernel_device, replays, packed):
    on_gpu = kernel_device.type == "cuda"
    heads, size, dtype = (16, 128, torch.bfloat16) if on_gpu else (1, 16, torch.float32)

    def run(seed):
        torch.manual_seed(seed)
        q, k, v, do = (torch.randn(1, 70, heads, size, device=kernel_device, dtype=dtype) for _ in range(4))
        g, beta = -torch.rand(1, 70, heads, device=kernel_device), torch.rand_like(q[..., 0])
        inputs = [x.requires_grad_() for x in (q, k, v, g, beta)]
        offsets = torch.tensor([0, 3 + 60 * seed, 70], device=kernel_device) if packed else None
        results = chunk_gated_delta_rule(
            *inputs, output_final_state=True, use_qk_l2norm_in_kernel=True, cu_seqlens=offsets
        )
        return results, torch.autograd.grad(results[0], inputs, do)

    assert_replay_changes_no_bit(run, replays, 2)


def test_slices_of_one_projection_and_a_constant_decay(kernel_device, replays):
    size, dtype = (128, torch.bfloat16) if kernel_device.type == "cuda" else (16, torch.float32)

    def run(seed):
        torch.manual_seed(seed)
        projected = torch.randn(1, 70, 3, 2, size, device=kernel_device, dtype=dtype, requires_grad=True)
        o, _ = ops.chunk_retention(*projected.unbind(2))
        return o, torch.autograd.grad(o.sum(), projected)

    assert_replay_changes_no_bit(run, replays, 2)


@pytest.mark.parametrize(("block_size", "count"), [(64, 3), (4, 2)], ids=["blocks", "a table of bits"])
def test_sparse_attention(kernel_device, replays, block_size, count):
    def run(seed):
        torch.manual_seed(seed)
        q, k, v = (torch.randn(1, 70, heads, 16, device=kernel_device, dtype=torch.float16) for heads in (8, 1, 1))
        return parallel_nsa(q, k, v, *torch.rand(2, 1, 70, 8).to(q), block_counts=3, block_size=block_size)

    assert_replay_changes_no_bit(run, replays, count)


@pytest.mark.parametrize(("name", "count"), [("iso_kdn", 2), ("gated_oja_rule2", 1), ("gka", 1), ("triadic_gdn", 1)])
def test_a_token_of_the_families_with_kernels_of_their_own(kernel_device, replays, name, count):
    def run(seed):
        torch.manual_seed(seed)
        sample = sample_on(name, kernel_device, dtype=torch.float32, K=12, length=1, batch=2)
        with torch.no_grad():
            return by_op(BY_NAME[name], getattr(ops, f"fused_recurrent_{name}"))(sample)

    assert_replay_changes_no_bit(run, replays, count)


@pytest.mark.parametrize("keep", [False, True], ids=["output", "state"])
def test_a_token_sliced_from_one_projection(kernel_device, replays, keep):
    def run(seed):
        torch.manual_seed(seed)
        q, k, v, gk, gv = torch.rand(2, 1, 5, 2, 16, device=kernel_device).neg().unbind(2)
        state, beta = torch.randn(2, 2, 16, 16, device=kernel_device), torch.rand(2, 1, 2, device=kernel_device)
        return ops.fused_recurrent_gated_delta_rule(
            q, k, v, gk=gk, gv=gv, beta=beta, initial_state=state, output_final_state=keep
        )

    assert_replay_changes_no_bit(run, replays, 1)


@pytest.mark.parametrize("mixes", [False, True], ids=["plain", "mixing"])
def test_hyper_connections(kernel_device, replays, mixes):
    def run(seed):
        torch.manual_seed(seed)
        x, weights, mixing = (torch.randn(2, 3, 4, *rest, device=kernel_device) for rest in ([24], [], [4]))
        return ops.fused_hc_post(x, ops.fused_hc_pre(x, weights), weights, mixing if mixes else None)

    assert_replay_changes_no_bit(run, replays, 2)


@pytest.mark.slow
def test_a_training_step(kernel_device, replays):
    model = tiny_model(num_hidden_layers=1, num_heads=8, head_dim=16, expand_v=1).to(kernel_device).train()

    def run(seed):
        torch.manual_seed(seed)
        ids = tokens(1, 5, kernel_device)
        return gradients(model, model(ids, labels=ids).loss)

    assert_replay_changes_no_bit(run, replays, 7 + 6)  # the ops of each pass that run no matmul


SCHEDULES = {  # an op, and a shape as in `benchmarks.suites.SHAPES`
    "fused": ("gated_delta_rule", (8, 128, 16, 16, 128, 128, 0)),
    "cut": ("gated_delta_rule", (1, 8192, 16, 16, 128, 128, 0)),
    "cut and packed": ("gated_delta_rule", (1, 8192, 16, 16, 128, 128, 3)),
    "grouped": ("gated_delta_rule", (1, 128, 16, 32, 128, 128, 0)),
    "heads of 64": ("gated_delta_rule", (1, 128, 32, 32, 64, 64, 0)),
    "wide": ("gated_delta_rule", (1, 128, 6, 6, 256, 512, 0)),
    "kda": ("kda", (1, 128, 16, 16, 128, 128, 0)),
    "additive": ("simple_gla", (1, 128, 16, 16, 128, 128, 0)),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_no_schedule_rules_out_a_replay(spy, monkeypatch, name):
    """No kernel runs here. A stray PyTorch call in a schedule would only show as host time."""
    idle = mock.Mock(**{"is_profiled.return_value": False})
    idle.bind = lambda programs, args, locate: mock.Mock(
        places=[locate(x if torch.is_tensor(x) else x.base) for x in args if torch.is_tensor(x) or hasattr(x, "base")]
    )
    monkeypatch.setattr(launch._launched, "kernels", mock.Mock(get=lambda key: idle))
    monkeypatch.setattr(hardware, "KERNEL_DEVICES", {"cpu"})
    monkeypatch.setattr(hardware, "gpu", lambda device: GPUS["sm_90"]._replace(gluon=True))
    monkeypatch.setattr(torch, "randn", torch.empty)  # the values do not matter
    op, shape = SCHEDULES[name]
    _, both = passes(inputs(shape, "cpu", op), op)
    for _ in range(3):
        both()
    assert spy.call_count == 2


def training_call(name, seed):
    """The gradients of a schedule's op, as a function of no arguments, and its inputs."""
    op, shape = SCHEDULES[name]
    given = inputs(shape, op=op)
    torch.manual_seed(seed)
    for key in "qkv":
        given[key].normal_()
    return passes(given, op)[1], given


@pytest.mark.gpu
@pytest.mark.parametrize("name", SCHEDULES)
def test_each_schedule(replays, name):
    assert_replay_changes_no_bit(lambda seed: training_call(name, seed)[0](), replays, 2)


@pytest.mark.gpu
def test_a_replay_runs_on_the_current_stream(replays):
    run, given = training_call("fused", 0)
    expected, values = run(), given["v"].detach().clone()
    given["v"].data.zero_()
    run()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        torch.cuda._sleep(10**8)  # on any other stream, the kernels would read the zeros
        given["v"].data.copy_(values)
        found = run()
    torch.cuda.synchronize()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert replays.call_count == 2


@pytest.mark.gpu
@pytest.mark.parametrize("calls_before", [1, 2], ids=["recorded", "replayed"])
def test_inside_a_cuda_graph(replays, calls_before):
    run, given = training_call("fused", 0)
    for _ in range(calls_before):
        run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = run()
    given["v"].data.normal_()
    graph.replay()
    replayed_since = run()
    assert replays.call_count == 2 * calls_before
    replay.forget_recordings()
    torch.testing.assert_close([found, replayed_since], [run()] * 2, rtol=0, atol=0)


@pytest.mark.gpu
def test_threads_and_a_retained_graph(replays):
    """Each thread has its own stream and inputs, and all share autograd's thread."""

    def run(given):
        leaves = [given[name] for name in ("q", "k", "v", "g", "beta")]
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            o, _ = chunk_gated_delta_rule(**given, output_final_state=True)
            found = [torch.autograd.grad(o, leaves, given["q"], retain_graph=True) for _ in range(2)]
        stream.synchronize()
        return o.detach(), found

    calls = [training_call("fused", seed)[1] for seed in range(3)]
    torch.cuda.synchronize()
    expected = []
    for given in calls:
        replay.forget_recordings()
        o, (first, _) = run(given)
        expected.append((o, [first] * 2))
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(run, calls * 8)), expected * 8, rtol=0, atol=0)
    assert replays.call_count > 24


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["checkpoint", "reentrant checkpoint", "compiled", "autocast", "misaligned"])
def test_other_routes_to_a_recording(replays, route):
    def op(q, k, v, g, beta):
        return chunk_gated_delta_rule(q, k, v, g, beta, output_final_state=True, use_qk_l2norm_in_kernel=True)[0]

    def shifted(x):
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)

    def run(function, seed):
        _, given = training_call("fused", seed)
        leaves = [given[name] for name in ("q", "k", "v", "g", "beta")]
        (o := function(*leaves)).backward(leaves[0].detach())
        return o, [x.grad for x in leaves]

    function = {
        "checkpoint": partial(checkpoint, op, use_reentrant=False),
        "reentrant checkpoint": partial(checkpoint, op, use_reentrant=True),
        "compiled": torch.compile(op, fullgraph=True),
        "autocast": torch.autocast("cuda", torch.float16)(op),
        "misaligned": lambda *leaves: op(*map(shifted, leaves)),
    }[route]
    expected = run(op, 0)
    for seed in (1, 2, 3):
        run(function, seed)
    replays.reset_mock()
    torch.testing.assert_close(run(function, 0), expected, rtol=0, atol=0)
    assert replays.called == (route != "misaligned")  # which is copied
