"""Parses the command line."""

import argparse
import re
import sys
from collections.abc import Sequence

import interop
from interop._pools.install import LIBRARIES
from interop._runtime.sizes import parse_size

_UNIT = re.compile("[kmgt]i?b?|b", re.IGNORECASE)


def _size(text: str) -> int:
    try:
        return parse_size(text, "the limit")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _libraries(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not set(names) <= set(LIBRARIES):
        raise argparse.ArgumentTypeError(f"choose among cupy, numba and torch, not {text!r}")
    return names


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="interop", description=interop.__doc__)
    parser.add_argument("--version", action="version", version=interop.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="share arrays between libraries, and check the results")
    commands.add_parser("info", help="print the driver, GPUs, libraries and known problems")
    run = commands.add_parser("run", help="run a script with CuPy, Numba and torch on one pool")
    run.add_argument("--limit", type=_size, help="for each process and GPU, such as 20GiB")
    run.add_argument("--track", action="store_true", help="print who holds memory at exit")
    run.add_argument("--ordering", choices=["auto", "context", "declared"])
    run.add_argument(
        "--libraries",
        type=_libraries,
        default="cupy,numba",
        help="which allocators to replace (default: %(default)s, on torch's if it is imported)",
    )
    run.add_argument(
        "script", nargs=argparse.REMAINDER, help="script.py and its arguments, or -- -m module"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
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

    command = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not command:
        parser.error("run needs a script: interop run [options] script.py [arguments]")
    options = (getattr(arguments, name) for name in runner.Settings._fields)
    runner.run(runner.Settings(*options), command)
