"""The ONNX importer: a function over the public ops, run under `backend.compile`.

| Step | Where |
|---|---|
| Find and read the file, and its external data | `files.py`, `tensors.py` |
| Make values and nodes, expand functions, and list what cannot run | `importing.py`, `ir.py` |
| Fold constants, and recognise what exporters spell out | `rewrites/` |
| Store the weights | `weights.py` |
| Run it, as graphs between the places where the host reads a tensor | `program.py` |
| Compute each node | `operators/`, by the rules of `contract.py` |
"""

from treadle.core.extras import require_extra

require_extra("onnx", __name__)

from treadle.models.onnx.model import OnnxModel
from treadle.models.onnx.signature import TensorSpec

__all__ = ["OnnxModel", "TensorSpec"]
