"""On a release of Triton that is unchecked or lacks a private name, results stay right, and the user hears of it."""

import re
import warnings
from functools import partial

import pytest

from fla.ops.core.arguments import RecurrenceVariant
from fla.utils import hardware
from fla.utils.lru import LRUCache
from tests.ops.core.cases import assert_matches_token_loop, make, run_by_name
from tests.support.hidden_names import LAUNCHER_NAMES, hidden
from tests.support.processes import ROOT

triton_internals = pytest.importorskip("fla.kernels.common.triton_internals")
GLUON_NAMES = ["thread_barrier", "reinterpret", "keep_alive", "tma_load", "tma_store"]
delta = partial(run_by_name, RecurrenceVariant("delta", erase=True))


@pytest.fixture
def hopper_inputs(kernel_device, monkeypatch):
    """Inputs that the fused kernels would take, on a GPU on which nothing has run yet."""
    from fla.kernels.common import launch
    from fla.kernels.recurrence import schedule

    real = hardware.gpu(kernel_device)
    if real.arch != 90:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setattr(hardware, "gpu", lambda device: real._replace(sms=1, gluon=True))
    monkeypatch.setattr(schedule, "_known", LRUCache(schedule.MOST_SCHEDULES))
    monkeypatch.setattr(launch._launched, "kernels", {})
    triton_internals.warn_if_degraded.cache_clear()
    return make(kernel_device, 70, heads=1, keys=128, values=128)


def run_on_portable_kernels(arguments):
    """Returns the warnings of two calls."""
    from fla.kernels.recurrence import schedule

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_matches_token_loop(delta, arguments)
        delta(**arguments)
    schedules = {chosen for _, chosen in schedule._known._values.values()}
    assert schedules == {schedule.Schedule("portable", "split", "portable")}
    return [str(warning.message) for warning in caught if "portable kernels" in str(warning.message)]


@pytest.mark.parametrize("name", GLUON_NAMES)
def test_without_a_gluon_name(hopper_inputs, name, monkeypatch):
    assert getattr(triton_internals, name) is not None
    monkeypatch.setattr(triton_internals, name, None)
    (message,) = run_on_portable_kernels(hopper_inputs)
    assert "lacks parts of Gluon" in message


def test_an_unchecked_release_warns_once_of_the_cost(hopper_inputs, monkeypatch):
    monkeypatch.setattr(triton_internals, "RELEASE", "3.10")
    (message,) = run_on_portable_kernels(hopper_inputs)
    assert "has not been checked" in message and "twice as long" in message


def test_the_switch_is_silent(hopper_inputs, monkeypatch):
    monkeypatch.setattr(triton_internals, "RELEASE", "3.10")
    monkeypatch.setenv("FLA_PORTABLE", "1")
    assert run_on_portable_kernels(hopper_inputs) == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAUNCHER_NAMES)
def test_without_a_launcher_name(hopper_inputs, name):
    """Without a GPU, `tests.support.stub_driver` shows the same for the arguments that reach C."""
    with hidden(name):
        for _ in range(2):
            assert_matches_token_loop(delta, hopper_inputs)


def test_a_missing_name_is_none():
    assert triton_internals.probe("triton:no_such_name", "triton.no_such_module:x") is None
    assert triton_internals.probe("triton:no_such_name", "triton:jit") is triton_internals.triton.jit


def test_no_other_module_reaches_into_triton():
    private = r"\b(triton|tl|gl|tma|mbarrier)(\.\w+)*\._[a-z]|\btriton\.(runtime|knobs|backends|compiler)\b"
    private += r"|\._(reinterpret|keep_alive)\b|from triton\S*\._|from triton\S* import _"
    found = {file.name for file in (ROOT / "fla").rglob("*.py") if re.search(private, file.read_text())}
    assert found == {"triton_internals.py"}
