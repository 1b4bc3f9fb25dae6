"""The page, in Chromium."""

import asyncio
import contextlib
import re

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.programs import program
from tests.support.server import ENDLESS, serving
from tests.support.tabby import fill
from tests.support.waiting import until

QUICKER_POLLS = "const later = setTimeout; setTimeout = (work, ms) => later(work, ms / 4);"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
async def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@contextlib.asynccontextmanager
async def opened(browser, server, key, **device):
    """Fails on a script's error, on a breach of the page's policy, and on any other site."""
    page, faults = await browser.new_page(**device), []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda sent: sent.url.startswith(server.url) or faults.append(sent.url))
    try:
        await page.add_init_script(QUICKER_POLLS)
        await page.goto(server.url)
        if key:
            await enter_key(page, key)
        yield page
    finally:
        await page.close()
    assert faults == []


async def enter_key(page, key):
    await expect(page.get_by_label("Key", exact=True)).to_be_focused()
    await page.keyboard.type(key)
    await page.keyboard.press("Enter")


@contextlib.asynccontextmanager
async def another_client(server, key, request_id):
    headers = {"authorization": f"Bearer {key}", "x-request-id": request_id}
    reply = asyncio.create_task(server.http.post("/v1/completions", json=ENDLESS, headers=headers))

    async def running():
        return any(job["completion_tokens"] for job in await server.requests())

    try:
        await until(running)
        yield reply
    finally:
        reply.cancel()
        await server.idle()


def rows(page, heading):
    return page.get_by_role("list", name=heading).get_by_role("listitem")


async def test_chat_then_stop_and_markup_stays_text(browser, watched):
    async with opened(browser, watched, "first") as page:
        await page.get_by_role("link", name="Chat").click()
        await page.get_by_label("temperature", exact=True).fill("0")
        message, replies = page.get_by_label("Message", exact=True), page.locator(".assistant")
        await message.fill("What is the capital of France?")
        await message.press("Enter")
        await expect(replies.first).to_contain_text(re.compile(r"Paris.*stop · \d+ tokens", re.S))

        # The model is made to write markup too, and not to end.
        async def with_markup(route):
            pattern = re.escape(MARKUP) + "( [a-z]{1,9}){3000}"
            body = route.request.post_data_json
            assert [each["role"] for each in body["messages"]] == ["user", "assistant", "user"]
            await route.continue_(post_data=body | {"regex": pattern, "loop_detect_window": 0})

        await page.route("**/v1/chat/completions", with_markup)
        await message.fill(MARKUP)
        await page.get_by_role("button", name="Send").click()
        await expect(replies.last).to_contain_text(MARKUP)
        (job,) = await watched.requests()
        await page.get_by_role("button", name="Stop").click()
        await expect(replies.last.locator(".note")).to_have_text("stopped")
        assert (await watched.ending(job["request_id"]))["reason"] == "cancelled"
        await expect(page.locator(".user").last).to_have_text(MARKUP)
        await expect(page.get_by_role("log").locator("img, b")).to_have_count(0)

        await page.get_by_role("link", name="Engine").click()
        await expect(rows(page, "Recent endings").first).to_contain_text("cancelledby a disconnect")
        await expect(rows(page, "Live jobs")).to_have_count(0)


async def test_an_admin_cancels_another_client_s_job_by_keyboard(browser, watched):
    async with (
        opened(browser, watched, "chief") as page,
        another_client(watched, "second", MARKUP) as reply,
    ):
        job = rows(page, "Live jobs")
        await expect(job).to_contain_text(f"key-2 {MARKUP}decoding")
        await expect(job.get_by_role("img")).to_have_accessible_name(
            re.compile("queued .*, prefill .*, decoding")
        )
        await expect(page.locator("canvas")).to_have_count(3)
        await expect(page.locator("#throughput-chart")).to_contain_text(re.compile(r"[1-9]\d* tok"))
        await page.get_by_role("heading", name="Live jobs").focus()
        await page.keyboard.press("Tab")
        shown = await job.inner_text()
        await expect(job).not_to_have_text(shown, use_inner_text=True)  # The focus must outlast it.
        await page.keyboard.press("Enter")
        assert (await reply).status_code == 499
        ending = rows(page, "Recent endings").first
        await expect(ending).to_contain_text(f"{MARKUP}cancelledby DELETE from admin-1")
        await expect(page.locator("main img, main b")).to_have_count(0)


async def test_on_a_phone_a_key_sees_only_its_own_and_a_restart(browser, watched):
    phone = {"viewport": {"width": 360, "height": 700}, "color_scheme": "dark"}
    await watched.complete(prompt="The admin's own", max_tokens=1)
    async with opened(browser, watched, "wrong", **phone) as page:
        await expect(page.get_by_role("alert")).to_have_text("The server does not know that key.")
        await enter_key(page, "first")
        async with another_client(watched, "second", "theirs"):
            await expect(page.locator("#running")).to_have_text("1")
            await expect(rows(page, "Live jobs")).to_have_count(0)
            watched.worker().kill()
            await expect(rows(page, "Worker restarts")).to_contain_text("the worker died (Killed")
        assert "tailrace_worker_restarts_total 1.0" in (await watched.http.get("/metrics")).text
        await expect(page.locator("#health")).to_have_text("healthy")
        await expect(page.locator("#endings")).not_to_contain_text(re.compile("key-2|admin-1"))
        await expect(page.get_by_role("link", name="Models")).to_have_count(0)

        async with another_client(watched, "first", "long" * 30):
            await expect(rows(page, "Live jobs").get_by_role("button")).to_be_visible()
            assert await page.evaluate("() => document.documentElement.scrollWidth") == 360

        await page.context.set_offline(True)
        await expect(page.get_by_role("alert")).to_contain_text("out of date")


async def test_models_are_loaded_and_the_counts_outlive_them(browser, tiny, tmp_path):
    fill(tmp_path, {"models/one": tiny, "models/two": tiny, "models/empty/notes.txt": ""})
    with serving(None, "--model-name=one", "--disable-auth", "--threads=1", cwd=tmp_path) as server:
        async with opened(browser, server, key=None) as page:
            await server.complete(prompt="Once", max_tokens=3, ignore_eos=True)
            await page.get_by_role("link", name="Models").click()
            await page.get_by_role("button", name="Load empty").click()
            await expect(page.get_by_role("alert")).to_contain_text("one is still served")
            await page.get_by_role("button", name="Load two").click()
            unload = page.get_by_role("button", name="Unload two")
            await expect(unload).to_be_enabled()
            reply = await server.complete(prompt="Once", max_tokens=4, ignore_eos=True)
            assert reply["model"] == "two"
            page.once("dialog", lambda question: question.accept())
            await unload.click()
            await expect(page.locator("#health")).to_have_text("no model")
            await page.get_by_role("link", name="Engine").click()
            await expect(rows(page, "Recent endings")).to_have_count(2)
        assert "tailrace_generated_tokens_total 7.0" in (await server.http.get("/metrics")).text


@pytest.mark.parametrize("name", ["none.js", "..%2Froutes.py", "uplot"])
async def test_only_the_page_s_files_are_served(watched, name):
    assert (await watched.http.get(f"/dashboard/static/{name}")).status_code == 404
