"""Through the official client."""

from typing import Literal

import anthropic
import jsonschema
import pydantic
import pytest

from tests.support.models import HELLO
from tests.support.tools import ASK, TOOLS, WEATHER

GREEDY = {"model": "any", "max_tokens": 60, "extra_body": {"temperature": 0}}
OWN_TOOLS = [
    {"name": t["function"]["name"], "input_schema": t["function"]["parameters"]} for t in TOOLS
]


def messages_of(server):
    return anthropic.AsyncAnthropic(base_url=server.url, api_key="any", max_retries=0).messages


async def test_a_reply_streamed_and_not_and_counted(server):
    messages, talk = (
        messages_of(server),
        {"messages": HELLO, "system": [{"type": "text", "text": "Be brief."}]},
    )
    whole = await messages.create(**talk, **GREEDY)
    assert ("Paris" in whole.content[0].text, whole.stop_reason) == (True, "end_turn")
    async with messages.stream(**talk, **GREEDY) as stream:
        assert "".join([text async for text in stream.text_stream]) == whole.content[0].text
        assert (await stream.get_final_message()).usage.output_tokens == whole.usage.output_tokens
    counted = await messages.count_tokens(model="any", **talk)
    assert counted.input_tokens == whole.usage.input_tokens + whole.usage.cache_read_input_tokens


async def test_endings_and_a_reply_that_is_begun(server):
    begun = [*HELLO, {"role": "assistant", "content": "The capital of France"}]
    stopped = await messages_of(server).create(messages=begun, stop_sequences=["ris"], **GREEDY)
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        " is Pa",
        "stop_sequence",
        "ris",
    )
    cut = await messages_of(server).create(messages=HELLO, **GREEDY | {"max_tokens": 2})
    assert cut.stop_reason == "max_tokens"


async def test_parse(server):
    class City(pydantic.BaseModel):
        name: Literal["Paris", "Kyiv"]

    reply = await messages_of(server).parse(messages=HELLO, output_format=City, **GREEDY)
    assert reply.parsed_output.name == "Paris"


async def test_a_tool_round_trip(server):
    messages, named = messages_of(server), {"type": "tool", "name": "weather"}
    async with messages.stream(
        messages=ASK, tools=OWN_TOOLS, tool_choice=named, **GREEDY
    ) as stream:
        called = await stream.get_final_message()
    (use,) = called.content
    assert called.stop_reason == "tool_use"
    jsonschema.validate(use.input, WEATHER)
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "It is 31 degrees in Paris."}
    talk = [
        *ASK,
        {"role": "assistant", "content": called.content},
        {"role": "user", "content": [result]},
    ]
    assert "31" in (await messages.create(messages=talk, **GREEDY)).content[0].text


async def test_thinking_text_and_parallel_calls(scripted):
    server, extra = scripted
    options = {"messages": ASK, "tools": OWN_TOOLS, **GREEDY, "extra_body": extra}
    async with messages_of(server).stream(**options) as stream:
        streamed = await stream.get_final_message()
    for reply in (streamed, await messages_of(server).create(**options)):
        thinking, text, weather, now = reply.content
        assert (thinking.thinking, text.text, weather.input, now.name) == (
            "Hm.",
            "Looking.",
            {"city": "Kyiv"},
            "now",
        )


async def test_errors_before_and_within_a_stream(server):
    with pytest.raises(anthropic.BadRequestError, match="context length"):
        await messages_of(server).create(
            messages=[{"role": "user", "content": " the" * 9000}], **GREEDY
        )
    late = {"max_tokens": 4000, "extra_body": {"timeout": 0.5, "ignore_eos": True}}
    with pytest.raises(anthropic.APIStatusError, match="deadline"):
        async with messages_of(server).stream(messages=HELLO, **GREEDY | late) as stream:
            await stream.get_final_message()
