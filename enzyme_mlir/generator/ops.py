"""Generates the dialect's enums, op views and reference page."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from enzyme_mlir.generator.records import Record, Records
from enzyme_mlir.generator.text import docstring, identifier, literal, prose, table

_PREAMBLE = '''\
"""The enums of the enzyme dialect, and a view of each of its ops."""

from __future__ import annotations

import enum

from enzyme_mlir.dialect import attributes, constraints, view
from enzyme_mlir.dialect.view import View'''


class _Field(NamedTuple):
    name: str
    kind: Record


def _fields(op: Record, dag: str, class_name: str) -> list[_Field]:
    """Return the entries of `arguments` or `results` that are of one class."""
    for kind, name in op[dag].arguments:
        if not (isinstance(kind, Record) and (kind.is_a("Type") or kind.is_a("Attr"))):
            raise op.error(f"gives '{name}' neither a type nor an attribute kind")
    return [
        _Field(identifier(op, name), kind)
        for kind, name in op[dag].arguments
        if kind.is_a(class_name)
    ]


def _enum(record: Record) -> str:
    numbered = record.is_a("IntEnum")
    lines = [
        f"class {identifier(record, record.name)}(enum.{'IntEnum' if numbered else 'Enum'}):",
        f"    {docstring(record['summary'])}",
        "",
    ]
    for case in record["cases"]:
        value = case["value"] if numbered else literal(record["prefix"] + case["keyword"])
        lines.append(f"    {identifier(record, case['keyword'].upper())} = {value}")
    return "\n".join(lines)


def _values(op: Record, fields: list[_Field], noun: str) -> Iterator[str]:
    for position, (name, kind) in enumerate(fields):
        if kind["variadic"] and position < len(fields) - 1:
            raise op.error(f"has the variadic '{name}' before other {noun}s")
        constraint = kind["constraint"] and f", constraints.{identifier(kind, kind['constraint'])}"
        class_ = "Variadic" if kind["variadic"] else "Single"
        yield f'{name} = view.{class_}("{noun}", {position}{constraint})'


def _attribute(op: Record, name: str, kind: Record) -> str:
    reader = f"attributes.{identifier(op, kind['reader'])}"
    if kind["enumeration"]:
        reader += f"({identifier(op, kind['enumeration'])})"
    if not kind["optional"]:
        return f"{name} = view.Attribute({reader})"
    default = kind["defaultValue"]
    default = bool(default) if default is not None and kind["reader"] == "boolean" else default
    return f"{name} = view.OptionalAttribute({reader}, {default})"


def _default_spelling(kind: Record) -> str:
    """Return the default of an attribute as MLIR prints it."""
    value = kind["defaultValue"]
    return str(bool(value)).lower() if kind["reader"] == "boolean" else f"{value} : i64"


def _view(op: Record) -> str:
    operands, attrs = _fields(op, "arguments", "Type"), _fields(op, "arguments", "Attr")
    results = _fields(op, "results", "Type")
    lines = [
        f"class {identifier(op, op.name)}(View):",
        f"{docstring(op['summary'])}\n",
        f"NAME = {literal('enzyme.' + op['mnemonic'])}",
        f"SYNTAX = {literal(op['syntax']['name'])}",
        *["HAS_BODY = True"] * op["hasBody"],
        *_values(op, operands, "operand"),
        *_values(op, results, "result"),
        *(_attribute(op, name, kind) for name, kind in attrs),
    ]
    return "\n    ".join(lines)


def python(records: Records) -> str:
    views = "VIEWS = {class_.NAME: class_ for class_ in View.__subclasses__()}"
    parts = [_PREAMBLE, *map(_enum, records.of("Enum")), *map(_view, records.of("Op")), views]
    return "\n\n\n".join(parts) + "\n"


def _describe(kind: Record) -> str:
    if kind.is_a("Type"):
        return kind["summary"] + (", any number" if kind["variadic"] else "")
    if kind["defaultValue"] is not None:
        return f"{kind['summary']}, default `{_default_spelling(kind)}`"
    return kind["summary"] + (", optional" if kind["optional"] else "")


def reference(records: Records) -> str:
    parts = ["# Op reference", "[The dialect](../dialect.md) has the calling convention."]
    for op in records.of("Op"):
        groups = {
            "operand": _fields(op, "arguments", "Type"),
            "attribute": _fields(op, "arguments", "Attr"),
            "result": _fields(op, "results", "Type"),
        }
        rows = [
            [f"`{name}`", role, _describe(kind)]
            for role, fields in groups.items()
            for name, kind in fields
        ]
        parts += [f"## `enzyme.{op['mnemonic']}`", f"{op['summary']} {prose(op['description'])}"]
        parts += [f"```mlir\n{prose(op['example'])}\n```", table(["Name", "Role", "Kind"], rows)]
    for enum in records.of("Enum"):
        cases = ", ".join(f"`{enum['prefix']}{case['keyword']}`" for case in enum["cases"])
        parts += [f"## {enum.name}", f"{enum['summary']} One of {cases}."]
    return "\n\n".join(part.strip() for part in parts) + "\n"
