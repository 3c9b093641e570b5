"""Spreads a model over a mesh, from outside."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from fla._compat.torch_internals import convert_own_tensors
from fla.distributed import context, experts, patched, pipeline, tensor
from fla.distributed.local import total
from fla.distributed.training import Parallel
from fla.layers.base.mixer import Mixer
from fla.models.base.block import Block
from fla.models.base.causal_lm import CausalLM
from fla.models.base.decoder import Decoder
from fla.modules.moe import Experts

AXES = ("pp", "dp_replicate", "dp", "cp", "ep", "tp")


def parallelize(model: Any, mesh: DeviceMesh, *, param_dtype: torch.dtype | None = None) -> Parallel:
    """Shards `model` in place, or raises a `ValueError` and leaves it unchanged.

    Args:
        model: A causal LM of this library. On the meta device it is initialised one block at a time. Otherwise all
            ranks take rank 0's weights. A model that `fla.patch` has changed takes "dp_replicate", "dp" and "cp".
        mesh: Holds all ranks, and names some of "pp", "dp_replicate", "dp", "cp", "ep" and "tp", in that order.
        param_dtype: The dtype to compute in. Gradients are then summed in float32.

    Returns:
        The object that runs training steps and saves checkpoints.
    """
    sizes = _check(model, mesh)
    stages, replicas, ep, tp = sizes["pp"], sizes["dp_replicate"], sizes["ep"], sizes["tp"]
    kind, decoder = mesh.device_type, model.get_decoder()
    device = torch.device(kind) if kind == "cpu" else torch.device(kind, torch.get_device_module(kind).current_device())
    groups = {axis: mesh.get_group(axis) for axis in AXES if sizes[axis] > 1}
    dtype, is_ours = param_dtype or model.dtype, isinstance(model, CausalLM)
    tied = is_ours and model.lm_head.weight is decoder.embeddings.weight
    _unify_dtypes(model, _blocks(model) if is_ours else patched.blocks(model))
    fill = _Filler(model, device)
    if stages > 1:
        pipeline.keep_stage(model, groups["pp"].rank(), stages)

    # FSDP shards over all ranks that have different tokens, but an expert only over those that hold it.
    shards = mesh.size() // (stages * replicas * tp)
    dense = sparse = _mesh(kind, pp=stages, copies=replicas, shards=shards, tp=tp)
    if ep > 1:
        sparse = _mesh(kind, pp=stages, copies=replicas, shards=shards // ep, ep=ep, tp=tp)
    over = ("copies", "shards") if replicas > 1 else ("shards",)
    policy = MixedPrecisionPolicy(param_dtype, param_dtype and torch.float32, cast_forward_inputs=False)
    for block in _blocks(model) if is_ours else patched.blocks(model):
        fill(block)
        if tp > 1:
            tensor.split_block(block, dense["tp"])
        if "cp" in groups and is_ours:  # a patched decoder reads `cp_context` itself
            context.split_block(block)
        for module in block.modules() if ep > 1 else ():
            if isinstance(module, Experts):
                experts.split(module, sparse["ep"])
                fully_shard(module, mesh=sparse[over], mp_policy=policy)
        fully_shard(block, mesh=dense[over], mp_policy=policy)
    fill(model)
    if tp > 1 and decoder.embeddings is not None:
        tensor.split_embeddings(decoder.embeddings, dense["tp"])
    if tp > 1 and isinstance(model.lm_head, nn.Linear):
        tensor.split_head(model, dense["tp"])
    if tied:
        model.lm_head.weight = decoder.embeddings.weight
    fully_shard(model, mesh=dense[over], mp_policy=policy)
    for module in model.modules():
        if isinstance(module, Mixer):
            module.mark_undecayed()  # the shards are new objects

    data_rank, data_axes = 0, [groups[axis] for axis in ("dp_replicate", "dp", "ep") if axis in groups]
    for group in data_axes:
        data_rank = data_rank * group.size() + group.rank()
    parallel = Parallel(model, data_rank, math.prod(group.size() for group in data_axes), device, dtype, groups)
    if is_ours:
        decoder.sum_over_ranks = partial(total, parallel.token_groups)
    return parallel


def _mesh(device_type: str, **sizes: int) -> DeviceMesh:
    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _blocks(model: nn.Module) -> list[Block]:
    return [module for module in model.modules() if isinstance(module, Block)]


def _unify_dtypes(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """FSDP needs one dtype in what it trains together, but checkpoints keep decays and norms in float32."""
    units = [list(block.parameters()) for block in blocks]
    in_blocks = {id(parameter) for unit in units for parameter in unit}
    for unit in (*units, [parameter for parameter in model.parameters() if id(parameter) not in in_blocks]):
        trained = [parameter for parameter in unit if parameter.requires_grad]
        if len({parameter.dtype for parameter in trained}) > 1:
            dtype = max(trained, key=torch.numel).dtype
            warnings.warn(
                f"FSDP needs one dtype, so all trained weights become {dtype}. To round none, pass a float32 model "
                "and `param_dtype`",
                stacklevel=3,
            )
            for parameter in trained:
                parameter.data = parameter.data.to(dtype)


def _check(model: Any, mesh: DeviceMesh) -> dict[str, int]:
    """Refuses what cannot be split, before anything is changed, and returns the size of each axis."""
    if not (isinstance(model, CausalLM) or patched.is_patched(model)):
        raise TypeError(f"`model` must be a causal LM of fla, or one with the loss of `fla.patch`, got {type(model)}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"`mesh` must be a DeviceMesh, got {type(mesh)}")
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise ValueError("`model` is sharded already")
    if len({parameter.is_meta for parameter in model.parameters()}) > 1:
        raise ValueError("`model` must be on the meta device wholly or not at all")
    names = list(mesh.mesh_dim_names or ())
    if not names or names != [axis for axis in AXES if axis in names]:
        raise ValueError(f"`mesh` must name its axes from {AXES}, in that order, got {mesh.mesh_dim_names}")
    if mesh.mesh.flatten().tolist() != list(range(dist.get_world_size())):
        raise ValueError("`mesh` must hold all ranks in order, as one from `init_device_mesh` does")
    sizes = dict.fromkeys(AXES, 1) | dict(zip(names, mesh.shape, strict=True))
    if patched.is_patched(model):
        patched.check(model, sizes)
        return sizes
    for axis in ("pp", "cp", "tp"):
        if sizes[axis] > 1 and type(model.get_decoder()).embed is not Decoder.embed:
            raise ValueError(f"`{axis}` cannot split {type(model).__name__}: it is no plain stack of blocks")
    if sizes["tp"] > 1:
        tensor.check(model, _blocks(model), sizes["tp"])
    if sizes["cp"] > 1:
        context.check(model)
    if sizes["ep"] > 1:
        experts.check(model, sizes["ep"])
    if sizes["pp"] > 1:
        pipeline.check(model, sizes["pp"])
    return sizes


class _Filler:
    """Puts the same values on every rank's device. Each module has a seed of its own, so the mesh does not matter."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.device, self.initialise = device, model._init_weights if model.device.type == "meta" else None
        seed = torch.randint(2**62, (), device="cpu")
        for x in [seed] if self.initialise else [seed, *model.parameters(), *model.buffers()]:
            shared = x.detach().to(device).contiguous()
            dist.broadcast(shared, 0)
            x.detach().copy_(shared)
        self.seeds = {name: int(seed) + number for number, (name, _) in enumerate(model.named_modules())}
        self.model = model

    def __call__(self, unit: nn.Module) -> None:
        """Fills all of `unit` that is not sharded yet."""
        names, device = {module: name for name, module in self.model.named_modules()}, self.device

        def visit(module: nn.Module) -> None:
            for child in module.children():
                if not isinstance(child, FSDPModule):
                    visit(child)
            convert_own_tensors(module, lambda x: torch.empty_like(x, device=device) if x.is_meta else x.to(device))
            if self.initialise is not None:
                torch.manual_seed(self.seeds[names[module]])
                self.initialise(module)

        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            visit(unit)
