"""`enzyme-opt`: `mlir-opt` with the enzyme dialect and its passes."""

from __future__ import annotations

from collections.abc import Sequence

from enzyme_mlir import __version__
from enzyme_mlir.cli.console import load_plugins, run_command
from enzyme_mlir.cli.opt_flags import help_text, parse_flags
from enzyme_mlir.errors import Error


def _run(argv: Sequence[str]) -> int:
    flags = parse_flags(argv)
    if flags.help or flags.version:
        print(help_text() if flags.help else f"enzyme-opt {__version__} (MLIR 22)")
        return 0
    if flags.emit_bytecode and flags.split_input_file:
        raise Error("--emit-bytecode cannot be combined with --split-input-file")

    # Only now, since a process that has loaded MLIR is slow to fork.
    from enzyme_mlir.cli.opt_driver import Driver

    load_plugins(flags.plugin, flags.rules)
    return Driver(flags).run()


def main(argv: Sequence[str] | None = None) -> int:
    return run_command("enzyme-opt", _run, argv)
