"""The header of a safetensors file, and the index of a sharded model.

The `safetensors` package maps a file and hides its offsets, which rules out reading in pieces.
"""

import json
from pathlib import PurePath
from typing import Any

from treadle.weights.file import MAX_HEADER_BYTES, MAX_SHARDS, MAX_TENSORS, Entry, File, Header
from treadle.weights.types import NUMBERS


def read(file: File) -> Header:
    with file.open() as stream:
        length = int.from_bytes(stream.read(8), "little")
    tensors = _json_object(file, 8, length, "header")
    metadata = tensors.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict):
        raise file.error(f"__metadata__ must be a JSON object, not {metadata!r:.80}")
    file.require_within(len(tensors), MAX_TENSORS, "tensors")
    entries = [_entry(file, name, fields, 8 + length) for name, fields in tensors.items()]
    file.check_extents(entries, 8 + length)
    return Header(sorted(entries, key=lambda entry: entry.offset), metadata)


def read_index(file: File) -> dict[str, str]:
    """The name of the shard that holds each tensor."""
    shards = _json_object(file, 0, file.size, "index").get("weight_map")
    if not isinstance(shards, dict):
        raise file.error("this is JSON, but it has no weight_map, so it is not an index of shards")
    file.require_within(len(shards), MAX_TENSORS, "tensors")
    if not all(isinstance(shard, str) and shard.isprintable() for shard in shards.values()):
        raise file.error("the weight_map must give a file name for each tensor")
    names = set(shards.values())
    file.require_within(len(names), MAX_SHARDS, "shards")
    for path in map(PurePath, names):
        if path.anchor or ".." in path.parts:
            raise file.error(f"shard {path} lies outside the index's folder")
    return shards


def _json_object(file: File, offset: int, length: int, what: str) -> dict[str, Any]:
    """The text at `offset` is known to start with a brace."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise ValueError(f"{key!r} appears twice")
            result[key] = value
        return result

    file.require_size(offset + length, "its header alone")
    file.require_within(length, MAX_HEADER_BYTES, f"bytes of {what}")
    with file.open() as stream:
        stream.seek(offset)
        text = stream.read(length)
    try:
        parsed: dict[str, Any] = json.loads(text.decode("utf-8-sig"), object_pairs_hook=unique)
    except RecursionError:
        raise file.error(f"the {what} is nested too deeply") from None
    except ValueError as error:
        raise file.error(f"the {what} is damaged: {error}") from None
    return parsed


def _is_size(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**64


def _entry(file: File, name: str, fields: Any, start: int) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]}:
            is_valid = all(map(_is_size, [*shape, begin, end]))
        case _:
            is_valid = False
    if not is_valid:
        raise file.error(f"tensor {name!r} needs a dtype, shape and data_offsets: {fields!r:.200}")
    if dtype not in NUMBERS:
        raise file.error(
            f"tensor {name!r} has type {dtype}, but Treadle reads {', '.join(NUMBERS)}"
        )
    entry = file.entry(name, tuple(shape), NUMBERS[dtype], start + begin)
    if entry.nbytes != end - begin:
        raise file.error(
            f"tensor {name!r} is {dtype}{shape}, which takes {entry.nbytes:,} bytes, "
            f"but its offsets span {end - begin:,}"
        )
    return entry
