"""Parses the command line."""

import argparse
from collections.abc import Sequence

import interop


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="interop", description=interop.__doc__)
    parser.add_argument("--version", action="version", version=interop.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="share arrays between libraries, and check the results")
    commands.add_parser("info", help="print the driver, GPUs, libraries and known problems")
    arguments = parser.parse_args(argv)

    from interop._cli import demo, info

    return demo.run() if arguments.command == "demo" else info.run()
