"""Puts text from a record into generated files, as data and never as code."""

from __future__ import annotations

import keyword
import textwrap

from enzyme_mlir.generator.records import Record


def identifier(record: Record, name: object) -> str:
    """Return `name`, having checked that it can name something in Python."""
    if isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name):
        return name
    raise record.error(f"uses {name!r} where a Python identifier is needed")


def literal(text: str) -> str:
    """Return a Python string literal for `text`."""
    return '"' + text.encode("unicode_escape").decode("ascii").replace('"', '\\"') + '"'


def docstring(text: str) -> str:
    """Return a one-line docstring."""
    return f'""{literal(text)}""'


def prose(text: str) -> str:
    """Return a `[{ ... }]` block without its indentation."""
    return textwrap.dedent(text).strip()


def table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table."""
    lines = [[" ".join(element.split()).replace("|", "\\|") for element in row] for row in rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *lines])
