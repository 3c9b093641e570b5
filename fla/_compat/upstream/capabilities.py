"""Flags for the first accelerator's capabilities. Importing this module initialises that device."""

import os

import torch

from fla._compat.upstream import devices
from fla.utils.hardware import gpu

_SHARED_BYTES = {"ada": 101376, "ampere": 166912, "hopper": 232448}
_OTHER_SHARED_BYTES = 102400


def get_device_capability(device_index: int = 0) -> tuple[int, int]:
    """Returns the compute capability (major, minor), or (0, 0) without a CUDA or ROCm GPU."""
    return torch.cuda.get_device_capability(device_index) if devices.device == "cuda" else (0, 0)


def get_multiprocessor_count(tensor_idx: int = 0) -> int:
    """Returns the SMs of the GPU with this index, or 1 without a CUDA or ROCm GPU."""
    return gpu(torch.device("cuda", tensor_idx)).sms if devices.device == "cuda" else 1


def check_shared_mem(arch: str = "none", tensor_idx: int = 0) -> bool:
    """Whether a block may have the shared memory that it has on "ada", "ampere" or "hopper", or else 100 KiB."""
    wanted = _SHARED_BYTES.get(arch.lower(), _OTHER_SHARED_BYTES)
    return devices.device == "cuda" and gpu(torch.device("cuda", tensor_idx)).shared_bytes >= wanted


_major, _minor = get_device_capability() if devices.IS_NVIDIA else (0, 0)

IS_NVIDIA_HOPPER = is_nvidia_hopper = _major == 9
IS_NVIDIA_SM100 = is_nvidia_sm100 = _major == 10
IS_NVIDIA_SM120 = is_nvidia_sm120 = (_major, _minor) == (12, 0)
IS_NVIDIA_BLACKWELL = is_nvidia_blackwell = _major in (10, 12)
IS_TF32_SUPPORTED = is_tf32_supported = _major >= 8
IS_TMA_SUPPORTED = is_tma_supported = _major >= 9 and os.environ.get("FLA_USE_TMA") == "1"
IS_INTEL_ALCHEMIST = is_intel_alchemist = devices.IS_INTEL and "Arc(TM) A" in torch.xpu.get_device_name(0)
