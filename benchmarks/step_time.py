"""A step takes no longer with a cache ten times the size, or with 1,000 jobs queued.

Usage: python benchmarks/step_time.py
"""

import asyncio
import itertools
import random
import statistics
import time

import tailrace

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE_TOKENS = 2048


def fresh_prompt(length):
    return [random.randrange(100, 49000) for _ in range(length)]


async def fill(engine):
    """So that every new page must evict an old one."""
    for _ in range(engine.info.cache_tokens // 128 + 1):
        await engine.generate(fresh_prompt(128), max_tokens=1)


async def gaps(engine, queued):
    job = engine.generate(fresh_prompt(8), max_tokens=150, ignore_eos=True)
    waiting = [engine.generate(fresh_prompt(40), priority=1) for _ in range(queued)]
    times = [time.perf_counter() async for _ in job][30:]
    for each in waiting:
        each.cancel()
    while engine.snapshot().pending or engine.snapshot().active:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return [later - earlier for earlier, later in itertools.pairwise(times)]


async def main():
    options = {"max_batch": 1, "max_queue": 1000}
    async with (
        tailrace.Engine(MODEL, cache_tokens=CACHE_TOKENS, **options) as small,
        tailrace.Engine(MODEL, cache_tokens=10 * CACHE_TOKENS, **options) as large,
    ):
        await fill(small)
        await fill(large)
        cases = {"plain": (small, 0), "cache x 10": (large, 0), "1,000 queued": (small, 1000)}
        found = {name: [] for name in cases}
        for _, (name, case) in itertools.product(range(7), cases.items()):
            found[name] += await gaps(*case)
    plain = statistics.median(found["plain"])
    for name, values in found.items():
        median = statistics.median(values)
        ratio, worst = median / plain, max(values)
        print(f"{name:13} {1e3 * median:.2f} ms, {ratio:.2f} x; worst {1e3 * worst:.0f} ms")


asyncio.run(main())
