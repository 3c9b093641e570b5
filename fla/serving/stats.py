"""An engine's counters."""

from dataclasses import dataclass

__all__ = ["Stats"]


@dataclass
class Stats:
    """An engine's counters.

    Attributes:
        waiting, running, finished: Requests in each state.
        preemptions: Times that a running request had to give up its pages.
        prefilled_tokens, generated_tokens: Prompt tokens read, and new tokens.
        seconds: Spent in `step`.
        prefix_hits, prefix_misses: Lookups in the prefix cache.
        cached_tokens: Prompt tokens that the hits spared.
        pool_bytes: Allocated at the start.
        prefix_cache_bytes: Held by the prefix cache.
        used_pages, total_pages: Of the KV cache. Requests and the prefix cache both use pages.
        graphs: Captured CUDA graphs.
        drafted_tokens, accepted_drafts: Of speculative decoding.
    """

    waiting: int = 0
    running: int = 0
    finished: int = 0
    preemptions: int = 0
    prefilled_tokens: int = 0
    generated_tokens: int = 0
    seconds: float = 0.0
    prefix_hits: int = 0
    prefix_misses: int = 0
    cached_tokens: int = 0
    pool_bytes: int = 0
    prefix_cache_bytes: int = 0
    used_pages: int = 0
    total_pages: int = 0
    graphs: int = 0
    drafted_tokens: int = 0
    accepted_drafts: int = 0

    @property
    def tokens_per_second(self) -> float:
        return self.generated_tokens / self.seconds if self.seconds else 0.0
