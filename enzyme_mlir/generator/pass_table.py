"""Generates the pass table and its reference pages."""

from __future__ import annotations

from enzyme_mlir.generator.records import Record, Records
from enzyme_mlir.generator.text import identifier, literal, prose, table

_PREAMBLE = '''\
"""Every pass of ours, and its options."""

from __future__ import annotations

from enzyme_mlir.passes.definition import Option, Pass

# fmt: off'''


_NOTES = {"ModulePass": " It runs on a module.", "Optimization": " A pipeline can `disable` it."}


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


def _entry(record: Record) -> list[str]:
    function = ".".join(identifier(record, part) for part in record["function"].split("."))
    head = ", ".join(map(literal, (record["kind"], record["flag"], function)))
    lines = [f"    Pass({head},", f"         {literal(record['summary'])}"]
    if not record["options"]:
        return [lines[0], f"{lines[1]}),"]
    lines[1] += ", ("
    for option in record["options"]:
        parameter = option["parameter"] and identifier(record, option["parameter"])
        fields = [literal(option["flag"]), literal(parameter), _default(record, option)]
        lines.append(f"        Option({', '.join(fields)}, {literal(option['help'])}),")
    return [*lines, "    )),"]


def python(records: Records) -> str:
    entries = [line for record in records.of("Pass") for line in _entry(record)]
    return "\n".join([_PREAMBLE, "PASSES = (", *entries, ")", ""])


def _row(option: Record) -> list[str]:
    default = f"`{option['defaultValue']}`" if option["defaultValue"] else ""
    return [f"`{option['flag']}`", option["type"], default, option["help"]]


def _page(head: list[str], passes: list[Record]) -> str:
    parts = list(head)
    for record in passes:
        text = f"{record['summary']}. {prose(record['description'])}".strip()
        parts += [f"## `--{record['flag']}`", text + _NOTES.get(record["kind"], "")]
        if record["options"]:
            rows = [_row(option) for option in record["options"]]
            parts.append(table(["Option", "Type", "Default", "Meaning"], rows))
    return "\n\n".join(parts) + "\n"


def reference(records: Records) -> str:
    head = [
        "# Pass reference",
        "[enzyme-opt](../enzyme-opt.md) says how to run them. The pipelines are made of\n"
        "[stages](stages.md).",
    ]
    return _page(head, [x for x in records.of("Pass") if not x.is_a("Stage")])


def stage_reference(records: Records) -> str:
    head = [
        "# Stage reference",
        "These passes are the [steps of the pipelines](../architecture.md). Each runs alone too,\n"
        "on a module as the steps before it leave one. They may change between releases.",
    ]
    return _page(head, records.of("Stage"))
