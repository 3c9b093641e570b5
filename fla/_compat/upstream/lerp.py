"""RWKV-6's projections of a mixture of each token and the one before, as layers that shift by themselves."""

from torch import Tensor, nn

from fla.layers.base.rwkv import LoRA
from fla.layers.rwkv6 import Lerp
from fla.modules.token_shift import token_shift


def _projection(input_dim: int, output_dim: int, low_rank_dim: int | None) -> nn.Module:
    if low_rank_dim is None:
        return nn.Linear(input_dim, output_dim, bias=False)
    return LoRA(input_dim, output_dim, low_rank_dim)


class LerpLinear(Lerp):
    """linear(x + delta * mu), for x [B, T, D] and a learned mu [D]. `delta` defaults to the `token_shift` of x.

    With `low_rank_dim`, `linear` is a `LoRA`.
    """

    def __init__(self, input_dim: int, output_dim: int, low_rank_dim: int | None = None) -> None:
        super().__init__(_projection(input_dim, output_dim, low_rank_dim), input_dim)
        self.input_dim, self.output_dim, self.low_rank_dim = input_dim, output_dim, low_rank_dim

    def forward(self, x: Tensor, delta: Tensor | None = None, cu_seqlens: Tensor | None = None) -> Tensor:
        return super().forward(x, token_shift(x, cu_seqlens) if delta is None else delta)


class DDLerpLinear(Lerp):
    """`LerpLinear` whose mu, [B, T, D] or [D], comes with the call."""

    def __init__(self, input_dim: int, output_dim: int, low_rank_dim: int | None = None) -> None:
        super().__init__(_projection(input_dim, output_dim, low_rank_dim))
        self.input_dim, self.output_dim, self.low_rank_dim = input_dim, output_dim, low_rank_dim

    def forward(  # type: ignore[override]
        self, x: Tensor, mu: Tensor, delta: Tensor | None = None, cu_seqlens: Tensor | None = None
    ) -> Tensor:
        return super().forward(x, token_shift(x, cu_seqlens) if delta is None else delta, mu)
