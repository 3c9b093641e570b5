"""Expert parallelism: each rank has some of the experts, and tokens travel to them."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh

from fla.distributed.local import check_divides, seen_as, shard
from fla.modules.moe import Experts, MoE, sort_by_expert
from fla.ops.cp.comm import exchange


def check(model: nn.Module, ranks: int) -> None:
    mixtures = [module for module in model.modules() if isinstance(module, MoE)]
    if not mixtures:
        raise ValueError(f"`ep` needs a mixture of experts, and this {type(model).__name__} has none")
    for mixture in mixtures:
        check_divides(ranks, "ep", mixture, num_experts=mixture.num_experts)


def split(experts: Any, mesh: DeviceMesh) -> None:
    for name, _ in list(experts.named_parameters()):
        shard(experts, name, mesh, 0)
    experts.forward = partial(_visit, experts, mesh.get_group())


def _visit(experts: Experts, group: Any, tokens: Tensor, ends: Tensor) -> Tensor:
    ranks = group.size()

    def own(_: str, parameter: Any) -> Tensor:
        weight = parameter.to_local()
        if weight.requires_grad:  # its gradient is a sum over these ranks' tokens, where all others are a mean
            weight.register_hook(lambda gradient: gradient / ranks)
        return weight

    leaving = F.pad(ends, (1, 0)).diff().view(ranks, -1)
    arriving = exchange(leaving, [1] * ranks, [1] * ranks, group)
    sent, received = torch.stack([leaving, arriving]).sum(2).tolist()  # the one wait for the device
    numbers = torch.arange(arriving.shape[1], device=ends.device).repeat(ranks)
    wanted = numbers.repeat_interleave(arriving.flatten(), output_size=sum(received))
    places, own_ends = sort_by_expert(wanted, arriving.shape[1])
    with seen_as(experts, own):
        results = Experts.forward(experts, exchange(tokens, sent, received, group)[places.argsort()], own_ends)
    return exchange(results[places], received, sent, group)
