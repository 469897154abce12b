"""Reading and writing whole files, with failures as `Error`."""

from __future__ import annotations

import os
import shutil
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from enzyme_mlir.errors import Error


def name_for_messages(path: str | os.PathLike[str]) -> str:
    """Return a path as valid Unicode, which a file name need not be."""
    return os.fsdecode(path).encode(errors="replace").decode()


def naming_the_character(error: Error, text: str) -> Error:
    """Return `error`, having added which character of `text` it is about, if it is about one."""
    if error.message.lower() != "unexpected character" or error.position is None:
        return error
    _, line, column = error.position
    character = "".join(text.split("\n")[line - 1 : line])[column - 1 : column]
    if not character:
        return error
    words = [error.message, f"'{character}'" if character.isprintable() else ""]
    if not (character.isascii() and character.isprintable()):
        words.append(f"(U+{ord(character):04X} {unicodedata.name(character, '')}".rstrip() + ")")
    return Error(" ".join(filter(None, words)), error.position)


@contextmanager
def _accessing(verb: str, path: Path) -> Iterator[None]:
    """Raise `Error` for a failure to "read" or to "write" `path`."""
    try:
        yield
    except ValueError:
        raise Error(f"cannot {verb} {str(path)!r}: no file can have such a name") from None
    except OSError as error:
        raise Error(f"cannot {verb} '{path}': {error.strerror}") from None


def read_file(path: Path) -> bytes:
    with _accessing("read", path):
        return path.read_bytes()


@cache
def packaged(path: str) -> str:
    """Return the text of a file that is shipped in the package, such as "runtime/pool.mlir"."""
    return (Path(__file__).parent / path).read_text()


def write_file(path: Path, data: bytes) -> None:
    """Write `path` whole or not at all. A device or pipe is written in place."""
    with _accessing("write", path):
        if path.exists() and not path.is_file():
            path.write_bytes(data)
            return
        target = path.resolve()
        scratch = target.with_name(f".enzyme-{os.getpid()}-{threading.get_ident()}.tmp")
        try:
            scratch.write_bytes(data)
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
