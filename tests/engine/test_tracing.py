"""Spans in a program that embeds the engine. A tracer provider is global, so it runs apart."""

import subprocess
import sys

PROGRAM = """
import asyncio, sys, tailrace

async def main():
    async with tailrace.Engine(sys.argv[1]) as engine:
        await engine.generate("Once", max_tokens=2)
        assert "opentelemetry" not in sys.modules
        from opentelemetry import trace
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

        class Printer(SpanProcessor):
            def on_end(self, span):
                if span.name == "tailrace.job":
                    inside = span.parent.span_id == mine.context.span_id
                    print(inside, span.status.status_code.name, span.attributes.get("error.type"))

        trace.set_tracer_provider(TracerProvider())
        trace.get_tracer_provider().add_span_processor(Printer())
        with trace.get_tracer("test").start_as_current_span("mine") as mine:
            await asyncio.gather(engine.generate(""), return_exceptions=True)
            await engine.generate("Once", max_tokens=2)
            running = engine.generate("Once", max_tokens=2)
            trace.get_tracer_provider().sampler.should_sample = lambda *_: 1 / 0
            results = await asyncio.gather(running, engine.generate("Once", max_tokens=2))
        print(*(each.finish_reason for each in results), engine.snapshot().worker_restarts)

asyncio.run(main())
"""


def test_spans_go_under_the_caller_s_and_a_faulty_sampler_harms_no_job(tiny):
    done = subprocess.run([sys.executable, "-c", PROGRAM, tiny], capture_output=True, text=True)
    expected = ["True ERROR InvalidRequest", "True UNSET None", "length length 0"]
    assert done.stdout.splitlines() == expected, done.stderr
    assert done.stderr.count("a span was lost") == 2
