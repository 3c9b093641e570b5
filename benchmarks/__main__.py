"""Measures this package beside flash-linear-attention, each in a process of its own, and prints Markdown tables.

    pip install --no-deps --target /some/folder fla-core==0.6.2 flash-linear-attention==0.6.2
    python -m benchmarks speed accuracy --peer /some/folder --warm 300

On Hopper with Triton 3.6, upstream FLA's backward pass also needs `tilelang` to be importable. The suite `prefill`
also times FlashInfer, after `pip install flashinfer-python`.
"""

import argparse
import os
import re
import signal
import sys
import tempfile
from contextlib import ExitStack, closing
from importlib.util import find_spec
from pathlib import Path

from benchmarks.pool import FLASHINFER_SWITCH, LARGE, ROOT, Job, Library, Worker, warm
from benchmarks.tables import Figures

SUITES = (
    "speed",
    "prefill",
    "families",
    "softmax",
    "accuracy",
    "first_call",
    "scaling",
    "decode",
    "position",
    "loss",
    "step",
    "patched",
    "hybrid",
)
FRESH = ("first_call", "position", "patched")  # they depend on what their process has run, or change it
GIB = {"step": 18, "loss": 28, "patched": 28, "hybrid": 22, "scaling": 28}  # where a case needs more than 5
SLOW = "compiled|kda|gdn2|oja|precond|product|dplr|rwkv7|mesa|log_linear"  # to compile


def takes_part(library: Library, suite: str, case: str) -> bool:
    if library.name == "FlashQLA":
        return suite == "speed" and case in LARGE
    return library.name != "FlashInfer" or suite == "prefill"


def flashinfer_if_installed() -> list[Library]:
    if find_spec("flashinfer"):
        return [Library("FlashInfer", ROOT, ((FLASHINFER_SWITCH, "1"),))]
    print("FlashInfer is not installed, so `prefill` skips it: pip install flashinfer-python", file=sys.stderr)
    return []


def plan(workers: list[Worker], suite: str, only: str) -> list[Job]:
    """Waits for all the workers, so that none is still starting while another is timed."""
    jobs = []
    for worker in [worker.send(suite) for worker in workers]:
        library, listed = worker.library, worker.receive()
        if "error" in listed:
            print(f"{library.name} cannot run {suite}: {listed['error']}", file=sys.stderr)
        for case in listed.get("cases", ()):
            if re.search(only, case) and takes_part(library, suite, case):
                jobs.append(Job(library, suite, case, GIB.get(suite, 5)))
    return jobs


def longest_first(job: Job) -> tuple[bool, ...]:
    library = job.library.name
    return library != "FlashQLA", job.case != "compiled", library == "ours", not re.search(SLOW, job.case)


def start(libraries: list[Library], stack: ExitStack) -> list[Worker]:
    return [stack.enter_context(closing(Worker(library))) for library in libraries]


def run(libraries: list[Library], suites: list[str], only: str, seconds: float, figures: Figures) -> None:
    with ExitStack() as stack:
        shared, late = start(libraries, stack), set[Job]()
        if seconds:
            import torch

            jobs = [job for suite in suites if suite != "first_call" for job in plan(shared, suite, only)]
            gib = 0.85 * torch.cuda.mem_get_info()[0] / 2**30 if torch.cuda.is_available() else 0
            late = warm(sorted(jobs, key=longest_first), seconds, os.cpu_count() or 1, gib)
        for suite in suites:
            with ExitStack() as own:
                env = (("TRITON_CACHE_DIR", own.enter_context(tempfile.TemporaryDirectory())),)
                chosen = [x._replace(env=x.env + env) for x in libraries] if suite == "first_call" else libraries
                workers = start(chosen, own) if suite in FRESH else shared
                for job in plan(workers, suite, only):
                    worker = workers[chosen.index(job.library)]
                    row = {"error": "not warm in time"} if job in late else worker.send(suite, job.case).receive()
                    figures.add(job, row)
            print(figures.tables(suite), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--peer", type=Path, help="the folder that holds upstream's `fla`; without it, ours runs alone")
    parser.add_argument("--flash-qla", action="store_true", help="in `speed`, time upstream FLA with FlashQLA as well")
    parser.add_argument("--only", default="", help="a regular expression that picks cases")
    parser.add_argument("--json", type=Path, help="also write the figures here, after each row")
    parser.add_argument(
        "--warm",
        type=float,
        default=0,
        metavar="SECONDS",
        help="first compile and autotune the cases side by side, and leave out those that are not done by then",
    )
    args = parser.parse_args()
    if args.peer and not (args.peer / "fla").is_dir():
        parser.error(f"--peer: {args.peer} has no folder `fla`")
    if args.flash_qla and not (args.peer and "speed" in args.suites):
        parser.error("--flash-qla needs --peer and the suite `speed`")
    if args.warm < 0:
        parser.error(f"--warm: {args.warm} is negative")
    libraries = [Library("ours", ROOT)]
    if args.peer:
        libraries.append(Library("peer", args.peer.resolve(), (("FLA_FLASH_QLA", "0"),)))
    if args.flash_qla:
        libraries.append(Library("FlashQLA", args.peer.resolve(), (("FLA_FLASH_QLA", "1"),)))
    if "prefill" in args.suites:
        libraries += flashinfer_if_installed()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the workers are ended too
    figures = Figures(args.json)
    run(libraries, args.suites, args.only, args.warm, figures)
    sys.exit(not figures.complete("ours"))


if __name__ == "__main__":
    main()
