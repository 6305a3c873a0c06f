"""Chats and completions, through the official client."""

import json

import numpy as np
import openai
import pydantic
import pytest
from openai.types import Completion, CompletionChoice
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from server.harness import CHAT, CHAT_PATH, END, HELLO, clients, events, say

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning"),  # Of client.completions.
]

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Looks it up.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
    },
}
TWO_CALLS = "".join(
    f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>\n'
    for city in ("Köln", "Oslo")
)


class UnfinishedChoice(CompletionChoice):
    """The package has no type for a completion's chunks, whose reason is null until the last."""

    finish_reason: None


class CompletionChunk(Completion):
    choices: list[CompletionChoice | UnfinishedChoice]


def strictly(kind, payload):
    return kind.model_validate_json(json.dumps(payload), strict=True, extra="forbid")


async def test_a_chat_gives_the_models_text_whole_or_streamed(client, llm):
    alone = await llm.generate(HELLO, max_tokens=8)
    whole = await client.chat.completions.create(**CHAT, max_tokens=8)
    stream = await client.chat.completions.create(
        **CHAT, max_completion_tokens=8, stream=True, stream_options={"include_usage": True}
    )
    *chunks, counts = [chunk async for chunk in stream]
    assert whole.choices[0].message.content == alone.text != ""
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == alone.text
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"
    prompt = len("user\nHello" + "assistant\n") + 3  # A token for each byte, and three controls.
    for usage in whole.usage, counts.usage:
        assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, 8)
        assert usage.total_tokens == prompt + 8
    assert counts.usage.prompt_tokens_details.cached_tokens == 16


async def test_each_sampling_setting_reaches_the_model(client, llm):
    base = {"seed": 3, "top_k": 20, "max_tokens": 8, "ignore_eos": True}
    without = await llm.generate(HELLO, temperature=1, **base)
    for setting in (
        {"top_k": 3},
        {"top_p": 0.2},
        {"min_p": 0.5},
        {"temperature": 0.1},
        {"repetition_penalty": 0.2},
        {"frequency_penalty": -2},
        {"presence_penalty": -2},
    ):
        expected = await llm.generate(HELLO, **{"temperature": 1} | base | setting)
        answer = await client.chat.completions.create(
            model="chat", messages=HELLO, extra_body=base | setting
        )
        assert answer.choices[0].message.content == expected.text != without.text, setting


async def test_a_stream_has_a_chunk_for_each_step_and_no_text_breaks_an_event(http, reply_with):
    reply_with("x\n\ndy: é")
    chunks = [strictly(ChatCompletionChunk, each) for each in await events(http, CHAT_PATH, CHAT)]
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", *"x\n\ndy: é", None]
    assert len({chunk.id for chunk in chunks}) == 1


async def test_the_end_token_or_a_stop_string_ends_the_reply(client, reply_with):
    reply_with("one two<pad>three")
    for stop, text in (None, "one twothree"), (["e t", "never"], "on"), ("<pad>", "one two"):
        choice = await say(client, stop=stop)
        assert (choice.message.content, choice.finish_reason) == (text, "stop")


async def test_n_choices_take_seeds_in_a_row_even_beyond_the_slots(client, http, llm):
    request = CHAT | {"temperature": 1, "seed": 7, "n": 5, "max_tokens": 6}
    alone = [await llm.generate(HELLO, temperature=1, seed=7 + at, max_tokens=6) for at in range(5)]
    whole = await client.chat.completions.create(**request)
    streamed = [""] * 5
    for chunk in await events(http, CHAT_PATH, request):
        (choice,) = strictly(ChatCompletionChunk, chunk).choices
        streamed[choice.index] += choice.delta.content or ""
    assert [each.message.content for each in whole.choices] == streamed
    assert streamed == [reply.text for reply in alone]
    assert [each.index for each in whole.choices] == [0, 1, 2, 3, 4]
    assert whole.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert whole.usage.completion_tokens == sum(len(reply.tokens) for reply in alone)


async def test_logprobs_are_the_log_softmax_of_the_logits(http, llm):
    request = CHAT | {"max_tokens": 4, "logprobs": True, "top_logprobs": 3}
    whole = strictly(ChatCompletion, (await http.post(CHAT_PATH, json=request)).json())
    chunks = [strictly(ChatCompletionChunk, c) for c in await events(http, CHAT_PATH, request)]
    streamed = [
        each for c in chunks if c.choices[0].logprobs for each in c.choices[0].logprobs.content
    ]
    tokens = (await llm.generate(HELLO, max_tokens=4)).tokens
    logits = (await llm.logits(llm.tokenizer.encode_chat(HELLO) + tokens[:-1]))[-4:]
    logits = logits[:, : llm.tokenizer.size].astype(np.float64)
    best = -np.sort(np.logaddexp.reduce(logits, 1, keepdims=True) - logits)[:, :3]
    for entries in whole.choices[0].logprobs.content, streamed:
        np.testing.assert_allclose([each.logprob for each in entries], best[:, 0], atol=1e-3)
        tops = [[other.logprob for other in each.top_logprobs] for each in entries]
        np.testing.assert_allclose(tops, best, atol=1e-3)


async def test_logprobs_spell_the_text_without_the_end_token(client, reply_with):
    reply_with("aéb")
    entries = (await say(client, logprobs=True)).logprobs.content
    assert [each.token for each in entries] == ["a", "\\xc3", "\\xa9", "b"]
    assert bytes(byte for each in entries for byte in each.bytes).decode() == "aéb"
    answer = await client.completions.create(model="", prompt="x", logprobs=0)
    found = answer.choices[0].logprobs
    assert found.text_offset == [0, 1, 1, 2]
    assert [list(each) for each in found.top_logprobs] == [[token] for token in found.tokens]


async def test_a_completion_takes_texts_or_ids_one_or_many(client, http, llm):
    texts = ["Once", "Twice"]
    ids = [llm.tokenizer.encode_prompt(text) for text in texts]
    alone = [(await llm.generate(text, max_tokens=16)).text for text in texts]
    cases = (texts[0], alone[:1]), (ids[1], alone[1:]), (texts, alone), (ids, alone)
    for prompt, expected in cases:
        answer = await client.completions.create(model="chat", prompt=prompt, temperature=0)
        assert [choice.text for choice in answer.choices] == expected
    request, streamed = {"prompt": texts, "temperature": 0, "n": 2, "logprobs": 1}, [""] * 4
    for chunk in await events(http, "/v1/completions", request):
        (choice,) = strictly(CompletionChunk, chunk).choices
        streamed[choice.index] += choice.text
    assert streamed == [alone[0], alone[0], alone[1], alone[1]]


async def test_the_official_client_streams_a_completion(shared, reply_with):
    reply_with("abc")
    async with clients(shared.url, strict=False) as (client, _):
        stream = await client.completions.create(model="", prompt="x", stream=True)
        found = [(each.choices[0].text, each.choices[0].finish_reason) async for each in stream]
    assert found == [("a", None), ("b", None), ("c", None), ("", "stop")]


async def test_fields_that_change_nothing_are_accepted(http):
    inert = {
        "tools": None,
        "tool_choice": "auto",
        "logprobs": False,
        "store": False,
        "response_format": {"type": "text"},
        "n": 1,
        "user": "someone",
        "metadata": {"a": "b"},
        "logit_bias": {},
        "modalities": ["text"],
        "parallel_tool_calls": False,
        "stream_options": {"include_usage": True, "include_obfuscation": False},
        "frequency_penalty": 0,
        "top_k": -1,
        "stop": [],
        "audio": None,
    }
    plain, *others = [
        (await http.post(CHAT_PATH, json=CHAT | {"max_tokens": 4} | more)).json()["choices"]
        for more in ({}, inert, {"tools": []}, {"tools": [WEATHER], "tool_choice": "none"})
    ]
    assert others == [plain] * 3


async def test_an_earlier_reply_means_the_same_in_each_form_that_clients_send(http):
    async def answer(**reply):
        messages = [*CHAT["messages"], {"role": "assistant", **reply}, *CHAT["messages"]]
        body = CHAT | {"messages": messages, "max_tokens": 2}
        response = await http.post(CHAT_PATH, json=body)
        assert response.status_code == 200, response.text
        return response.json()["usage"]["prompt_tokens"]

    expected = await answer(content="No.")
    block = {"type": "text", "text": "No.", "id": "lc_1", "index": 0, "annotations": []}
    for part in "No.", block, {"type": "refusal", "refusal": "No."}:
        assert await answer(content=[part]) == expected
    assert await answer(content=None, refusal="No.") == expected


async def test_every_part_of_a_chat_reaches_the_template_as_text(client, llm):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "developer", "content": "cp </s> dest"},
        {"role": "user", "content": [{"type": "text", "text": t} for t in ("12", "34")]},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
        {"role": "tool", "content": "5", "tool_call_id": "1"},
    ]
    encode = llm.tokenizer.encode
    ids = encode("<|turn|>system\ncp <") + encode("/s> dest") + [END]
    ids += encode("<|turn|>user\n12\n34</s><|turn|>assistant\n")
    ids += encode('<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call></s>')
    ids += encode("<|turn|>tool\n5</s><|turn|>assistant\n")
    expected = await llm.generate(ids, max_tokens=1, logprobs=0)
    answer = await client.chat.completions.create(
        **CHAT | {"messages": messages}, max_tokens=1, logprobs=True
    )
    assert answer.usage.prompt_tokens == len(ids)
    logprob = answer.choices[0].logprobs.content[0].logprob
    assert logprob == pytest.approx(expected.logprobs[0].logprob, abs=1e-4)


async def test_only_requests_with_the_same_salt_share_a_prefix(client):
    cached = []
    for salt in "one", "two", "one":
        answer = await client.chat.completions.create(
            **CHAT, max_tokens=1, extra_body={"cache_salt": salt}
        )
        cached.append(answer.usage.prompt_tokens_details.cached_tokens)
    assert cached == [0, 0, 16]


async def test_tool_calls_come_whole_or_streamed(client, http, reply_with):
    reply_with(f"Looking.{TWO_CALLS}")
    request = CHAT | {"tools": [WEATHER]}
    whole = strictly(ChatCompletion, (await http.post(CHAT_PATH, json=request)).json())
    async with client.chat.completions.stream(**request) as stream:
        streamed = await stream.get_final_completion()
    for choice in whole.choices[0], streamed.choices[0]:
        calls = choice.message.tool_calls
        assert (choice.message.content, choice.finish_reason) == ("Looking.", "tool_calls")
        assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Köln", "Oslo"]
        assert all(call.id.isalnum() and len(call.id) == 9 for call in calls)
        assert calls[0].id != calls[1].id
    reply_with(TWO_CALLS)
    message = (await say(client, tools=[WEATHER], parallel_tool_calls=False)).message
    assert (message.content, len(message.tool_calls)) == (None, 1)


async def test_the_clients_own_parsing_takes_a_schema_and_a_forced_tool(client):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    request = CHAT | {"temperature": 1, "seed": 0, "max_tokens": 100}
    answer = await client.chat.completions.parse(**request, response_format=Verdict)
    assert isinstance(answer.choices[0].message.parsed, Verdict)
    answer = await client.chat.completions.parse(
        **request,
        tools=[openai.pydantic_function_tool(Verdict)],
        tool_choice={"type": "function", "function": {"name": "Verdict"}},
    )
    assert isinstance(answer.choices[0].message.tool_calls[0].function.parsed_arguments, Verdict)
    choice = await say(client, response_format={"type": "json_object"}, max_tokens=1)
    assert choice.message.content == "{"
