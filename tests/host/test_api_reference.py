"""Every public name is in the API's page, and says how to use it."""

import inspect
import re

import pytest
from support import examples

import interop

FUNCTIONS = [name for name in interop.__all__ if not isinstance(getattr(interop, name), type)]


def test_the_page_has_every_public_name():
    listed = [name.removeprefix("interop.") for name in examples.PUBLIC if name.count(".") == 1]
    assert sorted(listed) == sorted(interop.__all__)


def arguments_of(function):
    if inspect.isfunction(function):
        return list(inspect.signature(function).parameters)
    return re.findall(r"(\w+): ", function.__doc__.splitlines()[0])  # a native one's signature


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_documents_its_arguments_and_has_an_example(name):
    function = getattr(interop, name)
    text = inspect.getdoc(function)
    assert re.findall(r"^    ([a-z_]+): ", text, re.M) == arguments_of(function)
    assert f"interop.{name}" in examples.ALL
