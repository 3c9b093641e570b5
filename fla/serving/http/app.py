"""The routes."""

import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from fla.serving.engine import Engine
from fla.serving.http.bodies import ChatBody, CompletionBody
from fla.serving.http.endpoint import Backend, Generation
from fla.serving.http.errors import ApiError
from fla.serving.http.limits import Limits
from fla.serving.http.served_model import ServedModel

__all__ = ["create_app"]


def create_app(engine: Engine, name: str, *, api_key: str | None = None, limits: Limits | None = None) -> FastAPI:
    """Returns an ASGI application that serves `engine`. While it runs, nothing else may step the engine.

    Args:
        engine: With a fast tokenizer, and any adapters loaded.
        name: The `model` that requests ask for. Adapters go by their own names.
        api_key: If given, every route but /health needs it as a bearer token.
        limits: The sizes beyond which requests are refused.
    """
    if api_key is not None and not api_key.strip():
        raise ValueError("`api_key` is empty: give a key, or None to serve without one")
    backend = Backend(ServedModel(engine, name, limits or Limits()))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        backend.thread.start()
        try:
            yield
        finally:
            await backend.thread.stop()

    async def check_key(request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if api_key is not None and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(_routes(backend), dependencies=[Depends(check_key)])
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)

    @app.get("/health")
    async def health() -> Response:
        if not backend.thread.is_alive:
            raise ApiError(503, "the engine has stopped")
        return JSONResponse({"status": "ok"})

    return app


def _routes(backend: Backend) -> APIRouter:
    router, model, created = APIRouter(), backend.model, int(time.time())

    def describe(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": created, "owned_by": "fla", "max_model_len": model.max_length}

    @router.post("/v1/chat/completions")
    async def chat() -> Response:
        return Generation(backend, ChatBody)

    @router.post("/v1/completions")
    async def complete() -> Response:
        return Generation(backend, CompletionBody)

    @router.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [describe(name) for name in model.names]})

    @router.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        model.check_name(name)
        return JSONResponse(describe(name))

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(backend.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{request.method} {request.url.path:.200}: {error.detail}")
    if not isinstance(error, ApiError):  # the server's log has the traceback
        error = ApiError(500, "the server failed on this request")
    return JSONResponse(error.body, error.status)
