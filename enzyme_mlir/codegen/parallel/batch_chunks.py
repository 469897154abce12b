"""Running several elements of a batch in step, by giving the batch transform their loop's body.

That pays in two cases. Small elements then fill SIMD registers, and a reduction over a tensor that
the elements share becomes a product of matrices, which reads that tensor once.
"""

from __future__ import annotations

from dataclasses import dataclass

from mlir import ir

import enzyme_mlir.autodiff.rules  # noqa: F401 (fills the rule tables)
from enzyme_mlir.analysis import behaviour
from enzyme_mlir.analysis.flow import Marks
from enzyme_mlir.analysis.lanes import Lanes
from enzyme_mlir.autodiff.batch.batch_mode import LANE_LOOP, BatchMode
from enzyme_mlir.autodiff.iterations import isolate
from enzyme_mlir.autodiff.prepare.normalize import Normalizer
from enzyme_mlir.autodiff.tidy.simplify import simplify
from enzyme_mlir.autodiff.workspace import Workspace
from enzyme_mlir.codegen import generics, simd
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import build, rewrite, types, walk
from enzyme_mlir.ir.buffers import Slice

_LANES = 8
_ROWS = 16
_MAX_OPS = 2000
_MOVES = frozenset(
    {"arith.constant", "cf.assert", "scf.yield", "memref.load"}
    | {"tensor.extract", "tensor.extract_slice", "tensor.insert", "tensor.insert_slice"}
)
"""What a loop over the lanes may hold and still be cheap."""
_RESHAPES = frozenset(
    f"tensor.{name}"
    for name in "collapse_shape concat empty expand_shape from_elements splat".split()
)


@dataclass(frozen=True)
class Chunk:
    """A function of `size` elements. It takes their numbers, their `sliced` parts and `shared`."""

    function: ir.Operation
    size: int
    sliced: list[ir.Value]
    shared: list[ir.Value]

    def build(self, start: ir.Value) -> list[ir.Value]:
        """Move the function's body here, for the elements from `start`. Return their results."""
        numbers = [build.arith("addi", start, lane) for lane in range(self.size)]
        type_ = types.tensor([self.size], start.type)
        given = [build.value("tensor.from_elements", numbers, type_)]
        for tensor in self.sliced:
            extents = types.shape(tensor.type)[1:]
            type_ = types.tensor([self.size, *extents], types.element(tensor.type))
            part = Slice.whole(extents).under(start, self.size)
            given.append(part.apply("tensor.extract_slice", [tensor], type_))
        results = rewrite.move_block(walk.body(self.function), [*given, *self.shared])
        self.function.erase()
        return results


def chunk_of(block: ir.Block, module: ir.Operation, reads: list[ir.Operation]) -> Chunk | None:
    """Batch the body of a loop, in which `reads` take the iteration's element, if that pays."""
    workspace = Workspace(module)
    try:
        function, shared = _element_function(block, reads, workspace)
        results = range(len(walk.function_type(function).results))
        marks = Marks(tuple(range(1 + len(reads))), tuple(results))
        function = Normalizer(workspace, lambda _: None).normalize(function)
        _flatten_branches(function, workspace.lanes(function, marks))
        size = _size(function, workspace.lanes(function, marks))
        if size is None:
            return None
        mode = BatchMode(workspace, size)
        batched = mode.variant(function, marks)
        mode.finish()
        loops = [x for x in walk.named(batched, "scf.for") if LANE_LOOP in x.attributes]
        if any(op.name not in _MOVES for loop in loops for op in walk.nested(loop)[1:]):
            return None
        for loop in loops:
            _unroll(loop, size)
        simplify(batched)
        workspace.keep(batched)
        return Chunk(batched, size, [read.operands[0] for read in reads], shared)
    except Error:
        return None  # The transforms refuse some ops that run well one element at a time.
    finally:
        workspace.close()


def _element_function(
    block: ir.Block, reads: list[ir.Operation], workspace: Workspace
) -> tuple[ir.Operation, list[ir.Value]]:
    """Copy the body to a function of the induction variable, the results of `reads` and these other
    values.
    """
    given = [block.arguments[0], *(read.result for read in reads)]
    with ir.InsertionPoint(walk.body(workspace.symbols.module)):
        function = workspace.adopt(build.function("", [x.type for x in given], []), "element")
    values: rewrite.ValueMap = dict(zip(given, walk.body(function).arguments, strict=True))
    *ops, end = walk.ops(block)
    with ir.InsertionPoint(walk.body(function)):
        for op in ops:
            if op not in reads:
                rewrite.clone(op, values)
        build.op("func.return", [values.get(x, x) for x in end.operands])
    return function, isolate(function)


def _is_small(type_: ir.Type) -> bool:
    return simd.register_type([_LANES, *types.shape(type_)], types.element(type_)) is not None


def _is_harmless(op: ir.Operation) -> bool:
    """Whether `op` itself is cheap and safe to run for an element that would not have run it."""
    if any(types.is_handle(x.type) or not _is_small(x.type) for x in [*op.operands, *op.results]):
        return False
    if op.name in ("tensor.extract", "tensor.insert"):
        tensor, *indices = list(op.operands)[op.name == "tensor.insert" :]
        known = zip(map(walk.constant_int, indices), types.shape(tensor.type), strict=True)
        return all(index in range(extent) for index, extent in known)
    if op.name in ("tensor.extract_slice", "tensor.insert_slice"):
        return not any(walk.segments(op)[-3:])
    is_structure = op.name.startswith("linalg.") or op.name in ("scf.if", *_RESHAPES)
    return is_structure or behaviour.is_speculatable(op)


def _flatten_branches(function: ir.Operation, lanes: Lanes) -> None:
    """Run both sides of the harmless branches on which the elements may differ, and select."""
    for op in [x for x in walk.named(function, "scf.if") if x in lanes.divergent]:
        if len(op.results) and all(map(_is_harmless, walk.nested(op))):
            with build.before(op):
                sides = [rewrite.move_block(block, []) for block in walk.blocks(op)]
                chosen = [build.select(op.operands[0], *pair) for pair in zip(*sides, strict=True)]
            rewrite.replace(op, chosen)


def _size(function: ir.Operation, lanes: Lanes) -> int | None:
    """Return how many elements should run in step, if several should."""
    ops = walk.nested(function)
    if lanes.divergent or len(ops) > _MAX_OPS or any(op.name == "func.call" for op in ops):
        return None
    kinds = {value.type for value in lanes.values if not types.is_handle(value.type)}
    if any(types.is_dynamic(kind) or not simd.is_scalar(types.element(kind)) for kind in kinds):
        return None
    for op in walk.named(function, generics.NAME):
        if not all(generics.is_parallel(op)) and not lanes.values.isdisjoint(op.results):
            shared = [x.type for x in walk.segments(op)[0] if x not in lanes.values]
            if any(len(types.shape(x)) > 1 and not _is_small(x) for x in shared):
                return _ROWS
    return _LANES if all(map(_is_small, kinds)) else None


def _unroll(loop: ir.Operation, iterations: int) -> None:
    """Spell out a loop over the lanes, so that what it fills can stay in registers."""
    carries = list(loop.operands)[3:]
    with build.before(loop):
        for lane in range(iterations):
            carries = rewrite.clone_block(walk.body(loop), [build.index(lane), *carries])
    rewrite.replace(loop, carries)
