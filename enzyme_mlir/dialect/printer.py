"""Rewrites the generic form in which MLIR prints enzyme ops into their classic custom form."""

from __future__ import annotations

import re

from enzyme_mlir.dialect.generated_ops import VIEWS, AtomicKind, Ordering
from enzyme_mlir.dialect.generic_form import (
    CHECKS,
    GenericOp,
    entries,
    generic_ops,
    may_hold_generic_ops,
)
from enzyme_mlir.dialect.source import Cursor, Edit, Edited, Source, Span

_CHECK_OPTIONS = ("tolerance", "max_ulp_difference", "min_ulp_difference")


class _Printer:
    """Each `print_<syntax>` returns the edits that give one op its custom form."""

    def __init__(self, source: Source, op: GenericOp) -> None:
        self.source, self.op, self.name = source, op, source[op.name.inside]
        self.operands = [source[operand] for operand in entries(source, op.operands)]
        # By key. A unit attribute has the value "".
        pairs = (source[entry].partition(" = ")[::2] for entry in op.attributes)
        defaults = VIEWS[self.name].defaults() if self.name in VIEWS else []
        self.entries = {key: value for key, value in pairs if (key, value) not in defaults}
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

    def print_affine_atomic(self) -> list[Edit]:
        return self.print_atomic(affine=True)

    def print_check(self) -> list[Edit]:
        """Nothing verifies a check, so it may have no custom form."""
        given, count = self.entries, len(self.operands)
        end = Cursor(self.source, self.arrow_start).accept(r"-> \(\)")
        constant = {"value"} if count == 1 else set()
        if not end or CHECKS[self.name] != count or given.keys() - _CHECK_OPTIONS != constant:
            return []
        parts = [*self.operands, *(given[key] for key in constant)]
        parts += [f"{x} = {given[x].partition(' : ')[0]}" for x in _CHECK_OPTIONS if x in given]
        kinds = self.operand_types
        kinds = kinds if self.name == "check.expect_close" else list(dict.fromkeys(kinds))
        tail = "" if constant else f" : {', '.join(kinds)}"
        return self.replace(f" {', '.join(parts)}{tail}", end.end)


def from_generic(text: str, custom: bool, keep: tuple[str, ...] = ()) -> str:
    """Drop the empty regions that reading added, but from the ops of the dialects in `keep`.

    With `custom`, the enzyme ops must be valid.
    """
    if not may_hold_generic_ops(text):
        return text
    source = Source(text, "<output>", max_depth=None)
    edits = []
    for op in generic_ops(source, but=keep):
        name = source[op.name.inside]
        syntax = VIEWS[name].SYNTAX if name in VIEWS else "check" if name in CHECKS else "generic"
        if custom and syntax != "generic":
            edits += getattr(_Printer(source, op), f"print_{syntax}")()
        elif len(op.regions) == 2 and re.compile(r"\{\s*\}").fullmatch(text, *op.regions[1]):
            edits.append(Edit(Span(op.regions[0].end, op.regions[1].end), []))
    return Edited(source, edits).text
