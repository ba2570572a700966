"""Fixtures for other processes: programs under the checker, and peers that share memory."""

import functools

import pytest
from support import checking, cupti
from support.remote import Remote


@pytest.fixture
def env(tmp_path):
    """The variables for such a program. It finds the packages that checking.install() made."""
    variables = cupti.build()
    return variables | {"PYTHONPATH": f"{tmp_path}/site-packages:{variables['PYTHONPATH']}"}


@pytest.fixture
def check(tmp_path, env):
    return functools.partial(checking.simulated, tmp_path, **env)


def _child_with_tools(request):
    """Another process, which has run the test module's TOOLS."""
    with Remote() as child:
        child(request.module.TOOLS)
        yield child


mortal = pytest.fixture(_child_with_tools, name="mortal")
_lasting = pytest.fixture(_child_with_tools, name="_lasting", scope="module")
