"""Compiles kernels for GPUs that are not here.

    python -m tests.support.ahead_of_time sm_90 tests.some_module:workload

runs `workload()` on CPU tensors, compiling each kernel that it launches in place of running it, and prints one JSON
line per kernel. It needs a process of its own: the rest of the suite runs Triton's interpreter.
With `--quick`, each kernel is compiled in its first variant only; with `--gluon`, only the Hopper kernels are.
"""

import importlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from fla.utils import hardware
from fla.utils.hardware import GPU
from tests.support.machine_code import clobbered_operands, inspect_cubin

GPUS = {
    "sm_75": GPU(40, 64 * 1024, 75),
    "sm_80": GPU(108, 163 * 1024, 80),
    "sm_86": GPU(82, 99 * 1024, 86),
    "sm_89": GPU(128, 99 * 1024, 89),
    "sm_90": GPU(132, 227 * 1024, 90, gluon=True),
    "sm_100": GPU(148, 227 * 1024, 100),
    "sm_120": GPU(170, 99 * 1024, 120),
    "gfx942": GPU(304, 64 * 1024, 0),
}


def compile_workload(target, workload, *flags):
    """One dict per distinct kernel that `workload` ("module:function,...") launches on `target`."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.ahead_of_time", target, workload, *flags]
    env["TRITON_DISABLE_LINE_INFO"] = "1"
    result = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def registers_and_stack(cubin):
    import triton

    usage = inspect_cubin(triton.knobs.nvidia.cuobjdump, cubin, "-res-usage")
    return {key.lower(): int(value) for key, value in re.findall(r"(REG|STACK):(\d+)", usage)}


def pretend(target, report, quick=False, gluon_only=False):
    """From here on, a launch compiles for `target` and passes each new kernel and its seconds to `report`."""
    import triton
    from triton.backends.compiler import GPUTarget

    gpu = GPUS[target]

    class Driver:
        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", gpu.arch, 32) if gpu.arch else GPUTarget("hip", target, 64)

    run, seen = triton.JITFunction.run, set()

    def compile_only(self, *args, warmup, **kwargs):
        if (quick and self.fn in seen) or (gluon_only and not self.is_gluon()):
            return
        start = time.perf_counter()
        kernel = run(self, *args, warmup=True, **kwargs)
        if kernel.hash not in seen:
            seen.update([kernel.hash, self.fn])
            report(kernel, time.perf_counter() - start)

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = compile_only
    hardware.KERNEL_DEVICES = {"cpu"}
    hardware.gpu = lambda device: gpu


def print_resources(kernel, seconds):
    import triton

    row = {"name": kernel.name, "shared": kernel.metadata.shared, "seconds": round(seconds, 1)}
    row["tensor_memory"] = getattr(kernel.metadata, "tmem_size", None) or 0
    if "wgmma.mma_async" in kernel.asm.get("ptx", ""):
        listing = inspect_cubin(triton.knobs.nvidia.nvdisasm, kernel.asm["cubin"], "-c")
        row["clobbered"] = clobbered_operands(listing)
        row["serialized"] = listing.count("WARPGROUP.DEPBAR") >= listing.count("HGMMA")
    ptx = kernel.asm.get("ptx", "")
    row["barriers_left"] = ptx.count("mbarrier.init") - ptx.count("mbarrier.inval")
    print(json.dumps(row | (registers_and_stack(kernel.asm["cubin"]) if "cubin" in kernel.asm else {})), flush=True)


if __name__ == "__main__":
    pretend(sys.argv[1], print_resources, "--quick" in sys.argv, "--gluon" in sys.argv)
    for workload in sys.argv[2].split(","):
        module, function = workload.split(":")
        getattr(importlib.import_module(module), function)()
