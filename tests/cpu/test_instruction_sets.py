import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from treadle.cpu.target import TARGET, Target
from treadle.quant import FORMATS

HERE = Path(__file__).parent
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX2 = "+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512dq,+avx512vl"

# The instruction set, a processor that has it, and the instruction that its products must use.
LEVELS = [
    ("avx512-vnni", X86, "cascadelake", f"{AVX512},+avx512vnni", r"vpdpbusd\t%zmm"),
    ("avx512", X86, "skylake-avx512", AVX512, r"vpmaddubsw\t%zmm"),
    ("avx-vnni", X86, "x86-64-v3", f"{AVX2},+avxvnni", r"\{vex\}\s+vpdpbusd\t%ymm"),
    ("avx2", X86, "haswell", AVX2, r"vpmaddubsw\t%ymm"),
    ("portable", X86, "generic", "", r"pmullw"),
    ("arm-dotprod", ARM, "neoverse-n1", "+dotprod", r"sdot\tv"),
    ("portable", ARM, "generic", "", r"m(ul|la)\tv\d+\.8h"),
]


def host_runs(triple, features):
    same_family = triple.startswith("x86") == TARGET.is_x86
    return same_family and set(filter(None, features.split(","))) <= set(TARGET.features.split(","))


RUNNABLE = [level for level in LEVELS if host_runs(level[1], level[3])]
OTHERS = [level for level in LEVELS if level not in RUNNABLE]


def name(level):
    return f"{level[0]}-{level[1].split('-')[0]}"


def conformance(level, selection):
    isa, _, cpu, features, _ = level
    environment = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    ask = "import treadle; print(treadle.registry.create('cpu').capabilities().extra)"
    assert f"'{isa}'" in subprocess.check_output(
        [sys.executable, "-c", ask], env=environment, text=True
    )
    files = HERE.parent / "test_conformance.py", HERE / "test_numerics.py", HERE / "test_bounds.py"
    command = sys.executable, "-m", "pytest", "-q", "-x", "-m", "", "-k", selection, *files
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]


def cross_compile(level, formats):
    isa, *target, instruction = level
    command = sys.executable, HERE / "cross_compile.py", *target, *formats
    assembly = subprocess.check_output(command, text=True)
    assert assembly.split()[-1] == isa
    assert re.search(instruction, assembly)
    # Only these are sure to be in every process. Any other call would abort it when linking.
    called = re.findall(r"(?:movabsq\t\$|callq\t|\tbl\t|:abs_g0_nc:|:got:)([A-Za-z_]\w*)", assembly)
    assert set(called) <= {"memset", "memcpy", "memmove"}


@pytest.mark.parametrize("level", RUNNABLE, ids=name)
def test_each_level_that_the_host_runs_multiplies_correctly(level):
    conformance(level, "TestCpu and not Other and product_is_accurate and (Q8_0 or Q4_K)")


@pytest.mark.exhaustive
@pytest.mark.parametrize("level", [each for each in RUNNABLE if each[0] != TARGET.isa], ids=name)
def test_each_lower_level_that_the_host_runs_passes_every_test_in_every_format(level):
    conformance(level, "TestCpu or test_numerics or test_bounds")


@pytest.mark.exhaustive
@pytest.mark.parametrize("level", OTHERS, ids=name)
def test_each_other_level_compiles_in_every_format(level):
    cross_compile(level, [qtype.name for qtype in FORMATS])


def test_a_processor_gets_the_best_level_whose_features_it_has():
    assert Target.named(X86, "", "+avx2,+fma,+f16c,-avxvnni,+avx512f").isa == "avx2"
    assert Target.named(X86, "", "+avx,+sse4.2").isa == "portable"
    assert Target.named("arm64-apple-darwin", "apple-m2", "").isa == "arm-dotprod"
