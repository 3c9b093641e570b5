"""A projection that uses a part of another model's weight without a copy."""

import torch
from torch import Tensor, nn


class InterleavedLinear(nn.Module):
    """A linear layer whose outputs are some of each block of a larger weight: a view [blocks, outputs, inputs]."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(0, device="meta"))

    def forward(self, x: Tensor) -> Tensor:
        blocks, outputs, inputs = self.weight.shape
        by_block = torch.bmm(x.reshape(1, -1, inputs).expand(blocks, -1, -1), self.weight.mT)
        return by_block.transpose(0, 1).reshape(*x.shape[:-1], blocks * outputs)
