"""Sends spans to the collector that OpenTelemetry's own environment variables name."""

import logging
import os
from typing import Any

from starlette.types import Scope

from tailrace.engine.log import log


def _is_poll(scope: Scope) -> bool:
    return bool(scope["path"].startswith(("/health", "/metrics", "/dashboard/")))


# For FastAPI, which makes the span of each HTTP request.
APP_TELEMETRY: Any = {"exclude": _is_poll, "operation_spans": False}


def _setting(name: str) -> str:
    specific, general = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return (os.environ.get(specific) or os.environ.get(general, "")).strip()


def export_spans() -> None:
    """These variables are often set for a whole cluster, so a problem is only a warning."""
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() or "otlp"
    if not _setting("ENDPOINT") or exporter == "none":
        return
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        log(logging.WARNING, "no spans are sent", reason="the otel extra is not installed")
        return
    if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return  # A launcher, such as opentelemetry-instrument, has set up its own.
    if exporter != "otlp" or _setting("PROTOCOL").lower() not in ("", "http/protobuf"):
        log(logging.WARNING, "no spans are sent", reason="only OTLP over http/protobuf is built in")
        return
    named = Resource.create({"service.name": "tailrace"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=named)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
