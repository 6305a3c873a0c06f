"""Rewrite sentence_transformers.json. Run it where sentence-transformers is installed."""

import json
from pathlib import Path

from sentence_transformers import SentenceTransformer

TEXTS = [
    "",
    "a",
    "How do I cancel a running matrix product without blocking the event loop?",
    "Größe: 東京タワー is 333 m tall 🗼",
    "def f(x):\n    return x ** 2  # square",
    "A treadle drives the loom. " * 40,
]

vectors = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(TEXTS)
recorded = dict(zip(TEXTS, vectors.astype(float).round(5).tolist(), strict=True))
Path(__file__).with_name("sentence_transformers.json").write_text(json.dumps(recorded) + "\n")
