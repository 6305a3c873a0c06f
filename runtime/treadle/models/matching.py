"""Matching what a network asks for with what its files hold. Nothing may be left on either side."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from treadle import DataType
from treadle.models.errors import MOST_LISTED, ModelError, listed
from treadle.models.tensors import Manifest
from treadle.weights import Recipe, TensorInfo


def spellings(names: Iterable[str], rename: Callable[[str], str], where: str) -> dict[str, str]:
    """Each tensor's name in the file, by the network's name for it."""
    found: dict[str, str] = {}
    for name in names:
        if (other := found.setdefault(rename(name), name)) != name:
            raise ModelError(f"{where}: tensors {other!r} and {name!r} stand for the same weight")
    return found


def match(
    manifest: Manifest, spelled: Mapping[str, str], stored: Mapping[str, TensorInfo], where: str
) -> dict[str, Recipe]:
    """The recipe of each request, in the file's own names."""
    wanted = manifest.shapes
    if missing := [name for name in wanted if name not in spelled]:
        missing[:MOST_LISTED] = map(manifest.layout.spell, missing[:MOST_LISTED])
        raise ModelError(
            f"{where}: its settings call for {listed('tensor', missing)}, which it lacks"
        )
    for name, shape in wanted.items():
        _check(spelled[name], stored[spelled[name]], shape, where)
    recipes = {}
    for name, request in manifest.requests.items():
        tensors = tuple(spelled[each] for each in request.tensors)
        is_stack = isinstance(request.recipe.tensor, tuple)
        recipes[name] = replace(request.recipe, tensor=tensors if is_stack else tensors[0])
    return recipes


def refuse_leftovers(
    manifest: Manifest, spelled: Mapping[str, str], used: set[str], where: str
) -> None:
    """A tensor that nothing reads may belong to a layer that the network would then skip."""
    leftovers = [
        spelling
        for name, spelling in spelled.items()
        if spelling not in used and not any(re.fullmatch(each, name) for each in manifest.ignored)
    ]
    if leftovers:
        raise ModelError(
            f"{where}: it holds {listed('tensor', leftovers)}, which its settings give no use. "
            "Running without a tensor could give wrong answers"
        )


def _check(name: str, tensor: TensorInfo, shape: tuple[int, ...], where: str) -> None:
    if tensor.shape != shape:
        raise ModelError(
            f"{where}: tensor {name!r} has shape {tensor.shape}, but its settings call for {shape}"
        )
    if isinstance(tensor.loads_as, DataType) and not tensor.loads_as.is_float:
        raise ModelError(f"{where}: tensor {name!r} has type {tensor.file_type}, not a float type")
