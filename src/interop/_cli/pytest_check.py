"""What `pytest --interop-check` does."""

import os
from collections.abc import Generator
from typing import Any, NamedTuple

import pytest

from interop._check import findings, ignores, journals, process, wording
from interop._check.errors import CannotCheckError, RaceError
from interop._check.ignores import Ignores
from interop._cli import launch

_MARKER = "interop_ignore"


class Result(NamedTuple):
    """What one process has to say, apart from the failures of its tests."""

    notes: list[str]
    fails: bool
    ignored: int
    has_matched: dict[str, bool]


class Checker:
    """Fails the test in whose set-up, call or tear-down the second access of a race is made."""

    def __init__(self, strict: bool, stacks: bool, patterns: list[str]) -> None:
        self._strict, self._stacks, self._patterns = strict, stacks, patterns
        self._passed_over = findings.Outcome()
        self._ignored = 0
        self._has_matched: dict[str, bool] = {}
        if not process.folder:
            try:
                process.start_in_own_folder()
            except CannotCheckError as error:
                raise pytest.UsageError(f"--interop-check: {error}") from None
        assert process.folder
        os.environ.update(launch.environment(**process.variables_for_children(process.folder)))
        self._journals = journals.Journals(process.folder)

    def _read(self, markers: list[pytest.Mark]) -> findings.Outcome:
        patterns = self._patterns + [pattern for marker in markers for pattern in marker.args]
        process.flush()
        outcome = self._journals.read(Ignores(patterns))
        if any(not marker.args for marker in markers):
            outcome.ignored, outcome.findings = outcome.ignored + outcome.findings, []
        for what in outcome.unseen:
            self._passed_over.note(what, what in outcome.faults)
        self._ignored += len(outcome.ignored)
        _merge(self._has_matched, {each: each not in outcome.unmatched for each in patterns})
        return outcome

    def _describe(self, races: list[findings.Entry]) -> list[str]:
        return [wording.describe(race, self._stacks) for race in races]

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        for item in items:
            for marker in item.iter_markers(_MARKER):
                try:
                    ignores.checked(marker.args)
                    if marker.kwargs:
                        raise TypeError("it takes patterns, and no keywords")
                except (TypeError, ValueError) as error:
                    raise pytest.UsageError(f"{_MARKER} on {item.nodeid}: {error}") from None

    def pytest_collection_finish(self) -> None:
        """Sets aside what importing the tests did, for which none is to blame."""
        self._passed_over.findings = self._read([]).failing(self._strict)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        """The race becomes the test's exception, so that `xfail` treats it like any other."""
        outcome = self._read(list(item.iter_markers(_MARKER)))
        failing = outcome.failing(self._strict)
        text = "\n\n".join(self._describe(failing or outcome.findings))
        has_failed = call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception)
        ours = None
        if failing and not has_failed:
            with pytest.raises(RaceError) as ours:
                raise RaceError(text, failing)
            call.excinfo = ours
        report = yield
        if ours and call.excinfo is ours and report.failed:
            report.longrepr = f"interop check: {text}"
        elif text:
            report.sections.append(("interop check", text))
        return report

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        # A worker of pytest-xdist has no terminal, and sends this to the process that has.
        getattr(session.config, "workeroutput", {})["interop_check"] = tuple(self.result())

    def result(self) -> Result:
        outcome = self._passed_over
        notes = [f"outside any test: {text}" for text in self._describe(outcome.findings)]
        notes += [f"not seen: {what}" for what in outcome.unseen]
        is_incomplete = self._strict and bool(outcome.faults)
        if is_incomplete:
            notes.append(wording.incomplete(outcome))
        fails = is_incomplete or bool(outcome.findings)
        return Result(notes, fails, self._ignored, self._has_matched)


def _merge(has_matched: dict[str, bool], more: dict[str, bool]) -> None:
    for pattern, has_now in more.items():
        has_matched[pattern] = has_now or has_matched.get(pattern, False)


class Summary:
    def __init__(self, checker: Checker | None) -> None:
        self._checker = checker
        self._from_workers: list[Result] = []

    def _results(self) -> list[Result]:
        return [self._checker.result()] if self._checker else self._from_workers

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if sent := getattr(node, "workeroutput", {}).get("interop_check"):
            self._from_workers.append(Result(*sent))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        fails = any(result.fails for result in self._results())
        if fails and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        notes, ignored = [], 0
        has_matched: dict[str, bool] = {}
        for result in self._results():
            notes += result.notes
            ignored += result.ignored
            _merge(has_matched, result.has_matched)
        if ignored:
            notes.append(f"{wording.count(ignored, 'race', 'races')} ignored")
        notes += [wording.unmatched(each) for each, has in has_matched.items() if not has]
        for note in dict.fromkeys(notes):
            terminalreporter.write_line(f"interop check: {note}")


def configure(config: pytest.Config, strict: bool) -> None:
    try:
        patterns = ignores.checked(config.getoption("--interop-ignore"))
        patterns += ignores.of_project(config.rootpath)
    except ValueError as error:
        raise pytest.UsageError(f"--interop-check: {error}") from None
    has_workers = config.getoption("dist", "no") != "no" and not hasattr(config, "workerinput")
    stacks = config.getoption("--interop-stacks")
    checker = None if has_workers else Checker(strict, stacks, patterns)
    for plugin in filter(None, [checker, Summary(checker)]):
        config.pluginmanager.register(plugin)
