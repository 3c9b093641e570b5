"""The helpers of `fla.utils`."""

import importlib.util
import warnings
from types import SimpleNamespace

import pytest
import torch

from fla import utils
from fla.utils.hardware import GPU


def run_anew(file):
    """The file's names as a process would see them that imports it now."""
    spec = importlib.util.find_spec(f"fla._compat.upstream.{file}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def true_flags(module):
    flags = {name[3:] for name, value in vars(module).items() if name.startswith("IS_") and value is True}
    assert flags == {name[3:].upper() for name, value in vars(module).items() if name[:3] == "is_" and value is True}
    return flags - {"ARM", "GATHER_SUPPORTED"}


def test_this_machine():
    has_gpu = torch.cuda.is_available()
    assert utils.device == utils.hardware.device_name == ("cuda" if has_gpu else "cpu")
    assert utils.device_torch_lib is getattr(torch, utils.device)
    assert (utils.IS_NVIDIA or utils.IS_AMD) == (utils.get_multiprocessor_count() > 1) == has_gpu
    assert utils.check_pytorch_version("2.9") and not utils.check_pytorch_version("99.0")


@pytest.mark.parametrize(("hip", "platform", "flag"), [(None, "cuda", "NVIDIA"), ("7.0", "hip", "AMD")])
def test_platforms(hip, platform, flag, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", hip)
    found = run_anew("devices")
    assert (found.device, found.device_platform, true_flags(found)) == ("cuda", platform, {flag})


@pytest.mark.parametrize(
    ("capability", "flags"),
    [
        ((7, 5), ""),
        ((8, 6), "TF32_SUPPORTED"),
        ((9, 0), "TF32_SUPPORTED TMA_SUPPORTED NVIDIA_HOPPER"),
        ((10, 3), "TF32_SUPPORTED TMA_SUPPORTED NVIDIA_SM100 NVIDIA_BLACKWELL"),
        ((12, 0), "TF32_SUPPORTED TMA_SUPPORTED NVIDIA_SM120 NVIDIA_BLACKWELL"),
    ],
)
def test_capabilities(capability, flags, monkeypatch):
    nvidia = SimpleNamespace(device="cuda", IS_NVIDIA=True, IS_INTEL=False)
    monkeypatch.setattr("fla._compat.upstream.devices", nvidia)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(utils.hardware, "gpu", lambda device: GPU(108, 166912, 80))
    monkeypatch.setenv("FLA_USE_TMA", "1")
    found = run_anew("capabilities")
    assert true_flags(found) == set(flags.split()) and found.get_multiprocessor_count() == 108
    assert [found.check_shared_mem(arch) for arch in ("none", "ada", "ampere", "hopper")] == [True, True, True, False]


def test_triton_takes_the_autotune_arguments():
    triton = pytest.importorskip("triton")
    assert utils.autotune_cache_kwargs and callable(triton.autotune([], [], **utils.autotune_cache_kwargs))


def test_errors_and_assert_close(monkeypatch):
    monkeypatch.delenv("FLA_CI_ENV", raising=False)
    x, y = torch.tensor([3.0, 4]), torch.tensor([3.0, 4.25])
    assert (utils.get_abs_err(x, y), utils.get_err_ratio(x, y)) == (0.25, pytest.approx(0.05))
    utils.assert_close("o", x, y, 0.06)
    utils.assert_close("o", x, y, 0, err_atol=0.25)
    with pytest.raises(AssertionError, match=r"o: the error ratio is 0\.05"):
        utils.assert_close("o", x, y, 0.04)
    with pytest.raises(AssertionError, match="NaN"):
        utils.assert_close("o", x, y * torch.nan, 1, warning=True)
    with pytest.warns(UserWarning, match="error ratio"):
        utils.assert_close("o", x, y, 0.04, warning=True)
    monkeypatch.setenv("FLA_CI_ENV", "1")
    with pytest.warns(UserWarning, match="error ratio"):
        utils.assert_close("o", x, y, 0.04)
    with pytest.raises(AssertionError):
        utils.assert_close("o", x, 2 * y, 0.04)


@pytest.mark.parametrize(
    ("guard", "wanted"),
    [
        (lambda: utils.input_guard, [True, True, True]),
        (lambda: utils.contiguous, [True, True, True]),
        (lambda: utils.input_guard(no_guard_contiguous=True), [False, False, False]),
        (lambda: utils.input_guard(no_guard_contiguous=["b", "c"]), [True, False, False]),
    ],
)
def test_input_guard(guard, wanted):
    x = torch.randn(2, 3).T
    assert guard()(lambda n, a, b, c: [y.is_contiguous() for y in (a, b, c)])(1, x, x, c=x) == wanted


def test_an_autograd_function_sees_the_same_autocast_in_both_passes():
    seen = []

    class Double(torch.autograd.Function):
        @staticmethod
        @utils.input_guard
        @utils.autocast_custom_fwd
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        @utils.autocast_custom_bwd
        def backward(ctx, dy):
            seen.append(torch.is_autocast_enabled(utils.device))
            return 2 * dy

    with torch.autocast(utils.device):
        y = Double.apply(torch.ones(1, device=utils.device, requires_grad=True))
    y.backward()
    assert seen == [True]


def test_checkpoint_runs_the_function_again():
    calls, x = [], torch.randn(3, requires_grad=True)

    @utils.checkpoint
    def power(x, *, exponent):
        calls.append(exponent)
        return x.exp() ** exponent

    power(x, exponent=2).sum().backward()
    assert calls == [2, 2]
    torch.testing.assert_close(x.grad, 2 * (2 * x).exp())


def test_deprecate_kwarg():
    def renamed(version, **options):
        return utils.deprecate_kwarg("old", version, "new", **options)(lambda new=0: new)

    with pytest.warns(FutureWarning, match="`old`.*99.0.*`new`. Really"):
        assert renamed("99.0", additional_message="Really")(old=1) == 1
    with pytest.warns(FutureWarning):
        assert renamed("99.0")(old=1, new=2) == 2
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (renamed("99.0")(new=1), renamed("0.1")(old=1)) == (1, 1)
    with pytest.warns(FutureWarning, match="was removed"):
        renamed("0.1", warn_if_greater_or_equal_version=True)(old=1)
    with pytest.raises(ValueError, match="`old`"):
        renamed("0.1", raise_if_greater_or_equal_version=True)(old=1)
    with pytest.raises(ValueError, match="`old`"):
        renamed("99.0", raise_if_both_names=True)(old=1, new=2)
