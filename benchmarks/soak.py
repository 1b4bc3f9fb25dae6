"""Ten thousand requests, a third of them abandoned, while the worker is killed now and then.

Exits 1 unless every request ends once, nothing is left, and memory and latency stay flat.
Usage: python benchmarks/soak.py [REQUESTS]
"""

import asyncio
import contextlib
import json
import logging
import random
import socket
import statistics
import sys
import time
from collections import Counter

import psutil
import uvicorn
from fastapi import FastAPI

import tailrace

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUESTS = int(sys.argv[1]) if sys.argv[1:] else 10_000
CLIENTS = 12
TENTH = REQUESTS // 10
# Only in the first half, so that the last worker lives long enough to show a leak.
KILLS = {TENTH * n // 2 + 7 for n in range(1, 10)}


class Endings(logging.Handler):
    def __init__(self):
        super().__init__()
        self.reasons, self.seen = Counter(), bytearray(REQUESTS)

    def emit(self, record):
        if record.event == "request ended":
            self.reasons[record.fields["reason"]] += 1
            self.seen[int(record.fields["request_id"])] += 1


async def request(port, number):
    """Returns the seconds that it took, or None if it was abandoned."""
    rng, abandoned = random.Random(number), number % 3 == 0
    shared = [1000 + rng.randrange(20)] * 32 * rng.randrange(3)
    body = {
        "prompt": shared + [rng.randrange(100, 49000) for _ in range(rng.randint(1, 10))],
        "max_tokens": 2000 if abandoned else 4,
        "ignore_eos": True,
        "stream": rng.random() < 0.7,
    }
    data, started = json.dumps(body), time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            f"X-Request-Id: {number}\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()
        )
        if abandoned:
            await asyncio.sleep(rng.uniform(0.05, 0.25))
            return None
        answer = await asyncio.wait_for(reader.read(), 60)
    assert b'"finish_reason":"length"' in answer, answer
    return time.perf_counter() - started


async def storm(engine, port):
    """Returns the median latency and the two processes' memory, for each tenth."""
    numbers, latencies, tenths = iter(range(REQUESTS)), [], []

    async def client():
        for number in numbers:
            pid = engine.snapshot().worker_pid
            if number in KILLS:
                psutil.Process(pid).kill()
            if number % TENTH == TENTH - 1:
                sizes = [psutil.Process(each).memory_info().rss / 1e6 for each in (None, pid)]
                tenths.append((statistics.median(latencies), *sizes))
                latencies.clear()
                print("{:6} {:6.3f} s  {:5.0f} MB {:5.0f} MB".format(number + 1, *tenths[-1]))
            if seconds := await request(port, number):
                latencies.append(seconds)

    print("  sent   median    server   worker")
    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return tenths


async def main():
    endings, logger = Endings(), logging.getLogger("tailrace")
    logger.addHandler(endings)
    logger.setLevel(logging.INFO)
    async with tailrace.Engine(MODEL, cache_tokens=2048) as engine:
        app = FastAPI()
        app.include_router(tailrace.server.router(engine))
        server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(server.serve([listener]))
            tenths = await storm(engine, listener.getsockname()[1])
            await asyncio.sleep(1)
            left = engine.snapshot()
            server.should_exit = True
            await serving

    latency, parent, worker = zip(*tenths, strict=True)
    print(dict(endings.reasons), f"{left.worker_restarts} restarts")
    checks = {
        "every request ended once": set(endings.seen) == {1},
        "none failed": set(endings.reasons) == {"length", "cancelled"},
        "every kill was mended": left.worker_restarts == len(KILLS),
        "no job is left": not (left.pending or left.active or left.parked),
        "no page is in use": left.pages_in_use == 0,
        "memory is flat": parent[-1] < 1.05 * parent[1] and worker[-1] < 1.05 * worker[5],
        "latency is flat": statistics.mean(latency[-3:]) < 1.25 * statistics.mean(latency[:3]),
    }
    for name, held in checks.items():
        print("holds" if held else "FAILS", name)
    return not all(checks.values())


sys.exit(asyncio.run(main()))
