"""The options of interop's pytest plugin. It is outside `interop`, since pytest always loads it."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("interop")
    group.addoption("--interop-check", action="store_true", help="fail tests that race on the GPU")
    group.addoption(
        "--interop-strict", action="store_true", help="the same, and for possible races too"
    )
    group.addoption("--interop-stacks", action="store_true", help="show the races' whole stacks")
    group.addoption(
        "--interop-ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="pass over the races that match, as `interop check --ignore` does",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "interop_ignore(*patterns): pass over this test's races, or those that match"
    )
    strict = config.getoption("--interop-strict")
    if strict or config.getoption("--interop-check"):
        from interop._check.errors import require_engine

        require_engine()
        from interop._cli import pytest_check

        pytest_check.configure(config, strict)
