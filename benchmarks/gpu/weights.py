"""Random weights at real models' sizes, made in moments by repeating a few rows."""

from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu.sizes import Shape
from treadle import QuantType, quant

_DISTINCT_ROWS = 61
"""A prime, so that no two heads or tiles hold the same."""


class Matrix(NamedTuple):
    """Its rows are `values` over and over, which Q4_K holds exactly."""

    rows: int
    values: NDArray[np.float32]
    blocks: NDArray[np.uint8]

    @classmethod
    def random(cls, rows: int, columns: int, seed: int = 0) -> "Matrix":
        drawn = np.random.default_rng(seed).normal(0, columns**-0.5, (_DISTINCT_ROWS, columns))
        blocks = np.frombuffer(quant.quantize(drawn, QuantType.Q4_K), np.uint8)
        values = quant.dequantize(blocks, QuantType.Q4_K).reshape(drawn.shape)
        return cls(rows, values, blocks.reshape(_DISTINCT_ROWS, -1))

    def repeated(self, distinct: NDArray[Any]) -> NDArray[Any]:
        """All the rows, given something for each distinct one."""
        return distinct[np.arange(self.rows) % _DISTINCT_ROWS]


def llama_matrices(shape: Shape) -> dict[str, Matrix]:
    """By their names in a GGUF. Each layer has a copy of the same."""
    width, kv = shape.width, shape.kv_heads * shape.head_dim
    rows = {"token_embd": shape.vocabulary, "output": shape.vocabulary}
    rows |= {"attn_q": width, "attn_k": kv, "attn_v": kv, "attn_output": width}
    rows |= {"ffn_gate": shape.inner, "ffn_up": shape.inner}
    sizes = {name: (count, width) for name, count in rows.items()}
    sizes["ffn_down"] = width, shape.inner
    return {name: Matrix.random(*sizes[name], seed) for seed, name in enumerate(sizes)}


def write_llama(path: Path, shape: Shape, matrices: dict[str, Matrix], context: int) -> Path:
    """A GGUF in Q4_K. Every id has a token, so that sampling reads all the logits."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(context)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"t{token}" for token in range(shape.vocabulary)])

    layers, ones = [f"blk.{at}." for at in range(shape.layers)], np.ones(shape.width, np.float32)
    for name, matrix in matrices.items():
        blocks = matrix.repeated(matrix.blocks)
        for place in layers if name.startswith(("attn", "ffn")) else [""]:
            writer.add_tensor(
                f"{place}{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_K
            )
    for layer in layers:
        writer.add_tensor(f"{layer}attn_norm.weight", ones)
        writer.add_tensor(f"{layer}ffn_norm.weight", ones)
    writer.add_tensor("output_norm.weight", ones)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
