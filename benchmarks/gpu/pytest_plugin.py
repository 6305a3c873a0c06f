"""Makes pytest print each failure at once, and replace a worker that has lost its GPU."""

import os

import pytest

_IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ


@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if not report.failed:
        return
    if not _IS_WORKER:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
    elif "DeviceLostError" in report.longreprtext:
        os._exit(1)  # Every later test in this process would fail too.
