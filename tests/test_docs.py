"""The manual's Python blocks run, its support table is true, and its links lead somewhere."""

import ast
import importlib.util
import inspect
import itertools
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import anyio
import gguf
import numpy as np
import onnx
import prometheus_client
import pytest
from safetensors.numpy import save_file

import treadle
from cuda import stand_in
from server.harness import listening, tiny_app, write_models
from treadle import DataType
from treadle.cli.model_options import DEFAULT_MODEL
from treadle.models import Encoder, LanguageModel, OnnxModel
from treadle.models.onnx.contract import OPERATORS
from treadle.ops import PUBLIC
from treadle.serving import Batcher, Scheduler
from treadle_testkit import MockBackend, random_quantized
from treadle_testkit.conformance.placing import place
from treadle_testkit.conformance.records import RECORDS
from treadle_testkit.helpers import initialized

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
SERVER_URL = "http://127.0.0.1:8000"
SLOW = "start_workers", SERVER_URL, DEFAULT_MODEL
REAL_MODEL_PAGES = "generation", "encoders"


def read(page):
    return page.read_text(encoding="utf-8")


def python_blocks():
    for page in PAGES:
        text = read(page)
        for match in FENCE.finditer(text):
            if match[1] in ("python", "py"):
                line, code = text.count("\n", 0, match.start(2)), match[2]
                slow = page.stem in REAL_MODEL_PAGES or any(each in code for each in SLOW)
                marks = [pytest.mark.integration] if slow else []
                source = "\n" * line + code  # So that a traceback has the page's line numbers.
                yield pytest.param((page, source), id=f"{page.stem}:{line}", marks=marks)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def model_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matrix = np.ones((8, 256), np.float32)
    writer = gguf.GGUFWriter("model.gguf", "llama")
    writer.add_tensor("blk.0.ffn_up.weight", matrix)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    Path("SmolLM2-135M").mkdir()
    save_file({"up.weight": matrix}, "SmolLM2-135M/model.safetensors")


@pytest.fixture
def server_url(tmp_path, monkeypatch):
    """A server with tiny models, on a free loopback port."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with listening(tiny_app(MockBackend(), write_models(tmp_path), context=512)) as url:
        yield url


# A fixture named for a page gives the names that its blocks use without defining them.


@pytest.fixture
def runtime_page(host_backend):
    return {"treadle": treadle, "backend": host_backend}


@pytest.fixture
def graphs_page(runtime_page):
    return runtime_page


@pytest.fixture
def ops_page(host_backend):
    return {"backend": host_backend, "ops": host_backend.ops}


@pytest.fixture
def array_api_page(runtime_page):
    return runtime_page


@pytest.fixture
def encoders_page():
    with initialized(backend := treadle.registry.create("cpu")):
        yield {"backend": backend, "Encoder": Encoder, "LanguageModel": LanguageModel}


@pytest.fixture
def generation_page(encoders_page):
    return encoders_page


@pytest.fixture
def onnx_page(host_backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classifier = """
        <ir_version: 10, opset_import: ["" : 17]>
        classifier (float[batch, 3, height, width] pixels) => (float[batch, 3] logits) {
            logits = ReduceMean <axes = [2, 3], keepdims = 0> (pixels)
        }
    """
    onnx.save(onnx.parser.parse_model(classifier), "classifier.onnx")
    return {"backend": host_backend, "OnnxModel": OnnxModel, "treadle": treadle}


@pytest.fixture
def clusters_page(onnx_page):
    return onnx_page


@pytest.fixture
def readme_page(onnx_page):
    return onnx_page | {"pixels": np.ones((1, 3, 4, 4), np.float32)}


@pytest.fixture
def weights_page(host_backend, model_files):
    return {
        "backend": host_backend,
        "x": host_backend.factory.ones((1, 256)),
        "array": np.ones((8, 256)),
        "blocks": random_quantized("mxfp4", (8, 64, 256), 0)[0],
    }


@pytest.fixture
def serving_page(mock_backend, monkeypatch):
    monkeypatch.setattr(prometheus_client, "REGISTRY", prometheus_client.CollectorRegistry())
    weight = mock_backend.weights.put("up", np.eye(2))
    return {
        "backend": mock_backend,
        "layer": lambda x: mock_backend.ops.linear(x, weight),
        "x": mock_backend.factory.ones((1, 2)),
        "scheduler": Scheduler([mock_backend]),
        "batcher": Batcher(anyio.sleep),
    }


@pytest.fixture
def cuda_page(mock_backend, mock_cuda, model_files):
    def scale(out, x, factor, n):
        out[:n] = factor * x[:n]

    mock_backend.kernels.implement("scale", scale)
    x = mock_backend.factory.ones(4)
    return {"treadle": treadle, "backend": mock_backend, "x": x, "step": lambda ids: ids + 1}


@pytest.fixture
def testing_page(request, mock_backend, monkeypatch):
    request.applymarker(pytest.mark.mock_options(device_count=2))
    monkeypatch.syspath_prepend(ROOT / "examples/service")
    from classifier import serve

    ops, weights = mock_backend.ops, {"embed": np.eye(3, 8), "head": np.eye(3, 8)}
    embed, head = (mock_backend.weights.put(*item) for item in weights.items())

    def forward(ids):
        x = ops.embedding(embed, ids)[None, None]
        return ops.linear(ops.attention(x, x, x, causal=True), head)

    return {
        "anyio": anyio,
        "pytest": pytest,
        "treadle": treadle,
        "backend": mock_backend,
        "forward": forward,
        "ids": mock_backend.factory.from_numpy([0, 2]),
        "serve": serve,
        "WEIGHTS": weights,
        "TEXTS": [[2, 2, 0]],
    }


@pytest.fixture
def block(request):
    """A block's compiled code, its page's names, and the fixtures that a test in it asks for."""
    page, source = request.param
    scope, given = {"__name__": "__main__"}, f"{page.stem.lower().replace('-', '_')}_page"
    if given in globals():
        scope |= request.getfixturevalue(given)
    if SERVER_URL in source:
        source = source.replace(SERVER_URL, request.getfixturevalue("server_url"))
    tests = {
        name: [request.getfixturevalue(fixture) for fixture in fixtures.split(", ")]
        for name, fixtures in re.findall(r"^async def (test_\w+)\((.+)\)", source, re.MULTILINE)
    }
    assert len(tests) == source.count("def test_")
    code = compile(source, str(page), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    return source, code, scope, tests


@pytest.mark.anyio
@pytest.mark.parametrize("block", list(python_blocks()), indirect=True)
async def test_a_block_runs_and_prints_what_it_says(block, capsys):
    source, code, scope, tests = block
    if code.co_flags & inspect.CO_COROUTINE:
        await eval(code, scope)
    else:  # It may block, or start an event loop of its own.
        await anyio.to_thread.run_sync(eval, code, scope)
    for name, fixtures in tests.items():
        await scope[name](*fixtures)
    printed = capsys.readouterr().out.splitlines()
    for promised in re.findall(r"^ *print\(.*\)  # ([\[(].*)$", source, re.MULTILINE):
        assert promised in printed


def test_every_python_fence_is_found():
    opened = sum(len(re.findall(r"(?i)(?:```|~~~) *py", read(page))) for page in PAGES)
    assert len(list(python_blocks())) == opened > 0


def dtypes_of(op, backend):
    """Those that the op's rule accepts in place of float32."""

    def converted(value, dtype):
        if isinstance(value, list):
            return [converted(item, dtype) for item in value]
        is_operand = isinstance(value, np.ndarray) and value.dtype == RECORDS[op].usual_dtype.numpy
        return np.ones(value.shape, dtype.numpy) if is_operand else value

    accepted = set()
    for dtype, case in itertools.product(DataType, range(4)):
        sample = RECORDS[op].example(case, case)
        args = {name: converted(value, dtype) for name, value in sample.items()}
        with suppress(treadle.DTypeError):
            getattr(backend.ops, op)(**place(backend, args))
            accepted.add(dtype)
    return accepted


def described(dtypes):
    kinds = {
        "floats": {dtype for dtype in DataType if dtype.is_float},
        "integers": {dtype for dtype in DataType if dtype.is_integer},
    }
    whole = [name for name, kind in kinds.items() if kind <= dtypes]
    rest = dtypes.difference(*(kinds[name] for name in whole))
    return ", ".join([*whole, *sorted(rest)]) or "none"


def test_the_support_table_follows_the_rules_and_the_capabilities(host_backend, monkeypatch):
    if importlib.util.find_spec("triton") is None:  # The stand-in must be the one to import it.
        pytest.skip("the CUDA backend needs Triton, which has wheels for Linux only")
    if not stand_in.ON_HARDWARE:
        stand_in.install(monkeypatch)
    backends = treadle.registry.create("cpu"), treadle.registry.create("cuda"), MockBackend()
    claims, rows = [backend.capabilities() for backend in backends], defaultdict(list)
    for op in PUBLIC:
        dtypes = dtypes_of(op, host_backend)
        each = (
            dtypes & can.supported_dtypes if op in can.supported_ops else set() for can in claims
        )
        rows[" | ".join(map(described, each))].append(op)
    lines = [f"| `{' '.join(ops)}` | {cells} |" for cells, ops in rows.items()]
    table = "\n".join(["| Ops | CPU | CUDA | Mock |", "|---|---|---|---|", *lines])
    if f"\n\n{table}\n\n" not in read(ROOT / "docs/ops.md"):
        pytest.fail(f"docs/ops.md should have this table:\n{table}", pytrace=False)


def test_the_table_of_onnx_operators_follows_the_code():
    rows = defaultdict(list)
    for name, (operator, *_) in sorted(OPERATORS.items()):
        if not name.startswith("treadle."):  # Only rewrites make those.
            rows[operator.function.__module__.rpartition(".")[2]].append(name)
    lines = [f"| {file.capitalize()} | `{' '.join(rows[file])}` |" for file in sorted(rows)]
    table = "\n".join(["| Kind | Operators |", "|---|---|", *lines])
    if f"\n\n{table}\n\n" not in read(ROOT / "docs/onnx.md"):
        pytest.fail(f"docs/onnx.md should have this table:\n{table}", pytrace=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_resolve(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCE.sub("", read(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(target)), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, link
