"""The fused loss inside another model's own `forward`, whose head is made to return a promise of logits."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import make_dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from fla._compat.torch_internals import map_instances
from fla.interop.patch.recipe import by_name, positional_names
from fla.models.base.loss import IGNORED, TokenLoss, next_tokens


class Logits:
    """outer * tanh(inner * head(hidden)), or outer * head(hidden) while `inner` is None, not yet computed.

    It follows the model's scaling and softcap. Any other use computes the tensor, and goes on with that.
    """

    def __init__(self, head: Any, hidden: Tensor, outer: float = 1.0, inner: float | None = None) -> None:
        self.head, self.hidden, self.outer, self.inner = head, hidden, outer, inner
        self.value: Tensor | None = None

    def compute(self) -> Tensor:
        if self.value is None:
            value = self.head(self.hidden)
            value = value if self.inner is None else torch.tanh(value * self.inner)
            self.value = value if self.outer == 1 else value * self.outer
        return self.value

    def __mul__(self, factor: Any) -> Any:
        if self.value is None and isinstance(factor, int | float) and factor > 0:
            return Logits(self.head, self.hidden, self.outer * factor, self.inner)
        return self.compute() * factor

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)

    def tanh(self) -> Any:
        if self.value is None and self.inner is None:
            return Logits(self.head, self.hidden, 1.0, self.outer)
        return self.compute().tanh()

    def float(self) -> Any:
        return self if self.value is None else self.value.float()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.compute(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        args, kwargs = map_instances(Logits, Logits.compute, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_the_tensor(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(self.compute(), name)(*args)


for _name in "add radd sub rsub rtruediv pow neg matmul getitem setitem len eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(Logits, f"__{_name}__", _on_the_tensor(f"__{_name}__"))


class _Head:
    """Stands for the head during one call."""

    def __init__(self, head: Any) -> None:
        self.head = head

    def __call__(self, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        return self.head(hidden, *args, **kwargs) if args or kwargs else Logits(self.head, hidden)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)


def find_head(model: Any) -> str | None:
    """The attribute that holds the head, if `model` is a causal LM whose loss is transformers' standard one."""
    head, takes_labels = model.get_output_embeddings(), "labels" in inspect.signature(model.forward).parameters
    causal = model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)
    if not (causal and takes_labels and model.loss_function is ForCausalLMLoss):
        return None
    return next((name for name, child in model.named_children() if child is head), None)


def _loss(
    asked: dict[str, Any],
    logits: Any,
    labels: Tensor,
    vocab_size: int | None = None,
    num_items_in_batch: Any = None,
    ignore_index: int = IGNORED,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> Tensor:
    """transformers' causal loss. `asked` has the caller's options, which some models do not hand on."""
    promised = isinstance(logits, Logits) and logits.value is None
    logits = logits.compute() if isinstance(logits, Logits) and not promised else logits
    shift_labels = asked["shift_labels"] if shift_labels is None else shift_labels
    rows, given = logits.hidden if promised else logits, labels if shift_labels is None else shift_labels
    if given.numel() != rows[..., 0].numel():  # the shapes may differ: some models flatten only one of the two
        raise ValueError(f"`labels` has shape {list(given.shape)}, but there are {list(rows.shape[:-1])} positions")
    targets = next_tokens(rows[..., :1].reshape(*given.shape, 1), labels, shift_labels, ignore_index)
    targets = targets.view(rows.shape[:-1])
    items = asked["num_items_in_batch"] if num_items_in_batch is None else num_items_in_batch
    loss = TokenLoss(targets.masked_fill(targets == ignore_index, IGNORED), items, asked["accuracy"])
    if promised:
        loss.scale, loss.cap = (
            (logits.outer, None) if logits.inner is None else (logits.outer * logits.inner, logits.outer)
        )
    value, asked["token_accuracy"] = loss.of_hidden(logits.head, logits.hidden) if promised else loss.of_logits(logits)
    asked["fused"] = promised
    return value


@cache
def _with_accuracy(output: type) -> type:
    return make_dataclass(output.__name__, [("token_accuracy", Any, None)], bases=(output,))  # type: ignore[list-item]


def fused_forward(original: Callable[..., Any], head: str) -> Callable[..., Any]:
    names = positional_names(original)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        skips, accuracy = kwargs.pop("skip_logits", None), bool(kwargs.pop("return_token_accuracy", False))
        given = by_name(names, args, kwargs)
        labels, shift_labels = given.get("labels"), given.get("shift_labels")
        if labels is None and shift_labels is None:
            if skips:
                raise ValueError("`skip_logits` needs `labels` or `shift_labels`")
            return original(self, *args, **kwargs)
        if self.loss_function is not ForCausalLMLoss:
            raise ValueError("a `loss_function` of your own cannot be fused: patch the model with `loss=False`")
        skips = self.training if skips is None else skips
        returns_dict = self.config.return_dict if given.get("return_dict") is None else given["return_dict"]
        given["labels"] = shift_labels if labels is None else labels
        if returns_dict is False:
            given["return_dict"] = True
        asked = {
            "accuracy": accuracy,
            "shift_labels": shift_labels,
            "num_items_in_batch": given.get("num_items_in_batch"),
        }
        # An entry of `__dict__` hides the submodule of its name from the model's code, and from nothing else.
        shadows: dict[str, Any] = {"_loss_function": partial(_loss, asked)}
        if skips:
            shadows[head] = _Head(getattr(self, head))
        for name, value in shadows.items():
            self.__dict__[name] = value
        try:
            output = original(self, **given)
        finally:
            for name in shadows:
                del self.__dict__[name]
        if "fused" not in asked and (accuracy or shift_labels is not None):
            raise ValueError(
                f"{type(self).__name__} has its own loss, without `shift_labels` or `return_token_accuracy`"
            )
        if skips and not asked.get("fused") and not torch.compiler.is_compiling():
            warnings.warn(f"{type(self).__name__} needs its full logits, so its loss saves no memory", stacklevel=2)
        fields = {name: value for name, value in output.items() if not (skips and name == "logits")}
        fields = {name: value.compute() if isinstance(value, Logits) else value for name, value in fields.items()}
        kind: Any = type(output)
        output = _with_accuracy(kind)(**fields, token_accuracy=asked["token_accuracy"]) if accuracy else kind(**fields)
        return output.to_tuple() if returns_dict is False else output

    return forward
