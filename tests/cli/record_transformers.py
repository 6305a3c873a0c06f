"""Rewrites transformers.json. Run it where PyTorch and transformers are installed."""

import json
from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "Explain why the sky is blue.",
    "Write a Python function that checks whether 7919 is prime.",
    "Écris une courte histoire sur un métier à tisser 🧵.",
]

tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
lines = []
for prompt in PROMPTS:
    chat = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids))}
    output = model.generate(**inputs, max_new_tokens=64, do_sample=False, eos_token_id=[])
    case = {"prompt": prompt, "ids": ids, "greedy": output[0, len(ids) :].tolist()}
    lines.append(json.dumps(case | {"transformers": transformers.__version__}))
Path(__file__).with_name("transformers.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
