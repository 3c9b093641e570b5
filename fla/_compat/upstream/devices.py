"""The kind of accelerator that this process has. Importing this does not initialise it."""

import platform
from functools import partial
from importlib.util import find_spec

import torch

_AVAILABLE = [kind for kind in ("cuda", "xpu", "npu") if hasattr(torch, kind) and getattr(torch, kind).is_available()]

device = device_name = _AVAILABLE[0] if _AVAILABLE else "cpu"
device_platform = "hip" if device == "cuda" and torch.version.hip else device
device_torch_lib = getattr(torch, device)

IS_NVIDIA = is_nvidia = device_platform == "cuda"
IS_AMD = is_amd = device_platform == "hip"
IS_INTEL = is_intel = device_platform == "xpu"
IS_NPU = is_npu = device_platform == "npu"
IS_ARM = is_arm = platform.machine().lower() in ("aarch64", "arm64")
IS_GATHER_SUPPORTED = is_gather_supported = find_spec("triton") is not None  # each supported release has `tl.gather`

autocast_custom_fwd = partial(torch.amp.custom_fwd, device_type=device)
autocast_custom_bwd = partial(torch.amp.custom_bwd, device_type=device)
