"""What a row of the table of op cases holds, and how to run one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise

import torch
import torch.nn.functional as F


@dataclass
class Draw:
    """Random inputs of one size. Gates are float32, and states have a row for each sequence."""

    length: int = 70
    batch: int = 1
    offsets: list[int] | None = None
    dtype: torch.dtype = torch.float32
    H: int = 2
    K: int = 8
    V: int = 12

    def normal(self, *shape):
        return torch.randn(self.batch, self.length, *shape).to(self.dtype)

    def unit(self):
        return F.normalize(self.normal(self.H, self.K).float(), dim=-1).to(self.dtype)

    def qkv(self):
        return {"q": self.unit(), "k": self.unit(), "v": self.normal(self.H, self.V)}

    def fraction(self):
        return torch.rand(self.batch, self.length, self.H).to(self.dtype)

    def decay(self, *channels):
        """The heads range from slow to fast."""
        rates = torch.logspace(-2, -0.3, self.H).view(-1, *[1] * len(channels))
        return -torch.rand(self.batch, self.length, self.H, *channels) * rates

    def state(self, *shape):
        return torch.randn(len(self.offsets) - 1 if self.offsets else self.batch, *shape)

    def matrix(self):
        return [self.state(self.H, self.K, self.V)]


def call_plainly(function, arguments, state):
    """For `(o, final_state)` ops. Here a state is always a list of tensors, empty for none."""
    given = None if not state else state[0] if len(state) == 1 else tuple(state)
    o, final = function(**arguments, initial_state=given, output_final_state=True)
    return o, [final] if torch.is_tensor(final) else list(final)


@dataclass
class Case:
    family: str  # its key in the catalog
    forms: tuple[str, ...]  # the public functions that compute it, the chunked one first
    tokens: Callable  # Draw -> the per-token tensors, by name
    reference: Callable  # (state, **arguments) -> (o, state): dense, in float64, token by token
    state: Callable = Draw.matrix  # Draw -> a random initial state; if [], the reference's state is not compared
    shared: Callable = lambda draw: {}  # Draw -> the other arguments, by name
    call: Callable = call_plainly
    variant: str = ""
    gates: tuple[str, ...] = ()  # which of `tokens` are log decays
    split_at: int = 37
    kernel_sizes: dict = field(default_factory=dict)  # where K = V = 64 does not suit
    slack: dict = field(default_factory=dict)  # result -> its multiple of the tolerance; say why beside it
    # "packing", "state", "kernels", "cpu op", "compile" or "packed compile" -> why
    lacks: dict = field(default_factory=dict)

    @property
    def name(self):
        return f"{self.family}-{self.variant}" if self.variant else self.family


@dataclass
class Sample:
    """The arguments of one call."""

    tokens: dict
    shared: dict
    state: list
    offsets: list[int] | None = None

    @classmethod
    def of(cls, case, **sizes):
        draw = Draw(**sizes)
        return cls(case.tokens(draw), case.shared(draw), case.state(draw), draw.offsets)

    def map(self, change):
        def apply(x):
            return change(x) if torch.is_tensor(x) and x.is_floating_point() else x

        tokens, shared = ({name: apply(x) for name, x in part.items()} for part in (self.tokens, self.shared))
        return Sample(tokens, shared, [apply(x) for x in self.state], self.offsets)

    def span(self, start, end, state):
        """Those tokens as a dense call. A tensor may have several rows for each token."""
        length = min(x.shape[1] for x in self.tokens.values())
        tokens = {name: x.unflatten(1, (length, -1))[:, start:end].flatten(1, 2) for name, x in self.tokens.items()}
        return Sample(tokens, self.shared, state)

    def arguments(self):
        device = next(iter(self.tokens.values())).device
        packing = {"cu_seqlens": torch.tensor(self.offsets, device=device)} if self.offsets else {}
        return self.tokens | self.shared | packing


def by_op(case, function):
    return lambda sample: case.call(function, sample.arguments(), sample.state)


def by_reference(case):
    return separately(lambda sample: case.reference(sample.state, **sample.arguments()))


def separately(compute):
    """Runs each packed sequence alone. An empty one keeps its state, and rows past the last are zero."""

    def run(sample):
        if not sample.offsets:
            return compute(sample)
        outputs, states = [], []
        for n, (start, end) in enumerate(pairwise(sample.offsets)):
            state = [part[n : n + 1] for part in sample.state]
            if end > start or not state:
                o, state = compute(sample.span(start, end, state))
                outputs.append(o)
            states.append(state)
        unused = min(x.shape[1] for x in sample.tokens.values()) - sample.offsets[-1]
        o = F.pad(torch.cat(outputs, 1), (0, 0) * (outputs[0].dim() - 2) + (0, unused))
        return o, [torch.cat(parts) for parts in zip(*states, strict=True)]

    return run


def results(compute, sample, dtype=None, through_state=True):
    """The output, each part of the final state, and the gradient of each floating-point argument, by name."""
    sample = sample.map(lambda x: x.detach().to(dtype or x.dtype).requires_grad_())
    o, state = compute(sample)
    outputs = {"o": o} | {f"state{n}": x for n, x in enumerate(state) if through_state and x.is_floating_point()}
    leaves = sample.tokens | sample.shared | {f"state{n}": x for n, x in enumerate(sample.state)}
    leaves = {f"d{name}": x for name, x in leaves.items() if torch.is_tensor(x) and x.requires_grad}
    generator = torch.Generator().manual_seed(1)
    # Every precision gets the very same upstream gradients.
    loss = sum((x * torch.randn(x.shape, generator=generator).bfloat16().to(x)).sum() for x in outputs.values())
    gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True, materialize_grads=True)
    return outputs | dict(zip(leaves, gradients, strict=True))
