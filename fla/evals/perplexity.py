"""`fla eval perplexity`: perplexity by position, in the memory of one chunk and the cache."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from fla.evals.command import parse
from fla.evals.inputs import documents, encode, first_tokens, load_model
from fla.evals.results import plot, write_json
from fla.models.base.cache import CACHE_KEY

_BIN_ENDS = 2 ** torch.arange(4, 40)  # of the number of tokens that a prediction has seen


def sequences(texts: Iterable[str], tokenizer: Any, length: int | None, join: bool) -> Iterator[Tensor]:
    """Each has up to `length` targets, and starts with the last token of the one before it in the same document."""
    start, ids = first_tokens(tokenizer), list[int]()
    for text in texts:
        ids += [tokenizer.eos_token_id] if ids and tokenizer.eos_token_id is not None else []
        ids += start + encode(tokenizer, text)
        whole = (len(ids) - 1) // length * length if length else 0
        yield from (torch.tensor(ids[: whole + 1]).unfold(0, length + 1, length) if length and whole else ())
        del ids[:whole]
        if not join:
            yield torch.tensor(ids)
            ids = []
    yield torch.tensor(ids)


@torch.no_grad()
def token_losses(model: Any, ids: Tensor, chunk: int) -> Iterator[tuple[int, Tensor]]:
    """Each chunk's first position and its losses."""
    cache = None
    for start in range(0, len(ids) - 1, chunk):
        piece = ids[start : start + chunk + 1].to(model.device)
        output = model(piece[None, :-1], use_cache=True, **{CACHE_KEY: cache})
        cache = output.get(CACHE_KEY)
        if cache is None:
            raise ValueError("it returns no cache")
        yield start, F.cross_entropy(output.logits[0].float(), piece[1:], reduction="none").cpu().double()


def _scores(total: Tensor, count: Tensor) -> dict[str, Any]:
    return {"tokens": int(count), "loss": float(total / count), "perplexity": float((total / count).exp())}


def measure(model: Any, texts: Iterable[Tensor], chunk: int, max_tokens: int | None) -> dict[str, Any]:
    totals, counts = torch.zeros(2, len(_BIN_ENDS), dtype=torch.float64)
    longest = 0
    with tqdm(total=max_tokens, unit="token", unit_scale=True) as bar:
        for ids in texts:
            for start, losses in token_losses(model, ids[: max_tokens and max_tokens - int(counts.sum()) + 1], chunk):
                if not losses.isfinite().all():
                    raise ValueError(f"a loss after position {start} is not finite")
                bins = torch.bucketize(start + 1 + torch.arange(len(losses)), _BIN_ENDS)
                totals.index_add_(0, bins, losses)
                counts += bins.bincount(minlength=len(counts))
                longest = max(longest, start + len(losses))
                bar.update(len(losses))
            if counts.sum() == max_tokens:
                break
    if not longest:
        raise ValueError("the text has no document of two tokens or more")
    parts = zip(_BIN_ENDS.clamp(max=longest).tolist(), totals, counts, strict=True)
    by_position = [{"up_to": end} | _scores(total, count) for end, total, count in parts if count]
    return _scores(totals.sum(), counts.sum()) | {"by_position": by_position}


def main(argv: list[str] | None = None) -> None:
    arguments = parse("perplexity", argv)
    model, tokenizer = load_model(arguments)
    texts = sequences(documents(arguments), tokenizer, arguments.length, arguments.join)
    try:
        result = measure(model, texts, arguments.chunk, arguments.max_tokens)
    except ValueError as error:
        sys.exit(f"Cannot score {arguments.model}: {error}")
    write_json(arguments.output, {"settings": vars(arguments)} | result)
    print(f"Perplexity {result['perplexity']:.4f} ({result['loss']:.4f} nats) over {result['tokens']:,} tokens")
    with plot(arguments.output) as (axes,):
        axes.plot(*([part[key] for part in result["by_position"]] for key in ("up_to", "perplexity")), marker=".")
        axes.set(title=arguments.model, xlabel="position", ylabel="perplexity", xscale="log")


if __name__ == "__main__":
    main()
