"""X-Request-Id, and OpenTelemetry's spans."""

import logging
import sys

import pytest

from tailrace.server.spans import export_spans
from tests.support.waiting import until

SHORT = {"prompt": "A private matter", "max_tokens": 3, "ignore_eos": True}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("given", [None, "", "mine", 'a "b"=c ' * 30])
async def test_a_reply_and_its_log_line_share_an_id(watched, given, stream):
    given = given and f"{stream}{given}".strip()
    headers = {} if given is None else {"x-request-id": given}
    body = SHORT | {"stream": stream}
    reply = await watched.http.post("/v1/completions", json=body, headers=headers)
    label = reply.headers["x-request-id"]
    assert label == given[:128].strip() if given else label.startswith("req_")
    assert reply.headers["request-id"] == label
    assert (await watched.ending(label))["id"] in reply.text


@pytest.mark.parametrize(("path", "key"), [("/v1/models", "wrong"), ("/nowhere", "first")])
async def test_an_error_has_the_id_too(watched, path, key):
    headers = {"x-request-id": "mine", "authorization": f"Bearer {key}"}
    reply = await watched.http.get(path, headers=headers)
    assert (reply.is_error, reply.headers["x-request-id"]) == (True, "mine")


async def test_a_job_s_spans_join_the_client_s_trace(watched, collector):
    trace_id, parent = "ab" * 16, "cd" * 8
    headers = {"traceparent": f"00-{trace_id}-{parent}-01", "x-request-id": "traced"}
    await watched.http.get("/health", headers=headers)
    await watched.http.post("/v1/completions", json=SHORT, headers=headers)

    def arrived():
        scopes = [scope for batch in collector.received for scope in batch.scope_spans]
        ours = [s for scope in scopes for s in scope.spans if s.trace_id.hex() == trace_id]
        spans = {span.name: span for span in ours}
        return {"POST /v1/completions", "tailrace.job"} <= spans.keys() and spans

    spans = await until(arrived)
    request, job = spans.pop("POST /v1/completions"), spans.pop("tailrace.job")
    assert (request.parent_span_id.hex(), job.parent_span_id) == (parent, request.span_id)
    assert list(spans) == ["queued", "prefill", "decoding"]
    assert {span.parent_span_id for span in spans.values()} == {job.span_id}
    assert abs(spans["queued"].start_time_unix_nano - job.start_time_unix_nano) < 1e9
    facts = {each.key: each.value for each in job.attributes}
    assert facts["tailrace.request_id"].string_value == "traced"
    assert facts["gen_ai.usage.output_tokens"].int_value == 3
    assert 'string_value: "tailrace"' in str(collector.received[0].resource)
    assert "private" not in str(collector.received)


@pytest.mark.parametrize("problem", ["http/protobuf", "otel extra"])
def test_spans_that_cannot_be_sent_are_not_dropped_silently(
    monkeypatch, caplog, collector, problem
):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    if problem == "otel extra":
        monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with caplog.at_level(logging.WARNING):
        export_spans()
    assert problem in caplog.text
