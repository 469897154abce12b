"""Each public function as one flat function of buffers and numbers: an entry."""

from __future__ import annotations

from dataclasses import replace

from mlir import ir

import enzyme_mlir.autodiff.expansions  # noqa: F401 (fills the registry)
from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.joins import BLOCKS_MARK
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.lower import LOWERED, lower_to_stock, raise_lane_ops
from enzyme_mlir.autodiff.prepare.normalize import mark_distinct
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.grids.grid_bodies import inline_grids
from enzyme_mlir.codegen.grids.grid_loops import functions
from enzyme_mlir.codegen.legalize import drop_rules
from enzyme_mlir.codegen.parallel.carries import FINAL
from enzyme_mlir.codegen.signatures import signature_of
from enzyme_mlir.codegen.tensors.copies import IMMUTABLE
from enzyme_mlir.dialect.marks import ENTRY, VERSION_TEST
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.dialect.verifier import enzyme_ops
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, hlo, rewrite, symbols, types, walk
from enzyme_mlir.ir.remarks import scaffolding
from enzyme_mlir.ir.symbols import public_functions
from enzyme_mlir.runtime.signature import Kind, Signature

_SIGNATURE, _WRITTEN = "enzyme.signature", "enzyme.written"
"""On an entry: the type of its public function, and the arguments that it may write."""

_EXPANDED = ("gpu.launch", "scf.parallel", "scf.forall", "scf.index_switch", "scf.execute_region")
_DIALECTS = frozenset(
    "arith bufferization builtin cf complex enzyme func index linalg llvm math memref scf tensor ub"
    " vector".split()
)
_HOST_ONLY = frozenset({"func.call_indirect", "func.constant", "llvm.call", "vector.print"})


def entries(module: ir.Operation) -> list[ir.Operation]:
    return [x for x in functions(module) if isinstance(x.attributes.get(ENTRY), ir.StringAttr)]


def interface_of(entry: ir.Operation) -> tuple[Signature, list[int]]:
    """Return how an entry is called, and which of its arguments it may write."""
    try:
        type_ = ir.FunctionType(ir.TypeAttr(entry.attributes[_SIGNATURE]).value)
        written = list(ir.DenseI64ArrayAttr(entry.attributes[_WRITTEN]))
    except (KeyError, ValueError):
        raise error_at(entry, "this entry has not passed --enzyme-flatten-entries") from None
    return replace(signature_of(entry, type_), name=walk.text(entry, ENTRY)), written


def make_entries(module: ir.Operation) -> None:
    """Make each public function private, behind an entry that takes its tensors in buffers.

    func.func @f(%x: tensor<8xf64>)    ==>    func.func @f.entry(%x: memref<8xf64>) {
                                                call @f(enzyme.read %x)
    """
    _unwrap(module)
    hlo.refuse_outside_xla(module)
    used, public = set(symbols.references(module)), public_functions(module)
    for op in filter(symbols.is_defined, walk.ops(walk.body(module))):
        op.attributes["sym_visibility"] = ir.StringAttr.get("private")
    for function in public:
        _check_signature(function)
        _wrap(module, function, used)


def flatten_entries(module: ir.Operation) -> None:
    """Inline every call, and leave of control flow only `scf.for`, `scf.while` and `scf.if`.

    func.func @f.entry(%x) {            func.func @f.entry(%x) {enzyme.written = [0]} {
      call @f(%x)               ==>       scf.for %i {...} {enzyme.parallel}
    """
    drop_rules(module)
    _drop_versions(module)
    run_passes(module, "symbol-dce")
    raise_lane_ops(module)
    run_passes(module, "lower-affine", "lift-cf-to-scf")
    inline_grids(module)
    table = Symbols(module)
    for call in (x for entry in entries(module) for x in walk.named(entry, "func.call")):
        _expand_call(table, call)
    # The arithmetic of the `llvm` dialect has expansions into `math`, which libdevice provides.
    arithmetic = [name for name in registry.expansion if name.startswith("llvm.intr.")]
    for op in walk.named(module, *_EXPANDED, *arithmetic, "memref.alloca_scope"):
        with build.before(op):
            registry.expansion[op.name](table, op)
    for function in entries(module):
        _refuse_host_ops(function)
    lower_to_stock(module, {"enzyme.atomic_rmw", "enzyme.affine_atomic_rmw", "enzyme.fill_zero"})
    run_passes(module, "symbol-dce", "lower-affine", "canonicalize", "cse")
    aliasing = ModuleAliasing(table)
    for function in entries(module):
        facts = aliasing.of(function)
        effects = facts.effects(function)
        changed = facts.memories() if effects.opaque else effects.writes
        written = {position for memory in changed for position in memory.arguments}
        function.attributes[_WRITTEN] = build.i64s(sorted(written))


def _drop_versions(module: ir.Operation) -> None:
    """Keep one version of what `--enzyme-expand` made: a loop under a test would get no grid."""
    tests = [x for x in walk.prefixed(module, "arith.") if VERSION_TEST in x.attributes]
    for test in tests:
        with build.before(test):
            rewrite.replace(test, [build.truth(bool(test.attributes[VERSION_TEST]))])
    if tests:
        run_passes(module, "canonicalize")


def _unwrap(module: ir.Operation) -> None:
    """A module that only wraps another takes its contents."""
    while [op.name for op in walk.ops(walk.body(module))] == ["builtin.module"]:
        (inner,) = walk.ops(walk.body(module))
        for op in walk.ops(walk.body(inner)):
            op.move_before(inner)
        inner.erase()
    for op in walk.named(module, "builtin.module")[:-1]:
        raise error_at(op, "a CUDA program is one module, with none nested in it")


def _check_signature(function: ir.Operation) -> None:
    signature = signature_of(function)
    for slot in (*signature.arguments, *signature.results):
        if slot.vector or slot.kind is Kind.POINTER:
            problem = f"a CUDA program cannot pass {slot.text} to or from @{signature.name}"
            raise error_at(function, f"{problem}; make the function private")
    if function.name != "func.func":
        raise error_at(function, f"'{function.name}' cannot run on a GPU")


def _wrap(module: ir.Operation, function: ir.Operation, used: set[str]) -> None:
    """Build a caller of `function` that takes tensors and complex numbers in buffers."""
    name, type_ = walk.symbol_name(function), walk.function_type(function)
    inputs = [*map(_boxed, type_.inputs)]
    table = ir.SymbolTable(module)
    with ir.InsertionPoint(walk.body(module)), scaffolding(function):
        entry = build.function(f"{name}.entry", inputs, type_.results)
        table.insert(entry)
        with ir.InsertionPoint(walk.body(entry)):
            operands = list(map(_unboxed, walk.body(entry).arguments, type_.inputs))
            build.op("func.return", list(build.call(function, operands).results))
    rewrite.discard(entry, "sym_visibility")
    entry.attributes[ENTRY] = ir.StringAttr.get(name)
    entry.attributes[_SIGNATURE] = ir.TypeAttr.get(type_)
    # The launcher refuses arguments that overlap, so only a caller in the module can pass such.
    for each in [entry] if name in used else [entry, function]:
        mark_distinct(each, range(len(inputs)))


def _boxed(type_: ir.Type) -> ir.Type:
    is_boxed = types.is_tensor(type_) or isinstance(type_, ir.ComplexType)
    return types.memref(types.shape(type_), types.element(type_)) if is_boxed else type_


def _unboxed(argument: ir.Value, type_: ir.Type) -> ir.Value:
    if types.is_tensor(type_):
        return build.value("enzyme.read", [argument], type_, {IMMUTABLE: ir.UnitAttr.get()})
    return argument if argument.type == type_ else buffers.load(argument, [])


def _expand_call(table: Symbols, call: ir.Operation) -> None:
    """Replace a call that could not be inlined, which must be of the C math library."""
    callee, name = table.callee(call), call.attributes["callee"]
    if callee is not None and len(callee.regions[0].blocks) > 1:
        raise error_at(callee, "a GPU needs this function's control flow to be structured")
    if callee is not None:
        raise error_at(call, "recursion cannot run on a GPU")
    with build.before(call):
        if not registry.expansion[call.name](table, call):
            raise error_at(call, f"{name} has no body, so it cannot run on a GPU")


def _refuse_host_ops(function: ir.Operation) -> None:
    unknown = {op for op in enzyme_ops(function) if op.name not in LOWERED}
    for op in walk.nested(function):
        if op in unknown or op.name in _HOST_ONLY or behaviour.dialect(op.name) not in _DIALECTS:
            raise error_at(op, f"'{op.name}' cannot run on a GPU")
        if any(map(types.is_unranked, op.results.types)):
            raise error_at(op, "a value of an unranked type cannot be on a GPU")
        if BLOCKS_MARK in op.attributes and _has_large_tensors(op):
            del op.attributes[BLOCKS_MARK]


def _has_large_tensors(op: ir.Operation) -> bool:
    """Bufferization would give such a tensor one buffer, which a block's threads would share."""
    found = (type_ for inner in walk.nested(op)[1:] for type_ in inner.results.types)
    return any(types.is_tensor(x) and not simd.fits(x) for x in found)


def return_buffers(module: ir.Operation) -> None:
    """Make each entry return its results in new row-major buffers.

    return %t : tensor<8xf64>     ==>     enzyme.write %t, %buffer
                                          return %buffer : memref<8xf64>
    """
    for function in entries(module):
        _return_buffers(function)


def _return_buffers(function: ir.Operation) -> None:
    end, taken = walk.terminator(walk.body(function)), set[ir.Value]()
    for position, result in enumerate(list(end.operands)):
        source = walk.definer(result)
        if source is not None and FINAL in source.attributes and result not in taken:
            buffer = source.operands[0]
            for user in walk.users(buffer):
                if user.name == "memref.dealloc":
                    user.erase()
        else:
            static = not types.is_dynamic(result.type)
            with build.at_start(end.block) if static else build.before(end):
                buffer = buffers.allocate(build.dims(result), types.element(result.type))
            with build.before(end):
                if types.is_memref(result.type):
                    build.op("memref.copy", [result, buffer])
                else:
                    buffers.write(result, buffer)
        taken.add(result)
        end.operands[position] = buffer
    rewrite.refresh_signature(function)
