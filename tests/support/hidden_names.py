"""Hides one of Triton's private launcher names from our code, while Triton itself still has it."""

import inspect
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from unittest import mock

LAUNCHER_NAMES = """
    params is_constexpr run global_scratch_size profile_scratch_size knobs runtime driver active get_current_stream
    utils fill_tma_descriptor function launch_cooperative_grid launch_pdl packed_metadata launch src signature metadata
    tensordesc_meta launch_enter_hook launch_exit_hook TMA_DTYPE_DEVICE_TO_HOST closure
""".split()  # noqa: SIM905


def without(name, target, asked):
    """A view of `target`, and of all that it holds, in which `name` is missing. Asking for it is noted in `asked`."""
    if isinstance(target, list):
        return [without(name, x, asked) for x in target]
    if isinstance(target, int | str | dict | bytes | None) or type(target) is tuple or inspect.isroutine(target):
        return target

    def read(self, attribute):
        if attribute.removesuffix("_tiled") == name:
            asked.append(name)
            raise AttributeError(attribute)
        value = getattr(target, attribute)
        return value if attribute == "arg_annotations" else without(name, value, asked)

    kind = "module" if isinstance(target, ModuleType) else type(target).__name__
    return type(kind, (), {"__getattr__": read, "__getitem__": lambda self, grid: target[grid]})()


@contextmanager
def hidden(name):
    """Within it, no kernel has been launched before. It fails unless our code looks for `name`."""
    from fla.kernels.common import launch, triton_internals

    asked, relauncher = [], triton_internals.relauncher

    def blind(kernel, compiled, *rest):
        return relauncher(without(name, kernel, asked), without(name, compiled, asked), *rest)

    with ExitStack() as stack:
        patch = lambda *arguments: stack.enter_context(mock.patch.object(*arguments))  # noqa: E731
        patch(launch._launched, "kernels", {})
        patch(triton_internals, "relauncher", blind)
        patch(triton_internals, "triton", without(name, triton_internals.triton, asked))
        if name == "TMA_DTYPE_DEVICE_TO_HOST":
            patch(triton_internals, "probe", lambda *paths: asked.append(name))
        if name == "closure":
            patch(inspect, "getclosurevars", lambda function: asked.append(name) or SimpleNamespace(nonlocals={}))
        yield
    assert asked, f"nothing looks for {name}"
