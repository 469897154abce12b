"""`f16` and `bf16` in the LLVM dialect, for a CPU that may have no instructions for them."""

from __future__ import annotations

import platform
from collections.abc import Collection

from mlir import ir

from enzyme_mlir.backends.cpu.llvm.words import constant
from enzyme_mlir.codegen.maths.math_ops import HALVES
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import build, floats, llvm, rewrite, types, walk

_MOVES = frozenset(
    f"llvm.{name}"
    for name in """bitcast br cond_br extractelement extractvalue freeze insertelement insertvalue
    intr.masked.compressstore intr.masked.expandload intr.masked.gather intr.masked.load
    intr.masked.scatter intr.masked.store load mlir.poison mlir.undef mlir.zero select
    shufflevector store switch""".split()
)
"""The ops that do the same to a float as to its bits."""

_ROUTINES = {
    "bf16": {"__truncsfbf2": ("f32", "bf16"), "__truncdfbf2": ("f64", "bf16")},
    "f16": {
        "__truncsfhf2": ("f32", "f16"),
        "__truncdfhf2": ("f64", "f16"),
        "__extendhfsf2": ("f16", "f32"),
        **({"__extendhfxf2": ("f16", "f80")} if platform.machine() == "x86_64" else {}),
    },
}
"""The conversions for which LLVM may call a compiler's support library, with their types."""


def lower_halves(module: ir.Operation) -> None:
    """Make a module independent of any support library.

    llvm.load %p : vector<4xbf16>   =>   llvm.load %p : vector<4xi16>
                                         llvm.func weak @__truncsfbf2(f32) -> bf16 {…}
    """
    is_known = HALVES in module.attributes
    names = _ROUTINES.keys() & (
        walk.text(module, HALVES).split() if is_known else floats.halves_in(module)
    )
    rewrite.discard(module, HALVES)
    for function in walk.named(module, "llvm.func") if "bf16" in names else ():
        _move_as_integers(function)
    if names:
        _supply_routines(module, names)


def _is_bfloat(type_: ir.Type) -> bool:
    """Whether this is `bf16`, a vector of it, or the array that a vector of higher rank becomes."""
    if types.is_aggregate(type_):
        return str(type_).startswith("!llvm.array") and str(type_).rstrip(">").endswith("xbf16")
    return isinstance(types.element_or_self(type_), ir.BF16Type)


def _as_integers(type_: ir.Type) -> ir.Type:
    return ir.Type.parse(str(type_).replace("bf16", "i16"))


def _bitcast(value: ir.Value, type_: ir.Type) -> ir.Value:
    if types.is_aggregate(type_):
        members = enumerate(types.members(type_))
        return llvm.aggregate([_bitcast(llvm.member(value, i), x) for i, x in members], type_)
    if not isinstance(type_, ir.VectorType) or _is_bfloat(type_):
        return build.value("llvm.bitcast", [value], type_)
    # LLVM would see through a plain cast, and give the moves that follow their old type back.
    singles = build.value("llvm.fpext", [value], types.with_element(type_, ir.F32Type.get()))
    words = build.value("llvm.bitcast", [singles], types.with_element(type_, types.integer(32)))
    shift = constant(16, words.type)
    return build.value("llvm.trunc", [build.value("llvm.lshr", [words, shift])], type_)


def _is_move(op: ir.Operation) -> bool:
    if op.name in ("llvm.extractvalue", "llvm.insertvalue"):
        return _is_bfloat(op.operands[0].type)
    return op.name in _MOVES


def _move_as_integers(function: ir.Operation) -> None:
    """LLVM takes a vector of `bf16` from one block to another through `f32`, with a call for each.

    By now the arithmetic is on `f32`, so little but arguments and results must stay `bf16`.
    """
    ops, blocks = walk.nested(function)[1:], walk.blocks(function)
    moves = set(filter(_is_move, ops))
    made = [x for op in ops for x in op.results] + [x for b in blocks for x in b.arguments]
    for value in [x for x in made if _is_bfloat(x.type)]:
        type_, integers = value.type, _as_integers(value.type)
        uses = [(use.owner.operation, use.operand_number) for use in value.uses]
        source = walk.definer(value)
        if source in moves or (source is None and value.owner != blocks[0]):
            value.set_type(integers)
            if source is not None and source.name == "llvm.select":
                source.attributes["fastmathFlags"] = ir.Attribute.parse("#llvm.fastmath<none>")
        else:
            with build.after_definition(value):
                value = _bitcast(value, integers)
        for user, position in uses:
            with build.before(user):
                user.operands[position] = value if user in moves else _bitcast(value, type_)


def _supply_routines(module: ir.Operation, names: Collection[str]) -> None:
    """They are weak, since nothing calls them until LLVM selects instructions."""
    taken, library = ir.SymbolTable(module), ir.Module.create()
    wanted = {k: x for name in sorted(names) for k, x in _ROUTINES[name].items() if k not in taken}
    for name, kinds in wanted.items():
        source, target = map(ir.Type.parse, kinds)
        with ir.InsertionPoint(library.body):
            body = walk.body(build.function(name, [source], [target]))
        with ir.InsertionPoint(body):
            convert = floats.truncate if floats.is_half(target) else floats.extend_f16
            build.op("func.return", [convert(body.arguments[0], target)])
    run_passes(library.operation, "convert-to-llvm")
    with ir.InsertionPoint(walk.body(module)):
        for routine in walk.ops(library.body):
            copy = routine.clone().operation
            rewrite.discard(copy, "sym_visibility")
            copy.attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<weak>")
