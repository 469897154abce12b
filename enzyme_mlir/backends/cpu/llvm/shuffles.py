"""Building vectors of one register each from the elements of others, with few shuffles.

A machine shuffles two registers at a time. So the sources are halved again and again, and the
vectors that draw on one half share the registers that carry its elements. A transpose of n
registers then takes n log n shuffles.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, repeat

from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.ir import build, types

Element = tuple[ir.Value, int]
Elements = tuple[Element, ...]


def elements_of(vector: ir.Value) -> Elements:
    return tuple(zip(repeat(vector), range(simd.length_of(vector))))


def _shuffle(first: ir.Value, second: ir.Value, mask: Sequence[int]) -> ir.Value:
    type_ = simd.flat_vector(len(mask), types.element_or_self(first.type))
    attributes = {"mask": ir.DenseI32ArrayAttr.get(list(mask))}
    return build.value("llvm.shufflevector", [first, second], type_, attributes)


def _sources(elements: Elements) -> list[ir.Value]:
    return list(dict.fromkeys(source for source, _ in elements))


class Shuffler:
    """Builds in one block, from first op to last, and nothing twice."""

    def __init__(self) -> None:
        self._made: dict[Elements, ir.Value] = {}

    def gather(self, wanted: Sequence[Elements], room: int) -> list[ir.Value]:
        """Build these vectors. Neither they nor their sources have over `room` elements."""
        hard = [x for x in dict.fromkeys(wanted) if x not in self._made and len(_sources(x)) > 2]
        if hard:
            sources = _sources(tuple(chain(*hard)))
            halves = [set(sources[: len(sources) // 2]), set(sources[len(sources) // 2 :])]
            for half in halves:
                self.gather([x for x in hard if half.issuperset(_sources(x))], room)
            split = [x for x in hard if x not in self._made]
            sides = [[tuple(e for e in x if e[0] in half) for x in split] for half in halves]
            for x, front, back in zip(split, *(self._carry(x, room) for x in sides), strict=True):
                self._made[x] = self.pick(tuple(front.get(e) or back[e] for e in x))
        return [self.pick(x) for x in wanted]

    def _carry(self, parts: Sequence[Elements], room: int) -> list[dict[Element, Element]]:
        """Bring each part into one register, and return where its elements lie there."""
        loads: list[dict[Element, None]] = []
        latest: dict[frozenset[ir.Value], dict[Element, None]] = {}
        for part in parts:
            sources = frozenset(_sources(part))
            if sources not in latest or len({*latest[sources], *part}) > room:
                latest[sources] = dict.fromkeys(elements_of(*sources) if len(sources) == 1 else ())
            latest[sources].update(dict.fromkeys(part))
            loads.append(latest[sources])
        carriers = self.gather([tuple(load) for load in loads], room)
        return [
            dict(zip(load, elements_of(carrier), strict=True))
            for load, carrier in zip(loads, carriers, strict=True)
        ]

    def pick(self, elements: Elements) -> ir.Value:
        """Build a vector whose elements come from at most two."""
        if elements not in self._made:
            sources = _sources(elements)
            if elements == elements_of(sources[0]):
                return sources[0]
            length = max(map(simd.length_of, sources))
            first, second = (_lengthened(x, length) for x in (sources[0], sources[-1]))
            mask = [k + length * (source != sources[0]) for source, k in elements]
            self._made[elements] = _shuffle(first, second, mask)
        return self._made[elements]

    def join(self, vectors: Sequence[ir.Value]) -> ir.Value:
        if len(vectors) == 1:
            return vectors[0]
        half = 1 << ((len(vectors) - 1).bit_length() - 1)
        front, back = self.join(vectors[:half]), self.join(vectors[half:])
        return self.pick(elements_of(front) + elements_of(back))


def _lengthened(vector: ir.Value, length: int) -> ir.Value:
    given = simd.length_of(vector)
    padded = [*range(given), *[-1] * (length - given)]
    return vector if given == length else _shuffle(vector, vector, padded)
