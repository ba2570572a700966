"""Fixtures for the programs that run under the checker, on the simulated driver."""

import functools

import pytest
from support import checking, cupti


@pytest.fixture
def env(tmp_path):
    """The variables for such a program. It finds the packages that checking.install() made."""
    variables = cupti.build()
    return variables | {"PYTHONPATH": f"{tmp_path}/site-packages:{variables['PYTHONPATH']}"}


@pytest.fixture
def check(tmp_path, env):
    return functools.partial(checking.simulated, tmp_path, **env)
