"""Run the GPU tests so that a failure, a crash or a hang in one cannot spoil the others.

A failed test can leave CUDA unusable in its process. So a process stops at its first failure, and a new one takes the
tests that are left. As a script, this module is such a process, and prints a line of JSON for each test.
"""

import faulthandler
import json
import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common import results_from

SECONDS_A_TEST = 240


class Outcome(NamedTuple):
    test: str
    result: str
    """One of passed, skipped and failed."""
    detail: str = ""


def collect(root: Path, selection: Sequence[str]) -> list[str]:
    found = results_from(__name__, timeout=SECONDS_A_TEST, root=str(root), arguments=[*selection, "--collect-only"])
    return [line["collected"] for line in found]


def run(root: Path, tests: Sequence[str], processes: int, on_outcome: Callable[[Outcome], None]) -> None:
    """Each test leaves the GPU almost idle, so several processes run side by side."""

    def run_share(left: list[str]) -> None:
        while left:
            count = len(left)
            try:
                for line in results_from(__name__, root=str(root), arguments=[*left, "--exitfirst"]):
                    left.remove(line["test"])
                    on_outcome(Outcome(**line))
                if len(left) == count:
                    raise RuntimeError("pytest did not run it")
            except RuntimeError as crash:
                on_outcome(Outcome(left.pop(0) if left else "the end of a process", "failed", str(crash)))

    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(run_share, [list(tests[first::processes]) for first in range(processes)]))


class Reporter:
    """A pytest plugin."""

    def __init__(self) -> None:
        self._output = os.fdopen(os.dup(1), "w", buffering=1)  # pytest will redirect both streams
        self._errors = os.dup(2)
        os.dup2(2, 1)

    def pytest_collection_finish(self, session: Any) -> None:
        for item in session.items if session.config.option.collectonly else ():
            print(json.dumps({"collected": item.nodeid}), file=self._output)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._outcome = Outcome(nodeid, "passed")
        faulthandler.dump_traceback_later(SECONDS_A_TEST, exit=True, file=self._errors)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self._outcome = Outcome(report.nodeid, "failed", report.longreprtext[-3000:])
        elif report.skipped:
            self._outcome = Outcome(report.nodeid, "skipped", report.longrepr[2])

    def pytest_runtest_logfinish(self) -> None:
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(self._outcome._asdict()), file=self._output)


if __name__ == "__main__":
    import pytest

    request = json.loads(sys.argv[1])
    os.chdir(request["root"])
    status = pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", *request["arguments"]], plugins=[Reporter()])
    sys.exit(0 if status == pytest.ExitCode.TESTS_FAILED else status)  # a failure has been reported
