"""Generates the dialect's enums, op views with their verifiers, and reference page."""

from __future__ import annotations

from typing import NamedTuple

from enzyme_mlir.generator.records import Record, Records
from enzyme_mlir.generator.text import docstring, identifier, literal, prose, table

_PREAMBLE = '''\
"""The enums of the enzyme dialect, and a view of each of its ops."""

from __future__ import annotations

import enum

from mlir import ir

from enzyme_mlir.dialect import attributes, constraints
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


def _property(name: str, type_: str, expression: str) -> list[str]:
    return [
        "",
        "    @property",
        f"    def {name}(self) -> {type_}:",
        f"        return {expression}",
    ]


def _value_properties(op: Record, fields: list[_Field], source: str) -> list[str]:
    lines = []
    for position, (name, kind) in enumerate(fields):
        if not kind["variadic"]:
            lines += _property(name, "ir.Value", f"self.op.{source}[{position}]")
        elif position == len(fields) - 1:
            rest = f"[{position}:]" if position else ""
            lines += _property(name, "list[ir.Value]", f"list(self.op.{source}){rest}")
        else:
            raise op.error(f"has the variadic '{name}' before other {source}")
    return lines


def _attribute_property(op: Record, name: str, kind: Record) -> list[str]:
    type_ = ".".join(identifier(op, part) for part in kind["pythonType"].split("."))
    enum = f", {type_}" if kind["isEnum"] else ""
    type_ = f"tuple[{type_}, ...]" if kind["isList"] else type_
    read = f"attributes.{identifier(op, kind['reader'])}(self.op, {literal(name)}{enum})"
    if not kind["optional"]:
        return _property(name, type_, read)
    spelling = kind["defaultValue"]
    if spelling is None:
        type_, default = f"{type_} | None", "None"
    else:
        default = str(bool(spelling) if type_ == "bool" else spelling)
    *head, last = _property(name, type_, read)
    absent = f"        if {literal(name)} not in self.op.attributes:"
    return [*head, absent, f"            return {default}", last]


def _verifier(operands: list[_Field], results: list[_Field], attrs: list[_Field]) -> list[str]:
    lines = ["", "    def verify(self) -> None:"]
    for noun, fields in (("operand", operands), ("result", results)):
        variadic = sum(kind["variadic"] for _, kind in fields)
        more = ", or_more=True" if variadic else ""
        lines.append(f"        self.expect_{noun}s({len(fields) - variadic}{more})")
    lines.append("        self.expect_regions()")
    for name, kind in operands + results:
        if kind["constraint"]:
            constraint = f"constraints.{identifier(kind, kind['constraint'])}"
            values = f"{'*' if kind['variadic'] else ''}self.{name}"
            lines.append(f"        self.expect_type({literal(name)}, {constraint}, {values})")
    if attrs:
        lines += ["        self.expect_attributes("]
        lines += [f"            {literal(name)}," for name, _ in attrs]
        lines += ["        )"]
    return lines


def _default_spelling(kind: Record) -> str:
    """Return the default of an attribute as MLIR prints it."""
    value = kind["defaultValue"]
    return str(bool(value)).lower() if kind["pythonType"] == "bool" else f"{value} : i64"


def _view(op: Record) -> str:
    operands, attrs = _fields(op, "arguments", "Type"), _fields(op, "arguments", "Attr")
    results = _fields(op, "results", "Type")
    lines = [
        f"class {identifier(op, op.name)}(View):",
        f"    {docstring(op['summary'])}",
        "",
        f"    NAME = {literal('enzyme.' + op['mnemonic'])}",
        f"    SYNTAX = {literal(op['syntax']['name'])}",
    ]
    if op["hasBody"]:
        lines.append("    HAS_BODY = True")
    if defaults := [field for field in attrs if field.kind["defaultValue"] is not None]:
        lines.append("    DEFAULTS = (")
        lines += [f"        ({literal(n)}, {literal(_default_spelling(k))})," for n, k in defaults]
        lines.append("    )")
    lines += _value_properties(op, operands, "operands")
    lines += _value_properties(op, results, "results")
    for name, kind in attrs:
        lines += _attribute_property(op, name, kind)
    return "\n".join(lines + _verifier(operands, results, attrs))


def python(records: Records) -> str:
    ops = records.of("Op")
    views = [
        "VIEWS: dict[str, type[View]] = {",
        *(f"    {o.name}.NAME: {o.name}," for o in ops),
        "}",
    ]
    parts = [_PREAMBLE, *map(_enum, records.of("Enum")), *map(_view, ops), "\n".join(views)]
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
