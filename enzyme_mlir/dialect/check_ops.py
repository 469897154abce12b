"""The syntax of the `check.expect_*` ops in StableHLO's tests, which jaxlib does not know."""

from __future__ import annotations

from enzyme_mlir.dialect.generic_form import GenericOp, dictionary, entries, joined
from enzyme_mlir.dialect.source import Cursor, Edit, Piece, Source, Span

_OPERANDS = {
    "check.expect_eq": 2,
    "check.expect_almost_eq": 2,
    "check.expect_close": 2,
    "check.expect_eq_const": 1,
    "check.expect_almost_eq_const": 1,
}
_OPTIONS = ("tolerance", "max_ulp_difference", "min_ulp_difference")


def to_generic(source: Source, name: Span) -> list[Edit]:
    if source[name] not in _OPERANDS:
        raise source.error(name.start, f"unknown op '{source[name]}'")
    cursor, attributes = Cursor(source, name.end), list[Piece | list[Piece]]()

    def operand() -> Span:
        return cursor.expect(r"%[\w$.-]+(?:#\d+)?", "an SSA value")

    def type_() -> Span:
        start = cursor.expect(r"tensor\b", "a tensor type").start
        return Span(start, cursor.group("<").end)

    def options() -> None:
        while cursor.accept(","):
            attributes.append(
                cursor.expect(r"\w+\s*=\s*[-+.\w]+", "an option, such as tolerance = 0.1")
            )
        attributes.extend(entries(source, cursor.accept_group("{")))

    operands = [operand()]
    cursor.expect(",", "','")
    if _OPERANDS[source[name]] == 1:
        start = cursor.expect(r"\w+", "a constant").start
        cursor.group("<")
        cursor.expect(":", "':'")
        kinds = [type_()]
        attributes.append(["value = ", Span(start, cursor.at)])
        options()
    else:
        operands.append(operand())
        options()
        cursor.expect(":", "':'")
        kinds = [first := type_(), type_() if cursor.accept(",") else first]
    head: list[Piece] = [f'"{source[name]}"(', *joined(operands), ")", *dictionary(attributes)]
    return [Edit(Span(name.start, cursor.at), [*head, " : (", *joined(kinds), ") -> ()"])]


def to_custom(source: Source, op: GenericOp) -> list[Edit]:
    """Return the edits that give a check its custom form, or none if it has no such form."""
    name = source[op.name.inside]
    parts = [source[operand] for operand in entries(source, op.operands)]
    named = dict(source[entry].partition(" = ")[::2] for entry in op.attributes)
    cursor = Cursor(source, op.tail.end)
    cursor.expect(":", "':'")
    kinds = [source[kind] for kind in entries(source, cursor.group("("))]
    if _OPERANDS.get(name) != len(parts) or not cursor.accept(r"-> \(\)"):
        return []
    if named.keys() - _OPTIONS != ({"value"} if len(parts) == 1 else set()):
        return []
    parts += [named["value"]] if "value" in named else []
    parts += [f"{key} = {named[key].partition(' : ')[0]}" for key in _OPTIONS if key in named]
    kinds = kinds if name == "check.expect_close" else list(dict.fromkeys(kinds))
    tail = "" if "value" in named else f" : {', '.join(kinds)}"
    return [Edit(Span(op.name.start, cursor.at), [f"{name} {', '.join(parts)}{tail}"])]
