"""The processes that run cases, and the warm-up that compiles in many of them at once. It imports no library."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

LARGE = ("train", "long", "grouped", "packed")  # the cases of `speed` that get a geometric mean
FLASHINFER_SWITCH = "BENCHMARK_FLASHINFER"  # set for the worker that times it
ROOT = Path(__file__).parents[1]
Row = dict[str, Any]


class Library(NamedTuple):
    name: str
    path: Path  # holds its `fla`
    env: tuple[tuple[str, str], ...] = ()


class Job(NamedTuple):
    library: Library
    suite: str
    case: str
    gib: float = 5  # of the GPU's memory


class Worker:
    """A `benchmarks.worker` on one library. If it dies, the next request starts another."""

    def __init__(self, library: Library, *flags: str) -> None:
        self.library, self.flags = library, flags
        self.start()

    def start(self) -> None:
        inherited = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
        env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(self.library.path), *inherited, str(ROOT)])}
        self.folder = tempfile.TemporaryDirectory()  # not the checkout, whose `fla` would come first
        self.process: Any = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", *self.flags],
            env=env | dict(self.library.env),
            cwd=self.folder.name,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def kill(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)  # with its compilers

    def close(self) -> None:
        self.kill()
        self.process.wait()
        self.folder.cleanup()

    def fileno(self) -> int:
        return self.process.stdout.fileno()

    def send(self, suite: str, case: str | None = None) -> "Worker":
        """Asks for a case's row, or for the suite's `{"cases": names}`."""
        if self.process.returncode is not None:
            self.start()
        with suppress(BrokenPipeError):  # `receive` reports it
            os.write(self.process.stdin.fileno(), json.dumps([suite, case]).encode() + b"\n")
        return self

    def receive(self, seconds: float | None = None) -> Row:
        answered = select.select([self], [], [], None if seconds is None else max(seconds, 0))[0]
        line = self.process.stdout.readline() if answered else b""
        row = json.loads(line) if line else {"error": "its process died" if answered else "out of time", "fatal": True}
        if row.pop("fatal", False):
            self.close()
        return row


def warm(jobs: Iterable[Job], seconds: float, cores: int, gib: float) -> set[Job]:
    """Runs each job once, starting them in order as cores and memory allow. Returns those not done in time."""
    waiting, running, start = list(jobs), dict[Worker, tuple[Job, float]](), time.monotonic()
    free: list[Worker] = []
    with ExitStack() as workers:
        while (waiting or running) and (now := time.monotonic() - start) < seconds:
            while waiting and len(running) < cores:
                if running and waiting[0].gib + sum(job.gib for job, _ in running.values()) > gib:
                    break
                job = waiting.pop(0)
                worker = next((worker for worker in free if worker.library == job.library), None)
                if worker is None:
                    workers.callback((worker := Worker(job.library, "--warm")).close)
                else:
                    free.remove(worker)
                running[worker.send(job.suite, job.case)] = job, now
            for worker in free:
                worker.close()
            free = select.select(list(running), [], [], seconds - now)[0]
            for worker in free:
                (job, began), error = running.pop(worker), worker.receive().get("error", "")
                _say(job, f"warmed from {began:.0f} to {time.monotonic() - start:.0f} s. {error}")
        for worker in running:  # all at once, as each is slow to let go of the GPU
            worker.kill()
    late = [job for job, _ in running.values()] + waiting
    for job in late:
        _say(job, "not warm in time")
    return set(late)


def _say(job: Job, news: str) -> None:
    print(f"{job.library.name}, {job.suite}, {job.case}: {news}", file=sys.stderr, flush=True)
