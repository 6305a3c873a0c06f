"""Treadle beside its peers. Run `python -m benchmarks` from the repository's root."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
