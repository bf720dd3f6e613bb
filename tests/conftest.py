"""How the tests in accelerator/ run: each file in a process of its own, which a failure ends.

After an illegal access a GPU fails every later call of its process, and a hung kernel ignores signals. So a
new process takes over the file's remaining tests, and one failure does not hide the rest. A file's
`ENVIRONMENT` gives the variables that its process needs from the start.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "accelerator"
CHILD = pytest.StashKey["Child"]()


def pytest_addoption(parser):
    parser.addoption("--report-fd", type=int, help="internal: where a child process writes its reports")


def pytest_configure(config):
    if (descriptor := config.getoption("report_fd", None)) is not None:
        config.pluginmanager.register(ReportWriter(config, descriptor))


def pytest_ignore_collect(collection_path, config):
    """The other tests import Ray and vLLM, which need not be installed for this suite."""
    if config.getoption("markexpr") == "accelerator" and not collection_path.is_relative_to(FOLDER):
        return True
    return None


def pytest_itemcollected(item):
    if item.path.is_relative_to(FOLDER):
        item.add_marker("accelerator")


def pytest_runtest_protocol(item, nextitem):
    config = item.config
    is_child = config.getoption("report_fd", None) is not None
    if is_child or config.getoption("usepdb") or not item.path.is_relative_to(FOLDER):
        return None
    # The item before this one may have left fixtures in place for it.
    item.session._setupstate.teardown_exact(None)
    if CHILD not in config.stash:
        rest = item.session.items[item.session.items.index(item) :]
        config.stash[CHILD] = Child(config, [other for other in rest if other.path == item.path])
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    go_on = False
    try:
        reports = config.stash[CHILD].reports(item)
        go_on = not any(report.failed for report in reports) and nextitem and nextitem.path == item.path
    finally:
        if not go_on:
            end_child(config)
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def pytest_sessionfinish(session):
    end_child(session.config)


def end_child(config):
    if CHILD in config.stash:
        config.stash[CHILD].close()
        del config.stash[CHILD]


class ReportWriter:
    def __init__(self, config, descriptor):
        os.set_inheritable(descriptor, False)
        self.config, self.pipe = config, os.fdopen(descriptor, "w")

    def pytest_runtest_logreport(self, report):
        data = self.config.hook.pytest_report_to_serializable(config=self.config, report=report)
        print(json.dumps(data), file=self.pipe, flush=True)


class Child:
    """A pytest process that runs these tests in order, up to the first failure."""

    def __init__(self, config, items):
        self.config, self.output = config, tempfile.TemporaryFile("w+")  # noqa: SIM115
        reading, writing = os.pipe()
        # Its time limit is the shorter one, so that a hang is reported with the child's own stack.
        limit = 0.8 * float(config.getoption("timeout") or config.getini("timeout"))
        options = [f"--report-fd={writing}", f"--timeout={limit}", "--timeout-method=thread", "--exitfirst"]
        options += ["-pno:cacheprovider", f"--tb={config.getoption('tbstyle')}"]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "pytest", *options, *(item.nodeid for item in items)],
            cwd=config.rootpath,
            env={**os.environ, "PYTEST_ADDOPTS": "", **getattr(items[0].module, "ENVIRONMENT", {})},
            stdout=self.output,
            stderr=subprocess.STDOUT,
            pass_fds=[writing],
        )
        os.close(writing)
        self.pipe = os.fdopen(reading)

    def reports(self, item):
        found = []
        for data in map(json.loads, self.pipe):
            report = self.config.hook.pytest_report_from_serializable(config=self.config, data=data)
            if report.skipped and isinstance(report.longrepr, list):
                report.longrepr = tuple(report.longrepr)
            found.append(report)
            if report.when == "teardown":
                return found
        status = self.process.wait()
        self.output.seek(0)
        cause = f"The test's process ended with status {status}:\n{self.output.read()[-8000:]}"
        return [*found, pytest.TestReport(item.nodeid, item.location, {}, "failed", cause, "call")]

    def close(self):
        try:
            self.process.wait(timeout=20)
        except subprocess.TimeoutExpired:
            self.process.kill()
        self.pipe.close()
        self.output.close()
