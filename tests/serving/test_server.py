"""The example server on loopback, through the official client."""

import json
import socket
import threading
from contextlib import asynccontextmanager

import anyio
import httpx
import numpy as np
import openai
import pytest
import uvicorn

import treadle
from llama import Conversation, Llama
from serve import create_app
from serving import tiny
from serving.jobs import Call
from treadle.serving import background
from treadle_testkit import MockBackend

pytestmark = pytest.mark.anyio

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "w5 w6 w7"}], "temperature": 0}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def serving(llama_folder, bert_folder):
    @asynccontextmanager
    async def serve(backend, **sizes):
        app = create_app(backend, str(llama_folder), str(bert_folder), None, **sizes)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"

            def run():
                with listener:  # If startup fails, closing this fails the first request.
                    server.run([listener])

            thread = threading.Thread(target=run)
            thread.start()
            try:
                async with (
                    httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http,
                    openai.AsyncOpenAI(
                        base_url=f"{url}/v1",
                        api_key="none",
                        max_retries=0,
                        http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
                    ) as client,
                ):
                    await http.get("/health")
                    yield client, http
            finally:
                server.should_exit = True
                await anyio.to_thread.run_sync(thread.join)

    return serve


async def until(http, **expected):
    """Ask for the status until the chat queue's has these values."""
    with anyio.fail_after(30):
        while (
            not expected.items() <= (status := (await http.get("/status")).json())["chat"].items()
        ):
            pass
    return status


async def say(client, **changes):
    return (await client.chat.completions.create(**CHAT | changes)).choices[0]


async def test_chat_gives_the_models_text_whole_or_streamed(serving, llama_folder, mock_backend):
    alone = Conversation(await Llama.load(mock_backend, llama_folder), 3 + 7)
    ids = [token async for token in alone.stream([5, 6, 7])]
    async with serving(MockBackend(), slots=2) as (client, _):
        whole = await client.chat.completions.create(**CHAT, max_tokens=8)
        stream = await client.chat.completions.create(
            **CHAT, max_completion_tokens=8, stream=True, stream_options={"include_usage": True}
        )
        *chunks, counts = [chunk async for chunk in stream]
        cut = await say(client, max_tokens=8, stop=[f"{ids[3]} w{ids[4]}", "never"])
    assert whole.choices[0].message.content == tiny.text(ids)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == tiny.text(ids)
    assert len(chunks) == 1 + 8 + 1
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "length"
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3, 8)
    assert counts.usage == whole.usage
    assert (cut.message.content, cut.finish_reason) == (f"{tiny.text(ids[:3])} w", "stop")


async def test_the_models_end_token_ends_the_reply(serving):
    async with serving(backend := MockBackend(), slots=1) as (client, _):
        backend.script.returns("sample", 9)
        backend.script.returns("sample", tiny.END, nth=3)
        choice = await say(client)
    assert (choice.message.content, choice.finish_reason) == ("w9 w9", "stop")


async def test_a_seeded_request_gives_the_same_text_alone_as_among_fifteen_others(serving):
    def request(seed):
        messages = [{"role": "user", "content": tiny.text(range(2, 5 + 5 * seed))}]
        return {
            "messages": messages,
            "seed": seed,
            "temperature": 1,
            "top_p": 0.9,
            "max_tokens": 40,
        }

    async with serving(treadle.registry.create("cpu")) as (client, _), background() as tasks:
        alone = [await say(client, **request(seed)) for seed in range(16)]
        calls = [Call(tasks, say, client, **request(seed)) for seed in range(16)]
        assert [await call.outcome() for call in calls] == alone
        assert await say(client, **request(0) | {"seed": 1}) != alone[0]


async def test_embeddings_come_back_in_order_in_either_encoding(serving, bert_folder):
    texts = [[4, 5, 6], [7], [8, 9]]
    async with serving(MockBackend(), slots=1) as (client, _):
        for options in {}, {"encoding_format": "float"}:
            answer = await client.embeddings.create(
                model="tiny", input=list(map(tiny.text, texts)), **options
            )
            expected = [tiny.plain_bert(bert_folder, ids) for ids in texts]
            np.testing.assert_allclose([d.embedding for d in answer.data], expected, atol=1e-5)
            assert answer.usage.prompt_tokens == 6


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_frees_its_slot_and_pages(serving, stream):
    async def listen():
        async with http.stream("POST", "/v1/chat/completions", json=CHAT | {"stream": stream}) as r:
            await r.aread()

    async with serving(backend := MockBackend(), slots=1) as (_, http):
        baseline = await until(http, free_pages=16)
        backend.script.returns("sample", 9)
        gate = backend.script.gate("sample", nth=2)
        async with background() as tasks:
            running = Call(tasks, listen)
            await gate.reached()
            queued = Call(tasks, listen)
            await until(http, running=1, queued=1, free_pages=0)
            for call in running, queued:
                call.scope.cancel()
                await call.outcome()
        await until(http, queued=0)
        gate.release()
        status = await until(http, running=0, free_pages=16)
    assert status["backend"]["memory_usage"] == baseline["backend"]["memory_usage"]
    backend.calls.assert_called("sample", times=2)


async def test_overload_gets_429_and_those_admitted_are_served(serving):
    async with serving(backend := MockBackend(), slots=1, max_queued=1) as (client, http):
        gate = backend.script.gate("sample")
        async with background() as tasks:
            first = Call(tasks, say, client, max_tokens=2)
            await gate.reached()
            second = Call(tasks, say, client, max_tokens=2)
            await until(http, queued=1)
            with pytest.raises(openai.RateLimitError):
                await say(client)
            gate.release()
            assert await first.outcome() == await second.outcome()


async def test_bad_requests_get_a_4xx_that_names_the_cause(serving):
    def chat(**changes):
        return "/v1/chat/completions", json.dumps(CHAT | changes)

    def saying(content):
        return chat(messages=[{"role": "user", "content": content}])

    cases = [
        (400, "JSON", "/v1/chat/completions", "{"),
        (400, "messages", *chat(messages=[])),
        (400, "temperature", *chat(temperature=float("nan"))),
        (400, "seed", *chat(seed=2**64)),
        (400, "tools", *chat(tools=[])),
        (400, "stop", *chat(stop="")),
        (400, "context of 256", *chat(max_tokens=10**30)),
        (400, "300 tokens", *saying("w2 " * 300)),
        (400, "0 tokens", *saying("")),
        (400, "control token", *saying(f"w2 {tiny.CONTROL} w3")),
        (400, "control token", *saying([{"type": "text", "text": c} for c in tiny.CONTROL])),
        (400, "unicode", *saying("\ud800")),
        (400, "unicode", *chat(**{"\ud800": 1})),
        (413, "", *saying("w2 " * 400_000)),
        (400, "input", "/v1/embeddings", '{"model": "tiny", "input": []}'),
        (400, "no tokens", "/v1/embeddings", '{"model": "tiny", "input": ""}'),
        (404, "Not Found", "/v1/nothing", "{}"),
    ]
    async with serving(MockBackend(), slots=1) as (client, http):
        for status, cause, path, body in cases:
            answer = await http.post(
                path, content=body, headers={"content-type": "application/json"}
            )
            assert (answer.status_code, cause in answer.text) == (status, True), answer.text
        assert (await say(client, max_tokens=1)).finish_reason == "length"


async def test_running_out_of_memory_fails_one_request_and_a_lost_device_fails_health(serving):
    async with serving(backend := MockBackend(), slots=1) as (client, http):
        backend.script.fail("sample", "out_of_memory", nth=1)
        backend.script.fail("sample", "device_lost", nth=4)
        with pytest.raises(openai.InternalServerError, match="out of memory") as refusal:
            await say(client)
        assert refusal.value.status_code == 503
        assert (await http.get("/health")).status_code == 200
        stream = await client.chat.completions.create(**CHAT, stream=True)
        with pytest.raises(openai.APIError, match="device lost"):
            [chunk async for chunk in stream]
        assert (await http.get("/health")).status_code == 503
        metrics = (await http.get("/metrics")).text
    assert 'treadle_job_errors_total{error="OutOfMemoryError"} 1.0' in metrics
    assert 'treadle_queue_depth{queue="chat"} 0.0' in metrics
