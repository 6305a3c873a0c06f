"""Tool calls in each family's form."""

import json

import jsonschema
import numpy as np
import pytest

from server.harness import END, HELLO, write_chat_model
from treadle import InvalidArgumentError
from treadle.models import LanguageModel, Tokenizer
from treadle.models.generation import call_forms
from treadle.models.generation.call_parser import CallParser
from treadle.models.generation.grammar import Grammars
from treadle.models.generation.options import Options
from treadle.models.generation.tools import plan_tools
from treadle.models.generation.writer import Writer
from treadle_testkit import script_reply

pytestmark = pytest.mark.anyio

PLACE = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/it"}, "days": {"enum": [1, 2]}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"it": {"type": "string", "maxLength": 4}},
}
SWITCH = {
    "properties": {"on": {"$ref": "#/$defs/it"}},
    "required": ["on"],
    "additionalProperties": False,
    "$defs": {"it": {"type": "boolean"}},  # The same name as the other tool's.
}
SCHEMAS = {"weather": PLACE, "lamp": SWITCH}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
CALLS = [("weather", {"city": "Köln", "days": 2}), ("lamp", {"on": True})]
FIRST = '{"name": "weather", "arguments": {"city": "Köln", "days": 2}}'
SECOND = '{"name": "lamp", "arguments": {"on": true}}'
LIST = f"[{FIRST}, {SECOND}]"


def told(words):
    """A template's header, which gives the tools and says how to call them."""
    return {"header": "{% if tools %}{{ tools | tojson }}" + words + "{% endif %}"}


HERMES = told('<tool_call>{"name": N, "arguments": A}</tool_call>')
MODELS = {
    "hermes": HERMES | {"controls": ["<tool_call>", "</tool_call>"]},
    "qwen": HERMES | {"words": ["<tool_call>", "</tool_call>"]},
    "qwen-coder": told("<tool_call><function=N></function></tool_call>"),
    "llama": told('<|start_header_id|>{"name": N, "parameters": A}')
    | {"controls": ["<|python_tag|>"]},
    "mistral": told("[TOOL_CALLS]") | {"controls": ["[TOOL_CALLS]"]},
    "mistral-named": told("[TOOL_CALLS]N[ARGS]")
    | {"controls": ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"]},
    "granite": told("<|tool_call|>") | {"controls": ["<|tool_call|>"]},
    "phi": {
        "calls": "{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}",
        "controls": ["<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"],
    },
    "plain": {},
}
TAGGED = f"<tool_call>\n{FIRST}\n</tool_call>\n<tool_call>\n{SECOND}\n</tool_call>"
LLAMA = f"{FIRST}; {SECOND}".replace("arguments", "parameters")
REPLIES = {
    "hermes": [TAGGED, TAGGED.removesuffix("</tool_call>")],
    "qwen": [TAGGED],
    "qwen-coder": [
        "<tool_call>\n<function=weather>\n<parameter=city>\nKöln\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n"
        "<function=lamp>\n<parameter=on>\nTrue\n</parameter>\n</function>\n</tool_call>"
    ],
    "llama": [LLAMA, f"<|python_tag|>{LLAMA}"],
    "mistral": [f"[TOOL_CALLS] {LIST}", "[TOOL_CALLS]" + LIST.replace("}}", '}, "id": "a"}')],
    "mistral-named": [
        '[TOOL_CALLS]weather[CALL_ID]abc123def[ARGS]{"city": "Köln", "days": 2}'
        '[TOOL_CALLS]lamp[ARGS]{"on": true}'
    ],
    "granite": [f"<|tool_call|>{LIST}"],
    "phi": [f"<|tool_call|>{LIST}<|/tool_call|>", f"functools{LIST}", LIST],
}


@pytest.fixture
async def model(request, mock_backend, tmp_path):
    folder = write_chat_model(tmp_path, **MODELS[request.param])
    async with LanguageModel(mock_backend, folder, slots=1, progress=False) as llm:
        yield llm


def parsed(calls):
    return [(call.name, json.loads(call.arguments)) for call in calls]


@pytest.fixture
async def tokenizer(request, tmp_path):
    return await Tokenizer.load(write_chat_model(tmp_path, **MODELS[request.param]))


def planned(tokenizer, **options):
    return plan_tools(tokenizer, Options.parse(options, {}))


def written(tokenizer, tool_use, ids):
    """The reply that these tokens make, without the time that a model takes to draw them."""
    text = tokenizer.stream([END], keep_control=tool_use.markers)
    return Writer(text, {END}, len(ids) + 1, tool_use.parser).write([*ids, END], ())


@pytest.mark.parametrize(
    ("tokenizer", "replies"), REPLIES.items(), indirect=["tokenizer"], ids=[*REPLIES]
)
async def test_each_familys_calls_are_read(tokenizer, replies):
    for text in replies:
        reply = written(tokenizer, planned(tokenizer, tools=TOOLS), tokenizer.encode(text))
        assert (reply.text, parsed(reply.tool_calls)) == ("", CALLS)
        assert reply.finish_reason == "tool_calls"


@pytest.mark.parametrize("tokenizer", MODELS, indirect=True)
async def test_whatever_a_forced_calls_grammar_allows_fits_its_schema(tokenizer):
    grammars, random = Grammars(tokenizer, tokenizer.size), np.random.default_rng(0)
    named = {"type": "function", "function": {"name": "weather"}}
    for choice, names in ("required", {"weather", "lamp"}), (named, {"weather"}):
        called = set()
        for _ in range(8):
            tool_use, ids = planned(tokenizer, tools=TOOLS, tool_choice=choice), []
            grammar = grammars.compile(tool_use.grammar)
            while END not in ids:
                (mask,) = grammar.masks(ids, [])
                allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
                ids.append(int(random.choice(np.flatnonzero(allowed))))
            reply = written(tokenizer, tool_use, ids)
            ((name, arguments),) = parsed(reply.tool_calls)
            jsonschema.validate(arguments, SCHEMAS[name])
            assert reply.text == ""
            called.add(name)
        assert called == names


@pytest.mark.parametrize("model", ["plain"], indirect=True)
async def test_a_model_with_no_form_makes_a_forced_call(model):
    reply = await model.generate(HELLO, tools=TOOLS[1:], tool_choice="required")
    assert parsed(reply.tool_calls) in ([("lamp", {"on": True})], [("lamp", {"on": False})])
    assert (reply.text, reply.finish_reason) == ("", "tool_calls")


def allows(tokenizer, text, **options):
    """Whether the request's grammar lets the model say this, and then end."""
    parts = [text] if isinstance(text, str) else text
    ids = [token for part in parts for token in tokenizer.encode(part)]
    source = planned(tokenizer, **options).grammar
    masks = Grammars(tokenizer, tokenizer.size).compile(source).masks([], ids)
    return len(masks) == len(ids) + 1 and bool(masks[-1][0] >> END & 1)


@pytest.mark.parametrize(
    ("tokenizer", "call"),
    [
        ("hermes", f"Well.\n{TAGGED}"),
        ("qwen", f"Well.\n{TAGGED}"),
        ("llama", SECOND.replace("arguments", "parameters")),
        ("mistral", f"[TOOL_CALLS]{LIST}"),
        ("mistral-named", '[TOOL_CALLS]lamp[ARGS]{"on": true}'),
        ("phi", f"<|tool_call|>{LIST}<|/tool_call|>"),
    ],
    indirect=["tokenizer"],
    ids=range(6),
)
async def test_a_strict_tool_leaves_text_free_and_holds_calls_to_the_schema(tokenizer, call):
    bad = call.replace("true", "1")
    assert allows(tokenizer, "Any <text> at {all}.", tools=STRICT)
    assert allows(tokenizer, call, tools=STRICT)
    assert not allows(tokenizer, bad, tools=STRICT)
    assert not allows(tokenizer, list(bad), tools=STRICT)  # With its markers spelled in characters.

    call, schema = call.removeprefix("Well.\n"), {"type": "integer"}
    assert allows(tokenizer, call, tools=TOOLS, schema=schema)
    assert allows(tokenizer, "12", tools=TOOLS, schema=schema)
    assert not allows(tokenizer, "twelve", tools=TOOLS, schema=schema)


@pytest.mark.parametrize("tokenizer", ["phi", "plain"], indirect=True)
async def test_the_model_is_told_of_its_tools_where_the_template_takes_none(tokenizer):
    tool_use = planned(tokenizer, tools=TOOLS, tool_choice="required")
    prompt = tokenizer.decode(tool_use.encode(HELLO))
    assert "Hello" in prompt
    assert json.dumps([tool["function"] for tool in TOOLS]) in prompt


@pytest.mark.parametrize("model", ["hermes"], indirect=True)
async def test_a_call_that_is_cut_off_comes_back_as_text(model, mock_backend):
    script_reply(mock_backend, model, f"So<pad>{TAGGED}")
    reply = await model.generate(HELLO, tools=TOOLS, max_tokens=8)
    assert (reply.text, reply.tool_calls) == ('So<tool_call>\n{"n', [])
    assert reply.finish_reason == "length"


@pytest.mark.parametrize("model", ["plain"], indirect=True)
async def test_tools_that_cannot_work_are_refused_by_name(model):
    def function(**fields):
        return [{"type": "function", "function": fields}]

    for cause, tools, choice in (
        ("tools were given.*no known form", TOOLS, "auto"),
        ("tool_choice", [], "required"),
        ("tool_choice", TOOLS, {"type": "function", "function": {"name": "other"}}),
        ("two tools", TOOLS * 2, "required"),
        (r"tools\[0\]", function(name='a"b'), "required"),
        ("schema of an object", function(name="f", parameters={"type": "array"}), "required"),
        ("cannot be enforced", function(name="f", parameters={"$ref": "#/none"}), "required"),
    ):
        with pytest.raises(InvalidArgumentError, match=cause):
            await model.generate(HELLO, tools=tools, tool_choice=choice)
    with pytest.raises(InvalidArgumentError, match="chat messages"):
        await model.generate("Hello", tools=TOOLS, tool_choice="required")


def read(form, text, step):
    parser = CallParser(form, SCHEMAS)
    shown = "".join(parser.add(text[at : at + step]) for at in range(0, len(text), step))
    rest, calls = parser.finish()
    return shown + rest, calls


@pytest.mark.parametrize("form", [call_forms.HERMES, call_forms.LLAMA, call_forms.PHI])
def test_text_that_only_looks_like_a_call_is_never_lost(form):
    for text in (
        "",
        " \n",
        "1 < 2, and <tool_c",
        "Write OPENER and then JSON.",
        'OPENER{"name": "unknown", "arguments": {}}</tool_call>',
        'OPENER{"name": "lamp", "arguments": {"on": tru',
        'OPENER{"name": "lamp", "arguments": [1]}',
        'OPENER{"name": "lamp", "arguments": {"on": NaN}}',
        'OPENER{"name": ["lamp"], "arguments": {}}',
        'OPENER{"name": "lamp", "description": "A tool.", "parameters": {}}',
        f"OPENER[{SECOND}, 1]",
        'OPENER{"name": ' + "[" * 5000,
        '{"name": "Ada", "born": 1815}',
        '{"name": "lamp"}',
        '[{"name": "lamp"}]',
        f"It would be {SECOND}",
    ):
        text = text.replace("OPENER", form.opener or "<|python_tag|>")
        for step in 1, 7, 10_000:
            assert read(form, text, step) == (text, [])


def test_text_around_calls_is_kept_and_arguments_are_as_written():
    arguments = '{"city": "</tool_call><tool_call>{", "days": 1e999}'
    call = f'<tool_call>{{"arguments": {arguments}, "name": "weather"}}</tool_call>'
    for step in 1, 1000:
        found = read(call_forms.HERMES, f"a <tool_call> b {call} c", step)
        assert found == ("a <tool_call> b  c", [("weather", arguments)])


def test_text_is_shown_as_soon_as_it_cannot_be_a_call():
    parser = CallParser(call_forms.HERMES, SCHEMAS)
    assert [parser.add(text) for text in ("a <to", "p> b", "<tool_call>")] == ["a ", "<top> b", ""]


def test_a_tagged_argument_is_a_string_where_the_schema_says_so():
    parser = CallParser(call_forms.HERMES, {"f": {"properties": {"zip": {"type": "string"}}}})
    tags = "".join(f"<parameter={name}>\n12\n</parameter>\n" for name in ("zip", "count"))
    parser.add(f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>")
    assert parsed(parser.finish()[1]) == [("f", {"zip": "12", "count": 12})]
