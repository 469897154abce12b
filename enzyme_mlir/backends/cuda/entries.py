"""Each public function as one flat function of buffers and numbers: an entry."""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.aliasing import ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.analysis.joins import BLOCKS_MARK
from enzyme_mlir.autodiff import registry
from enzyme_mlir.autodiff.lower import LOWERED, lower_to_stock, raise_lane_ops
from enzyme_mlir.autodiff.prepare.inline import inline_call
from enzyme_mlir.autodiff.prepare.normalize import mark_distinct
from enzyme_mlir.backends.cuda.carries import FINAL
from enzyme_mlir.codegen import symbols
from enzyme_mlir.codegen.legalize import drop_rules
from enzyme_mlir.codegen.signatures import signature_of
from enzyme_mlir.codegen.simd import register_type
from enzyme_mlir.codegen.symbols import public_functions
from enzyme_mlir.codegen.tensors.copies import IMMUTABLE
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.dialect.verifier import enzyme_ops
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.passes.manager import run_pipeline
from enzyme_mlir.passes.pipelines import EXPAND_FOR_TARGET
from enzyme_mlir.runtime.signature import Kind, Signature

_EXPANDED = ("gpu.launch", "scf.parallel", "scf.forall", "scf.index_switch", "scf.execute_region")
_DIALECTS = frozenset(
    "arith bufferization builtin cf complex enzyme func index linalg llvm math memref scf tensor ub"
    " vector".split()
)
_HOST_ONLY = frozenset({"func.call_indirect", "func.constant", "llvm.call", "vector.print"})


@dataclass(frozen=True)
class Entry:
    signature: Signature
    function: ir.Operation
    written: list[int]
    """The positions of the arguments that it may write."""


def make_entries(module: ir.Operation) -> list[Entry]:
    """Expand the requests in `module`, and replace all its functions by entries without calls."""
    used = set(symbols.references(module))
    made = [(_signature(f), _wrap(module, f, used)) for f in public_functions(module)]
    wrappers = [function for _, function in made]
    for op in walk.ops(walk.body(module)):
        if symbols.is_defined(op) and op not in wrappers:
            op.attributes["sym_visibility"] = ir.StringAttr.get("private")
    run_pipeline(module, ["enzyme-attach-target{machine=cuda}", "enzyme-check-overlaps"])
    run_pipeline(module, EXPAND_FOR_TARGET)
    run_pipeline(module, ["enzyme-refuse-residuals", "enzyme-drop-generated-marks"])
    rewrite.discard(module, "enzyme.target")
    drop_rules(module)
    run_passes(module, "symbol-dce")
    raise_lane_ops(module)
    run_passes(module, "lower-affine", "lift-cf-to-scf")
    table = Symbols(module)
    _inline_all(table, wrappers)
    run_passes(module, "symbol-dce")
    table = Symbols(module)
    # The arithmetic of the `llvm` dialect has expansions into `math`, which libdevice provides.
    arithmetic = [name for name in registry.expansion if name.startswith("llvm.intr.")]
    for op in walk.named(module, *_EXPANDED, *arithmetic, "memref.alloca_scope"):
        with build.before(op):
            registry.expansion[op.name](table, op)
    for function in wrappers:
        _refuse_host_ops(function)
    lower_to_stock(module, {"enzyme.atomic_rmw", "enzyme.affine_atomic_rmw", "enzyme.fill_zero"})
    run_passes(module, "lower-affine", "canonicalize", "cse")
    aliasing = ModuleAliasing(table)
    return [Entry(signature, f, _written(aliasing, f)) for signature, f in made]


def _signature(function: ir.Operation) -> Signature:
    signature = signature_of(function)
    for slot in (*signature.arguments, *signature.results):
        if slot.vector or slot.kind is Kind.POINTER:
            problem = f"a CUDA program cannot pass {slot.text} to or from @{signature.name}"
            raise error_at(function, f"{problem}; make the function private")
    if function.name != "func.func":
        raise error_at(function, f"'{function.name}' cannot run on a GPU")
    return signature


def _wrap(module: ir.Operation, function: ir.Operation, used: set[str]) -> ir.Operation:
    """Build a caller of `function` that takes tensors and complex numbers in buffers."""
    type_ = walk.function_type(function)
    inputs = [_buffer_type(x) if _is_boxed(x) else x for x in type_.inputs]
    table = ir.SymbolTable(module)
    with ir.InsertionPoint(walk.body(module)), function.location:
        entry = build.function("enzyme.entry", inputs, type_.results)
        table.insert(entry)
        with ir.InsertionPoint(walk.body(entry)):
            operands = list(map(_unboxed, walk.body(entry).arguments, type_.inputs))
            build.op("func.return", list(build.call(function, operands).results))
    rewrite.discard(entry, "sym_visibility")
    # The launcher refuses arguments that overlap, so only a caller in the module can pass such.
    for each in [entry] if walk.symbol_name(function) in used else [entry, function]:
        mark_distinct(each, range(len(inputs)))
    return entry


def _is_boxed(type_: ir.Type) -> bool:
    return types.is_tensor(type_) or isinstance(type_, ir.ComplexType)


def _buffer_type(type_: ir.Type) -> ir.Type:
    return types.memref(types.shape(type_), types.element(type_))


def _unboxed(argument: ir.Value, type_: ir.Type) -> ir.Value:
    if types.is_tensor(type_):
        return build.value("enzyme.read", [argument], type_, {IMMUTABLE: ir.UnitAttr.get()})
    return buffers.load(argument, []) if _is_boxed(type_) else argument


def _inline_all(table: Symbols, roots: list[ir.Operation]) -> None:
    flat: set[ir.Operation] = set()
    for function in post_order(roots, table.callees):
        if len(function.regions[0].blocks) > 1:
            raise error_at(function, "a GPU needs this function's control flow to be structured")
        for call in walk.named(function, "func.call"):
            callee, name = table.callee(call), call.attributes["callee"]
            if callee in flat:
                inline_call(call, callee)
            elif callee is not None:
                raise error_at(call, "recursion cannot run on a GPU")
            else:
                with build.before(call):
                    if not registry.expansion[call.name](table, call):
                        raise error_at(call, f"{name} has no body, so it cannot run on a GPU")
        flat.add(function)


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
    return any(
        types.is_tensor(x) and not register_type(types.shape(x), types.element(x)) for x in found
    )


def _written(aliasing: ModuleAliasing, function: ir.Operation) -> list[int]:
    facts = aliasing.of(function)
    effects = facts.effects(function)
    changed = facts.memories() if effects.opaque else effects.writes
    return sorted({position for memory in changed for position in memory.arguments})


def return_buffers(function: ir.Operation) -> None:
    """Make an entry return each result in a new row-major buffer."""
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
