"""What one request may hold. Each limit is above real use, and docs/server.md states it."""

BODY_BYTES = 4 << 20
JSON_VALUES = 300_000
JSON_STRUCTURE = 100_000
"""Lists, objects and keys, which cost far more to parse than plain values do."""

NAME_CHARACTERS = 4096
"""Of a model's name, or a cache salt."""
MESSAGES = 4096
CHOICES = 128
"""Replies to one request: `n`, times the number of prompts."""
STOP_STRINGS = 32
STOP_CHARACTERS = 256
TOP_LOGPROBS = 20
TOOLS = 512
SCHEMA_BYTES = 128 << 10
"""Of a response's schema or a tool's parameters, as compact JSON."""
TEXTS = 2048
"""To embed, or to rank."""
QUERY_CHARACTERS = 32_768
"""A query is tokenized again with each document."""
