"""The options of interop's pytest plugin. It is outside `interop`, since pytest always loads it."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("interop")
    group.addoption("--interop-check", action="store_true", help="fail tests that race on the GPU")
    group.addoption(
        "--interop-strict", action="store_true", help="the same, and for possible races too"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    strict = config.getoption("--interop-strict")
    if strict or config.getoption("--interop-check"):
        from interop._cli import pytest_check

        pytest_check.configure(config, strict)
