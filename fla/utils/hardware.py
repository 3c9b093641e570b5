"""Facts about the device that a tensor lives on. Nothing here touches a GPU at import."""

import warnings
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

if TYPE_CHECKING:  # added at run time by `fla._compat.upstream_names`
    from fla._compat.upstream.capabilities import *  # noqa: F403
    from fla._compat.upstream.devices import *  # noqa: F403

# Tensors on these device types go to the Triton kernels, all others to plain PyTorch.
KERNEL_DEVICES: set[str] = {"cuda"} if find_spec("triton") else set()
if not KERNEL_DEVICES and (torch.version.cuda or torch.version.hip):
    warnings.warn(
        "Triton is not installed, so on a GPU too fla runs in plain PyTorch, which is many times slower. "
        "torch brings Triton on Linux; otherwise install fla-zoo's extra `[triton]`.",
        RuntimeWarning,
        stacklevel=2,
    )


class GPU(NamedTuple):
    """What the tile rules need to know."""

    sms: int  # streaming multiprocessors
    shared_bytes: int
    arch: int  # NVIDIA's compute capability, such as 90; 0 for other makers
    gluon: bool = False  # whether it can run the Hopper kernels, given a checked release of Triton

    @property
    def tile_kib(self) -> int:
        """The shared memory that tiles are sized for.

        Datacenter Blackwell keeps accumulators in 512 columns of tensor memory, which only the smaller tiles fit.
        """
        kib = self.shared_bytes // 1024
        return min(kib, 159) if 100 <= self.arch < 120 else kib


def device_type(x: Tensor) -> str:
    """`x.device.type`, which is slow to build its string."""
    return "cuda" if x.is_cuda else x.device.type


def uses_kernels(x: Tensor) -> bool:
    return device_type(x) in KERNEL_DEVICES and x.dtype != torch.float64


def is_on_host(x: Tensor) -> bool:
    """Whether the values of `x` can be read at no cost."""
    return not torch.compiler.is_compiling() and type(x) is Tensor and x.is_cpu


@cache
def gpu(device: torch.device) -> GPU:
    if device.type != "cuda":  # Triton's interpreter
        return GPU(sms=4, shared_bytes=227 * 1024, arch=90)
    facts: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return GPU(facts.multi_processor_count, facts.shared_memory_per_block, 0)
    arch = 10 * facts.major + facts.minor
    return GPU(facts.multi_processor_count, facts.shared_memory_per_block_optin, arch, gluon=arch == 90)
