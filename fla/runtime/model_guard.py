"""Everything about a model that a captured step has frozen."""

from typing import Any

import torch
from torch import Tensor, nn

from fla._compat.torch_internals import own_buffers, own_children, own_parameters
from fla.layers.base.mixer import Mixer
from fla.models.base.block import Block
from fla.models.base.pretrained import Pretrained
from fla.utils.modules import is_unmodified

# Modules from elsewhere may do work in Python that a replay would skip.
_KNOWN_PACKAGES = ("fla.", "torch.nn.", "peft.tuners.", "peft.utils.")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_PLAIN = (bool, int, float, str, type(None), torch.dtype)


def fingerprint(model: Pretrained, device: torch.device) -> list[Any] | None:
    """Equal results mean that a step captured then computes the right thing now. None means: do not capture.

    A graph reads weights at their addresses, so it follows updates in place. Replaced tensors and modules, and
    settings such as the active adapter and its scale, all show here.
    """
    matmul = torch.backends.cuda.matmul
    facts: list[Any] = [
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        _summary(vars(model.config)),
        getattr(matmul, "fp32_precision", None) or matmul.allow_tf32,
    ]
    pending: list[Any] = [model]
    while pending:
        module = pending.pop()
        if module is None:
            continue
        attributes = vars(module)
        if not _can_replay(module):
            return None
        facts += [type(module), *own_children(module)]
        pending += own_children(module).values()
        for x in (*own_parameters(module).values(), *own_buffers(module).values()):
            if x is not None and (type(x) not in (nn.Parameter, Tensor) or x.device != device):
                return None
            facts.append(_summary(x))
        if not isinstance(module, Pretrained):  # whose attributes are transformers' bookkeeping
            facts.append({name: _summary(attributes[name]) for name in attributes.keys() - _MODULE_INTERNALS})
    return facts


def _can_replay(module: nn.Module) -> bool:
    if module.training or not getattr(module, "replayable", True):
        return False
    if not is_unmodified(module):
        return False
    return type(module).__module__.startswith(_KNOWN_PACKAGES) or isinstance(module, Mixer | Block | Pretrained)


def _summary(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    if isinstance(value, dict):
        return {key: _summary(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_summary(item) for item in value]
    return id(value)
