"""The thread that owns the engine. It never waits for a client, and the event loop never waits for a step."""

import asyncio
import logging
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import partial
from queue import SimpleQueue

from fla.serving.engine import Engine
from fla.serving.http.errors import ApiError
from fla.serving.request import Request, Update
from fla.serving.scheduler import QueueFull

_logger = logging.getLogger(__name__)
_MOST_FAILED_STEPS = 3  # that a job lives through; the engine retries a failed step from its requests' tokens
# An event costs the event loop about 0.1 ms, for which the engine's thread cannot have the interpreter. So with many
# streams, each gets its tokens in fewer and larger pieces.
_SECONDS_PER_EVENT = 0.5e-3

Updates = dict[int, list[Update]]  # by choice


class Job:
    """The engine's requests for one HTTP request, one for each choice. Its methods run in the event loop."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests, self.unfinished = requests, len(requests)
        self.failed_steps, self.next_delivery = 0, 0.0  # these two belong to the engine's thread
        self._unread: Updates = defaultdict(list)
        self._error: ApiError | None = None
        self._has_news = asyncio.Event()

    def deliver(self, updates: Updates) -> None:
        for choice, new in updates.items():
            if new[-1].finish_reason == "error":
                self.fail(ApiError(500, f"generation failed: {new[-1].result.error}"))
            self._unread[choice] += new
            self.unfinished -= new[-1].finish_reason is not None
        self._has_news.set()

    def fail(self, error: ApiError) -> None:
        self._error = self._error or error
        self._has_news.set()

    async def updates(self) -> AsyncIterator[Updates]:
        """Yields all that has arrived since the last time, so a slow reader gets fewer and larger pieces."""
        while self.unfinished or self._unread or self._error:
            await self._has_news.wait()
            self._has_news.clear()
            if self._error is not None:
                raise self._error
            unread, self._unread = self._unread, defaultdict(list)
            yield unread


class EngineThread:
    """Steps `engine` while it is busy. The public methods are called from the event loop."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None ends the thread
        self._owners: dict[int, tuple[Job, int]] = {}  # the job and the choice of each unfinished result
        self._held: dict[Job, Updates] = defaultdict(lambda: defaultdict(list))  # until their job's next delivery
        self._thread = threading.Thread(target=self._run, name="fla-engine", daemon=True)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    async def stop(self) -> None:
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join)

    def submit(self, job: Job) -> None:
        if not self.is_alive:
            raise ApiError(503, "the engine has stopped")
        self._commands.put(partial(self._enqueue, job))

    def cancel(self, job: Job) -> None:
        if job.unfinished:
            self._commands.put(partial(self._cancel, job))

    def _run(self) -> None:
        try:
            while self._obey_commands():
                if self._engine.busy:
                    self._step()
        finally:
            for job in self._jobs():
                self._loop.call_soon_threadsafe(job.fail, ApiError(503, "the engine has stopped"))

    def _obey_commands(self) -> bool:
        """Waits for one if the engine is idle. Returns whether to go on."""
        for _ in range(self._commands.qsize() or int(not self._engine.busy)):
            if (command := self._commands.get()) is None:
                return False
            command()
        return True

    def _jobs(self) -> set[Job]:
        return {job for job, _ in self._owners.values()}

    def _enqueue(self, job: Job) -> None:
        try:
            for choice, request in enumerate(job.requests):
                self._owners[request.result.id] = job, choice
                self._engine.enqueue(request)
        except QueueFull:
            self._fail(job, ApiError(429, "the engine's queue is full: try again later"))
        except Exception as error:
            _logger.exception("the engine refused a request")
            self._fail(job, ApiError(500, f"the engine refused the request: {error}"))

    def _cancel(self, job: Job) -> None:
        self._held.pop(job, None)
        for request in job.requests:
            self._owners.pop(request.result.id, None)
            self._engine.cancel(request.result)

    def _fail(self, job: Job, error: ApiError) -> None:
        self._loop.call_soon_threadsafe(job.fail, error)
        self._cancel(job)

    def _step(self) -> None:
        try:
            updates = self._engine.step()
        except Exception as error:
            _logger.exception("a step of the engine failed")
            for job in self._jobs():
                job.failed_steps += 1
                if job.failed_steps >= _MOST_FAILED_STEPS:
                    self._fail(job, ApiError(500, f"the engine keeps failing with {type(error).__name__}"))
            return
        for update in updates:
            if (owner := self._owners.get(update.result.id)) is not None:
                job, choice = owner
                self._held[job][choice].append(update)
                if update.finish_reason is not None:
                    job.next_delivery = 0.0
                    del self._owners[update.result.id]
        self._deliver_due()

    def _deliver_due(self) -> None:
        """A job's first token, and the end of each of its choices, are always due."""
        now, pause = time.perf_counter(), len(self._held) * _SECONDS_PER_EVENT
        due = {job: self._held.pop(job) for job in list(self._held) if job.next_delivery <= now}
        for job in due:
            job.next_delivery = now + pause
        if due:
            self._loop.call_soon_threadsafe(_deliver, due)  # one wake-up for the whole step


def _deliver(due: dict[Job, Updates]) -> None:
    for job, updates in due.items():
        job.deliver(updates)
