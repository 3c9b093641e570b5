import os
import runpy
import sys
import zlib
from collections import defaultdict

import pytest
import torch

from fla.kernels.common import replay
from fla.ops import path_attn
from fla.ops.softmax import blockwise
from fla.utils import hardware
from tests.support.interpreter import prepare_interpreter
from tests.support.processes import ROOT

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel file is imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    if HAS_GPU:  # workers share it, and seldom peak together
        torch.cuda.set_per_process_memory_fraction(min(1.0, 2 / int(os.environ["PYTEST_XDIST_WORKER_COUNT"])))


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run only one case of each test function")


class OneCase:
    """The function's name picks its case, so the functions that share a table cover most of its rows between them."""

    @pytest.hookimpl(trylast=True)  # after `-m` and `-k`
    def pytest_collection_modifyitems(self, config, items):
        functions = defaultdict(list)
        for item in items:
            if not item.get_closest_marker("skip"):
                functions[item.path, item.originalname].append(item)
        chosen = [cases[zlib.crc32(name.encode()) % len(cases)] for (_, name), cases in functions.items()]
        config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
        items[:] = chosen


def pytest_configure(config):
    if config.getoption("--one-case"):
        config.pluginmanager.register(OneCase())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if HAS_GPU and "kernel_device" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_recordings():
    """Tests change tile rules and GPUs, which a recording takes for granted."""
    replay.forget_recordings()


@pytest.fixture
def kernel_device(monkeypatch):
    """A device whose tensors reach the Triton kernels: the GPU, or else the CPU under the interpreter."""
    if HAS_GPU:
        return torch.device("cuda", 0)
    pytest.importorskip("triton")
    prepare_interpreter()
    monkeypatch.setattr(hardware, "KERNEL_DEVICES", {"cpu"})
    return torch.device("cpu")


@pytest.fixture(params=["pytorch", pytest.param("triton", marks=[pytest.mark.gpu] if HAS_GPU else [])])
def device(request):
    """Runs a test once on each back end."""
    return request.getfixturevalue("kernel_device") if request.param == "triton" else torch.device("cpu")


@pytest.fixture
def small_blocks(monkeypatch):
    """Lets a few dozen tokens cross several blocks of queries."""
    monkeypatch.setattr(blockwise, "FEWEST_QUERIES", 16)
    monkeypatch.setattr(blockwise, "MOST_QUERIES", 16)
    monkeypatch.setattr(path_attn, "CHUNK", 6)


@pytest.fixture
def script(monkeypatch, capsys, tmp_path):
    """Runs an example in a temporary folder, and returns what it printed."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)

    def run(command):
        name, *arguments = command.split()
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        capsys.readouterr()
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run
