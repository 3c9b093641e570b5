"""Tensor parallelism: each rank has some of the heads, of the MLP's channels and of the vocabulary."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from fla._compat.torch_internals import assert_on_device
from fla.distributed.local import check_divides, fan_in, fan_out, seen_as, shard
from fla.layers.base.mixer import Mixer
from fla.modules.convolution import ShortConvolution
from fla.modules.fused_linear_cross_entropy import FusedLinearCrossEntropyLoss
from fla.modules.mlp import GatedMLP

# Mixers whose heads meet only in the last projection, and do not know their own numbers. A subclass may differ.
BY_HEAD = {
    "Attention",
    "Comba",
    "DeltaNet",
    "GatedDeltaNet",
    "GatedDeltaNet2",
    "GatedLinearAttention",
    "KimiDeltaAttention",
    "Mamba2",
    "MultiheadLatentAttention",
    "SimpleGatedLinearAttention",
}
_COUNTS = ("num_heads", "num_kv_heads", "num_v_heads", "n_groups", "intermediate_size")
_LAST = ("o_proj", "out_proj", "down_proj")
_JOINED = ("in_proj", "conv1d")  # Mamba-2's hold several tensors, one after another
_SHARED = ("q_norm", "k_norm", "o_norm", "g_norm", "g_norm_swish_gate", "k_rope")  # the same for every head


def is_among(layer: nn.Module, names: set[str]) -> bool:
    return type(layer).__name__ in names and type(layer).__module__.startswith("fla.layers.")


def _sublayers(block: nn.Module) -> list[nn.Module]:
    return [layer for layer in block.children() if isinstance(layer, Mixer) or type(layer) is GatedMLP]


def _counts(layer: nn.Module) -> dict[str, int]:
    return {name: getattr(layer, name) for name in _COUNTS if hasattr(layer, name)}


def check(model: Any, blocks: list[Any], ranks: int) -> None:
    layers = [layer for block in blocks for layer in _sublayers(block)]
    for layer in layers:
        if isinstance(layer, Mixer) and not is_among(layer, BY_HEAD):
            raise ValueError(f"`tp` cannot split {type(layer).__name__}: it splits {', '.join(sorted(BY_HEAD))}")
        check_divides(ranks, "tp", layer, **_counts(layer))
    for layer in (*layers, model.get_input_embeddings(), model.lm_head):
        for part in layer.modules():  # adapters and quantisers bring layouts of their own
            home = type(part).__module__
            if not home.startswith(("torch.nn.modules.", "fla.layers.", "fla.modules.")) or "bitlinear" in home:
                raise ValueError(f"`tp` cannot split {home}.{type(part).__name__}")
    check_divides(ranks, "tp", model.config, vocab_size=model.lm_head.out_features)


def _axis(layer: nn.Module, path: str) -> int | None:
    """The axis of a parameter that runs over the heads, or None if every rank keeps all of it."""
    child, *rest = path.split(".")
    if child in _LAST:
        return 1 if rest == ["weight"] else None
    low_rank = getattr(layer, child)
    is_inner = isinstance(low_rank, nn.Sequential) and int(rest[0]) < len(low_rank) - 1
    return None if is_inner or child in (*_SHARED, *_JOINED) else 0


def split_block(block: nn.Module, mesh: DeviceMesh) -> None:
    layer: Any
    for layer in _sublayers(block):
        for path, _ in list(layer.named_parameters()):
            if (axis := _axis(layer, path)) is not None:
                shard(layer, path, mesh, axis)
        _shrink(layer, mesh.size())
        method = "mix" if isinstance(layer, Mixer) else "forward"
        setattr(layer, method, partial(_run_part, layer, getattr(layer, method), mesh))


def _shrink(layer: Any, ranks: int) -> None:
    """The sizes that a layer reads when it runs."""
    vars(layer).update({name: count // ranks for name, count in _counts(layer).items()})
    if hasattr(layer, "shapes"):
        layer.shapes = {name: (heads // ranks, width) for name, (heads, width) in layer.shapes.items()}
        layer.inputs = {name: (layer.shapes[name], silu) for name, (_, silu) in layer.inputs.items()}
    if hasattr(layer, "widths"):
        layer.widths = [width // ranks for width in layer.widths]
    for part in layer.children():
        if isinstance(part, ShortConvolution):
            part.hidden_size //= ranks


def _run_part(layer: Any, run: Any, mesh: DeviceMesh, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    group, ranks = mesh.get_group(), mesh.size()

    def own(path: str, parameter: Tensor) -> Tensor:
        if isinstance(parameter, DTensor):
            return parameter.to_local()
        child, whole = path.partition(".")[0], fan_out(parameter, group)
        if child not in _JOINED:
            return whole / ranks if child in _LAST else whole  # each rank adds its share of the last bias
        widths = [layer.intermediate_size, *[layer.n_groups * layer.state_size] * 2]
        widths = widths if child == "conv1d" else [layer.intermediate_size, *widths, layer.num_heads]
        return torch.cat([part.chunk(ranks)[group.rank()] for part in whole.split([n * ranks for n in widths])])

    with seen_as(layer, own):
        return fan_in(run(fan_out(x, group), *args, **kwargs), group)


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
    rows = F.embedding(place, weight, pad - first if pad is not None and 0 <= pad - first < len(weight) else None)
    return fan_in(rows.where((place + first == input_ids)[..., None], 0), mesh.get_group())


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
