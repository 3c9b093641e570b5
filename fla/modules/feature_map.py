"""Feature maps of linear attention. Each acts on the last axis, one head's channels, and all heads share it."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fla.modules.activations import elu_p1
from fla.utils.precision import widen

if TYPE_CHECKING:  # added at run time by `fla._compat.upstream_names`
    from fla._compat.upstream.feature_maps import *  # noqa: F403

__all__ = [
    "DPFPFeatureMap",
    "ELUFeatureMap",
    "HadamardFeatureMap",
    "HedgehogFeatureMap",
    "ReLUFeatureMap",
    "RebasedFeatureMap",
    "SwishFeatureMap",
    "T2RFeatureMap",
    "TaylorFeatureMap",
]


class ReLUFeatureMap(nn.ReLU):
    """max(x, 0), which overwrites x if `inplace`."""


class SwishFeatureMap(nn.SiLU):
    """x sigmoid(x), which overwrites x if `inplace`."""


class ELUFeatureMap(nn.Module):
    """elu(x) + 1."""

    def forward(self, x: Tensor) -> Tensor:
        """Returns [..., K] for `x` [..., K]."""
        return elu_p1(x)


class HadamardFeatureMap(nn.Module):
    """The elementwise product of two learned maps of `head_dim` channels."""

    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.layer1, self.layer2 = nn.Linear(head_dim, head_dim), nn.Linear(head_dim, head_dim)

    def forward(self, x: Tensor) -> Tensor:
        """Returns [..., K] for `x` [..., K]."""
        return self.layer1(x) * self.layer2(x)


class HedgehogFeatureMap(nn.Module):
    """The softmax of [2u, -2u], for a learned map u of `head_dim` channels (Zhang et al., 2024).

    The map starts as the identity.
    """

    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.layer = nn.Linear(head_dim, head_dim)
        nn.init.eye_(self.layer.weight)
        nn.init.zeros_(self.layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Returns [..., 2 K] for `x` [..., K]."""
        u = 2 * self.layer(x)
        return torch.cat([u, -u], -1).softmax(-1)


class T2RFeatureMap(nn.Module):
    """A linear map from `head_dim` to `dot_dim` channels, with an optional `bias`, and a ReLU (Kasai et al., 2021)."""

    def __init__(self, head_dim: int, dot_dim: int | None = None, bias: bool = False) -> None:
        super().__init__()
        self.layer = nn.Linear(head_dim, head_dim if dot_dim is None else dot_dim, bias)

    def forward(self, x: Tensor) -> Tensor:
        """Returns [..., dot_dim] for `x` [..., K]."""
        return self.layer(x).relu()


class DPFPFeatureMap(nn.Module):
    """relu([x, -x]) times its rotations by 1 to `nu` places, for heads of `head_dim` (Schlag et al., 2021)."""

    def __init__(self, head_dim: int, nu: int = 4) -> None:
        super().__init__()
        self.nu = nu

    def forward(self, x: Tensor) -> Tensor:
        """Returns [..., 2 nu K] for `x` [..., K]."""
        u = torch.cat([x, -x], -1).relu()
        return torch.cat([u * u.roll(shift, -1) for shift in range(1, self.nu + 1)], -1)


class TaylorFeatureMap(nn.Module):
    """Features whose inner product is 1 + c + c^2 / 2, with c = q^T k / sqrt(K) and K = `head_dim`."""

    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim

    def forward(self, x: Tensor) -> Tensor:
        """Returns [..., 1 + K + K (K + 1) / 2] for `x` [..., K]."""
        return torch.cat([torch.ones_like(x[..., :1]), x * self.head_dim**-0.25, _squares(x) * 0.5**0.5], -1)


class RebasedFeatureMap(nn.Module):
    """A layer norm, and then features whose inner product is (q^T k)^2 / K.

    Args:
        head_dim: K.
        use_gamma, use_beta: Whether the norm has a weight, and a bias.
        normalize: Whether it normalises at all.
    """

    def __init__(self, head_dim: int, use_gamma: bool = True, use_beta: bool = True, normalize: bool = True) -> None:
        super().__init__()
        self.normalize = normalize
        self.gamma = nn.Parameter(torch.empty(head_dim)) if use_gamma else None
        self.beta = nn.Parameter(torch.empty(head_dim)) if use_beta else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter, value in ((self.gamma, 1), (self.beta, 0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def forward(self, x: Tensor, flatten: bool = True) -> Tensor:
        """Returns [..., K (K + 1) / 2] for `x` [..., K], or without `flatten` only the norm of x."""
        y = F.layer_norm(widen(x), x.shape[-1:]) if self.normalize else widen(x)
        y = y if self.gamma is None else y * self.gamma
        y = y if self.beta is None else y + self.beta
        return (_squares(y) if flatten else y).to(x.dtype)


def _squares(x: Tensor) -> Tensor:
    """Each channel squared, then the pairs i < j in row-major order."""
    size = x.shape[-1]
    i, j = torch.triu_indices(size, size, 1, device=x.device)
    return torch.cat([x.square(), x[..., i] * x[..., j] * 2**0.5], -1) * size**-0.5


def named_feature_map(name: str, head_dim: int) -> nn.Module:
    sized = {
        "elementwise_product": HadamardFeatureMap,
        "hedgehog": HedgehogFeatureMap,
        "t2r": T2RFeatureMap,
        "dpfp": DPFPFeatureMap,
    }
    plain = {"elu": ELUFeatureMap, "relu": ReLUFeatureMap, "swish": SwishFeatureMap, "identity": nn.Identity}
    return sized[name](head_dim) if name in sized else plain[name]()
