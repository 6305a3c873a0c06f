"""Rows as a Markdown table."""

from collections.abc import Mapping, Sequence

from benchmarks.harness import OURS, PROBE, PROBE_BYTES, Row

_HEADER = (
    "| Job | Treadle | Fastest peer | Ratio | Share of limit | Target |\n|---|---|---|---|---|---|"
)


def best_seen(
    probes: Sequence[Mapping[str, float]], suites: Mapping[str, Sequence[Row]]
) -> dict[str, float]:
    """Read bandwidth is the best that a probe, or any contender's one-row product, reached."""
    peaks = {name: max(probe[name] for probe in probes) for name in probes[0]}
    for suite, rows in suites.items():
        rates = [PROBE_BYTES / row.seconds[PROBE] for row in rows if PROBE in row.seconds]
        if suite in ("quantized", "avx2", "floats"):
            for row in rows:
                rates += [
                    row.nbytes / seconds for who, seconds in row.seconds.items() if who != PROBE
                ]
        peaks["memory"] = max([peaks["memory"], *rates])
        if suite == "avx2":  # Narrow codes add up in 16 bits there, which the probe's do not.
            peaks["int8"] = max(peaks["int8"], *(r.operations / r.seconds[OURS] for r in rows))
    return peaks


def _speed(row: Row, seconds: float) -> str:
    if row.tokens:
        return f"{row.tokens / seconds:,.0f} tokens/s"
    scale, unit = (1e6, "us") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def fastest_peer(row: Row) -> tuple[str, float] | None:
    """Its name, and how many times as fast Treadle is."""
    peers = {name: seconds for name, seconds in row.seconds.items() if name not in (OURS, PROBE)}
    name = min(peers, key=peers.__getitem__, default=None)
    return None if name is None else (name, peers[name] / row.seconds[OURS])


def line(row: Row, peaks: Mapping[str, float]) -> str:
    ours = peer = ratio = share = ""
    if row.figure is not None:
        ours = f"{row.figure:.4g} {row.unit}".strip()
    else:
        seconds = row.seconds[OURS]
        ours = _speed(row, seconds)
        if best := fastest_peer(row):
            peer, ratio = f"{best[0]} {_speed(row, row.seconds[best[0]])}", f"{best[1]:.2f}x"
        if row.nbytes:
            share = f"{row.nbytes / seconds / peaks['memory']:.0%} of memory"
            if PROBE in row.seconds:
                share += f" ({row.nbytes / seconds * row.seconds[PROBE] / PROBE_BYTES:.0%})"
        elif row.operations:
            share = f"{row.operations / seconds / peaks[row.arithmetic]:.0%} of {row.arithmetic}"
    return f"| {' | '.join([row.job, ours, peer, ratio, share, row.target])} |"


def markdown(machine: str, peaks: Mapping[str, float], suites: Mapping[str, Sequence[Row]]) -> str:
    text = (
        f"{machine}. Limits: memory {peaks['memory'] / 1e9:.1f} GB/s, "
        f"int8 {peaks['int8'] / 1e9:.0f} GOP/s, float32 {peaks['float32'] / 1e9:.0f} GFLOP/s."
    )
    for suite, rows in suites.items():
        text += "\n".join([f"\n\n### {suite}\n", _HEADER, *(line(row, peaks) for row in rows)])
    return text
