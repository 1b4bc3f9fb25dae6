import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tailrace.api.turn import Turn
from tailrace.text.reply import Reasoning, ReplyParser, Text
from tailrace.text.tool_calls import syntax_of

SCHEMAS = {
    "weather": {"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}},
    "now": {},
}
ARGUMENTS = {"city": 'Ky"iv} </x>', "days": 2}
JSON = json.dumps(ARGUMENTS)
CALL = f'{{"name": "weather", "arguments": {JSON}}}'
NOW = '{"name": "now", "arguments": {}}'
BOTH = [("weather", ARGUMENTS), ("now", {})]

CASES = [
    (
        "hermes",
        f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>",
        "",
        "Let me see.",
        BOTH,
    ),
    (
        "hermes",
        f"<think>\nHm <tool_call>.\n</think>\n\n<tool_call>{CALL}</tool_call> Done.",
        "Hm <tool_call>.",
        "Done.",
        BOTH[:1],
    ),
    (
        "hermes",
        f'<tool_call>{{"arguments": {JSON}, "name": "weather"}}</tool_call>',
        "",
        "",
        BOTH[:1],
    ),
    ("hermes", f"<tool_call>[{CALL}, {NOW}]</tool_call>", "", "", BOTH),
    (
        "hermes",
        'a <tool_call>{"name": "other", "arguments": {}}',
        "",
        'a <tool_call>{"name": "other", "arguments": {}}',
        [],
    ),
    (
        "hermes",
        "Write <tool_call> like this, or <tool ",
        "",
        "Write <tool_call> like this, or <tool ",
        [],
    ),
    (
        "xml",
        '<tool_call>\n<function=weather>\n<parameter=city>\nKy"iv} </x>\n</parameter>\n'
        "<parameter=days>\n2\n"
        "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
        "",
        "",
        BOTH,
    ),
    (
        "xml",
        "<tool_call><function=weather><parameter=city>12</parameter></function></tool_call>",
        "",
        "",
        [("weather", {"city": "12"})],
    ),
    ("llama3", f'{{"name": "weather", "parameters": {JSON}}}; {NOW}', "", "", BOTH),
    (
        "llama3",
        f'<|python_tag|>{{"type": "function", "name": "weather", "parameters": {JSON}}}',
        "",
        "",
        BOTH[:1],
    ),
    ("llama3", '{"name": "Ada", "age": 36} is JSON', "", '{"name": "Ada", "age": 36} is JSON', []),
    ("mistral", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "abc}}def12"}}, {NOW}]', "", "", BOTH),
    (
        "mistral",
        f"Sure.[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]now[CALL_ID]a1[ARGS]{{}}",
        "",
        "Sure.",
        BOTH,
    ),
    ("json", f"[{CALL}, {NOW}]", "", "", BOTH),
    (None, " <thin ice \n", "", " <thin ice \n", []),
    (None, "<think>never done", "never done", "", []),
]


def read(syntax, pieces, **options):
    turn = Turn(ReplyParser(may_think=True, syntax=syntax, schemas=SCHEMAS, **options), None)
    for piece in pieces:
        turn.feed(piece, None)
    turn.feed("", "stop")
    calls = [(call.name, json.loads(call.arguments)) for call in turn.calls]
    return turn.joined(Reasoning), turn.joined(Text), calls


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[1][:40])
def test_every_form_at_every_split(case):
    syntax, text, *expected = case
    for pieces in [list(text), *([text[:cut], text[cut:]] for cut in range(len(text)))]:
        assert read(syntax, pieces) == tuple(expected)


FRAGMENTS = [
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
    "[TOOL_CALLS]",
    NOW,
    "{",
    "}",
    " ",
    "\n",
    "x",
    "[",
    '"',
]


@given(
    st.sampled_from(["hermes", "llama3", "mistral"]),
    st.lists(st.sampled_from(FRAGMENTS), max_size=10),
)
def test_the_split_never_matters(syntax, fragments):
    text = "".join(fragments)
    assert read(syntax, [text]) == read(syntax, list(text))


def test_a_prompt_may_open_the_reasoning():
    assert read(None, ["\nHm.\n</think>\nYes."], thinking=True) == ("Hm.", "Yes.", [])


def test_arguments_are_streamed_before_the_call_is_whole():
    turn = Turn(ReplyParser(syntax="hermes", schemas=SCHEMAS), 1)
    turn.feed('<tool_call>{"name": "weather", "arguments": {"ci', None)
    assert [(call.name, call.arguments) for call in turn.calls] == [("weather", '{"ci')]
    turn.feed(f'ty": "a"}}}}</tool_call><tool_call>{NOW}</tool_call>', "stop")
    assert (len(turn.calls), turn.finish_reason) == (1, "tool_calls")


@pytest.mark.parametrize(
    ("template", "syntax"),
    [
        ("<tool_call>{{ call | tojson }}", "hermes"),
        ("<tool_call><function={{ name }}><parameter={{ key }}>", "xml"),
        ("<|start_header_id|>ipython<|end_header_id|>", "llama3"),
        ("[AVAILABLE_TOOLS][TOOL_CALLS]", "mistral"),
    ],
)
def test_the_form_is_found_from_the_template(template, syntax):
    assert syntax_of(template) == syntax
