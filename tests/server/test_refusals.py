"""Bad requests, limits and the API key."""

import json
import logging
import re
from pathlib import Path

import openai
import pytest

from server.harness import CHAT, CHAT_PATH, clients, error_of, say
from treadle import InvalidArgumentError
from treadle.models import LanguageModel
from treadle.server import create_app, limits, reading
from treadle_testkit import MockBackend

pytestmark = pytest.mark.anyio

JSON = {"content-type": "application/json"}
KEY = "open-sesame"


def chat(**changes):
    return CHAT_PATH, json.dumps(CHAT | changes)


def saying(content):
    return chat(messages=[{"role": "user", "content": content}])


def calling(*arguments):
    calls = [{"function": {"name": "f", "arguments": each}} for each in arguments]
    return chat(messages=[{"role": "assistant", "tool_calls": calls}])


def shaped(schema):
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def to(route, **fields):
    return f"/v1/{route}", json.dumps(fields)


TOOL = {"type": "function", "function": {"name": "f"}}
BAD = [
    (400, "JSON", CHAT_PATH, "{"),
    (400, "JSON", CHAT_PATH, "[" * 10_000),
    (400, "JSON object", CHAT_PATH, "[]"),
    (400, "messages", *chat(messages=[])),
    (400, "messages", *chat(messages=[0] * 100_000)),
    (400, "messages.0.role", *chat(messages=[{"role": "king", "content": ""}])),
    (400, "messages.0.content.0.image_url", *saying([{"type": "image_url", "image_url": {}}])),
    (400, "temperature", *chat(temperature=float("nan"))),
    (400, "seed", *chat(seed=2**64)),
    (400, "stop", *chat(stop="")),
    (400, "logit_bias", *chat(logit_bias={"5": 1})),
    (400, "reasoning_effort", *chat(reasoning_effort="high")),
    (400, "top_logprobs", *chat(top_logprobs=1)),
    (400, "tool_choice", *chat(tools=[TOOL], tool_choice="always")),
    (400, "tools.0", *chat(tools=[{"type": "custom", "custom": {"name": "f"}}])),
    (400, "json_schema", *chat(response_format={"type": "json_schema"})),
    (400, "cannot be enforced", *shaped({"type": "array", "uniqueItems": True})),
    (400, "context of 1024", *chat(max_tokens=10**30)),
    (400, "context of 1024", *chat(max_tokens=2000, stream=True, n=2)),
    (400, "2018 tokens", *saying("x" * 2000)),
    (400, "unicode", *saying("\ud800")),
    (400, "unicode", *chat(**{"\ud800": 1})),
    (400, "empty", *to("completions", prompt="")),
    (400, "token id 999", *to("completions", prompt=[5, 999])),
    (400, "prompt.0", *to("completions", prompt=[[0.5]])),
    (400, "echo", *to("completions", prompt="a", echo=True)),
    (400, "best_of", *to("completions", prompt="a", best_of=2)),
    (400, "input", *to("embeddings", input=[])),
    (400, "dimensions", *to("embeddings", input="a", dimensions=8)),
    (400, "another tokenizer", *to("embeddings", input=[[64, 65, 66]])),
    (400, "documents", *to("rerank", query="a")),
    (400, "does not generate text", *chat(model="ranker")),
    (400, "does not rerank", *to("rerank", model="org/embedder", query="a", documents=["b"])),
    (404, "'gpt-4' is not served", *chat(model="gpt-4")),
    (404, "is not served", *to("embeddings", model="other", input="a")),
    (404, "no route '/v1/responses'. Use /v1/chat/completions", "/v1/responses", "{}"),
    (405, "Not Allowed", "/v1/models", "{}"),
    # Limits
    (413, "4,194,304 bytes", *saying("x" * (4 << 20))),
    (400, "300,000 JSON values", CHAT_PATH, '{"messages":[' + "0," * 500_000 + "0]}"),
    (400, "100,000 lists", *chat(metadata=[[]] * 100_000)),
    (400, "100,000 lists", *chat(metadata=dict.fromkeys(range(100_000)))),
    (400, "100,000 lists", *calling(*[json.dumps([[]] * 60_000)] * 2)),
    (400, "context of 1024", *calling("1" * 5000)),
    (400, "4096", *chat(messages=CHAT["messages"] * 4097)),
    (400, "128", *chat(n=129)),
    (400, "128", *to("completions", prompt=["a"] * 65, n=2)),
    (400, "32", *chat(stop=["a"] * 33)),
    (400, "256", *chat(stop="a" * 257)),
    (400, "512", *chat(tools=[TOOL] * 513)),
    (400, "131,072", *shaped({"description": "x" * (128 << 10)})),
    (400, "2048", *to("embeddings", input=["a"] * 2049)),
]


async def test_a_bad_request_gets_an_error_that_names_the_cause(client, http):
    for status, cause, path, body in BAD:
        answer = await http.post(path, content=body, headers=JSON)
        assert answer.status_code == status, cause
        assert cause in error_of(answer).message
    assert "Content-Type" in error_of(await http.post(CHAT_PATH, content=json.dumps(CHAT))).message
    assert (await say(client, max_tokens=1)).finish_reason == "length"


async def test_a_body_of_no_stated_length_has_the_same_limit(http):
    async def chunks():
        for _ in range(5):
            yield b" " * (1 << 20)

    answer = await http.post(CHAT_PATH, content=chunks(), headers=JSON)
    assert (answer.status_code, error_of(answer).code) == (413, "request_too_large")


async def test_too_many_values_are_refused_unparsed_and_text_does_not_count(http, monkeypatch):
    text = '\\"[{,' * 310_000
    answer = await http.post(CHAT_PATH, json=CHAT | {"max_tokens": 1, "metadata": {"a": text}})
    assert answer.status_code == 200
    monkeypatch.setattr(reading, "from_json", None)
    answer = await http.post(CHAT_PATH, json={"user": "\\", "messages": [0] * 500_000})
    assert answer.status_code == 400


async def test_a_body_saved_with_a_byte_order_mark_is_read(http):
    body = json.dumps(CHAT | {"max_tokens": 1}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert (await http.post(CHAT_PATH, content=body, headers=JSON)).status_code == 200


def test_the_manual_states_every_limit():
    page = (Path(__file__).parents[2] / "docs/server.md").read_text("utf-8")
    stated = set(re.findall(r"\d[\d,]*\d", page.partition("## Limits")[2].partition("\n## ")[0]))
    assert {f"{value:,}" for name, value in vars(limits).items() if name.isupper()} <= stated


async def test_every_route_but_health_needs_the_key_and_no_secret_is_logged(serving, caplog):
    caplog.set_level(logging.DEBUG, "treadle")
    caplog.set_level(logging.DEBUG, "uvicorn")
    posts = [f"/v1/{each}" for each in ("chat/completions", "completions", "embeddings", "rerank")]
    gets = ["/v1/models", "/v1/models/chat", "/status", "/metrics"]
    async with serving(MockBackend(), api_key=f"{KEY}\r\n") as (stranger, http):
        for path in posts + gets:
            method = "GET" if path in gets else "POST"
            for given in None, KEY, f"Basic {KEY}", f"Bearer {KEY[:-1]}", "Bearer é".encode():
                headers = {"authorization": given} if given else {}
                answer = await http.request(method, path, headers=headers)
                assert (answer.status_code, error_of(answer).code) == (401, "invalid_api_key")
                assert KEY[:-1] not in answer.text
        assert (await http.get("/health")).json() == {"ready": True}
        with pytest.raises(openai.AuthenticationError):
            await say(stranger)
        async with clients(str(http.base_url), KEY) as (client, _):
            messages = [{"role": "user", "content": "my secret"}]
            assert (await say(client, messages=messages, max_tokens=1)).finish_reason == "length"
    assert CHAT_PATH in caplog.text
    assert "sesam" not in caplog.text
    assert "my secret" not in caplog.text


def test_create_app_refuses_what_it_could_not_serve(folders):
    llm = LanguageModel(backend := MockBackend(), folders["chat"])
    for cause, arguments, key in (
        ("API key", (backend, {"chat": llm}), ""),
        ("as a dict", (backend, [llm]), None),
        ("LanguageModel or an Encoder", (backend, {"chat": "a/name"}), None),
        ("another backend", (MockBackend(), {"chat": llm}), None),
        ("two names", (backend, {"a": llm, "b": llm}), None),
    ):
        with pytest.raises(InvalidArgumentError, match=cause):
            create_app(*arguments, api_key=key)
