"""What the commands share: how they read their input and report errors."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from enzyme_mlir.cli.supervision import continue_in_child
from enzyme_mlir.errors import Error, Position
from enzyme_mlir.files import name_for_messages, read_file
from enzyme_mlir.plugins import load_installed_plugins, load_plugin


class ArgumentParser(argparse.ArgumentParser):
    """Reports a bad command line as any other error."""

    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see --help")


def excerpt(source: str, position: Position) -> str:
    """Return the line at `position` with a caret under its column, or nothing if there is none."""
    lines = source.split("\n", position.line)
    if not 1 <= position.line <= len(lines):
        return ""
    line = lines[position.line - 1].rstrip("\r")
    return f"{line.expandtabs()}\n{' ' * len(line[: position.column - 1].expandtabs())}^\n"


def read_input(name: str) -> tuple[bytes, str]:
    """Return what a file holds, or standard input for `-`, and its name for messages."""
    if name == "-":
        return sys.stdin.buffer.read(), "<stdin>"
    return read_file(Path(name)), name_for_messages(name)


def load_plugins(plugins: Sequence[str], rules: Sequence[str]) -> None:
    """Load the installed plugins, then those of a command line, then its TableGen files."""
    load_installed_plugins()
    for plugin in plugins:
        load_plugin(plugin)
    for path in rules:
        from enzyme_mlir.custom import load_rules

        load_rules(path)


def run_command(
    name: str, command: Callable[[Sequence[str]], int], argv: Sequence[str] | None = None
) -> int:
    """Return the exit status of `command`, having printed any refusal without a traceback.

    Without `argv`, the command is the whole job of this process, and a crash is reported too.
    """
    try:
        if None in (sys.stdin, sys.stdout):
            raise Error("standard input and output must be open")
        if argv is None:
            continue_in_child()
        status = command(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
        return status
    except Error as error:
        print(error if error.position else f"{name}: {error}", file=sys.stderr)
    except BrokenPipeError:
        # The reader left. Keep Python from flushing into the pipe again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"{name}: error: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        print(f"{name}: internal error: {type(error).__name__}: {error}", file=sys.stderr)
        print("This is a bug. PYTHONDEVMODE=1 shows where it happened.", file=sys.stderr)
    return 1
