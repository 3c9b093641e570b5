"""Parameter groups for AdamW and Muon, and an optimiser that runs both."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fla.modules.moe import Experts, Router

__all__ = ["MuonWithAdamW", "parameter_groups"]


def parameter_groups(model: nn.Module, weight_decay: float = 0.1, muon: bool = False) -> list[dict[str, Any]]:
    """Groups the trainable parameters, so that only projections, embeddings, routers and experts are decayed.

    Decay rates, norms, convolutions, biases and the other small parameters of a mixer are spared.

    Args:
        model: Any model, with adapters or without.
        weight_decay: That of the decayed parameters.
        muon: Whether the hidden projections get a group of their own. Each group then has the key `use_muon`.

    Returns:
        The groups that are not empty, for the constructor of an optimiser.
    """
    if not weight_decay >= 0:
        raise ValueError(f"`weight_decay` must not be negative, got {weight_decay}")
    outer = {id(parameter) for module in _embeddings_and_heads(model) for parameter in module.parameters()}
    hidden: list[nn.Parameter] = []
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for path, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        owner_path, _, name = path.rpartition(".")
        owner = model.get_submodule(owner_path)
        if not _is_matrix(owner, name, parameter) or getattr(parameter, "_no_weight_decay", False):
            spared.append(parameter)
        elif muon and isinstance(owner, nn.Linear) and min(parameter.shape) > 1 and id(parameter) not in outer:
            hidden.append(parameter)
        else:
            decayed.append(parameter)
    return [
        {"params": parameters, "weight_decay": decay} | ({"use_muon": parameters is hidden} if muon else {})
        for parameters, decay in ((hidden, weight_decay), (decayed, weight_decay), (spared, 0.0))
        if parameters
    ]


def _is_matrix(owner: nn.Module, name: str, parameter: nn.Parameter) -> bool:
    """Whether it is a projection, an embedding, a router or a stack of experts, in our models or transformers'."""
    kind = type(owner).__name__
    if isinstance(owner, Experts) or kind.endswith("Experts"):
        return parameter.ndim == 3
    return name == "weight" and (isinstance(owner, nn.Linear | nn.Embedding | Router) or kind.endswith("Router"))


def _embeddings_and_heads(model: nn.Module) -> list[nn.Module]:
    return [
        module
        for path, module in model.named_modules()
        if isinstance(module, nn.Embedding) or path.rpartition(".")[2] in ("lm_head", "score")
    ]


class MuonWithAdamW(torch.optim.Optimizer):
    """PyTorch's Muon on the groups that have `use_muon`, and its AdamW on the others, as one optimiser.

    Muon's updates are scaled to the size of AdamW's (Liu et al., 2025), so one learning rate serves both.

    Args:
        params: The result of `parameter_groups(model, muon=True)`.
        lr: The learning rate of the groups that have none of their own.
        betas: AdamW's.
        momentum: Muon's.
    """

    def __init__(
        self,
        params: list[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        momentum: float = 0.95,
    ) -> None:
        groups = list(params)
        if not all(isinstance(group, dict) and "use_muon" in group for group in groups):
            raise ValueError("`params` must be groups with the key `use_muon`: see `parameter_groups(muon=True)`")
        for group in groups:  # the constructors check each group, and fill in its defaults
            if group["use_muon"]:
                torch.optim.Muon([group], lr, momentum=momentum, adjust_lr_fn="match_rms_adamw")
            else:
                torch.optim.AdamW([group], lr, betas)
        super().__init__(groups, {"lr": lr})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            # All that lasts is in our groups and state, where schedulers and `load_state_dict` find it.
            optimizer = (torch.optim.Muon if group["use_muon"] else torch.optim.AdamW)([dict(group)])
            optimizer.state = self.state
            optimizer.step()
        return loss
