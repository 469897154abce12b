"""Generates the pass table, the dataclasses of options, and their reference page."""

from __future__ import annotations

from enzyme_mlir.generator.records import Record, Records
from enzyme_mlir.generator.text import docstring, identifier, literal, prose, table

_PREAMBLE = '''\
"""Every pass of ours, and its options."""

from __future__ import annotations

from dataclasses import dataclass

from enzyme_mlir.passes.definition import Option, Pass'''

_ANNOTATIONS = {"bool": "bool", "int": "int", "str": "str", "list": "tuple[str, ...]"}


def _default(owner: Record, option: Record) -> str:
    kind, text = option["type"], option["defaultValue"]
    if kind == "bool" and text in ("true", "false"):
        return text.capitalize()
    if kind == "int" and text.isdecimal():
        return str(int(text))
    if kind == "str":
        return literal(text)
    if kind == "list" and not text:
        return "()"
    raise owner.error(f"gives '{option['flag']}' the default {text!r}, which is not of type {kind}")


def _options_class(record: Record) -> str:
    lines = [
        "@dataclass(frozen=True)",
        f"class {identifier(record, record.name)}Options:",
        f"    {docstring('The options of --' + record['flag'] + '.')}",
        "",
    ]
    for option in record["options"]:
        default, field = _default(record, option), identifier(record, option["pythonName"])
        lines.append(f"    {field}: {_ANNOTATIONS[option['type']]} = {default}")
    return "\n".join(lines)


def _entry(record: Record) -> list[str]:
    shell = ".".join(identifier(record, part) for part in record["shell"].split("."))
    fields = [
        f"flag={literal(record['flag'])},",
        f"summary={literal(record['summary'])},",
        f"shell={literal(shell)},",
        f"needs_module={bool(record['needsModule'])},",
    ]
    if record["options"]:
        fields += [f"options_class={record.name}Options,", "options=("]
        for option in record["options"]:
            parts = [f"        {literal(option[name])}," for name in ("flag", "pythonName", "help")]
            fields += ["    Option(", *parts, "    ),"]
        fields.append("),")
    return ["    Pass(", *(f"        {field}" for field in fields), "    ),"]


def python(records: Records) -> str:
    passes = records.of("Pass")
    classes = [_options_class(record) for record in passes if record["options"]]
    entries = ["PASSES = (", *(line for record in passes for line in _entry(record)), ")"]
    return "\n\n\n".join([_PREAMBLE, *classes, "\n".join(entries)]) + "\n"


def _row(option: Record) -> list[str]:
    default = f"`{option['defaultValue']}`" if option["defaultValue"] else ""
    return [f"`{option['flag']}`", option["type"], default, option["help"]]


def reference(records: Records) -> str:
    parts = ["# Pass reference", "[enzyme-opt](../enzyme-opt.md) says how to run them."]
    for record in records.of("Pass"):
        scope = " It runs on a module." if record["needsModule"] else ""
        text = f"{record['summary']}. {prose(record['description'])}".strip()
        parts += [f"## `--{record['flag']}`", text + scope]
        if record["options"]:
            rows = [_row(option) for option in record["options"]]
            parts.append(table(["Option", "Type", "Default", "Meaning"], rows))
    return "\n\n".join(parts) + "\n"
