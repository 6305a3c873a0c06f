"""After `treadle warm`, nothing compiles. Most tests note kernels instead of compiling them."""

import os
import re
import subprocess
import sys
from random import Random

import pytest

import treadle
from cli.resizing import FLOATS, Resizing, arrays_in
from treadle import DataType, InvalidArgumentError, OutOfMemoryError, QuantType
from treadle.cli import main
from treadle.core.layout import dense, quantized
from treadle.cpu import executable, kernels, library, plan, variants
from treadle.cpu.kernels.elementwise import apply_formula
from treadle.ops import PUBLIC
from treadle_testkit import MockBackend
from treadle_testkit.conformance.extended_cases import EXTENDED
from treadle_testkit.conformance.programs import RandomFunction
from treadle_testkit.conformance.records import RECORDS
from treadle_testkit.conformance.samples import Draw
from treadle_testkit.helpers import initialized

QTYPES = QuantType.Q8_0, QuantType.Q4_K
ALWAYS = DataType.INT64, DataType.INT32, DataType.BOOL
"""The dtypes that need not be named."""
CASES = 60


class Warmed:
    """A CPU backend that runs nothing, and notes each kernel that `warm` did not ask for."""

    def __init__(self, backend, patch, dtype):
        self.backend, self.dtype, self.asked, self.missing = backend, dtype, set(), []
        patch.setattr(library, "fill_cache", lambda variants, _: self.asked.update(variants))
        patch.setattr(executable.Executable, "run", lambda *_: None)
        patch.setattr(plan, "address_of", lambda *variant: self.asked.add(variant) or 0)
        main(["warm", "--dtypes", dtype, "--quant-types", *map(str, QTYPES)])
        patch.setattr(plan, "address_of", self._address_of)

    def _address_of(self, *variant):
        if variant not in self.asked:
            self.missing.append(variant)
        return 0

    def take_missing(self):
        missing, self.missing = self.missing, []
        return missing


@pytest.fixture(
    scope="class",
    params=[DataType.FLOAT32, pytest.param(DataType.BFLOAT16, marks=pytest.mark.exhaustive)],
)
def warmed(request):
    backend = treadle.registry.create("cpu", threads=1, memory_limit="1GiB")
    with initialized(backend), pytest.MonkeyPatch.context() as patch:
        yield Warmed(backend, patch, request.param)


class TestAfterWarming:
    @pytest.mark.parametrize("record", RECORDS.values(), ids=list(RECORDS))
    def test_no_size_stride_or_thread_count_needs_a_new_kernel(self, warmed, record):
        random, backend, accepted = Random(record.name), warmed.backend, 0
        covered = warmed.dtype, *ALWAYS
        dtypes = [dtype for dtype in covered if dtype in record.dtypes]
        if not dtypes:
            pytest.skip(f"it does not take {warmed.dtype}")
        samplers = [each.sample for each in (record, EXTENDED.get(record.name)) if each]
        warmed.take_missing()
        for case in range(CASES * (10 if record.mixes else 1)):
            sample = random.choice(samplers)(Draw([0], case, random.choice(dtypes), covered))
            if any(x.dtype.name not in covered for x in arrays_in(list(sample.values()))):
                continue
            backend.engine.threads = random.choice([1, 2, 4, random.randint(1, 200)])
            try:
                arguments = Resizing(backend, random, QTYPES).arguments(sample)
                getattr(backend.ops, record.name)(**arguments)
            except (InvalidArgumentError, OutOfMemoryError):
                continue
            accepted += 1
            assert not warmed.take_missing(), f"for {arguments} on {backend.engine.threads} threads"
        assert accepted >= CASES // 10

    def test_long_attention_a_bias_and_a_large_product_need_no_new_kernel(self, warmed):
        ops, make, dtype = warmed.backend.ops, warmed.backend.factory, warmed.dtype
        q, k = make.empty((1, 4, 1, 64), dtype), make.empty((1, 1, 800, 64), dtype)
        warmed.backend.engine.threads = 16
        ops.attention(q, k, k)
        ops.attention(k, k, k, bias=make.empty((800, 800), dtype))
        ops.mul(make.empty((16 << 20) // dtype.itemsize, dtype), 2)
        assert not warmed.take_missing()

    @pytest.mark.parametrize("seed", range(12))
    def test_a_new_shape_of_a_captured_function_needs_no_new_kernel(self, warmed, seed):
        if warmed.dtype is not DataType.FLOAT32:
            pytest.skip("the random functions are in float32")
        backend, random = warmed.backend, Random(seed)

        def missing_at(rows):
            backend.engine.threads = random.randint(1, 32)
            function = RandomFunction(backend, seed, rows, exact=False)
            backend.compile(function)(*function.arguments(seed))
            return set(warmed.take_missing())

        # On one row some reshapes need no copy, which makes another graph, with other formulas.
        own_formulas = missing_at(3) | missing_at(1)
        assert {kernel for kernel, _ in own_formulas} <= {apply_formula}
        for rows in 2, *(int(2 ** random.uniform(2, 10)) for _ in range(4)):
            assert missing_at(rows) <= own_formulas, f"for {rows} rows"


@pytest.mark.parametrize("width", [256, 768, 4096])
@pytest.mark.parametrize("kind", [*FLOATS, *QTYPES], ids=str)
def test_loading_a_weight_compiles_its_product_for_any_number_of_rows(monkeypatch, kind, width):
    weight = (quantized if kind in QTYPES else dense)((16, width), kind)
    asked = set()
    monkeypatch.setattr(plan, "address_of", lambda *variant: asked.add(variant) or 0)
    # What is remembered as warm must not outlast this test, in which nothing is compiled.
    monkeypatch.setattr(kernels, "_warm_products", kernels._warm_products.__wrapped__)
    kernels.warm(weight)
    for rows in *range(1, 40), *Random(width).sample(range(40, 3000), 20):
        call = PUBLIC["linear"].check(dense((rows, width), DataType.FLOAT32), weight, None, False)
        assert asked.issuperset(variants.of_call(call, threads=4)), f"for {rows} rows"


def test_another_engine_is_asked_to_prepare_each_op_that_it_has(monkeypatch):
    backend, prepared = MockBackend("cpu"), set()
    monkeypatch.setattr(backend.engine, "prepare", lambda call: prepared.add(call.op))
    with treadle.registry.isolated():
        treadle.registry.register("loom", lambda: backend)
        main(["warm", "--backend", "loom", "--ops", "linear", "exp", "--quant-types"])
    assert prepared == {"linear", "expert_linear", "exp"}


@pytest.mark.integration
def test_what_warm_compiles_serves_the_next_process(tmp_path):
    def compiles(*arguments):
        environment = os.environ | {"TREADLE_CACHE_DIR": str(tmp_path)}
        command = sys.executable, *arguments
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
        return re.findall(r"Compiled the (\w+)", done.stderr)

    program = """
import anyio, logging, treadle
logging.basicConfig(level=logging.INFO)
backend = treadle.registry.create("cpu")
anyio.run(backend.initialize)
backend.ops.softmax(backend.factory.normal((70, 900)), axis=0)
"""
    assert "softmax_rows" in compiles("-m", "treadle", "warm", "--ops", "softmax", "--quant-types")
    assert not compiles("-c", program)


@pytest.mark.integration
def test_after_warm_generate_compiles_nothing(monkeypatch):
    asked, used = set(), set()
    monkeypatch.setattr(library, "fill_cache", lambda variants, _: asked.update(variants))
    monkeypatch.setattr(plan, "address_of", lambda *v: used.add(v) or library.address_of(*v))
    main(["warm", "--quant-types", "q8_0"])
    asked |= used

    main(["generate", "Hi", "--max-tokens", "3", "--backend", "cpu"])
    assert used <= asked
