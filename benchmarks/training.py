"""Training: the loss, a whole step, and patched models. Liger's cases run if `liger_kernel` can be imported."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

import fla
from benchmarks import meters
from benchmarks.meters import Work, peak_mib, wall_ms

Cases = Iterator[tuple[str, Callable[[], dict[str, Any]]]]


def figures(build: Callable[..., Work], *arguments: Any) -> dict[str, Any]:
    work = build(*arguments)
    for _ in range(2):  # CUDA graphs are recorded in the second call
        work()
    return {"ms": wall_ms(work, 1, 5), "peak MiB": peak_mib(work)}


def loss_work(kind: str, **options: Any) -> Work:
    x = torch.randn(16384, 2048, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    weight = (torch.randn(128256, 2048, device="cuda", dtype=torch.bfloat16) * 0.02).requires_grad_()
    target = torch.randint(0, 128256, (16384,), device="cuda")

    def loss() -> torch.Tensor:
        if kind == "fused":
            return fla.modules.FusedLinearCrossEntropyLoss(**options)(x[None], target[None], weight)
        if kind == "Liger":
            from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

            return LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32)(weight, x, target)
        return F.cross_entropy(F.linear(x, weight).float(), target)

    return lambda: torch.autograd.grad(loss(), (x, weight))


def loss() -> Cases:
    """Forward and backward of 16,384 tokens of width 2048 and 128,256 classes."""
    kinds = ["fused", "eager", *(["Liger"] if find_spec("liger_kernel") else [])]
    return ((kind, partial(figures, loss_work, kind)) for kind in kinds)


def step_of(model: Any, rows: int, length: int = 2048, **keywords: Any) -> Work:
    batch = torch.randint(3, model.config.vocab_size, (rows, length), device="cuda")

    def step() -> None:
        torch.compiler.cudagraph_mark_step_begin()
        model(batch, labels=batch, **keywords).loss.backward()
        model.zero_grad()

    return step


def step_work(mode: str, layers: int = 24) -> Work:
    from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM

    layers = 2 if meters.WARMING and mode == "eager" else layers  # the same kernels, in less memory
    config = GatedDeltaNetConfig(hidden_size=1024, num_hidden_layers=layers, num_heads=8, head_dim=128, expand_v=1)
    with torch.device("cuda"):
        model = GatedDeltaNetForCausalLM(config).bfloat16()
    if mode != "eager":
        for part in [model] if mode == "compiled" else model.model.layers:
            part.compile(mode="reduce-overhead" if "graphs" in mode else None)
    return step_of(model, 8)


def step() -> Cases:
    """Forward and backward of 8 × 2048 tokens through 24 layers of width 1024, and through a few."""
    modes = ("eager", "blocks compiled", "compiled", "blocks compiled to CUDA graphs")  # whose pool the peak leaves out
    yield from ((mode, partial(figures, step_work, mode)) for mode in modes)
    yield from ((f"eager, depth {layers}", partial(figures, step_work, "eager", layers)) for layers in (1, 2, 4))


def patched_work(kind: str, layers: int = 16) -> Work:
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = AutoConfig.for_model("llama", vocab_size=128256, num_hidden_layers=layers, use_cache=False, **sizes)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config).bfloat16()
    if kind == "patched":
        fla.patch(model)
    elif kind == "Liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
    return step_of(model, 4)


def patched() -> Cases:
    """4 × 2048 tokens through a model shaped like Llama 3.2 1B. Liger changes transformers itself, so it comes last."""
    kinds = ["plain", *["patched"] * hasattr(fla, "patch"), *(["Liger"] if find_spec("liger_kernel") else [])]
    return ((kind, partial(figures, patched_work, kind)) for kind in kinds)


def hybrid_work(packed: bool, layers: int = 24) -> Work:
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 1024, "intermediate_size": 3584, "vocab_size": 248320, "tie_word_embeddings": True}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
    sizes |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    config = AutoConfig.for_model("qwen3_5_text", num_hidden_layers=layers, **sizes)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config).bfloat16()
    if hasattr(fla, "patch"):
        fla.patch(model)
    else:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model)
    if not packed:
        return step_of(model, 2, 4096, use_cache=False)
    cuts = [0, *sorted(random.Random(0).sample(range(1, 8192), 31)), 8192]
    positions = torch.cat([torch.arange(end - start, device="cuda") for start, end in pairwise(cuts)])
    return step_of(model, 1, 8192, use_cache=False, position_ids=positions[None])


def hybrid() -> Cases:
    """8,192 tokens through transformers' Qwen3.5-0.8B: with `fla.patch`, or else with upstream FLA and Liger."""
    return ((case, partial(figures, hybrid_work, "packed" in case)) for case in ("train", "train packed"))
