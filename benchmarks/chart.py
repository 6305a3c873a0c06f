"""Draw the ratios that `--json` saved: python -m benchmarks.chart OUTPUT.svg RESULTS.json..."""

import json
import sys
from pathlib import Path

from matplotlib import rcParams
from matplotlib.figure import Figure

from benchmarks.harness import Row
from benchmarks.report import fastest_peer


def main(output: str, *results: str) -> None:
    ratios = {}
    for path in results:
        for suite, rows in json.loads(Path(path).read_bytes())["rows"].items():
            if found := [best[1] for row in rows if (best := fastest_peer(Row(**row)))]:
                ratios[f"{suite} ({len(found)})"] = found
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "treadle"})
    figure = Figure((8, 1.2 + 0.35 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for at, found in enumerate(ratios.values()):
        axes.scatter(found, [at] * len(found), alpha=0.55, color="#1f5fa8", linewidths=0)
    ticks = [0.25, 0.5, 1, 2, 4, 8, 16, 32, 64]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.set_yticks(range(len(ratios)), list(ratios))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.grid(axis="x", alpha=0.3)
    axes.set_title("Treadle's speed over the fastest peer's: one dot for each job")
    figure.savefig(output, metadata={"Date": None} if output.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
