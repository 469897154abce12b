"""Unrolls the counted loops that ask for it, once nothing will differentiate or batch them.

    while(%i = 0 to 5) {enzyme.unroll = 2} {          while(%i = 0 to 4 step 2) {
      %ys[%i] = f(%i)                          ==>      %ys[%i:2] = concatenate f(%i), f(%i + 1) }
    }                                                 %ys[4] = f(4)

The rows that the copies write are written together, so XLA needs one kernel for them. It also
forwards the rows of a whole array from the concatenation to their readers.
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis.counters import counter_of
from enzyme_mlir.analysis.rows import Rows, rows_of
from enzyme_mlir.dialect.checkpoints import UNROLL
from enzyme_mlir.ir import build, hlo, rewrite, walk


def unroll_loops(function: ir.Operation) -> None:
    for loop in walk.named(function, "stablehlo.while"):
        if factor := hlo.integer(loop, UNROLL):
            del loop.attributes[UNROLL]
            if (counter := counter_of(loop)) is not None and (span := counter.values()):
                with build.before(loop):
                    rewrite.replace(loop, _unrolled(loop, counter.position, span, factor))


def _unrolled(loop: ir.Operation, position: int, span: range, factor: int) -> list[ir.Value]:
    body, state = walk.body(loop, 1), list(loop.operands)
    counter = body.arguments[position]
    written = {i: x for i in range(len(state)) if (x := _adjacent_rows(loop, i, counter, span))}

    def copies(state: list[ir.Value], count: int) -> list[ir.Value]:
        states = [state]
        for _ in range(count):
            states.append(rewrite.clone_block(body, states[-1]))
        for carry, rows in written.items() if count > 1 else ():
            updates = [x[carry].owner.operation for x in states[1:]]
            states[-1][carry] = _together(state[carry], updates, rows)
        return states[-1]

    rest = len(span) % factor
    if len(span) < 2 * factor:
        return copies(state, len(span))
    end = span.start + (len(span) - rest) * span.step
    direction = "LT" if span.step > 0 else "GT"
    state = hlo.while_loop(
        state, lambda x: [hlo.compare(direction, x[position], end)], lambda x: copies(x, factor)
    )
    state[position] = hlo.constant(end, counter.type)
    return copies(state, rest)


def _adjacent_rows(loop: ir.Operation, position: int, iv: ir.Value, span: range) -> Rows | None:
    """Return the rows of a carry, if those of successive iterations make up one block."""
    carry = walk.body(loop, 1).arguments[position]
    if (rows := rows_of(carry, iv, span)) is None:
        return None
    _, row, *starts = walk.users(carry)[0].operands
    del starts[rows.axis]
    is_fixed = all(hlo.number_in(x) is not None or walk.block_of(x) != iv.owner for x in starts)
    return rows if is_fixed and abs(rows.starts.step) == hlo.shape(row)[rows.axis] else None


def _together(array: ir.Value, updates: Sequence[ir.Operation], rows: Rows) -> ir.Value:
    updates = updates if rows.starts.step > 0 else updates[::-1]
    block = hlo.concatenate([x.operands[1] for x in updates], rows.axis)
    if block.type == array.type:
        return block
    return hlo.dynamic_update(array, block, list(updates[0].operands)[2:])
