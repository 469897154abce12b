"""Recording the loads, stores and atomic updates of emulated threads."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from mlir import ir

from emulator import retarget
from emulator.turns import Turn
from enzyme_mlir.ir import build, llvm, types, walk
from enzyme_mlir.runtime.arguments import Array, address_of, bounds

FLUSH = "emulated_flush"
"""What the code calls when its log is full."""

LOAD, STORE, ATOMIC = range(3)
FIELDS = ("site", "address", "kind", "size", "alignment", "block", *Turn._fields)
"""Of each access. A site is one op of the kernel, and its alignment is what it claims."""

_KINDS = {"llvm.load": LOAD, "llvm.store": STORE, "llvm.atomicrmw": ATOMIC, "llvm.cmpxchg": ATOMIC}
_CAPACITY = 1 << 14
_RECORD = """
llvm.func @{flush}()
llvm.func @record(%site: i64, %address: i64) attributes {{no_inline}} {{
  %one = llvm.mlir.constant(1 : i64) : i64
  %capacity = llvm.mlir.constant({capacity} : i64) : i64
  %start = llvm.mlir.constant({log} : i64) : i64
  %log = llvm.inttoptr %start : i64 to !llvm.ptr
  %old = llvm.load %log : !llvm.ptr -> i64
  %count = llvm.add %old, %one : i64
  %first = llvm.getelementptr %log[%count, 0] : (!llvm.ptr, i64) -> !llvm.ptr, !llvm.array<2 x i64>
  %second = llvm.getelementptr %first[1] : (!llvm.ptr) -> !llvm.ptr, i64
  llvm.store %site, %first : i64, !llvm.ptr
  llvm.store %address, %second : i64, !llvm.ptr
  llvm.store %count, %log : i64, !llvm.ptr
  %full = llvm.icmp "eq" %count, %capacity : i64
  llvm.cond_br %full, ^flush, ^done
^flush:
  llvm.call @{flush}() : () -> ()
  llvm.br ^done
^done:
  llvm.return
}}"""


class Recorder:
    def __init__(self) -> None:
        self._log = np.zeros((1 + _CAPACITY, 2), np.int64)
        """The number of entries, and then a site and an address for each."""
        self._sites: list[tuple[int, int, int]] = []
        self._pieces: list[Array] = []
        self._turns: list[tuple[int, ...]] = []
        self._lengths: list[int] = []
        self._pending = 0

    def instrument(self, module: ir.Operation) -> None:
        for op in walk.named(module, *_KINDS):
            pointer = op.operands[op.name == "llvm.store"]
            type_ = op.result.type if op.name == "llvm.load" else op.operands[0].type
            size, natural = _size(type_ if _KINDS[op.name] != ATOMIC else op.operands[1].type)
            given = op.attributes.get("alignment")
            alignment = natural if given is None else ir.IntegerAttr(given).value
            with build.before(op):
                address = build.value("llvm.ptrtoint", [pointer], types.integer(64))
                llvm.call("record", [retarget.word(len(self._sites)), address], [])
            kind = ATOMIC if "syncscope" in op.attributes else _KINDS[op.name]
            self._sites.append((kind, size, alignment))
        text = _RECORD.format(flush=FLUSH, capacity=_CAPACITY, log=address_of(self._log))
        retarget.append(module, text)

    def flush(self) -> None:
        count, self._log[0, 0] = int(self._log[0, 0]), 0
        self._pieces.append(self._log[1 : 1 + count].copy())
        self._pending += count

    def end_turn(self, block: int, turn: Turn) -> None:
        self.flush()
        self._turns.append((block, *turn))
        self._lengths.append(self._pending)
        self._pending = 0

    def take(self, *groups: Iterable[Array]) -> list[dict[str, Array]]:
        """Return, for each group of buffers, the `FIELDS` of the accesses since the last call."""
        entries, sites = np.concatenate(self._pieces), np.array(self._sites, int).reshape(-1, 3)
        turns, order = np.array(self._turns), np.repeat(np.arange(len(self._turns)), self._lengths)
        self._pieces, self._turns, self._lengths = [], [], []
        found = []
        for group in groups:
            edges = np.ravel(sorted(map(bounds, group)))
            kept = np.searchsorted(edges, entries[:, 1], "right") % 2 == 1
            columns = [*entries[kept].T, *sites[entries[kept, 0]].T, *turns[order[kept]].T]
            found.append(dict(zip(FIELDS, columns, strict=True)))
        return found


def _size(type_: ir.Type) -> tuple[int, int]:
    """Return the bytes of a value, and the alignment that LLVM assumes for it."""
    if types.is_aggregate(type_):
        sizes, alignments = zip(*map(_size, types.members(type_)), strict=True)
        return sum(sizes), max(alignments)
    lanes = math.prod(type_.shape) if isinstance(type_, ir.VectorType) else 1
    size = lanes * (types.byte_size(types.element_or_self(type_)) or 8)
    return size, 1 << (size - 1).bit_length()
