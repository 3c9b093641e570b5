"""The measurements. They use only public names, so they run on whichever `fla` is first on the path."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F

import fla
from benchmarks.families import cases, measure
from benchmarks.meters import Work, describe, floor_ms, free_leftovers, peak_mib, wall_ms
from benchmarks.pool import LARGE
from benchmarks.prefill import prefill
from benchmarks.softmax import softmax
from benchmarks.training import hybrid, loss, patched, step
from fla import ops

__all__ = ["hybrid", "loss", "patched", "prefill", "softmax", "step"]  # suites too, which the worker looks up here

Row = dict[str, Any]
Cases = Iterator[tuple[str, Callable[[], Row]]]
SHAPES = {  # batch, length, key heads, value heads, K, V, packed documents
    "train": (8, 4096, 16, 16, 128, 128, 0),
    "long": (1, 32768, 16, 16, 128, 128, 0),
    "grouped": (2, 8192, 16, 32, 128, 128, 0),
    "packed": (1, 32768, 16, 16, 128, 128, 24),
    "narrow": (1, 32768, 2, 8, 128, 128, 0),
    "wide": (4, 4096, 6, 6, 256, 512, 0),
    "short": (1, 512, 16, 16, 128, 128, 0),
    "heads of 64": (8, 4096, 32, 32, 64, 64, 0),
    "heads of 256": (8, 4096, 8, 8, 256, 256, 0),
}
PER_TOKEN = ("q", "k", "v", "g", "beta")


def inputs(
    shape: tuple[int, ...], device: str = "cuda", op: str = "gated_delta_rule", dtype: torch.dtype = torch.bfloat16
) -> Row:
    batch, length, heads, value_heads, keys, values, documents = shape
    torch.manual_seed(0)
    draw = partial(torch.randn, batch, length, device=device, dtype=dtype)
    given: Row = {"q": draw(heads, keys), "k": draw(heads, keys), "v": draw(value_heads, values)}
    given["beta"] = draw(value_heads).sigmoid()
    # From almost no decay to a strong one, as the heads of trained models are.
    rates = torch.logspace(-4, 0, value_heads, device=device)
    given["g"] = -F.softplus(draw(value_heads).float()) * rates
    if op == "kda":
        given["g"] = -F.softplus(draw(value_heads, keys).float()) * rates[:, None]
    if documents:
        cuts = (torch.randperm(length - 1)[: documents - 1].sort().values + 1).tolist()
        given["cu_seqlens"] = torch.tensor([0, *cuts, length], device=device)
    if op == "simple_gla":
        return {name: x for name, x in given.items() if name != "beta"}
    return given | {"use_qk_l2norm_in_kernel": True}


def passes(given: Row, op: str = "gated_delta_rule") -> tuple[Work, Work]:
    """The forward pass alone, and with the backward."""
    leaves, do = [given[name].requires_grad_() for name in PER_TOKEN if name in given], torch.randn_like(given["v"])
    call = partial(getattr(ops, f"chunk_{op}"), **given, output_final_state=True)
    return torch.no_grad()(call), lambda: torch.autograd.grad(call()[0], leaves, do)


def floors(given: Row) -> Row:
    """Each pass reads its inputs and writes its outputs once. The backward reads `do` and writes the gradients."""
    q, v = given["q"], given["v"]
    sequences = len(given["cu_seqlens"]) - 1 if "cu_seqlens" in given else len(q)
    read = sum(given[name].nbytes for name in PER_TOKEN if name in given)
    forward = read + v.nbytes + 4 * sequences * q.shape[3] * v[0, 0].numel()
    return {"forward floor ms": floor_ms(forward), "both floor ms": floor_ms(forward + 2 * read + v.nbytes)}


def speed() -> Cases:
    """The gated delta rule, unless the row names another op."""

    def row(shape: str, op: str = "gated_delta_rule", dtype: torch.dtype = torch.bfloat16) -> Row:
        given = inputs(SHAPES[shape], op=op, dtype=dtype)
        floor = floors(given)
        return measure(partial(passes, given, op)) | floor

    yield from ((shape, partial(row, shape)) for shape in SHAPES)
    yield "float16", partial(row, "train", dtype=torch.float16)
    yield from ((f"kda: {shape}", partial(row, shape, "kda")) for shape in LARGE)
    yield "simple_gla: train", partial(row, "train", "simple_gla")


def families() -> Cases:
    return ((name, partial(measure, build)) for name, build in cases().items())


def accuracy() -> Cases:
    """Relative L2 errors in thousandths, against the token loop in float64, on 512 tokens."""
    from tests.ops.core.reference import expected, results
    from tests.support.compare import relative_error

    def row(
        shape: str,
        decay: float | None = None,
        beta: float | None = None,
        spread: float | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Row:
        given = inputs((1, 512, *SHAPES[shape][2:6], min(SHAPES[shape][6], 3)), dtype=dtype)
        if decay is not None:
            given["g"].fill_(decay)
        if beta is not None:
            given["beta"].fill_(beta)
        if spread is not None:
            given["q"] = given["k"] = given["k"][:, :1] + spread * given["q"]
        found, wanted = results(ops.chunk_gated_delta_rule, given, through_state=False), expected(given, False)
        return {name: 1e3 * relative_error(found[name], value) for name, value in wanted.items()}

    shapes = "train", "grouped", "packed", "wide", "heads of 64", "heads of 256"
    yield from ((shape, partial(row, shape)) for shape in shapes)
    yield "float16", partial(row, "train", dtype=torch.float16)
    if hasattr(fla, "patch"):  # only this package computes in float64
        yield from ((f"{shape}, whole", partial(whole_errors, SHAPES[shape])) for shape in LARGE)
    yield "no decay", partial(row, "train", 0.0)
    yield "strong decay", partial(row, "train", -10.0)
    yield "similar keys", partial(row, "train", spread=0.3)
    yield "repeated keys", partial(row, "train", -0.001, 0.85, 0.0)
    yield "similar keys, beta 1.9", partial(row, "train", -0.001, 1.9, 0.1)


def whole_errors(shape: tuple[int, ...], device: str = "cuda") -> Row:
    """As `accuracy`, at full length, against the chunked PyTorch path in float64. That takes four heads at a time."""
    given = inputs(shape, device)
    tensors = [given.pop(name) for name in PER_TOKEN]
    tensors.append(torch.randn_like(tensors[2]))
    function: Any = partial(ops.chunk_gated_delta_rule, **given, output_final_state=True)

    def run(*parts: torch.Tensor) -> list[torch.Tensor]:
        leaves = [x.detach().requires_grad_() for x in parts[:-1]]
        o, state = function(*leaves)
        return [o.detach(), state.detach().transpose(1, 2), *torch.autograd.grad(o, leaves, parts[-1])]

    shares = zip(*(x.chunk(shape[2] // 4, 2) for x in tensors), strict=True)
    wanted = (
        torch.cat(parts, 2) for parts in zip(*(run(*(x.double() for x in share)) for share in shares), strict=True)
    )
    found = zip(("o", "state", *(f"d{name}" for name in PER_TOKEN)), run(*tensors), wanted, strict=True)
    return {name: 1e3 * float((x - exact).norm() / exact.norm()) for name, x, exact in found}


def first_call() -> Cases:
    """The two shapes share no kernel."""

    def row(shape: str) -> Row:
        both, seconds = passes(inputs(SHAPES[shape]))[1], []

        def timed() -> None:
            start = time.perf_counter()
            both()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)

        first = peak_mib(timed)
        return {"seconds": seconds[0], "peak MiB": first, "peak MiB of the next": peak_mib(both)}

    return ((f"{shape}, empty kernel cache", partial(row, shape)) for shape in ("train", "wide"))


def scaling() -> Cases:
    """Forward and backward at a length, and how much more ten times that length takes."""

    def row(device: str, batch: int, length: int, heads: int, size: int) -> Row:
        figures = []
        for tokens in (length, 10 * length):
            both = passes(inputs((batch, tokens, heads, heads, size, size, 0), device))[1]
            figures.append((wall_ms(both, 3, 5, device), peak_mib(both, device)))
        (ms, mib), (more_ms, more_mib) = figures
        return {"ms": ms, "MiB": mib, "time": more_ms / ms, "memory": more_mib / mib, "device": describe(device)}

    yield "cpu: 1 × 2048, 4 heads of 64", partial(row, "cpu", 1, 2048, 4, 64)
    if torch.cuda.is_available():
        yield "gpu: train", partial(row, "cuda", 8, 4096, 16, 128)
        yield "gpu: long", partial(row, "cuda", 1, 32768, 16, 128)


def decoder() -> tuple[Any, Callable[..., Any]]:
    """A model of 24 layers and width 1024, and its greedy `generate`."""
    from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM

    config = GatedDeltaNetConfig(hidden_size=1024, num_hidden_layers=24, num_heads=8, head_dim=128, expand_v=1)
    with torch.device("cuda"):
        model = GatedDeltaNetForCausalLM(config).bfloat16().eval()

    def generate(prompt: torch.Tensor, new: int = 128, **keywords: Any) -> Any:
        lengths = {"max_new_tokens": new, "min_new_tokens": new, "attention_mask": torch.ones_like(prompt)}
        return model.generate(prompt, do_sample=False, pad_token_id=0, **lengths, **keywords)

    return model, generate


def decode() -> Cases:
    """Plain `generate` of 128 tokens after a prompt of 128, which is counted in."""
    build = cache(decoder)

    def row(batch: int) -> Row:
        model, generate = build()
        weights = sum(p.nbytes for name, p in model.named_parameters() if "embeddings" not in name)
        ms = wall_ms(partial(generate, torch.randint(3, 32000, (batch, 128), device="cuda")), 1, 1) / 128
        moved = weights + 2 * batch * 24 * 8 * 128 * 128 * 4  # each state is read and written
        return {"ms a token": ms, "share of the GPU's copy bandwidth": f"{floor_ms(moved) / ms:.1%}"}

    return ((f"batch {batch}", partial(row, batch)) for batch in (1, 64))


def position() -> Cases:
    """128 more tokens on a cache that has seen 1,000 and 100,000. The two take turns, so drift affects both."""
    build = cache(decoder)

    def resume(length: int) -> Work:
        model, generate = build()
        prompt = torch.randint(3, 32000, (1, length + 1), device="cuda")
        with torch.no_grad():
            past = model(prompt[:, :-1], use_cache=True, logits_to_keep=1).past_key_values
        return lambda: generate(prompt, past_key_values=copy.deepcopy(past))

    def row() -> Row:
        works = resume(1_000), resume(100_000)
        rounds = [[wall_ms(work, 1, 1) / 128 for work in works] for _ in range(7)]
        near, far = (median(times) for times in zip(*rounds, strict=True))
        free_leftovers()
        held = torch.cuda.memory_allocated() / 2**20
        least, most = (held + peak_mib(work) for work in works)
        return {"ms a token at 1,000": near, "at 100,000": far, "peak MiB at 1,000": least, "MiB at 100,000": most}

    yield "batch 1", row
