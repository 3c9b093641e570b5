"""Makes Triton's interpreter fit for the tests."""

from functools import cache

import numpy as np
import torch


@cache
def prepare_interpreter():
    fix_bfloat16()
    fix_scalar_masks()
    spare_repeated_work()
    share_shapes()
    scan_by_slices()


def spare_repeated_work():
    from triton.runtime import interpreter

    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):  # it would search all of `tl` at each call of a device function
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    lookup, dtypes = interpreter._get_np_dtype, {}

    def numpy_dtype(kind):
        name = "pointer" if kind.scalar.is_ptr() else kind.scalar.name
        return dtypes[name] if name in dtypes else dtypes.setdefault(name, lookup(kind))

    interpreter._get_np_dtype = numpy_dtype
    # Outside debug mode it tests each integer for overflow, and then discards the answer.
    object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)


def share_shapes():
    """Half of a small operation's time goes to describing its result, which is the same for every tensor of a type."""
    from triton.language.core import block_type, tensor

    def remembering(construct, key):
        known = {}

        def init(self, first, second):
            if (name := key(first, second)) not in known:
                construct(self, first, second)
                known[name] = {field: value for field, value in vars(self).items() if field != "handle"}
            vars(self).update(known[name])

        return init

    block_type.__init__ = remembering(block_type.__init__, lambda element, shape: (element.name, *map(int, shape)))
    describe = remembering(tensor.__init__, lambda handle, kind: kind.name)

    def init(self, handle, type):
        describe(self, handle, type)
        self.handle = handle

    tensor.__init__ = init


def scan_by_slices():
    """The same steps in the same order, on all lanes at once."""
    from triton.runtime.interpreter import ScanOps

    def scan(self, inputs):
        steps = []
        for index in range(inputs[0].handle.data.shape[self.axis]):
            parts = [self.to_tensor(x.handle.data.take([index], self.axis), x.dtype) for x in inputs]
            joined = self.combine_fn.fn(*steps[-1], *parts) if steps else parts
            steps.append(joined if isinstance(joined, tuple | list) else [joined])
        results = (np.concatenate([x.handle.data for x in parts], self.axis) for parts in zip(*steps, strict=True))
        return [self.to_tensor(result, x.dtype) for result, x in zip(results, inputs, strict=True)]

    ScanOps.generic_scan = scan


def fix_scalar_masks():
    """It gives a comparison the type of its operands, so a scalar one is broadcast as integers, which 3.9 refuses."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat = InterpreterBuilder.create_splat

    def boolean_splat(self, shape, x):
        return splat(self, shape, TensorHandle(x.data, tl.int1) if x.data.dtype == np.bool_ else x)

    InterpreterBuilder.create_splat = boolean_splat


def fix_bfloat16():
    """It multiplies the raw bits, and truncates where a GPU rounds."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, interpreter_builder

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def rounding_cast(self, x, target):
        if target.scalar != tl.bfloat16:
            return cast(self, widened(x), target)
        rounded = torch.tensor(widened(x).data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    multiply = InterpreterBuilder.create_fmul

    def rounding_multiply(self, a, b):
        result = multiply(self, widened(a), widened(b))
        return rounding_cast(self, result, a.dtype) if a.dtype.scalar == tl.bfloat16 else result

    InterpreterBuilder.create_fmul = rounding_multiply
    InterpreterBuilder.get_bf16 = lambda self, value: rounding_cast(self, self.get_fp32(value), tl.bfloat16)
    # It computes every float32 product in full, whatever it is called.
    options = interpreter_builder.options
    object.__setattr__(options, "allowed_dot_input_precisions", (*options.allowed_dot_input_precisions, "bf16x3"))
    InterpreterBuilder.cast_impl = rounding_cast
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)
