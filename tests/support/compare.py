"""Comparisons shared by the tests."""

import torch

# Without a GPU, float16 stands for the 16-bit types.
HALF = torch.bfloat16 if torch.cuda.is_available() else torch.float16


def relative_error(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().to(actual.device, torch.float64)
    return ((actual - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def assert_near(actual, expected, tolerance, name="result"):
    """Relative L2 error. NaN never passes."""
    assert actual.shape == expected.shape, f"{name}: shape {list(actual.shape)}, expected {list(expected.shape)}"
    error = relative_error(actual, expected)
    assert error <= tolerance, f"{name}: relative error {error:.3g} exceeds {tolerance:.3g}"
