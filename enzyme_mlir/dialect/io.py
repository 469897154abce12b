"""Reading and printing IR that holds enzyme ops."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from io import BytesIO

from mlir import ir

from enzyme_mlir.compiling import compiling
from enzyme_mlir.dialect import attributes, custom_rules, jaxlib
from enzyme_mlir.dialect.bytecode import as_text, is_bytecode
from enzyme_mlir.dialect.callees import FUNCTIONS
from enzyme_mlir.dialect.constraints import held_type
from enzyme_mlir.dialect.diagnostics import mlir_errors
from enzyme_mlir.dialect.generated_ops import Activity
from enzyme_mlir.dialect.generic_form import generic_ops
from enzyme_mlir.dialect.limits import check_limits
from enzyme_mlir.dialect.printer import from_generic
from enzyme_mlir.dialect.reader import to_generic
from enzyme_mlir.dialect.source import COMMENT, STRING, Source
from enzyme_mlir.dialect.verifier import verify, verify_enzyme_ops
from enzyme_mlir.errors import Error, Position, error_at, expect, position_of
from enzyme_mlir.files import name_for_messages, naming_the_character
from enzyme_mlir.ir import hlo, walk
from enzyme_mlir.ir.bindings import plain_ops

_PARSER_FILENAME = "-"
"""What MLIR calls a text that it is given in memory."""
_NO_INLINE_MARK = "enzyme_inactive"
_CALLS_AND_FUNCTIONS = frozenset({"func.func", "func.call", "llvm.func", "llvm.call"})
_OUR_PREFIXES = ("enzyme.", "check.", *hlo.PREFIXES)
_CONTAINER = re.compile(rf"{STRING}|{COMMENT}|!enzyme\.(?P<name>Cache|Gradient)\b")
_ALLOW_HINT = "--allow-unregistered-dialect lets it pass"


def new_context() -> ir.Context:
    """Return a context that can hold enzyme ops."""
    context = ir.Context()
    context.allow_unregistered_dialects = True
    context.enable_multithreading(False)
    return context


def decode(source: str | bytes, filename: str) -> str:
    """Return the text of a source, which is UTF-8 with or without a byte-order mark."""
    try:
        return (source.encode() if isinstance(source, str) else source).decode("utf-8-sig")
    except UnicodeError as error:
        raise Error(f"'{filename}' is neither UTF-8 text nor MLIR bytecode: {error}") from None


@compiling()
@plain_ops()
def parse(
    source: str | bytes,
    filename: str = "<string>",
    *,
    context: ir.Context | None = None,
    allow_unregistered: bool = False,
) -> ir.Module:
    """Parse and verify text or bytecode, in either of upstream's spellings.

    Ops, types and attributes of unknown dialects are refused unless `allow_unregistered` is set.
    """
    if not isinstance(source, (str, bytes)):
        raise Error(f"cannot parse a {type(source).__name__}: give text or bytecode")
    expect("filename", filename, (str, os.PathLike), "a string")
    filename = name_for_messages(filename)
    context = new_context() if context is None else context
    expect("context", context, ir.Context, "an MLIR context")
    # MLIR aborts if this is set during a pass, or after one that raised an exception.
    if not context.allow_unregistered_dialects:
        context.allow_unregistered_dialects = True
    if isinstance(source, bytes) and is_bytecode(source):
        source = from_generic(decode(as_text(source, filename), filename), custom=False)
    scanned = Source(decode(source, filename), filename)
    scanned.check_names()
    check_limits(scanned)
    if not allow_unregistered:
        _refuse_unknown_dialects(scanned, context)
    has_stablehlo = _needs_jaxlib(scanned)
    generic = to_generic(scanned, jaxlib.DIALECTS)
    # Text that was printed with the parser's own file name says where its ops are already.
    has_locations = f'loc("{_PARSER_FILENAME}":' in scanned.text

    def origin(location: ir.Location) -> Position | None:
        if not has_locations and location.is_a_file() and location.filename == _PARSER_FILENAME:
            return generic.origin(location.start_line, location.start_col)
        return None

    def locate(location: ir.Location) -> Position | None:
        return origin(location) or position_of(location)

    text = generic.text
    if has_stablehlo:
        text = from_jaxlib(jaxlib.reprint(text, locate, generic=True, debug_info=True), filename)
    try:
        with mlir_errors(locate):
            module = ir.Module.parse(text, context)
    except Error as error:
        raise naming_the_character(error, scanned.text) from None
    with context:
        for op in walk.nested(module.operation):
            _relocate(op, origin)
            known = op.name.startswith(_OUR_PREFIXES) or context.is_registered_operation(op.name)
            if not (known or allow_unregistered):
                raise error_at(op, f"op '{op.name}' is of an unknown dialect; {_ALLOW_HINT}")
            _normalize(op)
    verify_enzyme_ops(module.operation)
    _verify_enzyme_types(scanned, context)
    return module


def _verify_enzyme_types(source: Source, context: ir.Context) -> None:
    """MLIR takes whatever stands between the brackets of a type that it does not know."""
    for token in _CONTAINER.finditer(source.text) if "!enzyme" in source.text else ():
        if name := token["name"]:
            end = source.group_ends.get(token.end(), token.end())
            data = source.text[token.start("name") : end]
            if held_type(ir.OpaqueType.get("enzyme", data, context), name) is None:
                raise source.error(token.start(), f"expected !enzyme.{name}<type>, without aliases")


def _needs_jaxlib(source: Source) -> bool:
    """Whether a text holds StableHLO, which is an error if JAX is not installed."""
    offsets = [source.dialects[name] for name in jaxlib.DIALECTS if name in source.dialects]
    names = (op.name.inside for op in generic_ops(source))
    offsets += [name.start for name in names if source[name].startswith(hlo.PREFIXES)]
    if offsets:
        jaxlib.require(source.position(min(offsets)))
    return bool(offsets)


def _refuse_unknown_dialects(source: Source, context: ir.Context) -> None:
    for name, offset in source.dialects.items():
        try:
            if name not in ("enzyme", *jaxlib.DIALECTS):
                context.get_dialect_descriptor(name)
        except ValueError:
            raise source.error(offset, f"unknown dialect '{name}'; {_ALLOW_HINT}") from None


def _relocate(op: ir.Operation, origin: Callable[[ir.Location], Position | None]) -> None:
    """Point the locations that the parser made at the user's file."""
    if position := origin(op.location):
        op.location = ir.Location.file(*position)
    for block in walk.blocks(op):
        for argument in block.arguments:
            if position := origin(argument.location):
                argument.set_location(ir.Location.file(*position))


def _normalize(op: ir.Operation) -> None:
    """Give attributes their classic spelling, and keep `inline` from erasing our marks."""
    present = op.attributes
    is_inactive = op.name in _CALLS_AND_FUNCTIONS and _NO_INLINE_MARK in present
    if is_inactive or (op.name in FUNCTIONS and custom_rules.has_rule(op)):
        present["no_inline"] = ir.UnitAttr.get()
    if not op.name.startswith("enzyme."):
        return
    for name in ("activity", "ret_activity"):
        if name in present:
            activities = attributes.activities(Activity)(op, name)
            present[name] = attributes.activity_array(activities, op.context)
    for name in ("batch_shape", "shape"):
        if name in present and isinstance(extents := present[name], ir.ArrayAttr):
            i64 = ir.IntegerType.get_signless(64)
            numbers = [x.value for x in extents if isinstance(x, ir.IntegerAttr) and x.type == i64]
            if len(numbers) == len(extents):
                present[name] = ir.DenseI64ArrayAttr.get(numbers)


@compiling()
def to_text(
    op: ir.Module | ir.Operation | ir.OpView,
    *,
    generic: bool = False,
    debug_info: bool = False,
    local_scope: bool = False,
) -> str:
    """Print in the classic spelling. IR that is not valid is printed in generic form."""
    expect("what is printed", op, (ir.Module, ir.Operation, ir.OpView), "a module or an op")
    generic, debug_info, local_scope = bool(generic), bool(debug_info), bool(local_scope)
    root = op.operation
    asm = partial(root.get_asm, enable_debug_info=debug_info, use_local_scope=local_scope)
    printed = str(asm(print_generic_op_form=generic))
    if generic or not any(prefix in printed for prefix in _OUR_PREFIXES):
        return from_generic(printed, custom=False)
    try:
        verify(root)
    except Error:
        return from_generic(str(asm(print_generic_op_form=True)), custom=False)
    if root.name == "builtin.module" and hlo.holds_hlo(root):
        with suppress(Error):
            options = {"debug_info": debug_info, "local_scope": local_scope}
            printed = jaxlib.reprint(to_jaxlib(root), position_of, generic=False, **options)
    return from_generic(printed, custom=True)


def from_jaxlib(text: str, filename: str) -> str:
    """Change a module that jaxlib printed in generic form so that our bindings can parse it."""
    return to_generic(Source(text, filename, max_depth=None)).text


def to_jaxlib(module: ir.Operation) -> str:
    """Print a module that holds StableHLO so that jaxlib can parse it."""
    text = module.get_asm(print_generic_op_form=True, enable_debug_info=True)
    return from_generic(str(text), custom=False, keep=("enzyme",))


def to_bytecode(op: ir.Module | ir.Operation) -> bytes:
    buffer = BytesIO()
    op.operation.write_bytecode(buffer)
    return buffer.getvalue()
