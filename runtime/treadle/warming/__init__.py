"""Finds the kernels that an engine can come to need, by planning calls from layouts alone.

Each file in `calls` says what the calls of a group of ops can look like. None knows where a planner
changes from one kernel to another: `search.explore` finds that out by trying.
"""

from treadle.warming.choices import Choices, Types
from treadle.warming.families import Family, all_families, family
from treadle.warming.search import explore, usual_calls

__all__ = ["Choices", "Family", "Types", "all_families", "explore", "family", "usual_calls"]
