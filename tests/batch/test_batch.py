import contextlib
import json
import os
import pty
import subprocess
import time
from pathlib import Path

import pytest

from tailrace.batch import lines
from tailrace.batch.output import Output
from tailrace.batch.run import Answerer
from tailrace.core.errors import EngineUnavailable, StartupError
from tailrace.engine.engine import Engine
from tests.support.models import HELLO, REAL
from tests.support.server import TAILRACE
from tests.support.waiting import is_idle, until

EXAMPLE = Path(__file__).parents[2] / "examples/requests.jsonl"


def request(label, url="/v1/completions", method="POST", **body):
    body = {"prompt": "Once", "max_tokens": 1} | body if url == "/v1/completions" else body
    return json.dumps({"custom_id": label, "method": method, "url": url, "body": body}).encode()


def answers_in(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


async def answered(engine, texts, only_model=None):
    every_line, found = [lines.Line(*each) for each in enumerate(texts, 1)], []
    by_id = lines.identified(every_line, REAL)
    await Answerer(engine, every_line, only_model).answer_all(by_id, 4, found.append)
    return sorted(found, key=lambda answer: by_id[answer["id"]].number)


def test_the_example_at_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    command = [*TAILRACE, "batch", EXAMPLE, "-o", tmp_path / "out"]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as run:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # How Linux says that the other end has closed.
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    assert run.returncode == 0 and b"0/2" in shown and b"2 lines, 0 failed." in shown
    bodies = {a["custom_id"]: a["response"]["body"] for a in answers_in(tmp_path / "out")}
    assert "Paris" in bodies["france"]["choices"][0]["message"]["content"]
    assert bodies["days"]["choices"][0]["text"] == " Wednesday"


def test_a_killed_run_goes_on_with_no_line_lost_or_doubled(tiny, tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    texts = [request(n, max_tokens=40, ignore_eos=True) for n in range(40)]
    source.write_bytes(b"\n".join([b"not JSON", *texts]))
    command = [*TAILRACE, "batch", source, "-o", output, f"--model={tiny}", "--max-batch=2"]
    with subprocess.Popen(command) as first:
        while not (output.exists() and output.read_bytes().count(b"\n") > 5):
            assert first.poll() is None
            time.sleep(0.01)
        first.kill()
    kept = output.read_bytes().splitlines(keepends=True)[:5]
    output.write_bytes(b"".join(kept) + kept[-1][:-30])  # As if it died in a write.
    taken = json.loads(kept[-1])["custom_id"]
    source.write_bytes(b"\r\n".join([request("added"), request(taken), b"not JSON", *texts]))

    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stderr == f"{output}: 43 lines, 2 failed, 5 from an earlier run.\n"
    assert output.read_bytes().startswith(b"".join(kept))
    answers = answers_in(output)
    labels = [answer["custom_id"] for answer in answers if not answer["error"]]
    assert (len(answers), sorted(labels, key=str)) == (43, [*sorted(range(40), key=str), "added"])


async def test_each_bad_line_gets_its_error_and_the_others_their_answers(engine):
    cases = [
        (request("text", stream=None), None),
        (request("chat", "/v1/chat/completions", messages=HELLO, max_tokens=1), None),
        (request("responses", "/v1/responses", input="Hi", max_output_tokens=1), None),
        (request("messages", "/v1/messages", "post", messages=HELLO, max_tokens=1), None),
        (b'{"custom_id": "cut", "url"', "not a JSON object"),
        (b'{"custom_id": "cut", "url"', "not a JSON object"),
        (b'{"custom_id": "caf\xe9"}', "not a JSON object"),
        (b"[" * 100_000, "JSON object"),
        (request(None), "custom_id: it is required"),
        (request("text"), "custom_id: line 1 has it already"),
        (b'{"custom_id": "bare"}', "url: it is required"),
        (request("url", "/v1/images"), "url: it must be one of"),
        (request("get", method="GET"), "method: it must be POST"),
        (request("stream", stream=True), "cannot be streamed"),
        (request("other", model="gpt-4o"), "give --model"),
        (request("top_p", top_p=4), "top_p"),
        (request("long", prompt=[[5] * 9000, [5]], max_tokens=4000), "context"),
        (request("late", timeout=0.001, max_tokens=4000, ignore_eos=True), "timed out"),
    ]
    answers = await answered(engine, [text for text, _ in cases], only_model=REAL)
    for number, (answer, (_, said)) in enumerate(zip(answers, cases, strict=True), 1):
        assert (answer["response"]["status_code"] == 200) == (said is None), answer
        if said:
            assert said in answer["error"]["message"] and answer["error"]["line"] == number
    await until(lambda: is_idle(engine))


async def test_a_line_is_not_blamed_for_an_engine_that_is_gone():
    with pytest.raises(EngineUnavailable):
        await answered(Engine(REAL), [request("fine")])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_like_a_clean_one(tmp_path, encoding):
    text = EXAMPLE.read_text().replace("\n", " \r\n\r\n")
    (tmp_path / "in").write_bytes(text.encode(encoding))
    theirs, clean = (lines.identified(lines.read(p), REAL) for p in (tmp_path / "in", EXAMPLE))
    assert theirs.keys() == clean.keys()
    assert [line.number for line in theirs.values()] == [1, 3]
    assert clean.keys().isdisjoint(lines.identified(lines.read(EXAMPLE), "another/model"))
    assert not lines.identified(lines.read(EXAMPLE), "a/model").keys() & lines.identified(
        lines.read(EXAMPLE), "b/model"
    )


def test_output_that_is_cut_at_any_byte_is_mended(tmp_path):
    path, ids = tmp_path / "out", ["batch_req_1", "batch_req_2"]

    def finish():
        with Output(path, ids) as output:
            for name in (name for name in ids if name not in output.done):
                output.write({"id": name, "custom_id": "é\n", "error": None})
        return path.read_bytes()

    whole = finish()
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length] + bytes(length % 3))  # A power cut can leave zeros.
        assert finish() == whole


@pytest.mark.parametrize("data", [b"my notes", b'{"id":"batch_req_9"}\n', EXAMPLE.read_bytes()])
def test_another_file_is_left_as_it_is(tmp_path, data):
    (tmp_path / "out").write_bytes(data)
    with pytest.raises(StartupError, match=r"Line 1 of .* another file"):
        Output(tmp_path / "out", ["batch_req_1"]).__enter__()
    assert (tmp_path / "out").read_bytes() == data


def test_two_runs_cannot_share_an_output(tmp_path):
    with Output(tmp_path / "out", []), pytest.raises(StartupError, match="Another run"):
        Output(tmp_path / "out", []).__enter__()
