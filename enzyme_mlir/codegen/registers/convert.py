"""Keeping small static tensors in vector registers.

    %s = "enzyme.read"(%m, %i) : (memref<8x?xf64, strided<[1, 8]>>, index) -> tensor<8xf64>
    %p = arith.mulf %s, %s : tensor<8xf64>
becomes
    %s = vector.load %flat[%i_times_8] : memref<…xf64>, vector<8xf64>
    %p = arith.mulf %s, %s : vector<8xf64>

Elementwise ops, structured control flow and private functions only change their types. Ops that
move elements about are rebuilt by a rule. Any other op keeps its tensors, which are moved to and
from registers around it and are bufferized later.
"""

from __future__ import annotations

from collections.abc import Iterable

from mlir import ir

from enzyme_mlir.analysis.joins import LOOPS
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.registers import small_linalg, small_tensors
from enzyme_mlir.codegen.registers.register_file import RegisterFile
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.codegen.tensors.to_linalg import has_tensors
from enzyme_mlir.ir import build, remarks, symbols, types, walk

_RULES = {**small_tensors.RULES, **small_linalg.RULES}
_CONTROL_FLOW = frozenset(
    {"scf.for", "scf.if", "scf.while", "scf.index_switch", "scf.execute_region"}
)
_TERMINATORS = frozenset({"scf.yield", "scf.condition"})


def tensors_to_vectors(module: ir.Operation, target: Target) -> None:
    """Turn the small tensors in `module` into vectors. Functions must have a single block."""
    if not has_tensors(module):
        return
    functions = [
        f for f in walk.ops(walk.body(module)) if f.name == "func.func" and walk.has_body(f)
    ]
    exposed = {walk.text(op, "value") for op in walk.named(module, "func.constant")}
    internal = {walk.symbol_name(f) for f in functions if not symbols.is_public(f)} - exposed
    for op in walk.named(module, "enzyme.read", "enzyme.write") if remarks.wanted() else ():
        if not remarks.is_scaffolding(op.location):
            _remark_on_lanes(op)
    for function in functions:
        _Conversion(function, internal, RegisterFile(target)).run()


def _remark_on_lanes(op: ir.Operation) -> None:
    """Say of a loop that it works on lanes, and of an access what a caller could mend."""
    buffer, *indices = list(op.operands)[op.name == "enzyme.write" :]
    lanes = types.shape(buffer.type)[: -len(indices)]
    if len(lanes) != 1 or lanes[0] < 2 or not types.is_strided(buffer.type):
        return
    (width,), stride = lanes, types.layout(buffer.type).strides[0]
    loop = next((x for x in walk.ancestors(op) if x.name in LOOPS), op)
    if width > simd.MAX_ELEMENTS:
        remarks.remark(loop, f"not vectorized: {width} lanes are too many to stay in registers")
    elif not simd.is_packed(buffer.type):
        return
    elif stride in (1, types.DYNAMIC):
        remarks.remark(loop, f"vectorized across {width} lanes")
    elif walk.definer(buffer) is None:
        remarks.remark(op, f"not vectorized: an access to lanes that lie {stride} elements apart")


def _converted(type_: ir.Type) -> ir.Type:
    if not types.is_tensor(type_):
        return type_
    return simd.register_type(types.shape(type_), types.element(type_)) or type_


class _Conversion:
    def __init__(self, function: ir.Operation, internal: set[str], file: RegisterFile) -> None:
        self.function, self.internal, self.file = function, internal, file

    def run(self) -> None:
        if walk.symbol_name(self.function) in self.internal:
            old = walk.function_type(self.function)
            new = ir.FunctionType.get(
                [*map(_converted, old.inputs)], [*map(_converted, old.results)]
            )
            self.function.attributes["function_type"] = ir.TypeAttr.get(new)
            self._retype(walk.body(self.function).arguments)
        pending = self._inner_ops(self.function)
        while pending:
            op = pending.pop()
            if not self._rebuild(op):
                self._convert_in_place(op)
                pending += self._inner_ops(op)

    @staticmethod
    def _inner_ops(op: ir.Operation) -> list[ir.Operation]:
        return [inner for block in walk.blocks(op) for inner in walk.ops(block)][::-1]

    def _rebuild(self, op: ir.Operation) -> bool:
        if op.name not in _RULES or not self.file.fits_all(op):
            return False
        with build.before(op):
            values = _RULES[op.name](op, self.file)
        if values is None:
            return False
        for result, value in zip(op.results, values, strict=True):
            if types.is_tensor(result.type):
                self.file.hold(value, result.type)
            result.replace_all_uses_with(value)
        op.erase()
        return True

    def _convert_in_place(self, op: ir.Operation) -> None:
        operands, file = op.operands, self.file
        if not self._takes_vectors(op):
            for position, operand in enumerate(operands):
                if file.holds(operand):
                    operands[position] = file.tensor(operand)
            return
        for position, operand in enumerate(operands):
            if file.fits(operand):
                operands[position] = file.vector(operand)
        self._retype(op.results)
        for block in walk.blocks(op):
            self._retype(block.arguments)

    def _takes_vectors(self, op: ir.Operation) -> bool:
        name = op.name
        if name.startswith(("arith.", "math.")):
            return name != "arith.constant" and all(map(self.file.fits, op.results))
        if name in _TERMINATORS:
            return op.parent is not None and op.parent.name in _CONTROL_FLOW
        if name == "func.call":
            return walk.text(op, "callee") in self.internal
        if name == "func.return":
            return walk.symbol_name(self.function) in self.internal
        return name in _CONTROL_FLOW or name == "ub.poison"

    def _retype(self, values: Iterable[ir.Value]) -> None:
        for value in values:
            type_ = value.type
            if (vector := _converted(type_)) != type_:
                value.set_type(vector)
                self.file.hold(value, type_)
