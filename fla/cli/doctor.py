"""`fla doctor`: the installation, the kernels that will run and why, and a numerical test of them."""

import argparse
import os
import platform
import sys
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fla
from fla.cli.loading import choose_device
from fla.kernels.args import Inputs
from fla.ops import gated_delta_rule, gla, kda
from fla.utils import hardware

_PACKAGES = ("torch", "triton", "transformers", "tokenizers", "fastapi", "uvicorn", "llguidance", "lm-eval")
_UPSTREAM = ("flash-linear-attention", "fla-core")
_LENGTH, _HEAD_SIZE = 200, 128  # several chunks, the last one partly filled
_KERNEL_TOLERANCE, _FLOAT32_TOLERANCE = 3e-2, 1e-4  # of the error's norm over the reference's


class Recurrence(NamedTuple):
    name: str
    chunk: Callable[..., Any]
    recurrent: Callable[..., Any]
    erase: bool
    by_channel: bool
    gate_keyword: str = "g"  # of `recurrent`


RECURRENCES = (
    Recurrence(
        "gated delta rule",
        gated_delta_rule.chunk_gated_delta_rule,
        gated_delta_rule.fused_recurrent_gated_delta_rule,
        erase=True,
        by_channel=False,
    ),
    Recurrence("KDA", kda.chunk_kda, kda.fused_recurrent_kda, erase=True, by_channel=True),
    Recurrence("GLA", gla.chunk_gla, gla.fused_recurrent_gla, erase=False, by_channel=True, gate_keyword="gk"),
)


def run(arguments: argparse.Namespace) -> None:
    device = choose_device(arguments.device)
    for line in (*_installation(), f"Device: {_describe(device)}", f"Kernels: {kernel_choice(device)}"):
        print(line, flush=True)
    print("Errors against float64. Kernels compile on their first run, which can take minutes.", flush=True)
    # Few heads take the split kernels, and a head for each SM takes the fused ones.
    head_counts = (2, hardware.gpu(device).sms) if device.type in hardware.KERNEL_DEVICES else (2,)
    passed = [check(recurrence, heads, device) for recurrence in RECURRENCES for heads in head_counts]
    if not all(passed):
        sys.exit("The self-test FAILED: do not trust results on this device. Try again with FLA_PORTABLE=1.")
    print("The self-test passed.")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _installation() -> Iterator[str]:
    yield f"fla {fla.__version__} in {Path(fla.__file__).parent}, Python {platform.python_version()}"
    yield ", ".join(f"{package} {_version(package) or 'absent'}" for package in _PACKAGES)
    for package in filter(_version, _UPSTREAM):
        yield f"Warning: {package} is installed too, and `import fla` finds whichever is first on the path"


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return str(device)
    gpu = hardware.gpu(device)
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"sm_{gpu.arch}, CUDA {torch.version.cuda}"
    return (
        f"{torch.cuda.get_device_name(device)}, {runtime}, {gpu.sms} SMs, {gpu.shared_bytes // 1024} KiB shared memory"
    )


def kernel_choice(device: torch.device) -> str:
    """The fastest kernels that can run on `device`, and the reason why no faster ones can."""
    if device.type not in hardware.KERNEL_DEVICES:
        cause = "Triton is not installed" if device.type == "cuda" else "the Triton kernels need an NVIDIA or AMD GPU"
        return f"plain PyTorch, because {cause}"
    from fla.kernels.common import triton_internals

    if not hardware.gpu(device).gluon:
        return "portable Triton, because the Hopper kernels need an sm_90 GPU, such as an H100"
    if os.environ.get("FLA_PORTABLE") == "1":
        return "portable Triton, because FLA_PORTABLE=1 is set"
    if not triton_internals.is_trusted():
        checked = ", ".join(triton_internals.CHECKED_RELEASES)
        return f"portable Triton, because the Hopper kernels are checked only on Triton {checked}"
    if not triton_internals.has_gluon():
        return "portable Triton, because this Triton lacks parts of Gluon"
    return "Hopper kernels in bfloat16 (keys of 128; for the gated delta rule also 64 and 256), else portable Triton"


def check(recurrence: Recurrence, heads: int, device: torch.device) -> bool:
    """Prints one line: the errors of the chunked output, its gradients, and the recurrent output."""
    inputs = _draw(recurrence, heads, device)
    uses_kernels = hardware.uses_kernels(inputs[0])
    label = f"  {recurrence.name}, {heads} heads, {str(inputs[0].dtype).removeprefix('torch.')}"
    try:
        label += f" ({_schedule(inputs, recurrence.erase)})" if uses_kernels else ""
        errors = _errors(recurrence, inputs)
    except Exception as error:  # the compiler's and the driver's errors have no common class
        print(f"{label}: FAILED with {type(error).__name__}: {error}", flush=True)
        return False
    tolerance = _KERNEL_TOLERANCE if uses_kernels else _FLOAT32_TOLERANCE
    passed = all(error < tolerance for error in errors.values())
    figures = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    print(f"{label}: {figures}: {'ok' if passed else f'FAILED, above {tolerance:.0e}'}", flush=True)
    return passed


def _draw(recurrence: Recurrence, heads: int, device: torch.device) -> list[Tensor]:
    """q, k, v, g, and beta for a delta rule."""
    dtype = torch.float32
    if device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    q, k, v, gates = torch.randn(4, 1, _LENGTH, heads, _HEAD_SIZE, generator=torch.Generator().manual_seed(0))
    g = F.logsigmoid(gates if recurrence.by_channel else gates[..., 0]) / 16
    inputs = [*(x.to(dtype) for x in (q, F.normalize(k, dim=-1), v)), g, gates[..., 1].sigmoid().to(dtype)]
    return [x.to(device) for x in (inputs if recurrence.erase else inputs[:4])]


def _schedule(inputs: list[Tensor], erase: bool) -> str:
    from fla.kernels.recurrence.schedule import plan_and_schedule

    _, chosen = plan_and_schedule(Inputs(*inputs), erase)
    return f"{chosen.prepare} preparation, {chosen.scans} scans, {chosen.forward} forward, {chosen.backward} backward"


def _errors(recurrence: Recurrence, inputs: list[Tensor]) -> dict[str, float]:
    def output_and_gradients(inputs: list[Tensor]) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        output = recurrence.chunk(*leaves)[0]
        return [output.detach(), *torch.autograd.grad(output, leaves, inputs[2].flip(1))]

    def error(found: Tensor, wanted: Tensor) -> Tensor:
        return (found.double() - wanted).norm() / wanted.norm()

    found, wanted = output_and_gradients(inputs), output_and_gradients([x.double() for x in inputs])
    gates = {recurrence.gate_keyword: inputs[3]} | ({"beta": inputs[4]} if recurrence.erase else {})
    return {
        "output": error(found[0], wanted[0]).item(),
        "gradients": torch.stack(list(map(error, found[1:], wanted[1:]))).max().item(),
        "decoding": error(recurrence.recurrent(*inputs[:3], **gates)[0], wanted[0]).item(),
    }
