"""Talk to a model. Each turn finds the earlier ones in the prefix cache.

python examples/chat.py [MODEL]
"""

import sys

import anyio

import treadle
from treadle.cli.text import write
from treadle.models import LanguageModel, requirements


async def main(source: str) -> None:
    backend = await treadle.registry.select(await requirements(source, quantize="q8_0"))
    async with backend, LanguageModel(backend, source, quantize="q8_0") as llm:
        messages: list[dict[str, str]] = []
        write("> ")
        async for line in anyio.wrap_file(sys.stdin):
            messages.append({"role": "user", "content": line.strip()})
            async with llm.stream(messages, max_tokens=256) as pieces:
                async for piece in pieces:
                    write(piece.text)
            messages.append({"role": "assistant", "content": pieces.reply.text})
            write("\n> ")


if __name__ == "__main__":
    anyio.run(main, sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
