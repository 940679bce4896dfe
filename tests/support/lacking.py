"""A plugin that skips the tests which need a module that this system is known to lack.

A conftest's hooks would not see a folder whose own conftest fails to import.
"""

import os

import pytest

_LACKED = os.environ.get("OPWELD_TESTS_LACK", "").split()  # the lack of any other is a failure


def _skipped_if_lacking(report, error):
    if isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0] in _LACKED:
        report.outcome = "skipped"
        report.longrepr = report.fspath, 0, f"Skipped: this system has no {error.name}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    raised = report.call.excinfo if hasattr(report, "call") else None
    return _skipped_if_lacking(report, raised and raised.value.__cause__)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    return _skipped_if_lacking((yield), call.excinfo and call.excinfo.value)
