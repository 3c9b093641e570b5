"""The n-gram embeddings of Qwen4 with experts, whose hash functions follow from the config."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, count, islice

from fla.interop.convert.conversion import Conversion, SourceOptions

_OPTIONS = (
    "ple_embed_dim",
    "ple_conv_kernel_size",
    "ngram_size",
    "heads_per_ngram",
    "ngram_vocab_size_base",
    "make_ngram_vocab_size_divisible_by",
    "seed",
    "split_ngram_parts",
    "number_of_conv_states",
)
_SEED_STEP = 10007  # from one layer with n-grams to the next
_RENAMES = {r"ple_embedding\.ngram_embedding": "table", "ple": "ngrams"}


def add_ngrams(conversion: Conversion, source: SourceOptions) -> Conversion:
    """Returns `conversion` with an `NgramEmbedding` in each layer of `ple_layer_ids`, which count from 1."""
    source.accept(*_OPTIONS)
    if not source.ple_layer_ids:
        return conversion
    heads, primes = (source.ngram_size - 1) * source.heads_per_ngram, _primes_from(source.ngram_vocab_size_base)
    bound = max((2**63 - 1) // source.vocab_size // 2, 1)  # so that no id times its multiplier overflows
    eos = source.eos_token_id
    overrides, constants = list(conversion.fields["layer_overrides"]), {}
    for number, layer in enumerate(source.ple_layer_ids):
        draws = islice(_splitmix64(source.seed + _SEED_STEP * number), source.ngram_size)
        multipliers, sizes = [2 * (draw % bound) + 1 for draw in draws], list(islice(primes, heads))
        ngrams = {
            "multipliers": multipliers,
            "head_sizes": sizes,
            "head_dim": source.ple_embed_dim // heads,
            "boundary_token": eos[0] if isinstance(eos, list) else eos,
            "conv_size": source.ple_conv_kernel_size,
            "rows_multiple": source.make_ngram_vocab_size_divisible_by,
        }
        overrides.append({"layers": [layer - 1], "ngrams": ngrams})
        owner = f"model.layers.{layer - 1}.ple.ple_embedding"
        constants[f"{owner}.layer_multipliers"] = multipliers
        constants[f"{owner}.ngram_heads_vocab_sizes"] = sizes
        constants[f"{owner}.ngram_heads_offsets"] = list(accumulate(sizes[:-1], initial=0))
    return replace(
        conversion,
        fields=conversion.fields | {"layer_overrides": overrides},
        renames={**conversion.renames, **_RENAMES},
        constants=constants,
        table_shards=source.split_ngram_parts,
    )


def _primes_from(start: int) -> Iterator[int]:
    return (n for n in count(max(start, 2)) if all(n % divisor for divisor in range(2, math.isqrt(n) + 1)))


def _splitmix64(seed: int) -> Iterator[int]:
    """Yields the outputs of SplitMix64 (Steele et al., 2014) from the second on, as transformers draws them."""
    for step in count(2):
        x = (seed + step * 0x9E3779B97F4A7C15) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x = (x ^ x >> shift) * factor % 2**64
        yield x ^ x >> 31
