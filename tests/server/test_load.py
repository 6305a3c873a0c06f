"""Many clients, clients that leave, faults, and what the metrics say of them."""

import json

import anyio
import httpx
import jsonschema
import openai
import pytest
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

import treadle
from server.harness import (
    CHAT,
    CHAT_PATH,
    clients,
    error_of,
    events,
    listening,
    say,
    tiny_app,
    until,
)
from serving.jobs import Call
from treadle.models import Encoder, LanguageModel
from treadle.server import create_app, running
from treadle.serving import background
from treadle_testkit import MockBackend, script_reply

pytestmark = pytest.mark.anyio

SHORT = {"type": "string", "maxLength": 5}
SCHEMAS = [
    {"type": "boolean"},
    {"enum": ["red", "grün", 3, None]},
    {"type": "integer", "minimum": -40, "maximum": 125, "multipleOf": 5},
    {"type": "number", "minimum": 0, "maximum": 1},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [{"const": "x"}, {"type": "boolean"}], "items": False},
    {
        "type": "object",
        "properties": {"name": SHORT, "age": {"anyOf": [{"type": "null"}, {"enum": [1, 2]}]}},
        "required": ["name"],
        "additionalProperties": False,
    },
    {
        "$ref": "#/$defs/node",
        "$defs": {
            "node": {
                "type": "object",
                "properties": {"next": {"$ref": "#/$defs/node"}},
                "additionalProperties": False,
            }
        },
    },
]


@pytest.fixture(scope="module")
def cpu_url(folders):
    app = tiny_app(treadle.registry.create("cpu"), {"chat": folders["chat"]}, slots=16, pages=32)
    with listening(app) as url:
        yield url


async def test_a_seeded_request_gives_the_same_text_alone_as_among_fifteen_others(cpu_url):
    def request(seed):
        messages = [{"role": "user", "content": "loom " * (1 + seed)}]
        return {"messages": messages, "seed": seed, "temperature": 1, "max_tokens": 40}

    async with clients(cpu_url) as (client, _), background() as tasks:
        alone = [await say(client, **request(seed)) for seed in range(16)]
        calls = [Call(tasks, say, client, **request(seed)) for seed in range(16)]
        assert [await call.outcome() for call in calls] == alone
        assert await say(client, **request(0) | {"seed": 1}) != alone[0]


async def test_200_sampled_replies_fit_their_schemas_unless_cut_off(cpu_url):
    async with clients(cpu_url) as (client, _):
        for seed, schema in enumerate(SCHEMAS):
            form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
            request = CHAT | {"temperature": 1.5, "n": 20, "seed": 20 * seed, "max_tokens": 80}
            answer = await client.chat.completions.create(**request, response_format=form)
            whole = [c.message.content for c in answer.choices if c.finish_reason != "length"]
            assert len(whole) >= 15
            for text in whole:
                jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_frees_its_slot_and_pages(serving, stream):
    async def listen():
        await http.post(CHAT_PATH, json=CHAT | {"stream": stream})

    async with serving(backend := MockBackend(), slots=1, pages=16) as (client, http):
        backend.script.returns("sample", 9)
        await say(client, max_tokens=2)
        baseline = await until(http, free_pages=16)
        gate = backend.script.gate("sample", nth=2)
        before = backend.calls.count("sample")
        async with background() as tasks:
            first = Call(tasks, listen)
            await gate.reached()
            second = Call(tasks, listen)
            await until(http, running=1, queued=1, free_pages=14)
            for call in second, first:
                call.scope.cancel()
                await call.outcome()
        await until(http, running=0, queued=0, free_pages=16)
        gate.release()
        with anyio.fail_after(60):
            while (status := await until(http))["backend"]["jobs_running"]:
                pass
    assert status["backend"]["memory_usage"] == baseline["backend"]["memory_usage"]
    assert backend.calls.count("sample") == before + 2


async def test_overload_gets_429_and_those_admitted_are_served(serving):
    async with serving(backend := MockBackend(), slots=1, max_queued=1) as (client, http):
        gate = backend.script.gate("sample")
        async with background() as tasks:
            first = Call(tasks, say, client, max_tokens=2)
            await gate.reached()
            second = Call(tasks, say, client, max_tokens=2)
            await until(http, queued=1)
            for stream in False, True:
                answer = await http.post(CHAT_PATH, json=CHAT | {"stream": stream})
                assert (answer.status_code, error_of(answer).code) == (429, "rate_limit_exceeded")
                assert answer.headers["retry-after"] == "1"
            gate.release()
            assert await first.outcome() == await second.outcome()


async def test_running_out_of_memory_fails_one_request_and_a_lost_device_fails_health(serving):
    async with serving(backend := MockBackend(), slots=1) as (client, http):
        backend.script.fail("sample", "out_of_memory", nth=1)
        backend.script.fail("sample", "device_lost", nth=4)
        with pytest.raises(openai.InternalServerError, match="out of memory") as refusal:
            await say(client)
        assert refusal.value.status_code == 503
        assert (await http.get("/health")).status_code == 200
        stream = await client.chat.completions.create(**CHAT, stream=True)
        with pytest.raises(openai.APIError, match="device lost") as refusal:
            [chunk async for chunk in stream]
        openai.types.ErrorObject.model_validate(refusal.value.body, strict=True)
        health = await http.get("/health")
        assert (health.status_code, error_of(health).code) == (503, "service_unavailable")
        metrics = (await http.get("/metrics")).text
    assert 'treadle_job_errors_total{error="OutOfMemoryError"} 1.0' in metrics
    assert 'treadle_queue_depth{queue="chat"} 0.0' in metrics


def in_process(app):
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")


async def test_metrics_count_tokens_and_keep_a_models_name_as_text(folders):
    name = 'a"b\\c\n# d'
    llm = LanguageModel(backend := MockBackend(), folders["chat"], slots=1, progress=False)
    async with running(app := create_app(backend, {name: llm})), in_process(app) as http:
        script_reply(backend, llm, "abcd" * 8)
        for _ in range(2):
            await http.post("/v1/completions", json={"prompt": "abcd" * 5, "max_tokens": 30})
        text = (await http.get("/metrics")).text
    found = {
        sample.name.removeprefix("treadle_"): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.labels == {"model": name}
    }
    assert found["time_to_first_token_seconds_count"] == 2
    assert (found["prompt_tokens_total"], found["cached_tokens_total"]) == (40, 16)
    assert found["generated_tokens_total"] == 60
    assert 0 < found["accepted_tokens_total"] <= found["guessed_tokens_total"]


async def test_an_unforeseen_error_is_a_500_that_gives_nothing_away(folders):
    app = tiny_app(backend := MockBackend(), {"chat": folders["chat"]})
    async with running(app), in_process(app) as http:
        backend.script.computes("sample", lambda **_: {}["a secret"])
        answer = await http.post(CHAT_PATH, json=CHAT)
        streamed = await http.post(CHAT_PATH, json=CHAT | {"stream": True})
    assert (answer.status_code, error_of(answer).type) == (500, "server_error")
    assert streamed.text.endswith(f"data: {answer.text}\n\n")
    assert "secret" not in answer.text


async def test_an_empty_name_means_the_only_model_of_its_kind(folders):
    backend = MockBackend()
    models = {name: Encoder(backend, folders["org/embedder"], progress=False) for name in "ab"}
    async with running(app := create_app(backend, models)), in_process(app) as http:
        several = await http.post("/v1/embeddings", json={"model": "", "input": "x"})
        none = await http.post(CHAT_PATH, json=CHAT | {"model": ""})
        named = await http.post("/v1/embeddings", json={"model": "b", "input": "x"})
    assert (several.status_code, none.status_code, named.json()["model"]) == (400, 404, "b")


# httpx leaves its own generator open, when a request is refused unread.
@pytest.mark.filterwarnings("ignore:Async generator 'httpx:ResourceWarning")
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_mounted_application_serves_while_it_is_running(folders, anyio_backend):
    served, outer = tiny_app(backend := MockBackend(), folders), FastAPI()
    outer.mount("/llm", served)

    @outer.middleware("http")
    async def passing(request, call_next):
        return await call_next(request)

    async with in_process(outer) as http:
        early = await http.post(f"/llm{CHAT_PATH}", json=CHAT)
        assert (early.status_code, "running(app)" in error_of(early).message) == (503, True)
        async with running(served):
            script_reply(backend, served.state.service.models["chat"], "xy")
            chunks = await events(http, f"/llm{CHAT_PATH}", CHAT | {"n": 2})
            assert len(chunks) == 2 * len(["role", "x", "y", "reason"])
            assert (await http.post("/llm/v1/embeddings", json={"input": "a"})).status_code == 200
        assert (await http.get("/llm/health")).status_code == 503
    assert not backend.status().is_initialized
