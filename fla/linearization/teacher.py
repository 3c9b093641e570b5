"""The teacher's softmax layers: which they are, and what goes in and out of them."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fla.interop.convert.loader import from_transformers
from fla.layers.attn import Attention
from fla.layers.mamba_attn import ParallelMambaAttention
from fla.layers.mla import MultiheadLatentAttention
from fla.models.base.causal_lm import CausalLM
from fla.utils.checks import INTEGERS, check_tensor


class Trace(NamedTuple):
    """A mixer's input and output, each [B, T, D]."""

    x: Tensor
    y: Tensor


def as_teacher(teacher: Any) -> CausalLM:
    """Returns `teacher` as a model of ours, in eval mode. One that is in memory shares its weights."""
    if not isinstance(teacher, CausalLM):
        teacher = from_transformers(teacher, share_weights=not isinstance(teacher, str | os.PathLike))
    if not softmax_layers(teacher):
        raise ValueError(f"`teacher`, a {teacher.config.model_type}, has no softmax attention to replace")
    return teacher.eval()


def mixer_of(model: CausalLM, layer: int) -> Any:
    """Returns the mixer of a layer, or None if it has none. Of Falcon-H1's two, it is the attention."""
    return attention_part(whole_mixer(model, layer))


def set_mixer(model: CausalLM, layer: int, mixer: nn.Module) -> None:
    """Replaces what `mixer_of` returns."""
    block: Any = model.get_decoder().layers[layer]
    if isinstance(whole := whole_mixer(model, layer), ParallelMambaAttention):
        whole.attention = mixer
    else:
        setattr(block, block.names[1], mixer)


def whole_mixer(model: CausalLM, layer: int) -> Any:
    block: Any = model.get_decoder().layers[layer]
    return block.mixer_parts()[1] if block.has_mixer else None


def attention_part(mixer: Any) -> Any:
    return mixer.attention if isinstance(mixer, ParallelMambaAttention) else mixer


def softmax_layers(model: CausalLM) -> list[int]:
    depth = len(getattr(model.get_decoder(), "layers", ()))
    return [layer for layer in range(depth) if isinstance(mixer_of(model, layer), Attention | MultiheadLatentAttention)]


def replaced_layers(student: CausalLM, teacher: CausalLM) -> list[int]:
    """Returns the layers that have softmax attention in the teacher, and another mixer in the student."""
    sizes = ("num_hidden_layers", "hidden_size", "vocab_size")
    if type(student) is not type(teacher) or any(
        getattr(student.config, x) != getattr(teacher.config, x) for x in sizes
    ):
        raise ValueError("`student` must come from `fla.linearize` of this `teacher`")
    if student.device != teacher.device:
        raise ValueError(f"`student` is on {student.device}, but `teacher` is on {teacher.device}")
    layers = sorted({*softmax_layers(teacher)} - {*softmax_layers(student)})
    if not layers:
        raise ValueError("`student` has softmax attention wherever `teacher` has: see `fla.linearize`")
    return layers


def check_rows(name: str, rows: Tensor, teacher: CausalLM) -> None:
    check_tensor(name, rows, ["N", "T"], dtypes=INTEGERS)
    if rows.shape[0] < 1 or rows.shape[1] < 2:
        raise ValueError(f"`{name}` needs a row of at least two tokens, got shape {list(rows.shape)}")
    if rows.min() < 0 or rows.max() >= teacher.config.vocab_size:
        raise ValueError(f"`{name}` has ids outside the teacher's vocabulary of {teacher.config.vocab_size}")


def hidden_states(model: CausalLM, input_ids: Tensor) -> Tensor:
    """Returns the input [B, T, D] of the language-model head."""
    return model.get_decoder()(input_ids, use_cache=False, return_dict=True).last_hidden_state


@torch.no_grad()
def trace_mixers(teacher: CausalLM, layers: Iterable[int], input_ids: Tensor) -> dict[int, Trace]:
    """Runs the teacher once, and returns what each of these layers' mixers read and wrote."""
    traces: dict[int, Trace] = {}

    def record(layer: int, mixer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        traces[layer] = Trace(kwargs["hidden_states"], output[0])

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                mixer_of(teacher, layer).register_forward_hook(partial(record, layer), with_kwargs=True)
            )
        hidden_states(teacher, input_ids)
    return traces
