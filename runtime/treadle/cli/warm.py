"""Fill the kernel cache, for an image build. The cache serves only this kind of processor."""

import argparse
import logging
from collections.abc import Iterable

from treadle import registry
from treadle.backend import Backend
from treadle.ops import PUBLIC
from treadle.quant import FORMATS, row_nbytes
from treadle.warming import Family, Types, all_families
from treadle_interfaces import DataType, InvalidArgumentError, QuantType, UnsupportedError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", default="cpu", metavar="NAME", help="default: cpu")
    parser.add_argument(
        "--dtypes",
        nargs="+",
        default=["float32"],
        metavar="TYPE",
        help="of activations (default: float32)",
    )
    parser.add_argument("--quant-types", nargs="*", metavar="TYPE", help="default: all")
    parser.add_argument("--ops", nargs="+", metavar="NAME", help="default: all")


def _families(backend: Backend, names: list[str] | None) -> list[Family]:
    """Those of the named ops, or else of all that the backend has."""
    lacking = PUBLIC.keys() - backend.capabilities().supported_ops
    families = [family for family in all_families() if family.op.name not in lacking]
    if names is None:
        return families
    known = {family.op.name for family in families}
    if unknown := set(names) - known:
        raise InvalidArgumentError(
            f"warm: --ops has no {min(unknown)!r}. It takes {', '.join(sorted(known))}"
        )
    return [family for family in families if family.op.name in names]


def _store_a_block_of_each(backend: Backend, qtypes: Iterable[QuantType]) -> None:
    """An engine may have kernels for repacking weights, which no op calls."""
    for qtype in qtypes:
        length = FORMATS[qtype].form.block
        row = bytes(row_nbytes(qtype, length))
        backend.weights.put_quantized(str(qtype), row, qtype, (1, length))


async def run(options: argparse.Namespace) -> None:
    dtypes, named = tuple(map(DataType.parse, options.dtypes)), options.quant_types
    logging.getLogger("treadle").setLevel(logging.INFO)
    async with registry.create(options.backend) as backend:
        if not isinstance(backend, Backend):
            raise UnsupportedError(f"warm: {backend.name} has no Treadle engine to compile for")
        qtypes = backend.capabilities().supported_quant_types
        if named is not None:
            qtypes = frozenset(map(QuantType.parse, named))
        families, types = _families(backend, options.ops), Types(dtypes, tuple(sorted(qtypes)))
        await backend.run(_store_a_block_of_each, backend, types.qtypes)
        await backend.run(backend.engine.precompile, families, types)
        print(f"The kernel cache is warm for {backend.device_name}.")
