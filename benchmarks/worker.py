"""Answers the requests of a `benchmarks.pool.Worker`, a line each, on whichever `fla` is first on the path."""

import fcntl
import gc
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch

from benchmarks import meters
from benchmarks.pool import Row

LOCK = Path(tempfile.gettempdir(), f"fla-benchmarks-{os.getuid()}.lock")


@contextmanager
def turn() -> Iterator[None]:
    """An autotuner whose measurements overlap another's picks a bad configuration, and keeps it on disk."""
    with LOCK.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def tune_in_turns() -> None:
    """Makes Triton's autotuners compile all their candidates at once, and then measure each alone and briefly."""
    import triton.testing
    from triton.runtime.autotuner import Autotuner

    prune, try_one, do_bench = Autotuner.prune_configs, Autotuner._bench, triton.testing.do_bench

    def remember(tuner: Any, keywords: Any) -> Any:
        tuner.uncompiled = prune(tuner, keywords)
        return tuner.uncompiled

    def try_compiled(tuner: Any, *arguments: Any, config: Any, **keywords: Any) -> Any:
        if candidates := vars(tuner).pop("uncompiled", None):
            torch.cuda.empty_cache()
            # At a low priority, the threads take only the cores that other workers leave.
            threads = ThreadPoolExecutor(4, initializer=os.nice, initargs=(5,))
            with threads, triton.AsyncCompileMode(threads, ignore_errors=True):
                for candidate in candidates:
                    tuner.fn.run(*arguments, **keywords | candidate.all_kwargs() | {"warmup": True})
        return try_one(tuner, *arguments, config=config, **keywords)

    def measure(kernel: Callable[[], Any], *_: Any, **options: Any) -> Any:
        kernel()  # loads it, which the others need not wait for
        with turn():
            return do_bench(kernel, **options | {"warmup": 2, "rep": 10})

    Autotuner.prune_configs, Autotuner._bench, triton.testing.do_bench = remember, try_compiled, measure


@lru_cache(1)
def tune_inductor_in_turns() -> None:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    CachingAutotuner.bench = turn()(CachingAutotuner.bench)  # type: ignore[method-assign]


@lru_cache(1)
def cases(suite: str) -> dict[str, Callable[[], Row]]:
    """`suite` is a function of `benchmarks.suites`, or any "module:function"."""
    return dict(resolve_name(suite if ":" in suite else f"benchmarks.suites:{suite}")())


def answer(suite: str, case: str | None) -> Row:
    gpu = torch.cuda.is_available()
    try:
        if case is None:
            return {"cases": list(cases(suite))}
        if meters.WARMING and "compiled" in case:
            tune_inductor_in_turns()
        row = cases(suite)[case]()
        row.setdefault("device", meters.describe("cuda" if gpu else "cpu"))
    except Exception as error:
        row = {"error": meters.summarise(error)}
    gc.collect()
    try:
        if gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError as error:  # after an illegal access, nothing else works in this process
        row = {"error": meters.summarise(error)} | row | {"fatal": True}
    return row


def main() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print
    meters.WARMING = "--warm" in sys.argv
    if meters.WARMING:
        tune_in_turns()
    for line in sys.stdin:
        row = answer(*json.loads(line))
        for _ in range(20):  # the other workers may give some back
            if not meters.WARMING or "fatal" in row or "out of memory" not in row.get("error", ""):
                break
            print(f"{line.strip()} is waiting for memory", file=sys.stderr, flush=True)
            time.sleep(5)
            row = answer(*json.loads(line))
        print(json.dumps(row), file=replies, flush=True)


if __name__ == "__main__":
    main()
