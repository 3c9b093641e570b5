"""A remembered kernel serves only the arguments that Triton would have given the same one."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from fla.kernels.common import launch, triton_internals


class Recorder:
    """Stands for a Triton function and for what it compiles to."""

    __name__ = "recorder"

    def __init__(self):
        names = {"x": False, "n": False, "A": True, "B": True}
        self.params = [SimpleNamespace(name=n, is_constexpr=fixed, default=7) for n, fixed in names.items()]
        self.compilations, self.direct, self.run = 0, [], None

    def __getitem__(self, grid):
        def run(*args, **constants):
            if len(grid) == 3:
                self.direct.append((grid, args[1:]))
            self.compilations += len(grid) == 1
            return self

        return run


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(launch._launched, "kernels", {})
    return Recorder()


def test_a_repeated_launch_passes_every_argument_in_order(kernel):
    for programs, n in ((2, 3), (4, 5)):
        launch.launch(kernel, programs, torch.zeros(4), n, num_warps=2, A="a")
    assert kernel.compilations == 1
    assert kernel.direct == [((4, 1, 1), (5, "a", 7))]


def test_each_specialisation_is_compiled(kernel):
    x = torch.zeros(8)
    variants = [(x, 3), (x, 1), (x, 16), (x, 2**31 + 1), (x, 3.0), (x, None), (x[1:], 3), (x.half(), 3)]
    for args in variants:
        launch.launch(kernel, 1, *args, A=1)
    launch.launch(kernel, 1, x, 3, A=2)
    assert kernel.compilations == len(variants) + 1


@pytest.mark.gluon
def test_the_direct_launch_hands_c_what_triton_does():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.stub_driver"]
    result = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert "gate_gradients" in result.stdout and "replayed" in result.stdout


def test_a_tensor_on_another_device_is_left_for_triton_to_check(kernel, monkeypatch):
    class Elsewhere(torch.Tensor):
        def get_device(self):
            return 1

    seen, x, y = [], torch.zeros(4), torch.zeros(4).as_subclass(Elsewhere)
    monkeypatch.setattr(triton_internals, "relauncher", lambda *_: lambda programs, args, values: seen.extend(values))
    for _ in range(2):
        launch.launch(kernel, 1, x, y)
    assert seen[0] == x.data_ptr() and seen[1] is y


def test_a_constant_by_position_is_refused(kernel):
    with pytest.raises(TypeError, match="by position"):
        launch.launch(kernel, 1, torch.zeros(4), 3, "a")
