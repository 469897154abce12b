"""What the commands share: how they report errors and write files."""

from __future__ import annotations

import argparse
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from enzyme_mlir.errors import Error, Position


class ArgumentParser(argparse.ArgumentParser):
    """Reports a bad command line as any other error."""

    def error(self, message: str) -> NoReturn:
        raise Error(f"{message}; see --help")


def printable(path: str) -> str:
    """Return a path as valid Unicode, which a file name need not be."""
    return os.fsencode(path).decode(errors="replace")


def excerpt(source: str, position: Position) -> str:
    """Return the line at `position` with a caret under its column, or nothing if there is none."""
    lines = source.split("\n", position.line)
    if not 1 <= position.line <= len(lines):
        return ""
    line = lines[position.line - 1].rstrip("\r")
    return f"{line.expandtabs()}\n{' ' * len(line[: position.column - 1].expandtabs())}^\n"


def write_file(path: Path, data: bytes) -> None:
    """Write `path` whole or not at all. A device or pipe is written in place."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)
            return
        target = path.resolve()
        scratch = target.with_name(f".enzyme-{os.getpid()}.tmp")
        try:
            scratch.write_bytes(data)
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write '{path}': {error.strerror}") from None


def run_command(name: str, command: Callable[[], int]) -> int:
    """Return the exit status of `command`, having printed any refusal without a traceback."""
    try:
        status = command()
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
