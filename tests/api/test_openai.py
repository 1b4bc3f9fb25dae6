"""Through the official client."""

import asyncio
import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.models import HELLO, REAL
from tests.support.tools import ASK, TOOLS, WEATHER
from tests.support.waiting import until

GREEDY = {"model": "any name", "temperature": 0}


class City(pydantic.BaseModel):
    name: Literal["Paris", "Kyiv"]
    capital: bool


async def test_a_sensible_reply_streamed_and_not(server):
    chat = server.openai.chat.completions
    whole = await chat.create(messages=HELLO, **GREEDY)
    assert "Paris" in whole.choices[0].message.content
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens

    chunks = [chunk async for chunk in await chat.create(messages=HELLO, stream=True, **GREEDY)]
    assert (
        "".join(c.choices[0].delta.content or "" for c in chunks)
        == whole.choices[0].message.content
    )
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["stop"]

    async with chat.stream(
        messages=HELLO, stream_options={"include_usage": True}, **GREEDY
    ) as stream:
        final = await stream.get_final_completion()
    assert final.usage.completion_tokens == whole.usage.completion_tokens
    assert final.usage.prompt_tokens_details.cached_tokens == 32


async def test_models(server):
    (model,) = (await server.openai.models.list()).data
    assert (model.id, model.max_model_len) == (REAL, 8192)


async def test_forms_of_messages(server):
    async def prompt_tokens(messages, **extra):
        reply = await server.openai.chat.completions.create(
            messages=messages, max_completion_tokens=1, extra_body=extra, **GREEDY
        )
        assert reply.usage.completion_tokens == 1
        return reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens

    rules = "Be brief. " * 20
    count, _ = await prompt_tokens(
        [{"role": "system", "content": rules}, {"role": "assistant", "content": ""}]
    )
    same = [
        {"role": "developer", "content": [{"type": "text", "text": rules}]},
        {"role": "assistant", "content": None},
    ]
    assert await prompt_tokens(same) == (count, count // 32 * 32)
    assert await prompt_tokens(same, cache_salt="mine") == (count, 0)

    begun = [*HELLO, {"role": "assistant", "content": "The capital of France"}]
    reply = await server.openai.chat.completions.create(
        messages=begun, extra_body={"continue_final_message": True}, **GREEDY
    )
    assert reply.choices[0].message.content.startswith(" is Paris")


async def test_n_and_best_of(server):
    common = {"model": "", "prompt": "Once upon a", "max_tokens": 8, "seed": 5, "logprobs": 0}
    create = server.openai.completions.create
    four = (await create(n=4, **common)).choices
    assert len({choice.text for choice in four}) == 4
    streamed = [""] * 4
    async for chunk in await create(n=4, stream=True, **common):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [choice.text for choice in four]
    (best,) = (await create(best_of=4, **common)).choices
    assert best.text == max(four, key=lambda choice: sum(choice.logprobs.token_logprobs)).text


async def test_batches_of_prompts_and_of_token_ids(server, engine):
    prompts, create = ["One, two,", "Monday, Tuesday,"], server.openai.completions.create
    texts = [
        choice.text
        for choice in (await create(prompt=prompts, n=2, max_tokens=4, **GREEDY)).choices
    ]
    assert [text.split()[0] for text in texts] == ["three,", "three,", "Wednesday,", "Wednesday,"]
    ids, streamed = [await engine.tokenize(prompt) for prompt in prompts], [""] * 4
    async for chunk in await create(prompt=ids, n=2, max_tokens=4, stream=True, **GREEDY):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


async def test_echo_scores_every_token_on_cache_hits_too(server):
    prompt, create = "Café by the mill. " * 12, server.openai.completions.create
    await create(prompt=prompt, max_tokens=1, **GREEDY)
    scored = await create(prompt=prompt, max_tokens=0, echo=True, logprobs=1, **GREEDY)
    (choice,) = scored.choices
    table = choice.logprobs
    assert (choice.text, scored.usage.completion_tokens) == (prompt, 0)
    assert len(table.tokens) == len(table.top_logprobs) == scored.usage.prompt_tokens
    assert table.token_logprobs[0] is None
    assert all(value < 0 for value in table.token_logprobs[1:])
    assert [
        prompt[at : at + len(t)] for at, t in zip(table.text_offset, table.tokens, strict=True)
    ] == table.tokens

    stream = await create(prompt=prompt, max_tokens=2, echo=True, logprobs=1, stream=True, **GREEDY)
    values = [value async for chunk in stream for value in chunk.choices[0].logprobs.token_logprobs]
    assert values[:-2] == table.token_logprobs


async def test_chat_logprobs(server):
    chat, options = server.openai.chat.completions, {"logprobs": True, "top_logprobs": 3, **GREEDY}
    (choice,) = (await chat.create(messages=HELLO, **options)).choices
    content = choice.logprobs.content
    assert (
        bytes(byte for entry in content for byte in entry.bytes).decode()
        == choice.message.content + "<|im_end|>"
    )
    assert all(e.top_logprobs[0].token == e.token and len(e.top_logprobs) == 3 for e in content)
    async with chat.stream(messages=HELLO, **options) as stream:
        events = [event async for event in stream if event.type == "logprobs.content.delta"]
    assert [e.logprob for event in events for e in event.content] == [e.logprob for e in content]


async def test_a_front_end_s_habits(server):
    habits = {
        "rep_pen": 1.1,
        "repetition_penalty": 1.1,
        "typical_p": 1,
        "mirostat": 0,
        "mirostat_mode": 0,
        "dry_sequence_breakers": '["\\n", ":"]',
        "dry_multiplier": 0.1,
        "custom_token_bans": "7042, 5",
        "json_schema": {},
        "grammar_string": "",
        "stop": ["", 30],
        "top_k": -1,
        "some_novelty": 1,
    }
    for _ in range(2):
        text = await server.text(
            prompt="The capital of France is", temperature=0, max_tokens=60, **habits
        )
    assert not text.startswith(" Paris")
    assert "." not in text
    assert len(server.log(field="some_novelty")) == 1


async def test_a_loop_is_length_with_its_detail(server):
    (choice,) = (await server.complete(prompt="a", allowed_tokens=[100], loop_detect_window=16))[
        "choices"
    ]
    assert (choice["finish_reason"], choice["eos_reason"]) == ("length", "loop_detected")


async def test_parse_and_json_object(server):
    chat = server.openai.chat.completions
    assert (await chat.parse(messages=HELLO, response_format=City, **GREEDY)).choices[
        0
    ].message.parsed.name == "Paris"
    asked = [{"role": "user", "content": 'Repeat this: {"city": "Paris"}'}]
    reply = await chat.create(
        messages=asked, response_format={"type": "json_object"}, max_tokens=200, **GREEDY
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


@pytest.mark.parametrize(
    ("constraint", "allowed"),
    [
        ({"regex": "(yes|no)!"}, {"yes!", "no!"}),
        ({"choice": ['a "b"', "é\n"]}, {'a "b"', "é\n"}),
        ({"grammar": 'start: "x" ("1" | "2")'}, {"x1", "x2"}),
        ({"grammar": 'root ::= "x" [12]'}, {"x1", "x2"}),
        ({"choice": ["red", "blue"], "banned_strings": ["blue"]}, {"red"}),
    ],
)
async def test_other_constraints(server, constraint, allowed):
    choices = (await server.complete(prompt="Answer:", n=4, seed=1, **constraint))["choices"]
    assert {choice["text"] for choice in choices} <= allowed
    assert {choice["finish_reason"] for choice in choices} == {"stop"}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SCHEMAS = [
    record(name={"type": "string"}, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(colour={"enum": ["red", "green"]}, ripe={"type": "boolean"}),
    record(
        day={"type": "string", "format": "date"}, code={"type": "string", "pattern": "^[A-Z]{3}$"}
    ),
    record(
        owner=record(city={"type": "string", "maxLength": 20}), pet={"type": ["string", "null"]}
    ),
    record(price={"type": "number", "exclusiveMinimum": 0, "maximum": 100}),
    {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 4},
    {
        "type": "array",
        "prefixItems": [{"const": "point"}, {"type": "number"}],
        "items": False,
        "minItems": 2,
    },
    {"anyOf": [record(ok={"const": True}), record(error={"type": "string", "maxLength": 30})]},
    {"$defs": {"n": record(age={"type": "integer"})}} | record(mother={"$ref": "#/$defs/n"}),
    {"type": "object", "properties": {"a": {"type": "integer"}}, "additionalProperties": False},
]


async def test_200_sampled_replies_fit_their_schemas(server):
    async def sample(schema, seed):
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        asked = [{"role": "user", "content": "Make up an example, in JSON."}]
        reply = await server.openai.chat.completions.create(
            model="", messages=asked, response_format=form, n=10, seed=seed, max_tokens=150
        )
        return [
            (json.loads(c.message.content), schema)
            for c in reply.choices
            if c.finish_reason == "stop"
        ]

    finished = [
        pair
        for pairs in await asyncio.gather(*map(sample, SCHEMAS * 2, range(20)))
        for pair in pairs
    ]
    assert len(finished) >= 190
    for value, schema in finished:
        jsonschema.validate(value, schema)


async def test_a_forced_call_and_the_round_trip(server):
    chat = server.openai.chat.completions
    named = {"type": "function", "function": {"name": "weather"}}
    (choice,) = (await chat.create(messages=ASK, tools=TOOLS, tool_choice=named, **GREEDY)).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)

    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    async with chat.stream(messages=ASK, **options, **GREEDY) as stream:
        pieces = [e async for e in stream if e.type == "tool_calls.function.arguments.delta"]
        (streamed,) = (await stream.get_final_completion()).choices[0].message.tool_calls
    assert len(pieces) > 2
    assert streamed.function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 31 degrees in Paris."}
    answer = await chat.create(
        messages=[*ASK, choice.message, result],
        tools=TOOLS,
        tool_choice="none",
        max_tokens=60,
        **GREEDY,
    )
    assert "31" in answer.choices[0].message.content


async def test_calls_and_reasoning_that_the_model_chooses(scripted):
    server, extra = scripted
    chat = server.openai.chat.completions
    options = {"messages": ASK, "tools": TOOLS, "extra_body": extra, **GREEDY}
    async with chat.stream(**options) as stream:
        streamed = await stream.get_final_completion()
    for reply in (streamed, await chat.create(**options)):
        message = reply.choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm.", "Looking.")
        assert [(c.function.name, c.function.arguments) for c in message.tool_calls] == [
            ("weather", '{"city": "Kyiv"}'),
            ("now", "{}"),
        ]
        assert reply.choices[0].finish_reason == "tool_calls"
    silent = await chat.create(**options, tool_choice="none")
    assert silent.choices[0].message.tool_calls is None


@pytest.mark.parametrize(
    ("options", "field"),
    [
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
                ]
            },
            "messages[0].content[0].type",
        ),
        ({"messages": []}, "messages"),
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": "required", "response_format": {"type": "json_object"}},
            "tool_choice",
        ),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "x", "schema": {"type": "dog"}},
                }
            },
            "json_schema",
        ),
        ({"tools": TOOLS, "response_format": {"type": "json_object"}}, "tool_choice"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"modalities": ["audio"]}, "modalities[0]"),
    ],
)
async def test_what_cannot_be_honoured_is_a_400(server, options, field):
    with pytest.raises(openai.BadRequestError) as caught:
        await server.openai.chat.completions.create(**{"messages": HELLO, **GREEDY} | options)
    assert caught.value.param == field


async def test_responses(server):
    responses, question = server.openai.responses, HELLO[0]["content"]
    whole = await responses.create(input=question, instructions="Be brief.", **GREEDY)
    assert ("Paris" in whole.output_text, whole.status) == (True, "completed")
    parts = [{"role": "user", "content": [{"type": "input_text", "text": question}]}]
    async with responses.stream(input=parts, instructions="Be brief.", **GREEDY) as stream:
        events = [event async for event in stream]
        assert (await stream.get_final_response()).output_text == whole.output_text
    assert (
        "".join(e.delta for e in events if e.type == "response.output_text.delta")
        == whole.output_text
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))

    cut = await responses.create(input=question, max_output_tokens=2, **GREEDY)
    assert (cut.status, cut.incomplete_details.reason, cut.usage.output_tokens) == (
        "incomplete",
        "max_output_tokens",
        2,
    )
    assert (
        await responses.parse(input=question, text_format=City, **GREEDY)
    ).output_parsed.name == "Paris"
    hosted = await responses.create(
        input=question, tools=[{"type": "web_search"}], max_output_tokens=1, **GREEDY
    )
    assert hosted.tools == []
    await until(lambda: server.log(field="tools of type web_search"))
    with pytest.raises(openai.BadRequestError, match="nothing is stored"):
        await responses.create(input=question, previous_response_id=whole.id, **GREEDY)


async def test_a_tool_round_trip_through_responses(server, scripted):
    tools = [{"type": "function", **tool["function"]} for tool in TOOLS]
    named = {"type": "function", "name": "weather"}
    async with server.openai.responses.stream(
        input=ASK, tools=tools, tool_choice=named, **GREEDY
    ) as stream:
        (call,) = (await stream.get_final_response()).output
    jsonschema.validate(json.loads(call.arguments), WEATHER)
    result = {
        "type": "function_call_output",
        "call_id": call.call_id,
        "output": "It is 31 degrees in Paris.",
    }
    answer = await server.openai.responses.create(
        input=[*ASK, call.model_dump(), result], max_output_tokens=60, **GREEDY
    )
    assert "31" in answer.output_text

    thinker, extra = scripted
    async with thinker.openai.responses.stream(
        input=ASK, tools=tools, extra_body=extra, **GREEDY
    ) as stream:
        final = await stream.get_final_response()
    assert [item.type for item in final.output] == [
        "reasoning",
        "message",
        "function_call",
        "function_call",
    ]
    assert (
        final.output[0].content[0].text,
        final.usage.output_tokens_details.reasoning_tokens,
    ) == ("Hm.", 1)
