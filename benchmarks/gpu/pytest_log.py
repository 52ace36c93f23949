"""A pytest plugin that records each test as it starts and ends. pytest reports only at its end."""

import pytest

from benchmarks.gpu import findings

TABLE = "tests"


class _Log:
    def pytest_runtest_logstart(self, nodeid: str) -> None:
        _record(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            _record(report.nodeid, "failed", report.longreprtext)
        elif report.skipped or report.when == "call":
            _record(report.nodeid, report.outcome)


def _record(test: str, outcome: str, traceback: str = "") -> None:
    findings.record(TABLE, {"test": test, "outcome": outcome, "traceback": traceback})


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):  # a worker's reports reach the main process too
        config.pluginmanager.register(_Log())
