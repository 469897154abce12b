"""Narrowing a module to the few forms that the later stages handle."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from itertools import filterfalse

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.lower import LOWERED, lower_to_stock, raise_lane_ops
from enzyme_mlir.autodiff.tidy.allocas import dissolve_scope
from enzyme_mlir.codegen import simd, vector_positions
from enzyme_mlir.codegen.parallel.tasks import INDEPENDENT
from enzyme_mlir.dialect import custom_rules
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.errors import error_at
from enzyme_mlir.frontends.llvm.llvm_functions import outline_body
from enzyme_mlir.ir import buffers, build, linalg, rewrite, types, vectors, walk
from enzyme_mlir.ir.linalg import Generic
from enzyme_mlir.ir.symbols import copy_of, is_public

_LANE_ACCESSES = frozenset({"enzyme.read", "enzyme.write"})
_CAST = "builtin.unrealized_conversion_cast"

# No later pass lowers these, so they get the expansions that they have for differentiation.
_EXPANDED_FIRST = frozenset(
    "bufferization.dealloc gpu.launch linalg.pack linalg.softmax linalg.unpack".split()
)
_EXPANDED_WHEN_STRUCTURED = frozenset(
    """
    bufferization.clone bufferization.dealloc_tensor bufferization.to_buffer bufferization.to_tensor
    llvm.intr.powi scf.forall tensor.gather tensor.scatter vector.gather vector.scan vector.scatter
    """.split()
)
_FALLIBLE = _EXPANDED_FIRST | _EXPANDED_WHEN_STRUCTURED | {"tensor.bitcast"}


def legalize(module: ir.Operation) -> None:
    """Leave sequential structured control flow, generic linalg, and enzyme's reads and writes.

    cf.cond_br, affine.for, scf.parallel   ==>   scf.if, scf.for
    linalg.matmul, linalg.softmax          ==>   linalg.generic
    enzyme.broadcast, enzyme.push          ==>   stock ops
    """
    drop_rules(module)
    for function in walk.named(module, "llvm.func"):
        if any(types.is_tensor(x) for op in walk.nested(function) for x in op.results.types):
            outline_body(Symbols(module), function)
    names = _known_names(module)
    _expand(module, names & _EXPANDED_FIRST)
    raise_lane_ops(module)
    lower_to_stock(module, LOWERED - _LANE_ACCESSES)
    if "vector.mask" in names:
        run_passes(module, "func.func(lower-vector-mask)")
    structure = ["lift-cf-to-scf"] if names & {"cf.br", "cf.cond_br", "cf.switch"} else []
    run_passes(module, "lower-affine", *structure, "expand-realloc", "linalg-generalize-named-ops")
    _expand(module, names & _EXPANDED_WHEN_STRUCTURED)
    rewrite.apply(module, _REWRITES)
    run_passes(module, "symbol-dce")


def drop_unused_functions(module: ir.Operation) -> None:
    """Erase the private functions that only requests used, before any time is spent on them.

    func.func private @f(…)
    func.func private @diffef(…)   ==>   func.func private @diffef(…)

    They stay if `legalize` may yet have something to refuse in them.
    """
    _known_names(module)  # On an unknown op, `symbol-dce` would fail with a worse message.
    ops = [op for op in walk.ops(walk.body(module)) if op.name in ("func.func", "llvm.func")]
    if all(map(is_public, ops)):
        return
    copy = copy_of(walk.ops(walk.body(module)), module.location)
    run_passes(copy.operation, "symbol-dce")
    used = Symbols(copy.operation)
    if not any(_may_be_refused(op) for op in ops if walk.symbol_name(op) not in used):
        run_passes(module, "symbol-dce")


def _may_be_refused(function: ir.Operation) -> bool:
    if function.name != "func.func":
        return walk.has_body(function)
    type_, names = walk.function_type(function), {op.name for op in walk.nested(function)}
    has_stacks = any(isinstance(x, ir.OpaqueType) for x in (*type_.inputs, *type_.results))
    return has_stacks or any(x in _FALLIBLE or x.startswith(("enzyme.", "llvm.")) for x in names)


def drop_rules(module: ir.Operation) -> None:
    """No derivative is still to come, so a function need not keep its rules or stay a call."""
    for function in walk.named(module, "func.func"):
        if custom_rules.has_rule(function):
            rewrite.discard(function, *custom_rules.ATTRIBUTES, "no_inline")


def _known_names(module: ir.Operation) -> set[str]:
    """Return the names of the ops in `module`, having refused unknown ops and odd layouts."""
    examples: dict[str, ir.Operation] = {}
    for op in walk.nested(module):
        examples.setdefault(op.name, op)
        if op.name.startswith("memref."):
            _refuse_odd_layouts(op, op.results.types)
        elif op.name == "func.func":
            _refuse_odd_layouts(op, walk.function_type(op).inputs)
    for name, op in examples.items():
        is_known = name in LOWERED or module.context.is_registered_operation(name)
        if not is_known:
            hint = "; run --enzyme-expand first" if name.startswith("enzyme.") else ""
            raise error_at(op, f"cannot compile '{name}'{hint}")
    return set(examples)


def _refuse_odd_layouts(op: ir.Operation, found: Iterable[ir.Type]) -> None:
    for type_ in filter(types.is_memref, found):
        if not types.is_strided(type_):
            raise error_at(op, f"compiled code needs a strided layout, unlike {type_}")


def _expand(module: ir.Operation, names: Collection[str]) -> None:
    if names:
        import enzyme_mlir.autodiff.expansions  # noqa: F401 (slow to import)

        table = Symbols(module)
        for op in filterfalse(_has_flat_offsets, walk.named(module, *names)):
            with build.before(op):
                registry.expansion[op.name](table, op)


def _has_flat_offsets(op: ir.Operation) -> bool:
    """MLIR lowers a gather or a scatter by adding offsets to an address, which suits such an op."""
    base = op.operands[0].type if op.name in ("vector.gather", "vector.scatter") else None
    return base is not None and types.is_memref(base) and types.has_identity_layout(base)


def _sequential(op: ir.Operation) -> list[ir.Value]:
    """Build `scf.parallel` as `scf.for` loops, whose carries may be tensors."""
    from enzyme_mlir.autodiff.expansions.scf_expansions import parallel_as_for

    return parallel_as_for(op, INDEPENDENT)


def _chosen_extent(op: ir.Operation) -> list[ir.Value] | None:
    """For an axis that is no constant, MLIR would make the stack grow each time that `op` runs."""
    shaped, axis = op.operands
    if walk.constant_int(axis) is not None or not types.shape(shaped.type):
        return None
    extent, *others = map(build.index, build.dims(shaped))
    for number, other in enumerate(others, 1):
        extent = build.select(build.cmpi("eq", axis, build.index(number)), other, extent)
    return [extent]


def _poison(op: ir.Operation) -> list[ir.Value] | None:
    type_ = op.result.type
    if not types.is_tensor(type_):
        return None
    extents = [build.index(0) if n == types.DYNAMIC else n for n in types.shape(type_)]
    return [build.empty(extents, types.element(type_))]


def _materialize(op: ir.Operation) -> list[ir.Value] | None:
    """A tensor as a destination is a wish that bufferization refuses if it is read-only."""
    return [buffers.cast(op.operands[0], op.result.type)] if len(op.results) else None


def _bitcast(op: ir.Operation) -> list[ir.Value]:
    """`arith` takes no integers that have a sign, so those change type one by one."""
    source, element = op.operands[0], types.element_or_self(op.result.type)
    if all(x == _signless(x) for x in (types.element_or_self(source.type), element)):
        return [build.value("arith.bitcast", [source], op.result.type)]

    def convert(elements: list[ir.Value]) -> ir.Value:
        bits = build.value(_CAST, elements[:1], _signless(elements[0].type))
        return build.value(
            _CAST, [build.value("arith.bitcast", [bits], _signless(element))], element
        )

    output = build.empty(build.dims(source), element)
    return list(linalg.elementwise([source], output, convert).results)


def _same_size(op: ir.Operation) -> None:
    """MLIR leaves this check to LLVM, which aborts."""
    kinds = op.operands[0].type, op.result.type
    if all(isinstance(types.element_or_self(x), (ir.IntegerType, ir.FloatType)) for x in kinds):
        before, after = (simd.width(x) * vectors.size(x) for x in kinds)
        if before != after:
            raise error_at(op, f"'{op.name}' cannot turn {before} bits into {after}")


def _signless(type_: ir.Type) -> ir.Type:
    return types.integer(type_.width) if isinstance(type_, ir.IntegerType) else type_


def _map(op: ir.Operation) -> list[ir.Value]:
    *inputs, output = op.operands
    made = linalg.elementwise(inputs, output, lambda x: rewrite.move_block(walk.body(op), x)[0])
    return list(made.results)


def _partial_write(op: ir.Operation) -> list[ir.Value] | None:
    """MLIR drops an output that the body does not read, even if some of its elements stay."""
    parts = Generic(op)
    pairs = zip(parts.outputs, parts.previous, strict=True)
    if not len(op.results) or all(
        x.is_visited_once or walk.is_used(element) for x, element in pairs
    ):
        return None
    from enzyme_mlir.autodiff.expansions.linalg_expansions import as_loops

    return as_loops(parts)


_REWRITES: dict[str, rewrite.Rewrite] = {
    "bufferization.materialize_in_destination": _materialize,
    "linalg.generic": _partial_write,
    "linalg.map": _map,
    "llvm.bitcast": _same_size,
    "llvm.intr.ssa.copy": lambda op: list(op.operands),  # LLVM cannot select it.
    "memref.alloca_scope": dissolve_scope,
    "memref.dim": _chosen_extent,
    "scf.parallel": _sequential,
    "tensor.bitcast": _bitcast,
    "tensor.dim": _chosen_extent,
    "ub.poison": _poison,
    "vector.extract": vector_positions.extract,
    "vector.insert": vector_positions.insert,
}
