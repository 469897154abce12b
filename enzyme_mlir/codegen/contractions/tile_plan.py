"""Chooses which loop of a contraction runs along the vectors, and what a tile holds.

| The vectors run along | A tile holds                          | As in                           |
| A parallel loop       | Rows by vectors of the output         | A product of matrices           |
| A reduction loop      | A vector of partial sums for each row | The gradient of a small filter  |
| No loop               | One sum for each row                  | `A x`, whose sums keep an order |

The rows are all the parallel loops that leave some input in place, so they share its elements. Of
the plans that fit the registers, the one of the fewest estimated cycles wins.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.contractions.contraction import Contraction, reorderable_steps
from enzyme_mlir.codegen.contractions.kernel_ops import is_number
from enzyme_mlir.codegen.contractions.tile_body import TileBody, Varies
from enzyme_mlir.codegen.loops.linalg_loops import Access
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import walk

_MAX_ADDRESSES = 8
"""Each row of an input takes a scalar register."""
_MAX_WIDTH = 8
_MAX_GUESSED_WIDTH = 3
"""Wider tiles would waste much, should the columns be few."""
_MAX_TILE_OPS = 96
_DEPTH = 256
_STREAMS = 16
"""The rows of a matrix that the prefetcher can follow, if each step reads on in another."""
_STEP_CYCLES, _TILE_CYCLES = 4, 16
"""What each takes besides its loads and operations."""
_COSTLY_OPS = 16
_CHEAP = frozenset({"math.absf", "math.absi", "math.copysign", "math.fma"})


@dataclass(frozen=True)
class Plan:
    along: int | None
    lanes: int
    columns: list[int]
    """The loop `along`, if that is parallel. If it fills just one vector, as the lanes of a
    derivative may, a loop before it can give a row more."""
    rows: list[int]
    batch: list[int]
    """The other parallel loops."""
    steps: list[int]
    """The reduction loops, but for `along`."""
    height: int = 1
    width: int = 1
    """The vectors in a row."""
    edge: int = 0
    """The width of the tiles for the vectors that are left at the end of the columns."""
    is_packed: bool = False
    """Whether what the rows share is first computed into contiguous panels."""
    cycles: float = 0
    """For each point of the loops."""

    def body_of(self, op: Contraction) -> TileBody:
        def varies(x: Access) -> Varies:
            by_row = Varies.BY_ROW if x.depends_on(self.rows) else Varies.NOT
            return by_row | Varies.BY_COLUMN if x.depends_on(self.columns) else by_row

        return TileBody(op.body, {element: varies(x) for element, x in op.inputs.items()})

    def depth(self, op: Contraction, body: TileBody) -> int:
        """Return the most steps that a tile takes before it goes back to memory."""
        direct = [Varies.BY_BOTH] if self.is_packed else [Varies.BY_BOTH, Varies.BY_COLUMN]
        read = (x for element, x in op.inputs.items() if body.varies(element) in direct)
        if len(self.steps) == 1 and not all(x.has_stride(self.steps[0], 1) for x in read):
            return _STREAMS
        # A shallow panel can be wider, so that more tiles share the copy of a sliver.
        return _DEPTH // 2 if self.transposed(op, body) else _DEPTH

    def transposed(self, op: Contraction, body: TileBody) -> list[ir.Value]:
        """Return the inputs whose steps lie far apart, and which are best copied for each strip."""
        columns = math.prod(op.expected[loop] for loop in self.columns)
        if not self.is_packed or len(self.rows) != 1 or columns <= 2 * self.width * self.lanes:
            return []
        by_row = (x for x in op.inputs if body.varies(x) == Varies.BY_ROW)
        return [x for x in by_row if op.inputs[x].has_stride(self.rows[0], 1)]

    def stride(self, operand: Access) -> int | ir.Value:
        """Return the distance between the lanes of a vector."""
        return 0 if self.along is None else operand.strides[self.along]


def choose(op: Contraction, target: Target) -> Plan:
    plans = (x for roles in _roles(op, target) for x in _Estimate(op, roles).shapes(target))
    return min(plans, key=lambda plan: plan.cycles)


def _roles(op: Contraction, target: Target) -> Iterator[Plan]:
    parallel, reductions, inputs = op.parallel, op.reductions, op.inputs.values()
    reordered = [
        loop
        for loop in (reductions if reorderable_steps(op.body) else ())
        if all(x.has_stride(loop, 0) or x.has_stride(loop, 1) for x in inputs)
    ]
    for along in (*reversed(parallel), *reordered, None):
        count = 1 if along is None else op.expected[along]
        lanes = op.lanes(target.vector_bits)
        if along is None or isinstance(op.counts[along], int):
            lanes = min(lanes, 1 << (count - 1).bit_length())
        columns, others = [x for x in parallel if x == along], [x for x in parallel if x != along]
        steps = [x for x in reductions if x != along]
        choices = (tuple(k for k in others if x.has_stride(k, 0)) for x in inputs)
        for rows in dict.fromkeys([*choices, tuple(others)]):
            batch = [x for x in others if x not in rows]
            yield (plan := Plan(along, lanes, columns, list(rows), batch, steps))
            for loop in batch if columns and is_number(op.counts[columns[0]], lanes) else ():
                moving = (x for x in (*inputs, op.output) if x.depends_on([loop]))
                if all(is_number(plan.stride(x), 1) for x in moving):
                    yield replace(
                        plan, columns=[loop, *columns], batch=[k for k in batch if k != loop]
                    )


def _weight(op: ir.Operation) -> int:
    """Return how many instructions an op takes. A product may be part of the sum that uses it."""
    if op.name == "arith.divf" or (op.name.startswith("math.") and op.name not in _CHEAP):
        return _COSTLY_OPS
    users = walk.users(op.results[0])
    is_added = len(users) == 1 and users[0].name in ("arith.addf", "arith.subf")
    may_fuse = all(walk.has_fastmath(x, "contract") for x in (op, *users))
    return 0 if op.name == "arith.mulf" and is_added and may_fuse else 1


class _Estimate:
    """Counts the cycles of a core that does two loads and two operations in each."""

    def __init__(self, op: Contraction, roles: Plan) -> None:
        self.op, self.roles, self.body = op, roles, roles.body_of(op)
        self.ops, self.loads = defaultdict[Varies, float](int), defaultdict[Varies, float](int)
        for inner in self.body.ops:
            self.ops[self.body.varies(inner.results[0])] += _weight(inner)
        for element, operand in op.inputs.items():
            self.loads[self.body.varies(element)] += self._load(operand)
        self.panels = self.body.shared(Varies.BY_COLUMN)
        self.is_guessed = not op.guessed.isdisjoint(roles.columns)

    def _load(self, operand: Access) -> float:
        """A vector that is not packed spans two cache lines."""
        if self.roles.along is None or operand.has_stride(self.roles.along, 0):
            return 1
        for stride, cost in (1, 2), (2, 6):
            if operand.has_stride(self.roles.along, stride):
                return cost
        return 2.5 * self.roles.lanes

    def _size(self, loops: list[int]) -> tuple[int, bool]:
        is_static = all(isinstance(self.op.counts[x], int) for x in loops)
        return math.prod(self.op.expected[x] for x in loops), is_static

    def shapes(self, target: Target) -> Iterator[Plan]:
        roles, inputs = self.roles, self.op.inputs.values()
        rows, has_static_rows = self._size(roles.rows)
        columns, has_static_columns = self._size(roles.columns)
        vectors = -(-columns // roles.lanes)
        addresses = _MAX_ADDRESSES // max(sum(x.depends_on(roles.rows) for x in inputs), 1)
        each = max(int(self.ops[Varies.BY_BOTH]), 1)
        spare = len(self.body.shared(Varies.BY_ROW)) + len(self.body.shared(Varies.NOT))
        room = target.registers - spare - (each > 1)
        can_pack = bool(self.panels) and all(simd.width(x.type) >= 8 for x in self.panels)
        widest = _MAX_GUESSED_WIDTH if self.is_guessed and rows > 1 else _MAX_WIDTH
        for width in range(1, min(widest, vectors) + 1):
            fitting = room // width - len(self.panels) * (rows > 1)
            height = min(rows, addresses, fitting, _MAX_TILE_OPS // (each * width))
            if height < 1 and width > 1:
                break
            height = max(height, 1)
            height = -(-rows // -(-rows // height)) if has_static_rows else height
            edge = (width + 1) // 2 if self.is_guessed else vectors % width
            edge = edge if has_static_columns else max(edge, 1) * (width > 1)
            for is_packed in (False, True)[: 1 + (can_pack and rows > height)]:
                plan = replace(roles, height=height, width=width, edge=edge, is_packed=is_packed)
                yield replace(plan, cycles=self._cycles(plan))

    def _cycles(self, plan: Plan) -> float:
        (rows, has_static_rows), (steps, _) = self._size(plan.rows), self._size(plan.steps)
        length, _ = self._size(plan.columns or [x for x in [plan.along] if x is not None])
        points, vectors = rows * steps * length, -(-length // plan.lanes)
        if plan.columns:
            visits = -(-steps // plan.depth(self.op, self.body))
        else:
            vectors, steps, visits = 1, steps * vectors, 1
        left = min(plan.edge, vectors) if self.is_guessed else vectors % plan.width
        strip = (vectors - left) / plan.width * self._tile(plan, plan.width, steps, visits)
        strip += self._tile(plan, plan.edge, steps, visits) if left else 0
        strips = -(-rows // plan.height) if has_static_rows else rows / plan.height + 0.5
        packing = (self.loads[Varies.BY_COLUMN] + self.ops[Varies.BY_COLUMN]) / 2 + 1
        return (strips * strip + plan.is_packed * vectors * steps * packing) / points

    def _tile(self, plan: Plan, width: int, steps: int, visits: int) -> float:
        shared = 0 if plan.is_packed else width
        copies = {Varies.NOT: 1, Varies.BY_ROW: plan.height, Varies.BY_COLUMN: shared}
        copies[Varies.BY_BOTH] = size = plan.height * width
        ops, loads = (sum(x[k] * n for k, n in copies.items()) for x in (self.ops, self.loads))
        loads += len(self.panels) * (width - shared)
        step = max(ops, loads) / 2 + loads / 8 + _STEP_CYCLES
        is_plain = plan.along is None or self.op.output.has_stride(plan.along, 1)
        # A strided output is copied there and back by elements. Partial sums are only added up.
        each = 2 if is_plain else plan.lanes * (6 if plan.columns else 2)
        return steps * step + visits * (size * each + _TILE_CYCLES)
