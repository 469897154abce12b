"""`enzyme-tblgen`: regenerate Python and reference pages from the TableGen folders."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from enzyme_mlir import __version__
from enzyme_mlir.cli.console import ArgumentParser, run_command
from enzyme_mlir.errors import Error
from enzyme_mlir.files import write_file
from enzyme_mlir.generator.outputs import generate


def _arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = ArgumentParser(
        prog="enzyme-tblgen",
        description="Generate op views, the pass table, derivative rules and reference pages.",
    )
    parser.add_argument(
        "root",
        nargs="?",
        type=Path,
        default=Path(),
        help="the folder that holds dialect/, passes/ and tblgen/ (default: the current one)",
    )
    parser.add_argument("--check", action="store_true", help="write nothing; fail if stale")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    return parser.parse_args(argv)


def _run(argv: Sequence[str]) -> int:
    arguments = _arguments(argv)
    files = {path: text.encode() for path, text in generate(arguments.root).items()}
    stale = [path for path in files if not path.is_file() or path.read_bytes() != files[path]]
    if arguments.check and stale:
        raise Error(f"out of date: {', '.join(map(str, stale))}; run enzyme-tblgen")
    for path in stale:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, files[path])
        print(f"wrote {path}")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return run_command("enzyme-tblgen", _run, argv)
