"""Real compilation and disassembly, in a child process, since this one interprets."""

import importlib
import importlib.metadata
import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple


class Report(NamedTuple):
    name: str
    parameters: list[str]
    shared_memory: int
    registers: int
    stack: int
    """Bytes of local memory, which is where registers spill."""
    instructions: Counter | None
    loops: list[Counter] | None
    """The instructions of each loop, with those of any within it."""
    advice: list[str] | None
    """The assembler's C75xx warnings, which say that it serialized Hopper's tensor cores."""

    def count(self, pattern):
        return _count(self.instructions, pattern)

    def count_in_loop(self, pattern, around):
        """In the shortest loop that has an instruction like `around`."""
        loops = [loop for loop in self.loops if _count(loop, around)]
        return _count(min(loops, key=Counter.total), pattern)


def _count(instructions, pattern):
    return sum(n for name, n in instructions.items() if re.match(pattern, name))


class _Pickler(pickle.Pickler):
    def persistent_id(self, value):
        """An interpreted kernel travels by name, and arrives as a compilable one."""
        if type(value).__name__ == "InterpretedFunction":
            return value.fn.__module__, value.fn.__name__
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, where):
        return getattr(importlib.import_module(where[0]), where[1])


class Assembler:
    def __init__(self):
        environment = os.environ | {"TRITON_INTERPRET": "0"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._child = subprocess.Popen([sys.executable, "-P", __file__], env=environment, **pipes)
        self._lock, self._reports = threading.Lock(), {}

    def assemble(self, variant, gpu, disassemble=True):
        """Disassembling can take as long as compiling. Without it, the last fields are None."""
        key = variant, gpu.capability, gpu.shared_memory, disassemble
        with self._lock:
            if key not in self._reports:
                _Pickler(self._child.stdin).dump((variant, gpu, disassemble))
                self._child.stdin.flush()
                answer = pickle.load(self._child.stdout)
                assert not isinstance(answer, str), answer
                self._reports[key] = Report(*answer)
            return self._reports[key]

    def close(self):
        self._child.communicate()


def _tool(name, *arguments):
    files = importlib.metadata.files(f"nvidia-cuda-{name}")
    program = next(file for file in files if file.name == name).locate()
    return subprocess.run([program, *arguments], capture_output=True, text=True, check=True).stdout


def _instructions(code):
    return Counter(re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", code))


def _loops(code):
    """A loop is the code from a label to a later branch back to it."""
    labels = {label[1]: label.end() for label in re.finditer(r"^(\.L\w+):", code, re.MULTILINE)}
    branches = re.finditer(r"BRA.*`\((\.L\w+)\)", code)
    spans = [(labels[branch[1]], branch.end()) for branch in branches]
    return [_instructions(code[start:end]) for start, end in spans if start < end]


def _advice(ptx, gpu, folder):
    """Triton drops what its assembler says, so that runs again."""
    from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability

    if "wgmma" not in ptx:
        return []
    (source := folder / "kernel.ptx").write_text(ptx)
    target = f"--gpu-name={sm_arch_from_capability(gpu.capability)}"
    command = [get_ptxas(gpu.capability).path, "-v", target, source, "-o", os.devnull]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return re.findall(r"C75\d\d.*", log)


def _examine(variant, gpu, disassemble):
    from treadle.cuda.compiler import build

    binary = build(variant, gpu)
    heading = binary.ptx.split(".entry")[1].split(")")[0]
    declared = re.findall(r"\.param \.([a-z])(\d+)", heading)
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder) / "kernel.cubin").write_bytes(binary.cubin)
        usage, details = _tool("cuobjdump", "-res-usage", cubin), (None, None, None)
        if disassemble:
            code = _tool("nvdisasm", "-c", cubin)
            details = _instructions(code), _loops(code), _advice(binary.ptx, gpu, Path(folder))
    return (
        binary.name,
        [("f" if kind == "f" else "i") + width for kind, width in declared],
        binary.shared_memory,
        *map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()),
        *details,
    )


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever the compiler prints must not land among the answers.
    while sys.stdin.buffer.peek():
        request = _Unpickler(sys.stdin.buffer).load()
        try:
            answer = _examine(*request)
        except Exception:
            answer = traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
