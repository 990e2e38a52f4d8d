"""A pytest plugin that keeps a missing tool from hiding tests.

--skipped-to FILE lists the tests that were skipped for one, so that `pytest @FILE` can run them once it is installed.
--no-missing-tools makes such a skip a failure.
"""

import re
from pathlib import Path

import pytest

# What no installation can supply.
_UNAVOIDABLE = re.compile(r"Skipped: (cuda: |hardware: |Paddle's recorded results)")


def pytest_addoption(parser):
    parser.addoption("--skipped-to", metavar="FILE", help="list the tests that lack a tool or a package")
    parser.addoption("--no-missing-tools", action="store_true", help="fail a test that lacks a tool or a package")


def _lacks_a_tool(report):
    return report.skipped and not hasattr(report, "wasxfail") and not _UNAVOIDABLE.match(report.longrepr[2])


def _judged(report, config):
    if config.getoption("--no-missing-tools") and _lacks_a_tool(report):
        report.outcome, report.longrepr = "failed", f"This test may not be skipped here. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _judged((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _judged((yield), collector.config)


def pytest_terminal_summary(terminalreporter, config):
    if (path := config.getoption("--skipped-to")) and not hasattr(config, "workerinput"):
        names = {report.nodeid for report in terminalreporter.stats.get("skipped", ()) if _lacks_a_tool(report)}
        Path(path).write_text("".join(f"{name}\n" for name in sorted(names)))
