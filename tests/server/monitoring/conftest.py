"""One server for all of these tests, with keys, and with a collector for its spans."""

import http.server
import os
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.models import REAL
from tests.support.server import serving


class Collector(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        data = self.rfile.read(int(self.headers["content-length"]))
        self.server.received += ExportTraceServiceRequest.FromString(data).resource_spans
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="package")
def collector():
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as listening:
        listening.received = []
        threading.Thread(target=listening.serve_forever, daemon=True).start()
        yield listening
        listening.shutdown()


@pytest.fixture(scope="package")
def watched(collector):
    env = os.environ | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "100",
    }
    keys = ["--api-key=first", "--api-key=second", "--admin-key=chief"]
    with serving(REAL, *keys, "--max-batch=2", "--max-queue=1", env=env) as server:
        server.http.headers["authorization"] = "Bearer chief"
        yield server
