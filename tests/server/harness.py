"""Tiny models, a server on loopback, and clients that accept only what OpenAI's types do."""

import json
import socket
import threading
from contextlib import asynccontextmanager, contextmanager

import anyio
import httpx
import openai
import tokenizers
import uvicorn

from treadle.models import Encoder, LanguageModel
from treadle.server import create_app
from treadle_testkit import write_checkpoint

END = 2
HELLO = [{"role": "user", "content": "Hello"}]
CHAT = {"model": "chat", "messages": HELLO, "temperature": 0}
CHAT_PATH = "/v1/chat/completions"

_TURNS = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}CALLS</s>{% endfor %}"
    "<|turn|>assistant\n{{ '' }}"
)


def write_chat_model(folder, header="", calls="", controls=(), words=()):
    """`header` opens its template, and `calls` ends each turn. It gains tokens for the others."""
    write_checkpoint(folder, vocab_size=288, num_hidden_layers=1, max_position_embeddings=1024)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(controls))
    tokenizer.add_tokens(list(words))
    tokenizer.save(str(folder / "tokenizer.json"))
    about = folder / "tokenizer_config.json"
    template = header + _TURNS.replace("CALLS", calls)
    about.write_text(json.dumps(json.loads(about.read_text()) | {"chat_template": template}))
    return folder


def write_models(folder):
    """A folder for each of the names that the tests serve."""
    header = "{% if tools %}{{ tools | tojson }}{% endif %}"
    calls = (
        '{% for c in m.tool_calls %}<tool_call>{"name": "{{ c.function.name }}", '
        '"arguments": {{ c.function.arguments | tojson }}}</tool_call>{% endfor %}'
    )
    ranks = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    return {
        "chat": write_chat_model(folder / "chat", header, calls, ["<tool_call>", "</tool_call>"]),
        "org/embedder": write_checkpoint(folder / "embedder", "bert"),
        "ranker": write_checkpoint(folder / "ranker", "bert", **ranks),
    }


def tiny_app(backend, folders, api_key=None, **sizes):
    models = {
        name: LanguageModel(backend, folder, progress=False, **{"slots": 2} | sizes)
        if name == "chat"
        else Encoder(backend, folder, progress=False)
        for name, folder in folders.items()
    }
    return create_app(backend, models, api_key=api_key)


@contextmanager
def listening(app):
    """The URL of an application, on a free loopback port."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def run():
            with listener:  # If startup fails, closing this fails the first request.
                server.run([listener])

        url, thread = f"http://127.0.0.1:{listener.getsockname()[1]}", threading.Thread(target=run)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()


@asynccontextmanager
async def clients(url, api_key="none", strict=True):
    """The official client, and a plain one."""
    async with (
        httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as http,
        openai.AsyncOpenAI(
            base_url=f"{url}/v1",
            api_key=api_key,
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
            _strict_response_validation=strict,
        ) as client,
    ):
        await http.get("/health")
        yield client, http


def error_of(response):
    """The error in a response, which OpenAI's type must accept as it is."""
    assert response.headers["content-type"] == "application/json"
    return openai.types.ErrorObject.model_validate(response.json()["error"], strict=True)


async def events(http, path, body):
    """The chunks of a stream that ends well."""
    response = await http.post(path, json=body | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *chunks, last = (each.removeprefix("data: ") for each in response.text.split("\n\n")[:-1])
    assert last == "[DONE]"
    return list(map(json.loads, chunks))


async def until(http, **expected):
    """Ask for the status until the chat queue's has these values."""
    with anyio.fail_after(60):
        while True:
            status = (await http.get("/status")).json()
            if expected.items() <= status["chat"].items():
                return status


async def say(client, **changes):
    return (await client.chat.completions.create(**CHAT | changes)).choices[0]
