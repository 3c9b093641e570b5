"""LoRA adapters from PEFT folders, chosen for each token. The model itself is left as it is between calls."""

import math
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fla.serving.peft_config import read_config
from fla.utils.precision import widen
from fla.utils.token_updates import TokenUpdate, TokenUpdateHook

NO_ADAPTER = 0
# Held while adapters are hooked into a model, so that another engine does not take the hooks for a change of it.
HOOKS_LOCK = threading.RLock()
_KEY = re.compile(r"base_model\.model\.(.+)\.(lora_A|lora_B|base_layer)\.(weight|bias)")


class Factors(NamedTuple):
    """The LoRA matrices of all of one module's adapters, concatenated."""

    down: Tensor  # [ranks, inputs]
    up: Tensor  # [ranks, outputs], scaled
    owner: Tensor  # [ranks]


class Adapters:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.numbers: dict[str | None, int] = {None: NO_ADAPTER}
        self._unused_numbers = count(NO_ADAPTER + 1)  # never reused, since snapshots are filed under them
        self.factors: dict[nn.Module, Factors] = {}
        self.repeats: dict[nn.Module, int] = {}  # the size of the axes before the tokens, in a module's input
        self._current = threading.local()  # `numbers` while this thread applies them

    def load(self, name: str, folder: str | Path, run: Callable[[int], Any], replace: bool) -> None:
        """`run(n)` sends n tokens through the decoder."""
        if not isinstance(name, str) or (name in self.numbers and not replace):
            raise ValueError(f"`name` must be a string that no adapter has yet, unless `replace=True`; got {name!r}")
        found = _read(Path(folder), self.model)
        self.repeats |= _find_tokens({path: self.model.get_submodule(path) for path in found}, run)
        number, factors = next(self._unused_numbers), self._factors_without(name)
        for path, (down, up) in found.items():
            module, new = self.model.get_submodule(path), Factors(down, up, down.new_full([len(down)], number).long())
            if module in factors:
                new = Factors._make(map(torch.cat, zip(factors[module], new, strict=True)))
            factors[module] = new
        self.factors, self.numbers[name] = factors, number

    def unload(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"`name` must be a string, got {name!r}")
        self.number_of(name)
        self.factors = self._factors_without(name)
        del self.numbers[name]

    @property
    def names(self) -> list[str]:
        return [name for name in list(self.numbers) if name is not None]

    def number_of(self, name: str | None) -> int:
        if name not in self.numbers:
            raise ValueError(f"`adapter` {name!r} is unknown; `load_adapter` has loaded {self.names}")
        return self.numbers[name]

    def _factors_without(self, name: str) -> dict[nn.Module, Factors]:
        if name not in self.numbers:
            return dict(self.factors)
        remaining = {}
        for module, factors in self.factors.items():
            if (kept := factors.owner != self.numbers[name]).any():
                remaining[module] = Factors._make(x[kept] for x in factors)
        return remaining

    @contextmanager
    def applied(self, numbers: Tensor | None, only: nn.Module | None = None) -> Iterator[None]:
        """Adds to each token the update of its adapter in `numbers`. Other threads see the model unchanged."""
        if numbers is None:
            yield
            return
        with HOOKS_LOCK, ExitStack() as stack:
            stack.callback(setattr, self._current, "numbers", None)
            self._current.numbers = numbers
            hook = TokenUpdateHook(partial(self._add, numbers), partial(self._update, numbers))
            for module in self.factors if only is None else self.factors.keys() & {only}:
                stack.enter_context(module.register_forward_hook(hook))
            yield

    def _update(self, numbers: Tensor, module: nn.Module) -> TokenUpdate | None:
        if getattr(self._current, "numbers", None) is not numbers:
            return None
        down, up, owner = self.factors[module]
        return TokenUpdate(down, up, numbers[:, None] == owner)

    def _add(self, numbers: Tensor, module: nn.Module, args: tuple[Tensor], y: Tensor) -> Tensor | None:
        if (update := self._update(numbers, module)) is None:
            return None
        down, up, is_active = update
        low = (args[0].to(down.dtype) @ down.T).reshape(self.repeats.get(module, 1), len(numbers), -1, len(down))
        return (y + (low.where(is_active[:, None], 0) @ up).view(y.shape)).to(y.dtype)


def _read(folder: Path, model: nn.Module) -> dict[str, tuple[Tensor, Tensor]]:
    scaling, file = read_config(folder / "adapter_config.json"), folder / "adapter_model.safetensors"
    try:
        tensors = load_file(file)
    except SafetensorError as error:
        raise ValueError(f"{file} is truncated or damaged: {error}") from None
    modules, parts = dict(model.named_modules()), dict[str, dict[str, Tensor]]()
    for key, x in tensors.items():
        if not (match := _KEY.fullmatch(key)) or not isinstance(module := modules.get(match[1]), nn.Linear):
            raise ValueError(f"{folder} holds `{key}`, which is no LoRA factor of a linear layer of this model")
        if match[2] != "base_layer":
            parts.setdefault(match[1], {})[match[2]] = widen(x.to(module.weight.device))
        elif not torch.equal(own := getattr(module, match[3]), x.to(own)):  # PEFT saves a copy of `lm_head`
            raise ValueError(f"{folder} holds `{key}`, which differs from the model's")
    if not parts:
        raise ValueError(f"{folder} holds no LoRA factors")
    found = {}
    for path, pair in parts.items():
        shapes, rank = {name: tuple(x.shape) for name, x in pair.items()}, len(pair.get("lora_A", ()))
        wanted = {"lora_A": (rank, modules[path].in_features), "lora_B": (modules[path].out_features, rank)}
        if shapes != wanted or not all(x.isfinite().all() for x in pair.values()):
            raise ValueError(f"{folder} needs finite factors {wanted} for `{path}`, and has {shapes}")
        found[path] = pair["lora_A"], pair["lora_B"].T * scaling.factor(path, rank)
    return found


def _find_tokens(modules: dict[str, nn.Module], run: Callable[[int], Any]) -> dict[nn.Module, int]:
    """The tokens' axis in each module's input is the one that follows their number."""
    shapes: dict[int, dict[nn.Module, torch.Size]] = {2: {}, 3: {}}
    thread = threading.get_ident()

    def note(seen: dict[nn.Module, torch.Size], module: nn.Module, args: tuple[Tensor]) -> None:
        if threading.get_ident() == thread:
            seen[module] = args[0].shape

    for tokens, seen in shapes.items():
        with HOOKS_LOCK, ExitStack() as stack:
            for module in modules.values():
                stack.enter_context(module.register_forward_pre_hook(partial(note, seen)))
            run(tokens)
    repeats = {}
    for path, module in modules.items():
        if module in shapes[2]:
            sizes = list(zip(shapes[2][module], shapes[3][module], strict=True))
            if (2, 3) not in sizes:
                raise ValueError(
                    f"`{path}` does not see one row for each token, so it cannot take an adapter by request"
                )
            repeats[module] = math.prod(size for size, _ in sizes[: sizes.index((2, 3))])
    return repeats
