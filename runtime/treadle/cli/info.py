"""Show what each backend can do, or why it cannot run here."""

import argparse
import json

from treadle import registry
from treadle.cli.text import print_table, printable
from treadle.core.sizes import readable
from treadle_interfaces import BackendCapabilities
from treadle_interfaces.models import FEATURES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the probe's results as JSON")


def _describe(can: BackendCapabilities) -> dict[str, object]:
    lists = {
        "devices": can.supported_devices,
        "dtypes": can.supported_dtypes,
        "quantized types": can.supported_quant_types,
        "ops": can.supported_ops,
        "features": [name for name in FEATURES if getattr(can, f"supports_{name}")],
    }
    limits = {name: value for name, value in can if name.startswith("max_") and value is not None}
    return {
        "architecture": can.architecture,
        "memory": readable(can.total_memory),
        **{name.replace("_", " "): value for name, value in (can.extra | limits).items()},
        **{name: " ".join(sorted(map(str, values))) for name, values in lists.items()},
    }


async def run(options: argparse.Namespace) -> None:
    results = await registry.probe()
    if options.json:
        plain = {name: result.model_dump(mode="json") for name, result in results.items()}
        print(json.dumps(plain, indent=2))
        return
    for name, result in results.items():
        if result.capabilities is None:
            reason = str(result.reason).removeprefix(f"{name}: ")
            print(printable(f"{name}: unavailable: {reason}"))
        else:
            print(printable(f"{name}: available"))
            print_table(_describe(result.capabilities).items(), indent="  ")
