"""The soak's requests, whose shapes seldom repeat, and how their answers are read."""

import json
from typing import Any, NamedTuple

import httpx
import numpy as np

CHAT, EMBED = "/v1/chat/completions", "/v1/embeddings"
WORDS = "looms", "rivers", "bread", "chess", "comets", "glass", "bees", "maps", "and", "the", "of"
MOST_PROMPT_WORDS, MOST_REPLY_TOKENS, GROWTH_TOKENS = 200, 32, 64
MOST_TEXTS, MOST_TEXT_WORDS = 32, 120
PREFIXES = [" ".join(np.random.default_rng(words).choice(WORDS, words)) for words in (30, 60, 100)]
SCHEMA = {"type": "object", "properties": {"topic": {"type": "string"}}, "required": ["topic"]}
STATUSES = {"rate_limit_exceeded": 429, "service_unavailable": 503}


class Request(NamedTuple):
    path: str
    body: str


class Answer(NamedTuple):
    status: int
    content: Any = None


def _chat(prompt: str, **fields: Any) -> Request:
    messages = [{"role": "user", "content": prompt}]
    return Request(CHAT, json.dumps({"model": "", "messages": messages, **fields}))


def _embed(texts: list[str], **fields: Any) -> Request:
    return Request(EMBED, json.dumps({"model": "", "input": texts, **fields}))


def _shaped(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def uncached(request: Request, salt: str) -> Request:
    """The same request, which shares no pages with any that has another salt."""
    if request.path != CHAT:
        return request
    return request._replace(body=json.dumps(json.loads(request.body) | {"cache_salt": salt}))


BAD = [
    Request(CHAT, "{"),
    _chat("Too long. " * 400),
    _chat("Too large. " * 400_000),
    Request(CHAT, '{"messages": [' + "0," * 500_000 + "0]}"),
    _chat("No such schema.", response_format=_shaped({"$ref": "#/nothing"})),
    _chat("Too hot.", temperature=9),
    _embed([]),
]


def draw_good(random: np.random.Generator) -> Request:
    """A seeded chat or a batch of texts, so the same request always has the same answer."""

    def size(most: int) -> int:
        """From 1 to `most`, with small sizes the more common, as they are in a service."""
        return 1 + int(most * random.random() ** 2)

    def text(most_words: int) -> str:
        return " ".join(random.choice(WORDS, size(most_words)))

    if random.random() < 1 / 3:
        texts = [text(MOST_TEXT_WORDS) for _ in range(size(MOST_TEXTS))]
        return _embed(texts, encoding_format=random.choice(["float", "base64"]))
    prefix = random.choice(PREFIXES) if random.random() < 0.5 else ""
    # Short prompts whose replies grow long are what makes running replies run out of pages.
    grows = random.random() < 0.4
    return _chat(
        f"{prefix}\nTell me about {text(8 if grows else MOST_PROMPT_WORDS)}.",
        response_format=_shaped(SCHEMA) if not grows and random.random() < 0.2 else None,
        ignore_eos=grows,
        max_tokens=size(MOST_REPLY_TOKENS) + GROWTH_TOKENS * grows,
        seed=int(random.integers(1 << 31)),
        stream=random.random() < 0.5,
    )


async def ask(http: httpx.AsyncClient, request: Request) -> Answer:
    """An error within a stream counts as its status."""
    headers = {"content-type": "application/json"}
    response = await http.post(request.path, content=request.body, headers=headers)
    if response.status_code != 200:
        return Answer(response.status_code)
    if not response.text.startswith("data: "):
        return Answer(200, response.json()["data" if request.path == EMBED else "choices"])
    *events, last = (event.removeprefix("data: ") for event in response.text.split("\n\n")[:-1])
    if last != "[DONE]":
        return Answer(STATUSES.get(json.loads(last)["error"]["code"], 500))
    # Speculation changes how the text is split into events, but never the text.
    choices = [json.loads(event)["choices"][0] for event in events]
    text = "".join(choice["delta"].get("content", "") for choice in choices)
    return Answer(200, (text, choices[-1]["finish_reason"]))
