"""Triton's NVIDIA driver with no GPU: kernels compile for sm_90, and only its C functions are replaced.

    python -m tests.support.stub_driver

checks that a repeated launch hands C what Triton's own dispatch does, also without each private name,
and that a replay does too. It needs a process without the interpreter.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver

from fla.kernels.common import launch, replay
from fla.ops import chunk_gated_delta_rule
from fla.utils import hardware
from tests.support.ahead_of_time import GPUS
from tests.support.hidden_names import LAUNCHER_NAMES, hidden

received = []  # the arguments of each call of the C launcher


def install(receive):
    """From here on, `receive` stands for the C launcher, and CPU tensors go to the kernels."""
    gpu = GPUS["sm_90"]
    utils = SimpleNamespace(
        launch=receive,
        load_binary=lambda name, *_: (1, name, 0, 0, 1024),
        unload_module=lambda module: None,
        get_device_properties=lambda device: {"max_shared_mem": gpu.shared_bytes},
        build_signature_metadata=tuple,
        fill_tma_descriptor=lambda *fields: fields,
        fill_tma_descriptor_tiled=lambda *fields: fields,
    )
    active = SimpleNamespace(
        utils=utils,
        launcher_cls=driver.CudaLauncher,
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 77,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    driver.compile_module_from_src, driver.library_dirs = lambda **_: utils, list
    driver.PyKernelArg = dict
    triton.runtime.driver.set_active(active)
    hardware.KERNEL_DEVICES, hardware.gpu = {"cpu"}, lambda device: gpu


def as_c_reads(value):
    """C takes a tensor for its address. With no hook installed, it has no use for them or for their metadata."""
    if isinstance(value, tuple | list):
        return [as_c_reads(part) for part in value]
    if isinstance(value, triton.knobs.HookChain | triton.compiler.compiler.LazyDict):
        return None
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def compare():
    from fla.kernels.recurrence.hopper import passes as hopper
    from fla.kernels.recurrence.portable import passes as portable

    hooked = []
    install(lambda *arguments: received.append(arguments))

    def thrice(kernel, programs, *arguments, **constants):
        received.clear()
        kernel[(programs,)](*arguments, **constants, enable_fp_fusion=True)
        for _ in range(2):
            launch.launch(kernel, programs, *arguments, **constants)
        assert not any(isinstance(value, torch.Tensor) for value in received[2])
        assert as_c_reads(received[0]) == as_c_reads(received[1]) == as_c_reads(received[2]), kernel.__name__
        triton.knobs.runtime.launch_exit_hook.add(hooked.append)
        launch.launch(kernel, programs, *arguments, **constants)
        triton.knobs.runtime.launch_exit_hook.remove(hooked.append)
        assert any(value is triton.knobs.runtime.launch_exit_hook for value in received[3])
        if kernel.__name__ == "fused_forward":
            wanted = as_c_reads(received[0])
            for name in LAUNCHER_NAMES:
                received.clear()
                with hidden(name):
                    for _ in range(2):
                        launch.launch(kernel, programs, *arguments, **constants)
                assert [as_c_reads(call) for call in received] == [wanted] * 2, name
        print(kernel.__name__)

    portable.launch = hopper.launch = thrice
    inputs = [torch.zeros(8, 70, 16, *shape, dtype=torch.bfloat16) for shape in [[128]] * 3 + [[]] * 2]
    o, _ = chunk_gated_delta_rule(*(t.requires_grad_() for t in inputs))
    o.backward(o)


def compare_replay():
    """With other tensors of the same shapes, a replay differs from the recorded call only in addresses."""
    from fla.kernels.recurrence.hopper import passes as hopper
    from fla.kernels.recurrence.portable import passes as portable

    def call():
        received.clear()
        inputs = [torch.zeros(8, 70, 16, *shape, dtype=torch.bfloat16) for shape in [[128]] * 3 + [[]] * 2]
        o, _ = chunk_gated_delta_rule(*(t.requires_grad_() for t in inputs))
        known = [*inputs, o, *o.grad_fn.saved_tensors[:2]]
        known += torch.autograd.grad(o, inputs, o)
        return renamed(as_c_reads(received), {x.data_ptr(): f"tensor {n}" for n, x in enumerate(known)})

    def renamed(value, names):
        if isinstance(value, list):
            return [renamed(part, names) for part in value]
        is_address = type(value) is int and value > 2**40
        return names.setdefault(value, f"temporary {len(names)}") if is_address else value

    portable.launch = hopper.launch = launch.launch
    calls = [call() for _ in range(replay.CALLS_BEFORE_RECORDING + 1)]
    portable.launch = hopper.launch = None  # a replay does not get this far
    assert call() == calls[-2]
    print("replayed")


if __name__ == "__main__":
    compare()
    compare_replay()
