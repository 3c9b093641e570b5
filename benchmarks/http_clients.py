"""Streams many completions at once from a local server, and notes when each event arrives. It loads no torch.

Reads the port and the bodies as JSON from standard input, and prints each request's times.
"""

import asyncio
import json
import sys
import time
from typing import Any


async def stream(port: int, body: bytes, start: float) -> dict[str, Any]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Length: {len(body)}"
    writer.write(f"{head}\r\n\r\n".encode() + body)
    times, last = [], b""
    async for line in reader:
        if line.startswith(b"data: {"):
            times.append(time.perf_counter() - start)
            last = line
    writer.close()
    return {"times": times[:-1], "tokens": json.loads(last.removeprefix(b"data: "))["usage"]["completion_tokens"]}


async def stream_all(port: int, bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    encoded = [json.dumps(body | streaming).encode() for body in bodies]
    start = time.perf_counter()
    return await asyncio.gather(*(stream(port, body, start) for body in encoded))


if __name__ == "__main__":
    print(json.dumps(asyncio.run(stream_all(**json.load(sys.stdin)))))
