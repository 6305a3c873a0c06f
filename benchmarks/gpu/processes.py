"""Runs stages in turn, each in processes of its own, which write straight to the terminal."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
GRACE = 5
"""Seconds in which a stage that is stopped may say where it was."""


class Stage(NamedTuple):
    name: str
    limit: float
    """In seconds."""
    commands: Sequence[Sequence[str]]
    """These run side by side."""


def run_stages(stages: Sequence[Stage], environment: Mapping[str, str]) -> bool:
    """Print each one's outcome as it ends and again at the very end, and say whether all passed."""
    lines, outcomes = [], []
    for stage in stages:
        print(f"\n== {stage.name}, for at most {stage.limit:g} s", flush=True)
        start = time.monotonic()
        outcomes.append(_run(stage, environment))
        lines.append(f"{stage.name:12}{time.monotonic() - start:4.0f} s  {outcomes[-1]}")
        print(f"== {lines[-1]}", flush=True)
    print("", *lines, sep="\n", flush=True)
    return all(outcome == "passed" for outcome in outcomes)


def _run(stage: Stage, environment: Mapping[str, str]) -> str:
    children = [
        subprocess.Popen(
            command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, process_group=0
        )
        for command in stage.commands
    ]
    try:
        in_time = _wait(children, stage.limit)
        if not in_time:
            _send(children, signal.SIGINT)
            _wait(children, GRACE)
    finally:
        _send(children, signal.SIGKILL)  # Whatever stayed on the GPU would slow the next stage.
        _wait(children, GRACE)
    if not in_time:
        return "STOPPED at its limit"
    codes = [child.returncode for child in children]
    if min(codes) < 0:
        return f"CRASHED with {signal.Signals(-min(codes)).name}"
    return "FAILED" if any(codes) else "passed"


def _wait(children: Sequence[subprocess.Popen[bytes]], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    try:
        for child in children:
            child.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return False
    return True


def _send(children: Sequence[subprocess.Popen[bytes]], number: signal.Signals) -> None:
    """To each child, and to the processes that it started."""
    for child in children:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, number)
