"""Builds a tree from Python that reads like the program: `for i in w.loop(n): x[i] *= 2`.

Loops now and then get another step, direction or bound than was asked for. That is safe, since
arrays are fitted to their accesses afterwards.
"""

from contextlib import contextmanager
from itertools import count

from random_nests.tree import Affine, Array, Assign, Element, For, If, Let, Op, parts, walk


class Writer:
    def __init__(self, rng):
        self.rng, self.block, self.arrays, self._numbers = rng, [], [], count()
        self.oddness = rng.choice([0, 0, 0.05, 0.15])
        static = rng.choice([0, 0, 0, 0, 0.3, 1])

        def size(name, *constants):
            return Affine.of(rng.choice(constants) if rng.random() < static else name)

        self._sizes = [size(name, 3, 8, 13, 16, 21, 32, 37) for name in "nmk"]
        self.steps, self.window = size("steps", 2, 5), rng.choice([size("w", 2, 5), Affine.of(3)])
        self.alpha, self.total = Array("alpha", 0, self), Array("total", 0, self)
        self.total[()] = 0.0

    def chance(self, probability):
        return self.rng.random() < probability

    def one_of(self, *choices):
        return self.rng.choice(choices)

    def size(self):
        return self.rng.choice(self._sizes)

    def factor(self):
        return self.one_of(self.alpha[()], self.alpha[()], 0.75, -0.3)

    def array(self, rank, reuse=0.25, **properties):
        """Return a new array, or one that another kernel has."""
        known = [x for x in self.arrays if x.rank == rank]
        if rank and known and not properties and self.chance(reuse):
            return self.rng.choice(known)
        array = Array(f"{'svmc'[min(rank, 3)]}{next(self._numbers)}", rank, self, **properties)
        self._new.append(array)
        return array

    def kernel(self, write):
        """Write a kernel, whose arrays later ones may use too."""
        self._new, start = [], len(self.block)
        write(self)
        if self.chance(0.35):
            self._miss_narrowly(self.block[start:])
        self.arrays += [x for x in self._new if x.limit is None]

    @contextmanager
    def _inside(self, node, block):
        outer, self.block = self.block, block
        outer += [node] if node else []
        yield
        self.block = outer

    def loop(self, *bounds, down=False, within=None):
        """Yield the index once. `within` is a second pair of bounds, as of a band."""
        lower, upper = map(Affine.of, (0, *bounds)[-2:])
        lower += self.one_of(1, 1, 2) * self.chance(self.oddness)
        upper -= self.one_of(1, 1, 2, -1) * self.chance(self.oddness)
        step = self.one_of(2, 3) if self.chance(self.oddness) else 1
        node = For(f"i{next(self._numbers)}", [lower], [upper], step)
        if within:
            node.lowers.append(Affine.of(within[0]))
            node.uppers.append(Affine.of(within[1]))
        is_down = not within and down != self.chance(self.oddness)
        with self._inside(node, node.body):
            yield lower + upper - 1 - node.name if is_down else Affine.of(node.name)

    def loops(self, *ranges):
        """Yield the indices of a perfect nest once."""
        if not ranges:
            yield ()
            return
        for first in self.loop(*ranges[0]):
            for others in self.loops(*ranges[1:]):
                yield first, *others

    @contextmanager
    def index(self, element):
        node = Let(f"j{next(self._numbers)}", element)
        with self._inside(node, node.body):
            yield Affine.of(node.name)

    def if_less(self, less, greater):
        if isinstance(less, Affine) or isinstance(greater, Affine):
            less, greater = Affine.of(less), Affine.of(greater)
        node = If(less, greater)
        return self._inside(node, node.body)

    def otherwise(self):
        return self._inside(None, self.block[-1].otherwise)

    def _miss_narrowly(self, block):
        """Change one access, which often adds a dependence that forbids a rewrite."""
        found = [(x, scopes) for x, scopes in walk(block) if isinstance(x, Assign)]
        (statement, scopes), *_ = self.rng.choices(found, [4 ** len(x) for _, x in found])
        ops = [x for x in parts(statement) if isinstance(x, Op) and x.name in ("/", "sqrt")]
        pivots = {x for op in ops for x in parts(op.operands[-1])}
        elements = [x for x in parts(statement) if isinstance(x, Element) and x not in pivots]
        if not (elements := [x for x in elements if x.subscripts]):
            return
        element = self.rng.choice(elements)
        written = [x.target.array for x, _ in found if x.target.array is not element.array]
        outputs = [x for x in written if x.rank == element.array.rank]
        axis = self.rng.randrange(element.array.rank)
        if outputs and self.chance(0.6):
            element.array = self.rng.choice(outputs)
        elif scopes and self.chance(0.25):
            element.subscripts[axis] = Affine.of(self.rng.choice(scopes).name)
        else:
            element.subscripts[axis] += self.one_of(1, -1)
