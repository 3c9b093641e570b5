"""Styles for `torch.distributed.tensor.parallel.parallelize_module`, for trainers that bring their own plan."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

__all__ = ["LinearLossParallel", "PrepareModuleWeight", "SwiGLULinearParallel"]


def _own(x: Any, mesh: DeviceMesh, given: Placement, wanted: Placement) -> Any:
    """This rank's part in the layout `wanted`. A plain tensor is taken to be in the layout `given`."""
    if x is None:
        return None
    x = x if isinstance(x, DTensor) else DTensor.from_local(x, mesh, [given])
    # What is whole on every rank meets other data on each, so each has only a part of its gradient.
    return x.redistribute(mesh, [wanted]).to_local(grad_placements=[Partial() if wanted.is_replicate() else wanted])


@dataclass(kw_only=True)
class PrepareModuleWeight(ParallelStyle):
    """Makes a module's parameters DTensors of `layouts`, and leaves its inputs and outputs alone."""

    layouts: Placement | None = None

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for owner in module.modules():
            for name, whole in list(owner.named_parameters(recurse=False)):
                part = distribute_tensor(whole.detach(), device_mesh, [self.layouts or Replicate()])
                owner.register_parameter(name, nn.Parameter(part, whole.requires_grad))
        return module


@dataclass(kw_only=True)
class SwiGLULinearParallel(ParallelStyle):
    """For `mlp.swiglu_linear`: each rank has some of the channels, and the partial matmuls are summed.

    Args:
        input_layouts: Of plain inputs. By default their channels are split.
        output_layouts: Of the result. By default it is replicated.
        use_local_output: Whether the result is a plain tensor.
    """

    input_layouts: Placement | None = None
    output_layouts: Placement | None = None
    use_local_output: bool = True

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        run, mesh, given = module.forward, device_mesh, self.input_layouts or Shard(-1)

        def forward(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            x, y = (_own(t, mesh, given, Shard(t.ndim - 1)) for t in (x, y))
            share = None if bias is None else _own(bias, mesh, Replicate(), Replicate()) / mesh.size()
            part = run(x, y, _own(weight, mesh, Replicate(), Shard(1)), share)
            result = DTensor.from_local(part, mesh, [Partial()]).redistribute(
                mesh, [self.output_layouts or Replicate()]
            )
            return result.to_local() if self.use_local_output else result

        module.forward, module.is_split = forward, True
        return module


@dataclass(kw_only=True)
class LinearLossParallel(ParallelStyle):
    """For a `FusedLinearCrossEntropyLoss`: each rank has some of the positions, and gets the loss of all of them.

    Plain hidden states are this rank's part of `sequence_dim`. Plain targets and weights are whole.
    The loss is a DTensor, unless `use_local_output`.
    """

    sequence_dim: int = 1
    use_local_output: bool = False

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> nn.Module:
        run, mesh, positions = module.forward, device_mesh, Shard(self.sequence_dim)
        extras = module.use_l2warp or module.return_z_loss or module.return_token_accuracy
        if extras or module.class_weight is not None or module.process_group is not None or module.reduction == "none":
            raise ValueError("LinearLossParallel needs a plain mean or sum: no other `reduction`, weights or results")

        def forward(x: Tensor, target: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            target = target.full_tensor() if isinstance(target, DTensor) else target
            own = _own(target, mesh, Replicate(), positions)
            head = (_own(t, mesh, Replicate(), Replicate()) for t in (weight, bias))
            part = run(_own(x, mesh, positions, positions), own, *head)
            if module.reduction == "mean":
                part = part * (own != module.ignore_index).sum() / (target != module.ignore_index).sum().clamp_min(1)
            loss = DTensor.from_local(part, mesh, [Partial()]).redistribute(mesh, [Replicate()])
            return loss.to_local() if self.use_local_output else loss

        module.forward = forward
        return module
