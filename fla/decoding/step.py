"""One sublayer's call in the fused step: its projections, and the kernels that advance its states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fla.decoding.parts import read_linear
from fla.kernels.decoding import projection, tiles
from fla.kernels.decoding.convolution import Convolution, convolve
from fla.kernels.decoding.norm import NO_NORM, Norm, normalize
from fla.kernels.decoding.projection import Part
from fla.kernels.decoding.split_k import project_in_splits
from fla.modules.activations import sqrelu
from fla.state.slots import SlotState
from fla.utils import hardware

Output = TypeVar("Output")
_ACTIVATIONS: dict[str, Any] = {"silu": F.silu, "sigmoid": torch.sigmoid, "tanh": torch.tanh, "sqrelu": sqrelu}


class Linear(NamedTuple):
    """A module that maps `x` [tokens, D], and one of `projection.ACTIVATIONS` for its output."""

    module: Any
    x: Tensor
    activation: str | None = None


@dataclass
class Step:
    """A sublayer returns `residual + scale * layer(norm(x))`, or without a residual `layer(norm(x))`.

    Its tensors are [tokens, channels], with the T tokens of each sequence in a row. A projection that the kernels
    cannot read, such as one with a hook, an adapter or quantised weights, is called as a module. The rest stays fused.

    Attributes:
        carried: Tensors [N, T, ...] from earlier mixers.
        produced: Takes those for later ones.
    """

    state: SlotState
    x: Tensor
    norm: Norm
    residual: Tensor | None
    scale: float
    carried: dict[str, Tensor]
    produced: dict[str, Tensor]

    @property
    def slots(self) -> Tensor | None:
        return self.state.call.where.targets

    def by_sequence(self, x: Tensor) -> Tensor:
        """[N, T, channels]."""
        return x.unflatten(0, (self.state.batch.rows, self.state.batch.length))

    def advance(self, kernel: Callable[..., Output], *arguments: Any) -> Output:
        """Runs a kernel that updates a state. If the step is tentative, it runs again for the accepted tokens."""
        run = partial(kernel, *arguments, self.slots, self.state.batch.length)
        if self.state.call.is_tentative:
            self.state.call.on_acceptance(run)
        return run()

    def tile(self, parts: Sequence[Part]) -> tiles.Tile:
        x, tokens = self.x, len(self.x)
        outputs, inputs = sum(part.outputs for part in parts), max(part.x.shape[1] for part in parts)
        matrices = 1 if parts[0].up is None else 2
        return tiles.projection_tile(hardware.gpu(x.device), tokens, outputs, inputs, matrices, x.element_size())

    def project_input(
        self, *modules: Any, convolutions: Sequence[Convolution] = (), activations: Sequence[str] = ()
    ) -> list[Tensor]:
        """Each module applied to the normalised input. The first pass `convolutions`, or `activations`."""
        linears = [Linear(module, self.x, activation) for module, activation in zip_longest(modules, activations)]
        parts = [part for linear in linears if (part := self._part(linear)) is not None]
        if len(parts) < len(linears):
            x = normalize(self.x, self.norm)
            outputs = self.project(*(linear._replace(x=x) for linear in linears))
        elif self.tile(parts).convolves and not self.state.call.is_tentative:
            return self._launch(parts, self.norm, convolutions=convolutions, slots=self.slots)
        else:
            outputs = self._launch(parts, self.norm)
        if convolutions:
            outputs[: len(convolutions)] = self.advance(convolve, outputs[: len(convolutions)], convolutions)
        return outputs

    def project(self, *linears: Linear) -> list[Tensor]:
        """Their outputs, from one launch if their inputs have the same row stride."""
        parts = dict(enumerate(map(self._part, linears)))
        outputs = {n: self.call(linears[n]) for n, part in parts.items() if part is None}
        for stride in dict.fromkeys(linear.x.stride(0) for linear in linears):
            joined = {n: part for n, part in parts.items() if part is not None and part.x.stride(0) == stride}
            if joined:
                outputs.update(zip(joined, self._launch(list(joined.values()), NO_NORM), strict=True))
        return [outputs[n] for n in parts]

    def project_gated(self, gate: Any, up: Any) -> Tensor:
        """silu(gate(x)) * up(x) for the normalised input x."""
        first, second = self._part(Linear(gate, self.x, "silu")), self._part(Linear(up, self.x))
        if first and second and second.bias is None and first.weight.ndim == second.weight.ndim == 2:
            return self._launch([first._replace(up=second.weight)], self.norm)[0]
        opening, y = self.project_input(gate, up)
        return normalize(y, Norm("none", gate=opening))

    def project_output(self, module: Any, y: Tensor, norm: Norm = NO_NORM) -> Tensor:
        """The sublayer's result, from its last projection."""
        if (part := self._part(Linear(module, y))) is not None:
            split = tiles.split_inputs(hardware.gpu(y.device), len(y), part.outputs, y.shape[1], y.element_size())
            if split is not None and part.weight.ndim == 2:
                return project_in_splits(part._replace(x=normalize(y, norm)), *split, self.residual, self.scale)
            return self._launch([part], norm, residual=self.residual, scale=self.scale)[0]
        output = self.call(Linear(module, normalize(y, norm)))
        return output if self.residual is None else self.residual.add(output, alpha=self.scale)

    def _part(self, linear: Linear) -> Part | None:
        if len(self.x) > tiles.MOST_TOKENS:
            return None
        found = read_linear(linear.module, linear.x)
        return None if found is None else Part(linear.x, *found, linear.activation)

    def call(self, linear: Linear) -> Tensor:
        """Its output, from a call of the module."""
        y = linear.module(self.by_sequence(linear.x))
        y = y if linear.activation is None else _ACTIVATIONS[linear.activation](y)
        return y.to(linear.x.dtype).flatten(0, 1).contiguous()

    def _launch(self, parts: list[Part], norm: Norm, **options: Any) -> list[Tensor]:
        """With a `norm`, all parts have the same input."""
        tile = self.tile(parts)
        if norm is not NO_NORM and not projection.can_fold(norm, parts[0].x.shape[1], tile):
            x, norm = normalize(parts[0].x, norm), NO_NORM
            parts = [part._replace(x=x) for part in parts]
        return projection.project(parts, tile, norm, **options)
