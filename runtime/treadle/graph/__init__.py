"""A function as values and calls, and the passes that make it fast on any engine."""

from treadle.graph.cleanup import Run, clean_up
from treadle.graph.form import Dataflow
from treadle.graph.fusion import fuse
from treadle.graph.recorder import Recorder
from treadle.graph.schedule import Place, Schedule, Step, schedule
from treadle.graph.text import describe, step_name

__all__ = [
    "Dataflow",
    "Place",
    "Recorder",
    "Run",
    "Schedule",
    "Step",
    "clean_up",
    "describe",
    "fuse",
    "schedule",
    "step_name",
]
