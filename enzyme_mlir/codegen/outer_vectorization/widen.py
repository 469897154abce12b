"""Outer-loop vectorization: runs several iterations in step, one in each lane of a vector.

    for %i                                     for %i step 4
      for %j: %s += %a[%j, %i] * %b[%j]   =>     for %j: %s<4> += %a[%j, %i:%i+4] * splat %b[%j]

Inner loops stay as they are, on vectors, so each iteration does its own arithmetic in its own
order. The batch transform does not serve here: these lanes share the buffers that they write.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis import behaviour, joins
from enzyme_mlir.analysis.indices import Element
from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.outer_vectorization.uniformity import Uniformity
from enzyme_mlir.ir import buffers, build, floats, remarks, rewrite, types, vectors, walk
from enzyme_mlir.ir.build import Extent
from enzyme_mlir.ir.loops import keep_rolled


def vectorize(loop: ir.Operation, lanes: int) -> None:
    """`loop` runs by 1, a multiple of `lanes` times, and has no carries and no `obstacle`."""
    uniformity = Uniformity(loop)
    branches = [x for x in uniformity.in_step if x.name == "scf.if" and uniformity.diverges(x)]
    for branch in branches:
        rewrite.if_convert(branch)
    _Vectorizer(Uniformity(loop) if branches else uniformity, lanes).run()
    remarks.on_loop(loop, f"vectorized outer loop by {lanes}, if a run-time test passes")


def _is_vector(value: ir.Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def _widen(value: ir.Value, lanes: int) -> ir.Value:
    return value if _is_vector(value) else simd.splat(value, lanes)


class _Wide:
    """A buffer with a last dimension of lanes. Bits take a byte each, unlike in a vector."""

    def __init__(
        self,
        lanes: int,
        element: ir.Type,
        extents: Sequence[Extent] = (),
        name: str = "memref.alloca",
    ) -> None:
        self._lanes, self._is_bit = lanes, element == types.integer(1)
        self._element = types.integer(8) if self._is_bit else element
        self.memory = buffers.allocate([*extents, lanes], self._element, name)

    def load(self, indices: Sequence[ir.Value], lane: ir.Value | None = None) -> ir.Value:
        """Load one lane, or all of them."""
        if lane is None:
            found = simd.load(self.memory, [*indices, 0], self._lanes)
        else:
            found = buffers.load(self.memory, [*indices, lane])
        return build.cmpi("ne", found, build.constant(0, found.type)) if self._is_bit else found

    def store(
        self, value: ir.Value, indices: Sequence[ir.Value], lane: ir.Value | None = None
    ) -> None:
        value = _widen(value, self._lanes) if lane is None else value
        if self._is_bit:
            value = floats.convert("extui", value, self._element)
        if lane is None:
            simd.store(value, self.memory, [*indices, 0])
        else:
            buffers.write(value, self.memory, [*indices, lane])


class _Vectorizer:
    def __init__(self, uniformity: Uniformity, lanes: int) -> None:
        self._uniformity, self._lanes = uniformity, lanes
        self._apart = set(uniformity.apart)
        self._wide: dict[ir.Value, _Wide] = {}
        self._replaced: list[ir.Operation] = []
        """These are erased last, so that no new op takes the address of one that is known."""

    def run(self) -> None:
        block, iv = walk.body(self._uniformity.loop), self._uniformity.iv
        ops = walk.ops(block)[:-1]
        with build.before(self._uniformity.loop):
            self._uniformity.loop.operands[2] = build.index(self._lanes)
        with build.at_start(block):
            ivs = simd.ramp(iv, self._lanes)
        iv.replace_all_uses_except(ivs, ivs.owner.operands[0].owner.operation)
        self._visit(ops)
        for op in reversed(self._replaced):
            op.erase()

    def _vector(self, scalar: ir.Type) -> ir.Type:
        return simd.flat_vector(self._lanes, scalar)

    def _widen(self, value: ir.Value) -> ir.Value:
        return _widen(value, self._lanes)

    def _replace(self, op: ir.Operation, values: Sequence[ir.Value] = ()) -> None:
        for result, value in zip(op.results, values, strict=True):
            result.replace_all_uses_with(value)
        self._replaced.append(op)

    def _visit(self, ops: Sequence[ir.Operation]) -> None:
        for op in ops:
            if op not in self._uniformity.parts:
                with build.before(op):
                    (self._lane_by_lane if op in self._apart else self._in_step)(op)

    def _in_step(self, op: ir.Operation) -> None:
        if op.name in joins.STRUCTURED:
            self._structured(op)
        elif (addition := self._uniformity.additions.get(op)) is not None:
            flags = {"fastmath": ir.Attribute.parse("#arith.fastmath<reassoc,contract>")}
            add = addition.step.op
            term = int(add.operands[0] == addition.step.total)
            add.operands[term] = vectors.reduce("add", self._widen(add.operands[term]), flags=flags)
            add.move_before(op)
        elif (element := Element.of(op)) is not None:
            self._access(op, element)
        elif op.name in behaviour.ALLOCATIONS:
            if self._uniformity.varies(op.result):
                extents = build.join_extents(types.shape(op.result.type), list(op.operands))
                kind = types.element(op.result.type)
                self._wide[op.result] = _Wide(self._lanes, kind, extents, op.name)
                self._replaced.append(op)
        elif op.name in ("memref.dealloc", "memref.dim"):
            self._use_wide(op, None)
        elif op.name == "cf.assert":
            if _is_vector(op.operands[0]):
                op.operands[0] = vectors.reduce("and", op.operands[0])
        elif any(map(_is_vector, op.operands)):
            for position, operand in enumerate(op.operands):
                op.operands[position] = self._widen(operand)
            for result in op.results:
                result.set_type(self._vector(result.type))

    def _structured(self, op: ir.Operation) -> None:
        varying = [join for join in joins.joins(op) if self._uniformity.varies(join.targets[0])]
        for target in (target for join in varying for target in join.targets):
            target.set_type(self._vector(target.type))
        if op.name == "scf.for" and joins.Range.of(op).static_count() is None:
            # An iteration is several registers wide, and LLVM would spend long on making it wider.
            keep_rolled(op)
        for block in walk.blocks(op):
            self._visit(walk.ops(block)[:-1])
        for use in (use for join in varying for use in join.sources):
            with build.before(use.op):
                use.op.operands[use.position] = self._widen(use.value)

    def _access(self, op: ir.Operation, element: Element) -> None:
        if element.buffer in self._wide:
            self._use_wide(op, None)
        elif any(map(_is_vector, element.indices)):
            first = [*element.indices[:-1], simd.element(element.indices[-1], 0)]
            if op.name == "memref.load":
                self._replace(op, [simd.load(element.buffer, first, self._lanes)])
            else:
                simd.store(self._widen(op.operands[0]), element.buffer, first)
                self._replace(op)

    def _use_wide(self, op: ir.Operation, lane: ir.Value | None) -> None:
        """Turn `op` to the wide form of its buffer, if that has one."""
        element = Element.of(op)
        wide = self._wide.get(op.operands[0] if element is None else element.buffer)
        if wide is None:
            return
        with build.before(op):
            if element is None:
                op.operands[0] = wide.memory
            elif op.name == "memref.load":
                self._replace(op, [wide.load(element.indices, lane)])
            else:
                wide.store(op.operands[0], element.indices, lane)
                self._replace(op)

    def _lane_by_lane(self, op: ir.Operation) -> None:
        """Run `op` in a loop over the lanes, to and from which vectors pass through memory."""
        addition = self._uniformity.additions.get(op)
        ops = [op] if addition is None else [addition.load, addition.step.op, op]
        used = dict.fromkeys(x for each in ops for x in (*each.operands, *walk.captured(each)))
        idle = _idle_side(op)
        outputs = [_Wide(self._lanes, result.type) for result in op.results]
        uses = rewrite.uses_of(op)
        inputs = {
            x: _Wide(self._lanes, types.element_or_self(x.type)) for x in used if _is_vector(x)
        }

        def body(lane: ir.Value) -> None:
            values = {value: slot.load([], lane) for value, slot in inputs.items()}
            for each in ops:
                rewrite.move_here(each)
                rewrite.substitute(each, values)
            for result, slot in zip(op.results, outputs, strict=True):
                slot.store(result, [], lane)
            for inner in walk.named(op, "memref.load", "memref.store", "memref.dim"):
                self._use_wide(inner, lane)

        def fill() -> None:
            for value, slot in inputs.items():
                slot.store(value, [])

        with build.after(op):
            if idle is None:
                fill()
                keep_rolled(build.each(0, self._lanes, 1, body))
            else:
                for value, slot in zip(idle.yielded, outputs, strict=True):
                    slot.store(value, [])
                _for_chosen_lanes(op.operands[0], not idle.when, fill, body)
            rewrite.redirect(uses, [slot.load([]) for slot in outputs])


class _Idle(NamedTuple):
    when: bool
    yielded: list[ir.Value]


def _idle_side(op: ir.Operation) -> _Idle | None:
    """Return the side of an `scf.if` that does nothing, if it has one."""
    for when, region in zip((True, False), op.regions if op.name == "scf.if" else (), strict=False):
        ops = [inner for block in region.blocks for inner in walk.ops(block)]
        if len(ops) < 2:
            return _Idle(when, [value for end in ops for value in end.operands])
    return None


def _for_chosen_lanes(
    mask: ir.Value, wanted: bool, prepare: Callable[[], None], body: Callable[[ir.Value], None]
) -> None:
    """Build `body` for each lane in which `mask` is as `wanted`, after `prepare` if any is."""
    word = types.integer(simd.length_of(mask))
    bits = simd.element(build.value("vector.bitcast", [mask], simd.flat_vector(1, word)), 0)
    bits = bits if wanted else build.arith("xori", bits, -1)

    def is_left(left: ir.Value) -> ir.Value:
        return build.cmpi("ne", left, build.constant(0, word))

    def step(left: list[ir.Value]) -> list[ir.Value]:
        body(build.cast_integer(build.value("math.cttz", left), types.index()))
        return [build.arith("andi", left[0], build.arith("subi", left[0], 1))]

    def lanes() -> list[ir.Value]:
        prepare()
        build.while_loop([bits], lambda left: (is_left(left[0]), left), step)
        return []

    build.if_else(is_left(bits), lanes)
