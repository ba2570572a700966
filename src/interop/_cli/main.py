"""Parses the command line."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import interop
from interop._allocator.install import DEFAULT_LIBRARIES, REPLACEABLE, chosen_libraries
from interop._check.errors import CannotCheckError, require_engine
from interop._cli import launch
from interop._util.sizes import parse_size

_UNIT = re.compile("[kmgt]i?b?|b", re.IGNORECASE)


def _size(text: str) -> int:
    try:
        return parse_size(text, "the limit")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _libraries(text: str) -> list[str]:
    try:
        return chosen_libraries(name.strip() for name in text.split(","))
    except ValueError:
        known = f"{', '.join(REPLACEABLE)} and the names of adapters"
        raise argparse.ArgumentTypeError(f"choose among {known}, not {text!r}") from None


def _require_checker(refuse: Callable[[str], object]) -> None:
    try:
        require_engine()
    except CannotCheckError as error:
        refuse(str(error))


def _races(path: str) -> str:
    _require_checker(sys.exit)
    from interop._check import process, provoking

    try:
        provoking.read(path)
        process.require_cupti()
    except (OSError, ValueError, CannotCheckError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return os.path.abspath(path)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="interop", description=interop.__doc__)
    parser.add_argument("--version", action="version", version=interop.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="share arrays between libraries, and check the results")
    commands.add_parser("info", help="print the driver, GPUs, libraries and known problems")
    run = commands.add_parser("run", help="run a script on one pool, or with safe hand-overs")
    run.add_argument("--safe", action="store_true", help="protect the libraries' own hand-overs")
    run.add_argument(
        "--provoke",
        type=_races,
        metavar="FILE",
        help="make the races that `interop check --json FILE` found go wrong",
    )
    run.add_argument("--limit", type=_size, help="for each process and GPU, such as 20GiB")
    run.add_argument("--track", action="store_true", help="print who holds memory at exit")
    run.add_argument("--ordering", choices=["auto", "context", "declared"])
    run.add_argument(
        "--libraries",
        type=_libraries,
        help="which allocators to replace (default: cupy,numba, on torch's if it is imported; "
        "none for --safe or --provoke without --limit or --track)",
    )
    check = commands.add_parser("check", help="run a script, and report its races on the GPU")
    check.add_argument("--strict", action="store_true", help="fail on possible races too")
    check.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="file:GLOB, function:GLOB, package:NAME or op:GLOB; give it once for each",
    )
    check.add_argument("--stacks", action="store_true", help="show the whole stack of each line")
    check.add_argument("--json", type=Path, metavar="FILE", help="also write the findings there")
    for each in (run, check):
        each.add_argument(
            "-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments"
        )
        each.add_argument(
            "script",
            nargs=argparse.REMAINDER,
            help="script.py or a command such as torchrun, and its arguments",
        )
    return parser


def _command(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> list[str]:
    if arguments.module:
        words = ["-m", *arguments.module, *arguments.script]
    else:
        words = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    name = arguments.command
    if not words:
        parser.error(f"{name} needs a script: interop {name} [options] script.py [arguments]")
    try:
        return launch.command_line(words)
    except OSError as error:
        parser.error(str(error))


def _check(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    _require_checker(parser.error)
    from interop._check import ignores
    from interop._cli import checker

    try:
        patterns = ignores.checked(arguments.ignore) + ignores.of_project()
    except ValueError as error:
        parser.error(str(error))
    command = _command(parser, arguments)
    try:
        if arguments.json:
            checker.require_room_for_report(arguments.json)
    except OSError as error:
        parser.error(f"--json: {error}")
    return checker.run(command, arguments.strict, arguments.stacks, patterns, arguments.json)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.command == "check":
        return _check(parser, arguments)
    if arguments.command != "run":
        from interop._cli import demo, info

        return demo.run() if arguments.command == "demo" else info.run()

    from interop._cli import runner

    if arguments.limit is not None and _UNIT.fullmatch("".join(arguments.script[:1])):
        # In `--limit 20 gb script.py`, the unit was taken for the script.
        words = list(sys.argv[1:] if argv is None else argv)
        unit = len(words) - len(arguments.script)
        words[unit - 1 : unit + 1] = [words[unit - 1] + words[unit]]
        arguments = parser.parse_args(words)

    if arguments.libraries is None:
        keeps_allocators = arguments.safe or arguments.provoke
        needs_pool = not keeps_allocators or arguments.track or arguments.limit is not None
        arguments.libraries = list(DEFAULT_LIBRARIES) if needs_pool else []
    options = (getattr(arguments, name) for name in runner.Settings._fields)
    runner.run(runner.Settings(*options), _command(parser, arguments))
