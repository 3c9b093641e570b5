"""Residual connections as modules, one for each sublayer, so that a block need not know which kind it has.

A model calls `initialize` once. For each sublayer, `pre` gives its normalised input and `post` takes its output.
Calling one more module gives the normalised result of the whole stack.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla.modules import init
from fla.modules.norm import RMSNorm
from fla.ops.attnres import fused_attnres
from fla.utils.checks import check_counts, check_tensor
from fla.utils.modules import is_plain
from fla.utils.precision import widen

__all__ = ["AttentionResidual", "BaseResidual", "StandardResidual"]


class BaseResidual(nn.Module, ABC):
    """The base of the residual modules. States are never modified.

    Args:
        hidden_size: Channels of the hidden states [..., hidden_size].
        norm_eps: Epsilon of the RMS norms.
        fuse_norm: Whether the norms are this library's, and not torch's.
    """

    def __init__(self, hidden_size: int, norm_eps: float = 1e-6, fuse_norm: bool = True) -> None:
        super().__init__()
        check_counts(hidden_size=hidden_size)
        self.hidden_size, self.fuse_norm = hidden_size, fuse_norm
        self.norm = (RMSNorm if fuse_norm else nn.RMSNorm)(hidden_size, eps=norm_eps)

    @abstractmethod
    def initialize(self, x: Tensor) -> Any:
        """Returns the state that the embeddings `x` start."""

    @abstractmethod
    def pre(self, state: Any) -> tuple[Tensor, Any]:
        """Returns a sublayer's normalised input, and the context for `post`."""

    @abstractmethod
    def post(self, branch_output: Tensor, context: Any) -> Any:
        """Returns the state after that sublayer."""

    @abstractmethod
    def readout(self, state: Any) -> Tensor:
        """Returns the hidden states that `state` stands for, before the norm."""

    def forward(self, state: Any) -> Tensor:
        """Returns the stack's normalised result [B, T, D], from the `state` after its last sublayer."""
        return self.norm(self.readout(state))


class StandardResidualState(NamedTuple):
    residual: Tensor
    branch_output: Tensor | None = None  # not yet added


class StandardResidual(BaseResidual):
    """The sum of all earlier outputs. `BaseResidual` describes the shared arguments.

    Args:
        fuse_residual: Leaves each sum to the next module's `pre`, whose norm then adds in the same kernel.
    """

    def __init__(
        self, hidden_size: int, norm_eps: float = 1e-6, fuse_norm: bool = True, fuse_residual: bool = False
    ) -> None:
        super().__init__(hidden_size, norm_eps, fuse_norm)
        self.fuse_residual = fuse_residual

    def initialize(self, x: Tensor) -> StandardResidualState:
        return StandardResidualState(x)

    def pre(self, state: StandardResidualState) -> tuple[Tensor, Tensor]:
        if state.branch_output is not None and self.fuse_norm:
            return self.norm(state.branch_output, state.residual, True)
        x = self.readout(state)
        return self.norm(x), x

    def post(self, branch_output: Tensor, context: Tensor) -> StandardResidualState:
        check_tensor("branch_output", branch_output, context.shape, context.device)
        if self.fuse_residual:
            return StandardResidualState(context, branch_output)
        return StandardResidualState(context + branch_output)

    def readout(self, state: StandardResidualState) -> Tensor:
        return state.residual if state.branch_output is None else state.residual + state.branch_output


class AttentionResidualState(NamedTuple):
    blocks: list[Tensor]  # the embeddings, then the sum of each block of sublayers
    num_branches: int = 0


class AttentionResidual(BaseResidual):
    """Attention over the earlier outputs, as in `fla.ops.attnres`. `BaseResidual` describes the shared arguments.

    Args:
        block_size: This many consecutive outputs are summed, and attended to as one.
    """

    def __init__(self, hidden_size: int, block_size: int = 1, norm_eps: float = 1e-6, fuse_norm: bool = True) -> None:
        super().__init__(hidden_size, norm_eps, fuse_norm)
        check_counts(block_size=block_size)
        self.block_size = block_size
        self.query, self.attnres_norm = depth_scorer(hidden_size, norm_eps)

    def initialize(self, x: Tensor) -> AttentionResidualState:
        return AttentionResidualState([x])

    def pre(self, state: AttentionResidualState) -> tuple[Tensor, AttentionResidualState]:
        return self.norm(self.readout(state)), state

    def post(self, branch_output: Tensor, context: AttentionResidualState) -> AttentionResidualState:
        blocks, count = context
        check_tensor("branch_output", branch_output, blocks[0].shape, blocks[0].device)
        return AttentionResidualState(with_output(blocks, branch_output, count % self.block_size == 0), count + 1)

    def readout(self, state: AttentionResidualState) -> Tensor:
        return mix_depths(state.blocks, self.query, self.attnres_norm)


def with_output(sources: list[Tensor], y: Tensor, opens_group: bool) -> list[Tensor]:
    return [*sources, y] if opens_group else [*sources[:-1], sources[-1] + y]


def depth_scorer(hidden_size: int, eps: float) -> tuple[nn.Linear, RMSNorm]:
    """Builds the projection and norm with which attention residuals weigh their sources. They start as a mean."""
    return init.starts_as(nn.Linear(hidden_size, 1, bias=False), weight=Tensor.zero_), RMSNorm(hidden_size, eps=eps)


def mix_depths(sources: Sequence[Tensor], projection: Any, norm: Any) -> Tensor:
    """Returns a softmax-weighted sum of the sources, per token and in float32."""
    if is_plain(projection, nn.Linear) and is_plain(norm, RMSNorm):  # calling them would round to 16 bits
        return fused_attnres(projection.weight, sources, norm.weight, rms_eps=norm.eps)
    stacked = torch.stack(list(sources))
    return (widen(projection(norm(stacked))).softmax(0) * stacked).sum(0).to(stacked.dtype)
