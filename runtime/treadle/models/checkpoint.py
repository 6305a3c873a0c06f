"""A model that has been checked from its settings and headers, and is ready to load."""

import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from os import PathLike
from typing import Any, Generic, TypeVar, cast

from treadle import (
    ComputeBackend,
    DataType,
    DTypeError,
    DTypeLike,
    QuantLike,
    QuantType,
    ShapeError,
)
from treadle.models import fp8
from treadle.models.decoder import Decoder
from treadle.models.errors import ModelError
from treadle.models.family import find_family
from treadle.models.matching import match, refuse_leftovers, spellings
from treadle.models.progress import loading_bar
from treadle.models.source import Source, locate
from treadle.models.tensors import Home, Layout, Manifest, Module, Tensors
from treadle.models.threads import in_thread
from treadle.weights import ModelInfo, Recipe

Network = TypeVar("Network", bound=Module)

_loads = itertools.count()


class Checkpoint(Generic[Network]):
    """A network, and the plan that fills it from a source's files. Making one reads no weights."""

    def __init__(
        self,
        source: Source,
        build: Callable[[Tensors], Network],
        *,
        config: Mapping[str, Any],
        rename: Callable[[str], str] = str,
        layout: Layout | None = None,
        quantize: QuantLike | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.source, self.config = source, config
        self._quantize, self._dtype = quantize, None if dtype is None else DataType.parse(dtype)
        if self._dtype is not None and not self._dtype.is_float:
            raise DTypeError(f"a model's dtype must be a float type, got {self._dtype}")
        scaling = fp8.read_fp8(config, source.name)
        stored = source.inspect().tensors
        spelled = spellings(stored, rename, source.name)
        self._manifest = Manifest(
            spelled.keys(), layout or Layout(), ignored=[fp8.ACTIVATION_SCALES]
        )
        self.network = build(Tensors(self._manifest))
        matched = match(self._manifest, spelled, stored, source.name)
        scaled = fp8.with_scales(matched, stored, scaling, source.name)
        self.recipes = {name: self._as_asked(name, recipe) for name, recipe in scaled.items()}
        used = {name for recipe in self.recipes.values() for name in _inputs(recipe)}
        refuse_leftovers(self._manifest, spelled, used, source.name)
        try:
            self.weights: ModelInfo = source.inspect().planned(self.recipes)
            """What loading will store."""
        except (ShapeError, DTypeError) as error:
            # Scales that do not fit, or experts of several types.
            raise ModelError(f"{source.name}: {error}") from None

    def _as_asked(self, name: str, recipe: Recipe) -> Recipe:
        quantize = self._quantize if self._manifest.requests[name].quantizable else None
        return replace(recipe, quantize=quantize, dtype=recipe.dtype or self._dtype)

    @property
    def is_quantized(self) -> bool:
        return any(isinstance(each.loads_as, QuantType) for each in self.weights.tensors.values())

    def activations(self, backend: ComputeBackend | None = None) -> DataType:
        """Their type on a backend, by default the CPU. A GPU computes in 16 bits if it can."""
        dtype = self._preferred_dtype(backend)
        overflows = dtype is DataType.FLOAT16 and not self.network.fits_float16
        return DataType.FLOAT32 if overflows else dtype

    def _preferred_dtype(self, backend: ComputeBackend | None) -> DataType:
        if self._dtype is not None:
            return self._dtype
        if backend is None or not backend.is_accelerated:
            return DataType.FLOAT32
        if self.is_quantized:  # Nothing says that its activations would fit float16.
            has_bfloat16 = DataType.BFLOAT16 in backend.capabilities().supported_dtypes
            return DataType.BFLOAT16 if has_bfloat16 else DataType.FLOAT32
        memory = Counter[DataType]()
        for tensor in self.weights.tensors.values():
            memory[DataType.parse(str(tensor.loads_as))] += tensor.memory
        return memory.most_common(1)[0][0]

    @asynccontextmanager
    async def loaded(
        self,
        backend: ComputeBackend,
        *,
        progress: bool = True,
        only: Collection[str] | None = None,
        prefix: str | None = None,
        pack: bool = False,
    ) -> AsyncIterator[Network]:
        """Download and load the weights, or those of `recipes` in `only`. Leaving frees them.

        `pack` suits a network whose products have many rows. See `weights.pack`.
        """
        manifest = self._manifest
        if manifest.loaded_at is not None:
            raise ModelError(f"{self.source.name}: this checkpoint is already loaded")
        prefix = f"model{next(_loads)}." if prefix is None else prefix
        needed = [name for table in manifest.derived.values() for name in table.needs]
        chosen = self.recipes if only is None else [*only, *needed]
        recipes = {name: self.recipes[name] for name in chosen}
        manifest.loaded_at = Home(backend, prefix, self.activations(backend))
        names: list[str] = []
        try:
            await in_thread(self.source.download, progress)
            with loading_bar(self.source.name, progress) as show:
                await backend.weights.load(self.weights, prefix, recipes=recipes, progress=show)
            names = [*recipes, *manifest.derived]
            await backend.run(self._derive)
            for name in recipes:
                if pack and manifest.requests[name].packable:
                    await backend.run(backend.weights.pack, prefix + name)
            yield self.network
        finally:
            manifest.loaded_at = None
            for name in names:
                if prefix + name in backend.weights:  # A shutdown has already removed them.
                    backend.weights.remove(prefix + name)

    def _derive(self) -> None:
        backend, prefix, _ = self._manifest.home
        for name, table in self._manifest.derived.items():
            backend.weights.put(prefix + name, table.make())


def _inputs(recipe: Recipe) -> list[str]:
    """The file's tensors that a recipe reads."""
    parts = recipe.tensor, recipe.scale or ()
    return [name for part in parts for name in ([part] if isinstance(part, str) else part)]


def read_checkpoint(
    source: Source | str | PathLike[str],
    kind: type[Network],
    *,
    quantize: QuantLike | None = None,
    dtype: DTypeLike | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Checkpoint[Network]:
    """Check a model of a known family, whose network must be a `kind`. It blocks.

    `overrides` replace keys of its `config.json`.
    """
    source = locate(source)
    if source.is_gguf:
        from treadle.models.gguf_settings import translate  # Its classes take a while to define.

        where = f"{source.name}, with its metadata read as a config.json"
        config, names, layout = translate(source.inspect(), source.name)
        family = find_family(config["model_type"], where)
        rename = names.rename
    else:
        where, layout = f"{source.name}, config.json", Layout()
        config = source.json("config.json")
        if not isinstance(config, dict):
            raise ModelError(f"{source.name} has no config.json with the model's settings")
        family = find_family(config.get("model_type"), where)
        rename = family.rename
    if not issubclass(family.network, kind):
        loader = "LanguageModel" if issubclass(family.network, Decoder) else "Encoder"
        raise ModelError(
            f"{source.name} is a {family.model_type} model, which is not a {kind.__name__}. "
            f"Load it with {loader}"
        )
    config = {**config, **(overrides or {})}
    return Checkpoint(
        source,
        cast(Callable[[Tensors], Network], family.builder(config, where)),
        config=config,
        rename=rename,
        layout=layout,
        quantize=quantize,
        dtype=dtype,
    )


def tensor_shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """The tensors that a checkpoint with this `config.json` must hold."""
    family = find_family(config.get("model_type"), "config")
    manifest = Manifest(available=())
    build = family.builder(config, "config")
    build(Tensors(manifest))
    return manifest.shapes
