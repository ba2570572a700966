"""The cell magic `%%interop_check`."""

import argparse
import ast
import contextlib
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.display import display

from interop._check import block
from interop._check.errors import CannotCheckError


class _Options(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__("%%interop_check", add_help=False)
        self.add_argument("--strict", action="store_true")
        self.add_argument("--stacks", action="store_true")
        self.add_argument("--ignore", action="append", default=[], metavar="PATTERN")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\n{self.format_usage()}")


def _execute(shell: Any, line: str, cell: str) -> object:
    """Runs a cell as IPython would. The magic's own line keeps its place, as a comment."""
    whole = f"# %%interop_check {line}\n{cell}"
    source = shell.transform_cell(whole)
    number = len(shell.history_manager.input_hist_raw) - 1  # as in its prompt
    name = shell.compile.cache(source, number, raw_code=whole)
    tree = shell.transform_ast(shell.compile.ast_parse(source, name))
    has_value = tree.body and isinstance(tree.body[-1], ast.Expr)
    last = ast.Expression(tree.body.pop().value) if has_value else None
    exec(shell.compile(tree, name, "exec"), shell.user_global_ns, shell.user_ns)
    return last and eval(shell.compile(last, name, "eval"), shell.user_global_ns, shell.user_ns)


def run(shell: Any, line: str, cell: str) -> object:
    """Shows the report even if the cell raises."""
    try:
        options = _Options().parse_args(shlex.split(line))
        result = block.Result(options.strict, options.stacks)
        stack = contextlib.ExitStack()
        stack.enter_context(block.checking(result, options.ignore))
    except (ValueError, CannotCheckError) as error:
        raise UsageError(str(error)) from None
    try:
        with stack:
            return _execute(shell, line, cell)
    finally:
        display(result)
