"""llama.cpp through its C interface, so that none of its Python layer's time is charged to it."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp as api
import numpy as np
from numpy.typing import NDArray

from treadle.cpu.target import TARGET

_NEEDED = {
    "avx512-vnni": "AVX512_VNNI",
    "avx512": "AVX512",
    "avx-vnni": "AVX_VNNI",
    "avx2": "AVX2",
    "arm-dotprod": "DOTPROD",
}


@api.llama_log_callback  # type: ignore[untyped-decorator]
def _quiet(*_: object) -> None:
    pass


@cache
def start() -> None:
    api.llama_log_set(_quiet, None)
    api.llama_backend_init()
    features = api.llama_print_system_info().decode()
    if TARGET.isa == "avx2" and "VNNI = 1" in features:
        raise RuntimeError("Treadle is held to AVX2, but llama.cpp is not")
    for needed in _NEEDED.get(TARGET.isa, "REPACK"), "REPACK":
        if f" {needed} = 1" not in features:
            raise RuntimeError(f"llama.cpp was built without {needed}, so it is no fair peer")


class LlamaCpp:
    """A model with one context."""

    def __init__(
        self, path: Path, threads: int, capacity: int, sequences: int = 1, flash: bool = True
    ) -> None:
        start()
        self._model: Any = api.llama_model_load_from_file(
            bytes(path), api.llama_model_default_params()
        )
        options = api.llama_context_default_params()
        options.n_ctx = options.n_batch = capacity * sequences
        options.n_threads = options.n_threads_batch = threads
        options.n_seq_max, options.flash_attn_type = sequences, int(flash)
        self._context: Any = api.llama_init_from_model(self._model, options)
        self._batch = api.llama_batch_init(capacity * sequences, 0, 1)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))

    def truncate(self, length: int) -> None:
        api.llama_memory_seq_rm(api.llama_get_memory(self._context), -1, length, -1)

    def logits(
        self, ids: Sequence[int], positions: Sequence[int], sequences: Sequence[int], wanted: int
    ) -> NDArray[np.float32]:
        """For the last `wanted` tokens. The array is valid until the next call."""
        batch = self._batch
        batch.n_tokens = len(ids)
        for at, token in enumerate(zip(ids, positions, sequences, strict=True)):
            batch.token[at], batch.pos[at], batch.seq_id[at][0] = token
            batch.n_seq_id[at], batch.logits[at] = 1, at >= len(ids) - wanted
        if api.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(
            api.llama_get_logits(self._context), (wanted, self._vocabulary)
        )

    def feed(self, ids: Sequence[int], start: int, wanted: int = 1) -> NDArray[np.float32]:
        return self.logits(ids, range(start, start + len(ids)), [0] * len(ids), wanted)

    def close(self) -> None:
        api.llama_batch_free(self._batch)
        api.llama_free(self._context)
        api.llama_model_free(self._model)
