import runpy
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

BROKEN = Path(__file__).with_name("broken_backends.py")
CAUGHT_BY = runpy.run_path(str(BROKEN))["CAUGHT_BY"]


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    report = tmp_path_factory.mktemp("broken") / "report.xml"
    tests = [f"{BROKEN}::Test_{name}::{test}" for name, test in CAUGHT_BY.items()]
    options = f"--junitxml={report}", "--tb=short", "-p", "no:cacheprovider"
    subprocess.run([sys.executable, "-m", "pytest", *options, *tests], capture_output=True)
    return {
        case.get("classname").partition(".Test_")[2]: failure.text
        for case in ElementTree.parse(report).iter("testcase")
        for failure in case.iter("failure")
    }


@pytest.mark.parametrize("fault", CAUGHT_BY)
def test_the_suite_catches_a_backend_with_this_fault(failures, fault):
    # A crash in the broken backend itself would fail the test too, and prove nothing.
    assert any(sign in failures[fault] for sign in ("AssertionError", "assert ", "DID NOT RAISE"))
