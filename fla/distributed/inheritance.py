"""Whether a mixer's declared parallelism still describes what its class computes."""

import inspect

from torch import nn

from fla._compat.signatures import original
from fla.layers.base.mixer import Mixer

_COMPUTE_NOTHING = ("reset_parameters", "tp_plan")


def check_inherited(axis: str, layer: Mixer, declaration: str) -> None:
    """Refuses a subclass that changes the computation but inherits `declaration`, which may no longer be true."""
    kind = type(layer)
    declarer = next(base for base in kind.__mro__ if declaration in vars(base))
    for name, method in inspect.getmembers(declarer, inspect.isfunction):
        computes = name == "forward" or not (name.startswith("_") or name in _COMPUTE_NOTHING or name in dir(nn.Module))
        if computes and original(getattr(kind, name)) is not original(method):
            raise ValueError(
                f"`{axis}` cannot split {kind.__name__}: it overrides `{name}`, so it must declare `{declaration}` "
                f"itself. If that of {declarer.__name__} still holds, write "
                f"`{declaration} = {declarer.__name__}.{declaration}` in the class"
            )
