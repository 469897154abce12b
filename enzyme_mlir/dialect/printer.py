"""Rewrites the generic form in which MLIR prints enzyme ops into their classic custom form."""

from __future__ import annotations

import re
from collections.abc import Callable

from enzyme_mlir.dialect import check_ops
from enzyme_mlir.dialect.generated_ops import VIEWS, AtomicKind, Ordering
from enzyme_mlir.dialect.generic_form import GenericOp, entries, generic_ops, may_hold_generic_ops
from enzyme_mlir.dialect.source import Cursor, Edit, Edited, Source, Span
from enzyme_mlir.dialect.view import View


class _Printer:
    """Each `print_` method returns the edits that give one op its custom form."""

    def __init__(self, source: Source, op: GenericOp, view: type[View]) -> None:
        self.source = source
        self.op = op
        self.name = view.NAME
        self.operands = [source[operand] for operand in entries(source, op.operands)]
        # By key. A unit attribute has the value "".
        pairs = (source[entry].partition(" = ")[::2] for entry in op.attributes)
        self.entries = {key: value for key, value in pairs if (key, value) not in view.defaults()}
        cursor = Cursor(source, op.tail.end)
        cursor.expect(":", "':'")
        self.operand_types = [source[type_] for type_ in entries(source, cursor.group("("))]
        self.arrow_start = cursor.at

    def attributes(self, keyword: str = "") -> str:
        items = [f"{key} = {value}" if value else key for key, value in self.entries.items()]
        return f"{keyword} {{{', '.join(items)}}}" if items else ""

    def number(self, name: str) -> int:
        return int(self.entries.pop(name).partition(" ")[0])

    def replace(self, text: str, end: int) -> list[Edit]:
        return [Edit(Span(self.op.name.start, end), [self.name, text])]

    def print_call(self) -> list[Edit]:
        return self.print_list(f" {self.entries.pop('fn')}")

    def print_list(self, callee: str = "") -> list[Edit]:
        text = f"{callee}({', '.join(self.operands)}){self.attributes()}"
        return self.replace(text, self.op.tail.end)

    def print_region(self) -> list[Edit]:
        body = self.op.regions[0]
        tail = Edit(Span(body.end, self.op.tail.end), [self.attributes(" attributes")])
        return [*self.replace(f"({', '.join(self.operands)}) ", body.start), tail]

    def typed(self, types: list[str]) -> str:
        if not self.operands:
            return self.attributes()
        return f" {', '.join(self.operands)}{self.attributes()} : {', '.join(types)}"

    def print_operands(self) -> list[Edit]:
        return self.replace(self.typed(self.operand_types), self.arrow_start + len(" -> ()"))

    def print_cast(self) -> list[Edit]:
        return self.replace(self.typed(self.operand_types), self.arrow_start)

    def print_binary(self) -> list[Edit]:
        end = self.arrow_start + len(f" -> {self.operand_types[0]}")
        return self.replace(self.typed(self.operand_types[:1]), end)

    def print_extract(self) -> list[Edit]:
        text = f" {self.operands[0]}[{self.number('index')}]{self.attributes()}"
        return self.replace(text, self.op.tail.end)

    def print_atomic(self, affine: bool = False) -> list[Edit]:
        value, memref, *indices = self.operands
        text = f" {AtomicKind(self.number('kind')).name.lower()} {value}, {memref}"
        if affine:
            text += f", ({self.entries.pop('map')}) "
        text += f"[{', '.join(indices)}]"
        if "ordering" in self.entries:
            text += f" {Ordering(self.number('ordering')).name.lower()}"
        if "fastmath" in self.entries:
            text += f" {self.entries.pop('fastmath').removeprefix('#arith.')}"
        text += f"{self.attributes()} : ({', '.join(self.operand_types[:2])})"
        return self.replace(text, self.arrow_start)


_SYNTAXES: dict[str, Callable[[_Printer], list[Edit]]] = {
    "call": _Printer.print_call,
    "region": _Printer.print_region,
    "list": _Printer.print_list,
    "operands": _Printer.print_operands,
    "cast": _Printer.print_cast,
    "binary": _Printer.print_binary,
    "extract": _Printer.print_extract,
    "atomic": _Printer.print_atomic,
    "affine_atomic": lambda printer: printer.print_atomic(affine=True),
}


def from_generic(text: str, custom: bool, keep: tuple[str, ...] = ()) -> str:
    """Drop the empty regions that reading added, but from the ops of the dialects in `keep`.

    With `custom`, the enzyme ops must be valid.
    """
    if not may_hold_generic_ops(text):
        return text
    source = Source(text, "<output>", max_depth=None)
    edits = []
    for op in generic_ops(source):
        view = VIEWS.get(source[op.name.inside])
        if source[op.name.inside].partition(".")[0] in keep:
            continue
        if custom and view and view.SYNTAX != "generic":
            edits += _SYNTAXES[view.SYNTAX](_Printer(source, op, view))
        elif custom and source[op.name].startswith('"check.'):
            edits += check_ops.to_custom(source, op)
        elif len(op.regions) == 2 and re.compile(r"\{\s*\}").fullmatch(text, *op.regions[1]):
            edits.append(Edit(Span(op.regions[0].end, op.regions[1].end), []))
    return Edited(source, edits).text
