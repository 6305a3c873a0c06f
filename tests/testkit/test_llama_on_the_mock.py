import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import treadle
from llama import NAMES, Conversation, Llama
from treadle_testkit import assert_close

WIDTH, HIDDEN, VOCABULARY, LAYERS = 64, 96, 50, 2
SHAPES = {
    **dict.fromkeys(["attention_norm", "mlp_norm", "norm"], (WIDTH,)),
    **dict.fromkeys(["embedding", "head"], (VOCABULARY, WIDTH)),
    **dict.fromkeys(["q", "out"], (WIDTH, WIDTH)),
    **dict.fromkeys(["k", "v"], (WIDTH // 2, WIDTH)),
    **dict.fromkeys(["gate", "up"], (HIDDEN, WIDTH)),
    "down": (WIDTH, HIDDEN),
}
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
}


@pytest.mark.asyncio
async def test_llama_runs_unchanged_and_agrees_with_the_cpu(mock_backend, tmp_path):
    random = np.random.default_rng(0)
    weights = {
        f"{NAMES[kind][0].format(layer)}.weight": random.normal(0, 0.3, shape).astype(np.float32)
        for kind, shape in SHAPES.items()
        for layer in range(LAYERS)
    }
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))

    async def talk(backend):
        model = await Llama.load(backend, tmp_path)
        conversation = Conversation(model, 20)
        await conversation.prepare()
        tokens = [token async for token in conversation.stream([1, 2, 3])]
        return tokens, Conversation(model, 20).logits(tokens).to_numpy()

    tokens, logits = await talk(mock_backend)
    async with treadle.registry.create("cpu") as cpu:
        cpu_tokens, cpu_logits = await talk(cpu)
    assert tokens == cpu_tokens
    assert len(set(tokens)) > 1  # A model stuck on one token would agree by accident.
    assert_close(logits, cpu_logits, atol=1e-4)
    mock_backend.calls.assert_called("replay", times=len(tokens))
