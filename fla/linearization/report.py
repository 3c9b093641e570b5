"""Scores a model beside its teacher. Likelihood hides lost recall, so the needle is found by generating."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fla.evals import needle
from fla.evals.inputs import encode
from fla.evals.results import plot, write_json
from fla.linearization.stages import divergence
from fla.linearization.teacher import as_teacher, check_rows, hidden_states, softmax_layers
from fla.models.base.cache import CACHE_KEY
from fla.models.base.causal_lm import CausalLM
from fla.modules.fused_linear_cross_entropy import fused_linear_cross_entropy_loss
from fla.serving import Engine
from fla.utils.checks import check_counts
from fla.utils.tree import tensors_in

__all__ = ["measure"]

SHORTEST_CONTEXT = 128  # holds the needle and its question, even as bytes
_NEEDLE_LENGTHS, _DEPTHS, _TRIALS = (512, 2048), (0, 25, 50, 75, 100), 4
_ROWS_AT_ONCE, _PREFILL_CHUNK = 4, 2048
_WARM_UP_STEPS, _TIMED_STEPS = 4, 32


@torch.no_grad()
def measure(
    model: CausalLM, teacher: Any, tokenizer: Any, rows: Tensor, context: int = 8192, requests: int = 32
) -> dict[str, Any]:
    """Scores `model`, which is a student or the teacher itself.

    Args:
        model: In eval mode.
        teacher: As for `fla.linearize`, on the model's device.
        tokenizer: The teacher's.
        rows: Held-out token ids [N, T].
        context: The long context, in tokens.
        requests: How many decode together.

    Returns:
        `softmax_layers`; `kl` in nats and `perplexity`, on `rows`; `recall`, the share of 20 needles that are found,
        by the length of the prompt; and at `context`, the `cache_bytes` of one sequence, and the `tokens_per_second`
        that the engine decodes.
    """
    teacher = as_teacher(teacher)
    check_rows("rows", rows, teacher)
    check_counts(SHORTEST_CONTEXT, context=context)
    check_counts(requests=requests)
    long_text = rows.flatten().repeat(math.ceil(context / rows.numel()))[:context].long()
    scores = {"softmax_layers": softmax_layers(model), **likelihood(model, teacher, rows)}
    cache_bytes = _cache_bytes(model, long_text)
    engine = Engine(
        model, tokenizer, max_running=requests, prefill_chunk=_PREFILL_CHUNK, prefix_cache_bytes=0, watch_model=False
    )
    lengths = sorted({min(length, context) for length in (*_NEEDLE_LENGTHS, context)})
    _, found = needle.search(engine, encode(tokenizer, needle.FILLER), lengths, _DEPTHS, _TRIALS, seed=0)
    recall = dict(zip(lengths, found.mean(1).tolist(), strict=True))
    speed = _decoding_speed(engine, long_text.tolist(), requests)
    engine.sleep()  # the next model needs the memory
    return scores | {"recall": recall, "cache_bytes": cache_bytes, "tokens_per_second": speed}


@torch.no_grad()
def likelihood(model: CausalLM, teacher: CausalLM, rows: Tensor) -> dict[str, float]:
    """Returns the `kl` and the `perplexity` of `measure`."""
    totals = torch.zeros(2, dtype=torch.float64)
    for ids in rows.to(model.device).long().split(_ROWS_AT_ONCE):
        loss = fused_linear_cross_entropy_loss(hidden_states(model, ids)[:, :-1], ids[:, 1:], model.lm_head.weight)
        totals += len(ids) * torch.stack([divergence(model, teacher, ids), loss]).cpu()
    kl, loss = totals / len(rows)
    return {"kl": kl.item(), "perplexity": loss.exp().item()}


def _cache_bytes(model: CausalLM, ids: Tensor) -> int:
    cache = model(ids[None].to(model.device), use_cache=True, logits_to_keep=1)[CACHE_KEY]
    return sum(x.nbytes for x in tensors_in(list(cache)))


def _decoding_speed(engine: Engine, prompt: list[int], requests: int) -> float:
    """Times steps once every prompt has been read. If the requests do not all fit, it times those that do."""
    prefill_steps = requests * (math.ceil(len(prompt) / _PREFILL_CHUNK) + 1)
    longest = prefill_steps + _WARM_UP_STEPS + _TIMED_STEPS + 2
    results = [engine.submit(prompt, max_new_tokens=longest, ignore_eos=True) for _ in range(requests)]
    for _ in range(prefill_steps + _WARM_UP_STEPS):
        engine.step()
    before, start = sum(len(result.token_ids) for result in results), time.perf_counter()
    for _ in range(_TIMED_STEPS):
        engine.step()
    return (sum(len(result.token_ids) for result in results) - before) / (time.perf_counter() - start)


def table(scores: dict[str, dict[str, Any]]) -> str:
    """Returns a Markdown table with a column for each named result of `measure`."""
    columns = [["", *_cells(next(iter(scores.values())))]]
    columns += [[name, *_cells(score).values()] for name, score in scores.items()]
    widths = [max(map(len, column)) for column in columns]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in zip(*columns, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cells(score: dict[str, Any]) -> dict[str, str]:
    context = max(score["recall"])
    return {
        "Softmax layers": str(len(score["softmax_layers"])),
        "KL from the teacher (nats)": f"{score['kl']:.3f}",
        "Perplexity": f"{score['perplexity']:.2f}",
        **{f"Needles found in {length:,} tokens": f"{share:.0%}" for length, share in score["recall"].items()},
        f"Cache at {context:,} tokens (MB)": f"{score['cache_bytes'] / 1e6:,.2f}",
        f"Decoding at {context:,} tokens (tokens/s)": f"{score['tokens_per_second']:,.0f}",
    }


def write_report(path: Path, scores: dict[str, dict[str, Any]], settings: dict[str, Any]) -> None:
    """Writes named results of `measure` to the JSON file `path`, and their plot beside it."""
    write_json(path, {"settings": settings} | scores)
    context = max(next(iter(scores.values()))["recall"])
    bars = {
        "kl": "KL from the teacher (nats)",
        "perplexity": "perplexity",
        "cache_bytes": f"cache at {context:,} tokens (bytes)",
        "tokens_per_second": f"decoding at {context:,} tokens (tokens/s)",
    }
    with plot(path, 1 + len(bars), width=3.2) as (recall, *panels):
        for name, score in scores.items():
            recall.plot([f"{length:,}" for length in score["recall"]], list(score["recall"].values()), "o-", label=name)
        recall.set(title="share of needles found", xlabel="tokens", ylim=(-0.05, 1.05))
        colors = [line.get_color() for line in recall.lines]
        for axes, (key, title) in zip(panels, bars.items(), strict=True):
            axes.bar(list(scores), [score[key] for score in scores.values()], color=colors)
            axes.set(title=title)
        for axes in (recall, *panels):
            axes.title.set_fontsize("medium")
