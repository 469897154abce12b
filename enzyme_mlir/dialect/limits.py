"""Refuses text on which MLIR would abort, overflow its stack or arithmetic, or never finish."""

from __future__ import annotations

import math
import re

from enzyme_mlir.dialect.source import COMMENT, STRING, Cursor, Source

MAX_ALIAS_DEPTH = 2000
"""How deeply brackets may nest in an alias, once the aliases that it uses are written out."""
MAX_ALIAS_USES = 1_000_000
"""How many aliases an alias may use, directly or not. MLIR prints it with all written out."""
MAX_AFFINE_OPERATORS = 2000
"""How many operators an affine map, set or subscript may hold. Each nests the expression."""
MAX_ELEMENTS = 2**56
"""The most that the static extents of a type may multiply to."""

_ALIAS_TOKEN = re.compile(rf"{STRING}|{COMMENT}|(?P<open>[(\[{{<])|(?P<alias>[!#][\w$.-]+)|%")
_AFFINE = re.compile(
    rf"""{STRING} | {COMMENT} | (?P<attribute>affine_(?:map|set))\b
    | (?P<op>affine\.(?:(?:vector_)?(?:load|store)|prefetch|dma_\w+|parallel)\b[^:{{"]*)""",
    re.VERBOSE,
)
_OPERATOR = re.compile(rf"{COMMENT}|->|([-+*]|\b(?:mod|floordiv|ceildiv)\b)")
_SHAPE = re.compile(
    rf"{STRING}|{COMMENT}|\b(?:tensor|memref|vector)<(?P<extents>[\d?x\[\] ]{{17,}})"
)
_ARRAY = re.compile(
    rf"{STRING}|{COMMENT}|(?<![\w$.])array\s*<\s*(?P<element>index|[a-z]+\d\w*)\s*[:>]"
)
_ARRAY_ELEMENTS = ("i1", "i8", "i16", "i32", "i64", "f32", "f64")


def check_limits(source: Source) -> None:
    _check_arrays(source)
    _check_shapes(source)
    _check_aliases(source)
    if "affine" in source.text:
        _check_affine_expressions(source)


def _check_arrays(source: Source) -> None:
    """MLIR aborts on an array of indices, and its bindings can read only a few of the others."""
    for token in _ARRAY.finditer(source.text) if "array" in source.text else ():
        if token["element"] not in (None, *_ARRAY_ELEMENTS):
            message = f"an array must hold one of {', '.join(_ARRAY_ELEMENTS)}"
            raise source.error(token.start("element"), message)


def _check_shapes(source: Source) -> None:
    for token in _SHAPE.finditer(source.text):
        extents = re.findall(r"[1-9]\d*", token["extents"] or "")
        if math.prod(map(float, extents)) > MAX_ELEMENTS:
            raise source.error(token.start(), f"this type has more than {MAX_ELEMENTS:,} elements")


def _check_aliases(source: Source) -> None:
    depths, uses = dict[str, int](), dict[str, int]()
    defined, is_counted, ends, at = None, True, list[int](), 0
    while token := _ALIAS_TOKEN.search(source.text, at):
        at = token.end()
        while ends and ends[-1] <= token.start():
            ends.pop()
        if token["open"] and defined:
            ends.append(source.group_ends.get(token.start(), at))
            depths[defined] = max(depths[defined], len(ends))
        elif token["open"]:
            at = source.group_ends.get(token.start(), at)
        elif token[0] == "%":  # An alias holds no value, so an op has begun.
            defined = None
        elif token["alias"] and not ends and Cursor(source, at).sees("="):
            defined = token[0]
            depths[defined] = uses[defined] = 0
            # Debug information shares its parts freely, and is printed with aliases again.
            is_counted = not Cursor(source, at).sees(r"=\s*#llvm\.di_")
        elif token["alias"] and defined and token[0] != defined:
            depths[defined] = max(depths[defined], len(ends) + depths.get(token[0], 0))
            if depths[defined] > MAX_ALIAS_DEPTH:
                message = f"nesting through aliases is deeper than {MAX_ALIAS_DEPTH} levels"
                raise source.error(token.start(), message)
            uses[defined] += is_counted * (1 + uses.get(token[0], 0))
            if uses[defined] > MAX_ALIAS_USES:
                message = f"written out, {defined} uses more than {MAX_ALIAS_USES:,} aliases"
                raise source.error(token.start(), message)


def _check_affine_expressions(source: Source) -> None:
    for token in _AFFINE.finditer(source.text):
        start, end = token.span()
        if token["attribute"]:
            end = source.group_ends.get(Cursor(source, end).next_start(), end)
        elif not token["op"]:
            continue
        if sum(map(bool, _OPERATOR.findall(source.text, start, end))) > MAX_AFFINE_OPERATORS:
            message = f"these affine expressions have more than {MAX_AFFINE_OPERATORS} operators"
            raise source.error(start, message)
