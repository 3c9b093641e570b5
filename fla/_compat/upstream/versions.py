"""Flags for the features of the installed torch and Triton."""

from importlib.util import find_spec

import torch
from packaging.version import Version

# For `triton.autotune`, which takes this in each supported release.
autotune_cache_kwargs = {"cache_results": True} if find_spec("triton") else {}


def check_pytorch_version(version_s: str = "2.4") -> bool:
    """Whether torch is that release or a later one."""
    return Version(torch.__version__) >= Version(version_s)
