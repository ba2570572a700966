"""What `pytest --interop-check` does."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Generator
from typing import Any

import pytest

from interop._check import findings, process, wording
from interop._cli import launch


class Checker:
    """Fails the test in whose set-up, call or tear-down the second access of a race is made."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._passed_over = findings.Outcome()
        if not process.folder:
            folder = tempfile.mkdtemp(prefix="interop-check-")
            atexit.register(_remove, folder, os.getpid())
            try:
                process.start(folder)
            except process.CannotCheckError as error:
                raise pytest.UsageError(f"--interop-check: {error}") from None
            os.environ.update(launch.environment(**{process.FOLDER: folder}))
        assert process.folder
        self._journals = findings.Journals(process.folder)

    def _read(self) -> findings.Outcome:
        process.flush()
        outcome = self._journals.read()
        unseen = self._passed_over.unseen
        unseen += [what for what in outcome.unseen if what not in unseen]
        return outcome

    def pytest_collection_finish(self) -> None:
        """No test is to blame for what importing them did."""
        self._passed_over.findings = self._read().failing(self._strict)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        outcome = self._read()
        failing = outcome.failing(self._strict)
        text = "\n\n".join(map(wording.describe, failing or outcome.findings))
        if failing and not report.failed:
            report.outcome, report.longrepr = "failed", f"interop check: {text}"
            vars(report).pop("wasxfail", None)
        elif text:
            report.sections.append(("interop check", text))
        return report

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._passed_over.findings and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        # A worker of pytest-xdist has no terminal, and sends this to the process that has.
        getattr(session.config, "workeroutput", {})["interop_check"] = self.notes()

    def notes(self) -> list[str]:
        races = [f"outside any test: {wording.describe(f)}" for f in self._passed_over.findings]
        return races + [f"not seen: {what}" for what in self._passed_over.unseen]


def _remove(folder: str, pid: int) -> None:
    if pid == os.getpid():
        shutil.rmtree(folder, ignore_errors=True)


class Summary:
    def __init__(self, checker: Checker | None) -> None:
        self._checker = checker
        self._from_workers: list[str] = []

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._from_workers += getattr(node, "workeroutput", {}).get("interop_check", [])

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for note in dict.fromkeys(self._checker.notes() if self._checker else self._from_workers):
            terminalreporter.write_line(f"interop check: {note}")


def configure(config: pytest.Config, strict: bool) -> None:
    has_workers = config.getoption("dist", "no") != "no" and not hasattr(config, "workerinput")
    checker = None if has_workers else Checker(strict)
    for plugin in filter(None, [checker, Summary(checker)]):
        config.pluginmanager.register(plugin)
