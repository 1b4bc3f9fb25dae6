"""A server's second start, resident memory, idle CPU, and recovery from a killed worker.

Usage: python benchmarks/footprint.py MODEL [SERVE FLAGS]
"""

import itertools
import sys
import time

import httpx
import psutil

from tailrace.bench.local import serving

model, flags = sys.argv[1], sys.argv[2:]
with serving(model, flags):
    pass  # The first start may have to pack the weights.

started = time.perf_counter()
with serving(model, flags) as (url, pid), httpx.Client(base_url=url, timeout=600) as http:
    print(f"second start  {time.perf_counter() - started:.2f} s")
    body = {"messages": [{"role": "user", "content": "mill " * 190}], "max_tokens": 32}
    usage = http.post("/chat/completions", json=body | {"ignore_eos": True}).json()["usage"]
    processes = [psutil.Process(pid), *psutil.Process(pid).children()]
    sizes = [process.memory_info().rss / 1e6 for process in processes]
    print(
        f"resident      {sum(sizes):.0f} MB with {usage['total_tokens']} tokens cached",
        *map(round, sizes),
    )

    time.sleep(1)
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(5)
    print(f"idle CPU      {20 * (sum(sum(p.cpu_times()[:2]) for p in processes) - before):.1f}%")

    times = []
    body = {"prompt": "Once", "max_tokens": 20, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/completions", json=body) as stream:
        for _ in filter(None, stream.iter_lines()):
            times.append(time.perf_counter())
            if len(times) == 5:
                next(p for p in processes if "tailrace.worker" in p.cmdline()).kill()
    print(f"after a kill  {max(b - a for a, b in itertools.pairwise(times)):.2f} s")
