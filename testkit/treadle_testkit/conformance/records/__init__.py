"""One record for each op: its reference, samples, tolerance, known values and refusals.

Each module of this package holds one group of ops, and lists their records in its `RECORDS`.
"""

from importlib import import_module
from pkgutil import iter_modules

from treadle_testkit.conformance.record import OpRecord

RECORDS: dict[str, OpRecord] = {
    record.name: record
    for group in iter_modules(__path__)
    for record in import_module(f"{__name__}.{group.name}").RECORDS
}
