"""Results that a caller wants in tensors of its own."""

from torch import Tensor

from fla.ops.core.custom_op import needs_gradient
from fla.utils.checks import check_tensor


def check_buffer(name: str, buffer: Tensor, result: Tensor) -> None:
    """Raises unless `buffer` can receive `result`."""
    check_tensor(name, buffer, result.shape, result.device, (result.dtype,))
    if not buffer.is_contiguous():
        raise ValueError(f"`{name}` must be contiguous")
    if needs_gradient(buffer, result):
        raise ValueError(f"writing to `{name}` has no gradient: call under torch.no_grad() or torch.inference_mode()")


def into_out(out: Tensor | None, results: tuple) -> tuple:
    """An op's `results`, with the first of them moved into `out` if that is given."""
    if out is None:
        return results
    o, *others = results
    check_buffer("out", out, o)
    return out.copy_(o), *others
