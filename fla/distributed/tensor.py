"""Tensor parallelism: each rank has some of the heads, of the MLP's channels and of the vocabulary."""

import copy
import enum
from collections.abc import Callable
from functools import partial
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from fla._compat.torch_internals import assert_on_device
from fla.distributed.inheritance import check_inherited
from fla.distributed.local import check_divides, fan_in, fan_out, seen_as, shard, total
from fla.layers.base.mixer import Mixer
from fla.layers.base.plan import TensorParallelPlan
from fla.modules.convolution import ShortConvolution
from fla.modules.fused_linear_cross_entropy import FusedLinearCrossEntropyLoss
from fla.modules.layernorm_gated import RMSNormGated
from fla.modules.mlp import GatedMLP
from fla.modules.norm import RMSNorm
from fla.modules.scaled_mlp import ScaledGatedMLP
from fla.modules.ungated_mlp import UngatedMLP
from fla.utils.modules import inherits_forward
from fla.utils.precision import widen

_MLP_PLAN = TensorParallelPlan(counts=["intermediate_size"], by_head=["gate_proj", "up_proj"], output="down_proj")
_UNGATED_PLAN = TensorParallelPlan(counts=["intermediate_size"], by_head=["up_proj"], output="down_proj")


class _Role(enum.Enum):
    """The split of one parameter among the ranks."""

    BY_HEAD = enum.auto()  # sharded along axis 0
    OUTPUT_WEIGHT = enum.auto()  # sharded along axis 1
    OUTPUT_BIAS = enum.auto()  # stored whole; each rank adds its share
    REPLICATED = enum.auto()  # stored and used whole
    PACKED = enum.auto()  # stored whole; each rank uses its slices


def _plans(block: nn.Module) -> list[tuple[nn.Module, TensorParallelPlan]]:
    """The block's mixers and plain MLP. Every rank computes its other modules whole."""
    plans: list[tuple[nn.Module, TensorParallelPlan]] = []
    for layer in block.children():
        if isinstance(layer, Mixer):
            plans += _mixer_plans(layer)
        elif type(layer) in (GatedMLP, ScaledGatedMLP):
            plans.append((layer, _MLP_PLAN))
        elif type(layer) is UngatedMLP:
            plans.append((layer, _UNGATED_PLAN))
    return plans


def _mixer_plans(layer: Any) -> list[tuple[nn.Module, TensorParallelPlan]]:
    """The plan of `layer`, or those of the mixers that it combines. Every rank then computes the rest of it whole."""
    plan = layer.tp_plan()
    if plan is None:
        raise ValueError(f"`tp` cannot split {type(layer).__name__}: it has no `tp_plan`")
    check_inherited("tp", layer, "tp_plan")
    if layer.extra_outputs:
        raise ValueError(f"`tp` cannot split {type(layer).__name__}: it has `extra_outputs`")
    return [inner for name in plan.mixers for inner in _mixer_plans(layer.get_submodule(name))] or [(layer, plan)]


def _part_name(plan: TensorParallelPlan, path: str) -> str:
    """The name under which `plan` would list a parameter: its own path, or else its module's."""
    return path if path in (*plan.by_head, *plan.replicated, *plan.packed) else path.rpartition(".")[0]


def _role(layer: nn.Module, plan: TensorParallelPlan, path: str) -> _Role:
    part = _part_name(plan, path)
    if part == plan.output or part in plan.summed:
        return _Role.OUTPUT_WEIGHT if path == f"{part}.weight" else _Role.OUTPUT_BIAS
    if part in plan.by_head or part in plan.norms_over_heads:
        return _Role.BY_HEAD
    if part in plan.replicated:
        return _Role.REPLICATED
    if part in plan.packed:
        return _Role.PACKED
    raise ValueError(
        f"`tp` cannot split {type(layer).__name__}: its `tp_plan` does not cover the parameter `{path}`. "
        "Adapters are not supported"
    )


def check(model: Any, blocks: list[Any], ranks: int) -> None:
    """Raises a `ValueError` that names the first thing that `ranks` cannot split."""
    for block in blocks:
        for layer, plan in _plans(block):
            _check_layer(layer, plan, ranks)
    _check_class(model.get_input_embeddings(), nn.Embedding)
    _check_class(model.lm_head, nn.Linear)
    check_divides(ranks, "tp", model.config, vocab_size=model.lm_head.out_features)


def _check_layer(layer: nn.Module, plan: TensorParallelPlan, ranks: int) -> None:
    check_divides(ranks, "tp", layer, **{name: attrgetter(name)(layer) for name in plan.counts})
    for path, parameter in layer.named_parameters():
        role, owner = _role(layer, plan, path), layer.get_submodule(path.rpartition(".")[0])
        if isinstance(owner, nn.Linear) or role in (_Role.OUTPUT_WEIGHT, _Role.OUTPUT_BIAS):
            _check_class(owner, nn.Linear)
        if _part_name(plan, path) in plan.norms_over_heads and not _is_whole_rms_norm(owner):
            raise ValueError(f"`tp` cannot split {type(layer).__name__}: `{path}` is not the weight of an RMS norm")
        if role is _Role.BY_HEAD:
            check_divides(ranks, "tp", layer, **{f"{path}.shape[0]": parameter.shape[0]})
        elif role is _Role.OUTPUT_WEIGHT:
            check_divides(ranks, "tp", layer, **{f"{path}.shape[1]": parameter.shape[1]})
        elif role is _Role.PACKED:
            widths, splits = zip(*_packed_tensors(plan, _part_name(plan, path)), strict=True)
            if sum(widths) != len(parameter) or any(width % ranks for width in compress(widths, splits)):
                raise ValueError(
                    f"`tp` cannot split {type(layer).__name__}: the `packed` widths {list(widths)} of `{path}` must "
                    f"add up to {len(parameter)}, and the {ranks} ranks must divide each"
                )


def _is_whole_rms_norm(norm: Any) -> bool:
    return (type(norm) is RMSNorm and norm.bias is None) or (type(norm) is RMSNormGated and norm.num_groups == 1)


def _packed_tensors(plan: TensorParallelPlan, part: str) -> list[tuple[int, bool]]:
    """The width of each tensor in a packed part, and whether the ranks split it."""
    whole = plan.whole_in_packed.get(part, ())
    return [(width, index not in whole) for index, width in enumerate(plan.packed[part])]


def _check_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Adapters and quantisers compute something else, which slices of their weights would not add up to."""
    if not inherits_forward(module, kind):
        found = type(module)
        raise ValueError(f"`tp` cannot split {found.__module__}.{found.__name__}: it is no plain nn.{kind.__name__}")


def split_block(block: nn.Module, mesh: DeviceMesh) -> None:
    """Shards the block's mixers and MLP, and makes each compute this rank's share and sum the outputs."""
    for layer, plan in _plans(block):
        roles = {path: _role(layer, plan, path) for path, _ in layer.named_parameters()}
        for path, role in roles.items():
            if role in (_Role.BY_HEAD, _Role.OUTPUT_WEIGHT):
                shard(layer, path, mesh, axis=0 if role is _Role.BY_HEAD else 1)
        _divide_counts(layer, plan, mesh.size())
        for path, part in layer.named_modules():
            if path in plan.summed:
                part.forward = partial(_sum_of_shares, part.forward, mesh.get_group())
            elif path in plan.norms_over_heads:
                part.forward = partial(_norm_over_ranks, part, mesh.get_group())
        view = partial(_own_view, plan, roles, mesh.get_group())
        method = "mix" if isinstance(layer, Mixer) else "forward"
        setattr(layer, method, partial(_run_share, layer, getattr(layer, method), view, mesh.get_group()))


def _divide_counts(layer: nn.Module, plan: TensorParallelPlan, ranks: int) -> None:
    for path in set(plan.counts):
        owner, _, name = path.rpartition(".")
        setattr(layer.get_submodule(owner), name, attrgetter(path)(layer) // ranks)
    for path, part in layer.named_modules():
        if isinstance(part, ShortConvolution) and path in plan.by_head:
            part.hidden_size //= ranks  # it checks the width of its input
        elif isinstance(part, ShortConvolution) and path in plan.packed:
            part.hidden_size = sum(width // ranks if splits else width for width, splits in _packed_tensors(plan, path))


def _sum_of_shares(linear: Callable[[Tensor], Tensor], group: Any, x: Tensor) -> Tensor:
    return total([group], linear(x))


def _norm_over_ranks(norm: Any, group: Any, x: Tensor, gate: Tensor | None = None) -> Tensor:
    """An `RMSNorm` or `RMSNormGated` of channels that are split among the ranks."""
    y = widen(x)
    if gate is not None and not norm.norm_before_gate:
        y, gate = y * F.silu(widen(gate)), None
    mean_square = total([group], y.square().mean(-1, keepdim=True)) / group.size()
    y = y * (mean_square + norm.eps).rsqrt() * (norm.gain() if isinstance(norm, RMSNorm) else norm.weight)
    return (y if gate is None else y * F.silu(widen(gate))).to(x.dtype)


def _own_view(plan: TensorParallelPlan, roles: dict[str, _Role], group: Any, path: str, parameter: Any) -> Tensor:
    """The plain tensor that this rank computes with in place of `parameter`."""
    role = roles[path]
    if role in (_Role.BY_HEAD, _Role.OUTPUT_WEIGHT):
        return parameter.to_local()
    whole = fan_out(parameter, group)
    if role is _Role.PACKED:
        widths, splits = zip(*_packed_tensors(plan, _part_name(plan, path)), strict=True)
        parts = zip(whole.split(list(widths)), splits, strict=True)
        return torch.cat([part.chunk(group.size())[group.rank()] if is_split else part for part, is_split in parts])
    return whole / group.size() if role is _Role.OUTPUT_BIAS else whole


def _run_share(
    layer: nn.Module,
    run: Callable[..., Tensor],
    view: Callable[[str, Any], Tensor],
    group: Any,
    x: Tensor,
    /,
    *args: Any,
    **inputs: Any,
) -> Tensor:
    inputs = {name: fan_out(y, group) if isinstance(y, Tensor) and y.requires_grad else y for name, y in inputs.items()}
    with seen_as(layer, view):
        return fan_in(run(fan_out(x, group), *args, **inputs), group)


def split_embeddings(embeddings: Any, mesh: DeviceMesh) -> None:
    shard(embeddings, "weight", mesh, 0)
    embeddings.forward = partial(_look_up, embeddings, mesh)


def _look_up(embeddings: Any, mesh: DeviceMesh, input_ids: Tensor) -> Tensor:
    weight, pad = embeddings.weight.to_local(), embeddings.padding_idx
    assert_on_device(
        ((input_ids >= 0) & (input_ids < embeddings.num_embeddings)).all(), "`input_ids` lie outside the vocabulary"
    )
    first = mesh.get_local_rank() * len(weight)
    place = (input_ids - first).clamp(0, len(weight) - 1)
    vectors = F.embedding(place, weight, pad - first if pad is not None and 0 <= pad - first < len(weight) else None)
    return fan_in(vectors.where((place + first == input_ids)[..., None], 0), mesh.get_group())


class _SplitLoss(FusedLinearCrossEntropyLoss):
    def forward(self, x: Tensor, target: Tensor, weight: Any, bias: Any = None) -> Any:
        return super().forward(x, target, weight.to_local(), None if bias is None else bias.to_local())


def split_head(model: Any, mesh: DeviceMesh) -> None:
    """The loss never forms the logits. A caller who asks for them gets all of them."""
    for name, _ in list(model.lm_head.named_parameters()):
        shard(model.lm_head, name, mesh, 0)
    model.lm_head.forward = partial(_all_logits, model.lm_head, mesh)
    if model.criterion is None:
        model.criterion = FusedLinearCrossEntropyLoss(use_l2warp=model.config.use_l2warp)
    if type(model.criterion) is FusedLinearCrossEntropyLoss:
        model.criterion = copy.copy(model.criterion)
        model.criterion.__class__, model.criterion.process_group = _SplitLoss, mesh.get_group()


def _all_logits(head: Any, mesh: DeviceMesh, x: Tensor) -> Tensor:
    own = F.linear(fan_out(x, mesh.get_group()), *(parameter.to_local() for parameter in head.parameters()))
    return DTensor.from_local(own, mesh, [Shard(own.ndim - 1)]).full_tensor()
