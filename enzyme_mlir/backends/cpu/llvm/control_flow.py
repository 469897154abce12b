"""The branches and natural loops of a function of the LLVM dialect."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import and_

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.ir import walk

BRANCHES = ("llvm.br", "llvm.cond_br", "llvm.switch")


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop with one way in, one way back and one way out."""

    preheader: ir.Block
    header: ir.Block
    latch: ir.Block
    exiting: ir.Block
    blocks: frozenset[ir.Block]


class ControlFlow:
    """Gives each `Loop` its preheader. After that, the blocks of the function must not change."""

    def __init__(self, function: ir.Operation) -> None:
        self.predecessors: dict[ir.Block, list[ir.Block]] = {x: [] for x in walk.blocks(function)}
        for block in self.predecessors:
            for successor in _successors(block):
                self.predecessors[successor].append(block)
        order = post_order([walk.body(function)], _successors)[::-1]
        self._bits = {block: 1 << position for position, block in enumerate(order)}
        self._dominators = self._find_dominators(order)
        self._innermost: dict[ir.Block, Loop | None] = {}
        self.loop_blocks: dict[ir.Block, frozenset[ir.Block]] = {}
        """The blocks of each natural loop by its header, outer loops first."""
        for header in order:
            if latches := [x for x in self.predecessors[header] if self.dominates(header, x)]:
                blocks = self.loop_blocks[header] = frozenset(self._leading_to(latches, header))
                self._innermost.update(dict.fromkeys(blocks, self._loop(header, latches, blocks)))

    def dominates(self, block: ir.Block, other: ir.Block) -> bool:
        return bool(self._dominators.get(other, 0) & self._bits[block])

    def repeating(self, block: ir.Block) -> Loop | None:
        """Return the loop that runs `block` once in each whole iteration."""
        loop = self._innermost.get(block)
        return loop if loop is not None and self.dominates(block, loop.latch) else None

    def incoming(self, argument: ir.Value) -> dict[ir.Block, ir.Value] | None:
        """Return what each predecessor passes for a block's `argument`, if that is clear."""
        block, position = walk.block_of(argument), ir.BlockArgument(argument).arg_number
        found = {}
        for predecessor in self.predecessors[block]:
            branch = walk.terminator(predecessor)
            if predecessor in found or branch.name not in BRANCHES:
                return None
            targets = [(x, k) for x in branch.successors for k in range(len(x.arguments))]
            found[predecessor] = branch.operands[targets.index((block, position)) - len(targets)]
        return found

    def _find_dominators(self, order: list[ir.Block]) -> dict[ir.Block, int]:
        """Return them for each block, as a set of bits."""
        found, known = {order[0]: 1}, dict[ir.Block, int]()
        while found != known:
            known = dict(found)
            for block in order[1:]:
                above = (found[x] for x in self.predecessors[block] if x in found)
                found[block] = reduce(and_, above) | self._bits[block]
        return found

    def _leading_to(self, latches: list[ir.Block], header: ir.Block) -> Iterator[ir.Block]:
        found = post_order(latches, lambda x: [] if x == header else self.predecessors[x])
        return filter(self._bits.__contains__, found)

    def _loop(
        self, header: ir.Block, latches: list[ir.Block], blocks: frozenset[ir.Block]
    ) -> Loop | None:
        exiting = [x for x in blocks if not blocks.issuperset(_successors(x))]
        if len(latches) > 1 or len(exiting) != 1 or not self.dominates(exiting[0], latches[0]):
            return None
        if any(walk.terminator(x).name not in BRANCHES for x in self.predecessors[header]):
            return None
        return Loop(self._add_preheader(header, latches[0]), header, latches[0], exiting[0], blocks)

    def _add_preheader(self, header: ir.Block, latch: ir.Block) -> ir.Block:
        entries = [x for x in self.predecessors[header] if x != latch]
        if len(entries) == 1 and len(_successors(entries[0])) == 1:
            return entries[0]
        location = walk.terminator(latch).location
        kinds = header.arguments.types
        preheader = header.create_before(*kinds, arg_locs=[location] * len(kinds))
        with ir.InsertionPoint(preheader), location:
            ir.Operation.create("llvm.br", [], list(preheader.arguments), successors=[header])
        for branch in map(walk.terminator, entries):
            for position, successor in enumerate(branch.successors):
                if successor == header:
                    branch.successors[position] = preheader
        self.predecessors[preheader], self.predecessors[header] = entries, [preheader, latch]
        self._bits[preheader] = 0
        return preheader


def _successors(block: ir.Block) -> list[ir.Block]:
    return list(walk.terminator(block).successors)
