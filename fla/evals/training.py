"""New models from short descriptions, and the loop that trains them."""

import argparse
import inspect
import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import trange
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

import fla
from fla._catalog import MODEL_TYPES
from fla.evals.inputs import on_disk
from fla.evals.user_input import read_config
from fla.models.base.config import DecoderConfig

Batch = tuple[Tensor, Tensor]  # tokens, and each position's target or IGNORED
IGNORED = -100
WARM_UP_STEPS = 4  # they compile the kernels and make the optimiser's state; the last may capture a graph


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except json.JSONDecodeError:
        return text


def _sizes(kind: str, width: int, layers: int, heads: int) -> dict[str, Any]:
    """Some types keep sizes in fields of their own, whose defaults suit only large models."""
    head = {"num_heads": heads, "head_dim": width // heads}
    own: dict[str, dict[str, Any]] = {
        "hgrn2": {"expand_ratio": width // heads},
        "lightnet": {"expand_ratio": width // heads},
        "nsa": {"num_kv_heads": 1},
        "rodimus": {"ska_attn": {"num_heads": heads}},
        "samba": {"attn": {"layers": list(range(1, layers, 2)), "num_heads": heads, "window_size": 2048}},
        "yoco": {"num_self_decoder_layers": (layers + 1) // 2, "self_decoder_attn": head, "cross_decoder_attn": head},
    }
    return {"hidden_size": width, "num_hidden_layers": layers} | head | own.get(kind, {})


def _config(description: str, arguments: argparse.Namespace) -> Any:
    kind, _, changes = description.partition(":")
    if kind not in CONFIG_MAPPING:
        if "/" not in description and not Path(description).exists():
            raise ValueError(f"{kind!r} is neither a model type nor a file")
        return read_config(on_disk(description, ()))
    # transformers has some of our type names too.
    config_class = getattr(fla.models, f"{MODEL_TYPES[kind][1]}Config") if kind in MODEL_TYPES else CONFIG_MAPPING[kind]
    known = inspect.signature(config_class).parameters
    sizes = _sizes(kind, arguments.hidden_size, arguments.layers, arguments.heads)
    fields = {name: size for name, size in sizes.items() if name in known} | {"tie_word_embeddings": arguments.tied}
    for name, equals, value in (change.partition("=") for change in changes.split(",") if change):
        if not equals or name not in known:
            raise ValueError(f"expected field=value with a field of {kind}, got {name!r}")
        fields[name] = _value(value)
    return config_class(**fields)


def new_model(description: str, arguments: argparse.Namespace, vocab_size: int, seed: int) -> Any:
    torch.manual_seed(seed)
    try:
        config = _config(description, arguments)
        if not isinstance(config, DecoderConfig):
            raise ValueError(f"{config.model_type} is not a model type of fla")
        config.vocab_size, config.use_cache = vocab_size, False
        config.pad_token_id = config.bos_token_id = config.eos_token_id = None
        return AutoModelForCausalLM.from_config(config).to(arguments.device, torch.float32)
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"Cannot build {description}: {error}")


def check_models(arguments: argparse.Namespace, vocab_size: int) -> None:
    """Builds each model once, so that an error in the last description shows before the others have trained."""
    if arguments.cuda_graph and torch.device(arguments.device).type != "cuda":
        sys.exit(f"--cuda-graph needs a GPU, but --device is {arguments.device}")
    for description in arguments.models:
        new_model(description, arguments, vocab_size, 0)


def has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device), cache_enabled=False)


def _replayed(step: Callable[[Tensor, Tensor], Tensor], example: Batch) -> Callable[[Tensor, Tensor], Tensor]:
    graph, static = torch.cuda.CUDAGraph(), [x.clone() for x in example]
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        loss = step(*static)

    def replay(*batch: Tensor) -> Tensor:
        for place, x in zip(static, batch, strict=True):
            place.copy_(x)
        graph.replay()
        return loss.clone()

    return replay


def model_loss(model: Any, tokens: Tensor, targets: Tensor) -> Tensor:
    return model(tokens, shift_labels=targets).loss


def train(
    model: Any,
    draw: Callable[[], Batch],
    steps: int,
    arguments: argparse.Namespace,
    title: str,
    loss_of: Callable[[Any, Tensor, Tensor], Tensor] = model_loss,
) -> Iterator[Tensor]:
    """AdamW with a warm-up and a cosine decay. Yields each step's loss, without waiting for the device."""
    graphed, device, parameters = arguments.cuda_graph, model.device, list(model.parameters())
    groups = [
        {"params": [p for p in parameters if (p.ndim > 1 and not hasattr(p, "_no_weight_decay")) == decays]}
        | {"weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    learning_rate = torch.zeros((), device=device)
    optimizer = torch.optim.AdamW(groups, learning_rate, betas=(0.9, 0.95), fused=True, capturable=graphed)

    def eager(tokens: Tensor, targets: Tensor) -> Tensor:
        with mixed_precision(device):
            loss = loss_of(model, tokens, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step: Callable[[Tensor, Tensor], Tensor] = eager
    model.train()
    for index in (bar := trange(steps, desc=title, unit="step", mininterval=1)):
        share = min((index + 1) / math.ceil(steps / 20), (1 + math.cos(math.pi * index / steps)) / 2)
        for group in optimizer.param_groups:
            group["lr"].fill_(arguments.learning_rate * share)
        batch = draw()
        if graphed and index + 1 == WARM_UP_STEPS:
            step = _replayed(eager, batch)
        loss = step(*batch)
        if index % math.ceil(steps / 20) == 0:
            bar.set_postfix(loss=loss.item(), refresh=False)
        yield loss
