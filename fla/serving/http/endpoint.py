"""The life of one generation request, from its body to its last byte."""

import asyncio
import json
import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from fla.serving.http.bodies import Body, ChatBody, parse_body
from fla.serving.http.engine_thread import EngineThread, Job, Updates
from fla.serving.http.errors import ApiError
from fla.serving.http.metrics import Metrics
from fla.serving.http.served_model import Prepared, ServedModel

_DISCONNECTED = 499  # nginx's status, for the metrics alone
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Backend:
    """All that the requests share. Only the event loop touches it."""

    def __init__(self, model: ServedModel) -> None:
        self.model, self.thread, self.metrics = model, EngineThread(model.engine), Metrics(model.engine)
        self._pending = 0
        self.metrics.pending.set_function(lambda: self._pending)

    @contextmanager
    def admitted(self, replies: int) -> Iterator[None]:
        if self._pending + replies > self.model.limits.max_pending:
            raise ApiError(429, f"{self._pending} replies are pending: try again later", code="queue_full")
        self._pending += replies
        try:
            yield
        finally:
            self._pending -= replies


class Generation(Response):
    """Does all of a request's work as it is sent, so that one `finally` frees its slots however it ends."""

    def __init__(self, backend: Backend, kind: type[Body]) -> None:
        super().__init__()
        self._backend, self._kind = backend, kind
        self._start, self._is_streaming = time.perf_counter(), False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = 500
        try:
            await self._serve(scope, receive, send)
            status = 200
        except ClientDisconnect:
            status = _DISCONNECTED
        except ApiError as error:
            status = error.status
            if not self._is_streaming:
                raise
            await send({"type": "http.response.body", "body": _event(error.body)})
        finally:
            self._backend.metrics.requests.labels(status).inc()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        backend = self._backend
        body = parse_body(self._kind, await _read(Request(scope, receive), backend.model.limits.max_body_bytes))
        with backend.admitted(backend.model.count_choices(body)):
            # A worker thread competes with the engine's for the interpreter, which only slow work is worth.
            prepare = backend.model.prepare
            prepared = prepare(body) if body.is_quick_to_prepare else await run_in_threadpool(prepare, body)
            job = Job(prepared.requests)
            backend.thread.submit(job)
            answer = self._stream(body, prepared, job, send) if body.stream else self._gather(body, prepared, job)
            work, disconnect = asyncio.create_task(answer), asyncio.create_task(_disconnect(receive))
            try:
                done, _ = await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
            finally:
                work.cancel()
                disconnect.cancel()
                backend.thread.cancel(job)
        if work not in done:
            raise ClientDisconnect
        await work.result()(scope, receive, send)

    async def _updates(self, job: Job) -> AsyncIterator[Updates]:
        metrics, is_first = self._backend.metrics, True
        async for updates in job.updates():
            if is_first:
                metrics.first_token.observe(time.perf_counter() - self._start)
                is_first = False
            yield updates
        metrics.duration.observe(time.perf_counter() - self._start)

    async def _gather(self, body: Body, prepared: Prepared, job: Job) -> Response:
        gathered: Updates = defaultdict(list)
        async for updates in self._updates(job):
            for index, new in updates.items():
                gathered[index] += new

        def respond() -> Response:
            choices = [{"index": i, **choice.read(gathered[i], True)} for i, choice in enumerate(prepared.choices)]
            return JSONResponse(_head(body) | {"choices": choices, "usage": _usage(body, prepared)})

        return await run_in_threadpool(respond)  # with log-probabilities it may be megabytes

    async def _stream(self, body: Body, prepared: Prepared, job: Job, send: Send) -> Response:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._is_streaming, head = True, _head(body)
        async for updates in self._updates(job):
            choices = ({"index": i, **prepared.choices[i].read(new, False)} for i, new in updates.items())
            events = b"".join(_event(head | {"choices": [choice]}) for choice in choices)
            await send({"type": "http.response.body", "body": events, "more_body": True})
        has_usage = body.stream_options is not None and body.stream_options.include_usage
        usage = _event(head | {"choices": [], "usage": _usage(body, prepared)}) if has_usage else b""
        return _EndOfStream(usage + b"data: [DONE]\n\n")


class _EndOfStream(Response):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.body", "body": self.body})


async def _read(request: Request, limit: int) -> bytes:
    data, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= limit:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                break
    if max(declared, len(data)) > limit:
        raise ApiError(413, f"the body is larger than the limit of {limit} bytes")
    return bytes(data)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _event(payload: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n".encode()


def _head(body: Body) -> dict[str, Any]:
    prefix, kind = "cmpl", "text_completion"
    if isinstance(body, ChatBody):
        prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": body.model}


def _usage(body: Body, prepared: Prepared) -> dict[str, Any]:
    """A prompt counts once, whatever `n` is."""
    firsts = prepared.requests[:: body.n]
    prompt, new = sum(request.prompt_length for request in firsts), sum(r.generated for r in prepared.requests)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": new,
        "total_tokens": prompt + new,
        "prompt_tokens_details": {"cached_tokens": sum(request.result.cached_tokens for request in firsts)},
    }
