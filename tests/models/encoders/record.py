"""Rewrite references.json. Run it where sentence-transformers and Treadle are installed."""

import json
import tempfile
from pathlib import Path

import torch
from cases import CASES, REAL
from sentence_transformers import CrossEncoder, SentenceTransformer


def rounded(rows):
    return [[float(f"{value:.6g}") for value in row] for row in rows.reshape(len(rows), -1)]


def record(source, task, items, **arguments):
    if task == "embed":
        return {"embed": rounded(SentenceTransformer(source).encode(items, **arguments))}
    model = CrossEncoder(source)
    predicted = model.predict(items, **arguments)
    logits = model.predict(items, activation_fn=torch.nn.Identity(), **arguments)
    return {"score": rounded(logits), "activated": rounded(predicted)}


references = {name: record(name, task, items) for name, (task, items) in REAL.items()}
for name, case in CASES.items():
    with tempfile.TemporaryDirectory() as folder:
        case.write(Path(folder))
        references[name] = record(folder, case.task, case.items, **case.arguments)

lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in references.items())
Path(__file__).with_name("references.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
