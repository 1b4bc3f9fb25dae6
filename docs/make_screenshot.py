"""Takes dashboard.png, of a real server under a made-up load. It runs for three minutes.

Usage: python docs/make_screenshot.py
"""

import asyncio
import contextlib
import random
import shutil
from pathlib import Path

import httpx
from playwright.async_api import async_playwright

from tailrace.bench.local import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOTES = "The mill stands by the river, and its wheel turns two pairs of stones. "
KINDS = ("chat", "summary", "story", "support")


async def ask(http, label, sentences, tokens, patience=None, **more):
    body = {"prompt": NOTES * 4 + f"{label}. " + NOTES * sentences, "max_tokens": tokens}
    with contextlib.suppress(httpx.TimeoutException):
        await http.post(
            "/completions",
            json=body | {"ignore_eos": True} | more,
            headers={"x-request-id": label},
            timeout=patience,
        )


async def traffic(http, seconds):
    """Then five jobs are left running, in a batch of four."""
    chance, tasks = random.Random(1), []
    for number in range(seconds // 4):
        sizes = chance.choice((0, 2, 8, 20)), chance.randint(30, 200)
        tasks.append(asyncio.create_task(ask(http, f"{chance.choice(KINDS)}-{number}", *sizes)))
        await asyncio.sleep(chance.uniform(1, 7))
    await asyncio.gather(
        *tasks,
        ask(http, "closed-tab", 2, 2000, patience=2),
        ask(http, "in-a-hurry", 2, 2000, timeout=1.5),
    )
    for kind, sentences, pause in zip(
        (*KINDS, "late"), (10, 30, 20, 110, 0), (2, 2, 2, 1, 1), strict=True
    ):
        tasks.append(asyncio.create_task(ask(http, f"{kind}-{len(tasks)}", sentences, 2000)))
        await asyncio.sleep(pause)
    return tasks


async def main(url):
    async with httpx.AsyncClient(base_url=url) as http, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page(viewport={"width": 1200, "height": 814})
        tasks = await traffic(http, 170)
        await page.goto(url.removesuffix("v1"))
        await page.wait_for_selector("canvas")
        await page.screenshot(path=Path(__file__).with_name("dashboard.png"))
        for task in tasks:
            task.cancel()


if __name__ == "__main__":
    with serving(MODEL, ["--threads=1", "--max-batch=4", "--cache-tokens=8192"]) as (address, _):
        asyncio.run(main(address))
