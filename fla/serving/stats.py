"""An engine's counters."""

from dataclasses import dataclass

__all__ = ["Stats"]


@dataclass
class Stats:
    waiting: int = 0
    running: int = 0
    finished: int = 0
    preemptions: int = 0
    prefilled_tokens: int = 0
    generated_tokens: int = 0
    seconds: float = 0.0  # spent in `step`
    prefix_hits: int = 0
    prefix_misses: int = 0
    cached_tokens: int = 0  # that the hits spared
    pool_bytes: int = 0  # allocated at the start
    prefix_cache_bytes: int = 0
    used_pages: int = 0  # by requests or by the prefix cache
    total_pages: int = 0
    graphs: int = 0
    drafted_tokens: int = 0
    accepted_drafts: int = 0

    @property
    def tokens_per_second(self) -> float:
        return self.generated_tokens / self.seconds if self.seconds else 0.0
