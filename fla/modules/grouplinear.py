"""A block-diagonal projection."""

import torch
from torch import Tensor, nn

from fla.utils.checks import check_counts, check_tensor

__all__ = ["GroupLinear"]


class GroupLinear(nn.Module):
    """Projects each group of input channels to its own group of output channels.

    Args:
        in_features: Input channels, a multiple of `groups`.
        out_features: Output channels, a multiple of `groups`.
        groups: The number of blocks. The weight is [out_features, in_features / groups].
        bias: Whether there is a bias [out_features].
    """

    def __init__(self, in_features: int, out_features: int, groups: int = 1, bias: bool = True) -> None:
        super().__init__()
        check_counts(in_features=in_features, out_features=out_features, groups=groups)
        for name, features in (("in_features", in_features), ("out_features", out_features)):
            if features % groups:
                raise ValueError(f"`{name}` must be a multiple of `groups`, got {features} and {groups}")
        self.in_features, self.out_features, self.groups = in_features, out_features, groups
        self.weight = nn.Parameter(torch.empty(out_features, in_features // groups))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight, a=2)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Returns [..., out_features] for `x` [..., in_features]."""
        check_tensor("x", x)
        check_tensor("x", x, (*x.shape[:-1], self.in_features))
        groups, blocks = (
            x.unflatten(-1, (self.groups, self.weight.shape[1])),
            self.weight.unflatten(0, (self.groups, -1)),
        )
        y = torch.einsum("...gi,goi->...go", groups, blocks).flatten(-2)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, groups={self.groups}, bias={self.bias is not None}"
