"""Sums of products, in any order of loops and subscripts, with what stands around them."""

import re
from functools import reduce
from operator import mul

from random_nests.tree import CHOICES, Affine, Op

PRODUCTS = [
    *["i j, i k, k j"] * 8,
    *["i, i k, k"] * 2,
    "i j, i, j",
    "i, i k, i k",
    "i, i k",
    ", i j, i j",
    ", i, i j, j",
    "i j, i k, k, k j",
    "i j, i k, j k, i j",
    "b i j, b i k, b k j",
    "b i j, b i k, k j",
    "i j, i k l, k l j",
    "i j, i k l, k j, l j",
]
"""The subscripts of the output, and then those of each factor."""
WINDOWS = [
    *["i, i+p, p", "i, i-k, k", "i j, i+p j+q, p q"] * 2,
    "i, i+k, k",
    "i, 2*i+p, p",
    "i, i+2*p, p",
    "i+p, i, p",
    "i+k, i, k",
    "i j, i+p j, p",
    "i j, i-p j-q, p q",
    "i j, i+p k, p k j",
    "p q, i+p j+q, i j",
]


def product(w):
    _Contraction(w, w.rng.choice(PRODUCTS), triangular=0).write()


def triangular_product(w):
    _Contraction(w, w.rng.choice(PRODUCTS), triangular=0.6).write()


def window(w):
    _Contraction(w, w.rng.choice(WINDOWS), triangular=0.2).write()


def whole_arrays(w):
    """Perfect nests, which `linalg.generic` can say."""
    oddness, w.oddness = w.oddness, 0
    _Contraction(w, w.rng.choice(PRODUCTS + WINDOWS), triangular=0).write_perfectly()
    w.oddness = oddness


class _Contraction:
    def __init__(self, w, pattern, triangular):
        self.w, self.at, self.hoisted = w, {}, {}
        self.subscripts = [x.split() for x in pattern.split(",")]
        for subscripts in self.subscripts:
            if w.chance(0.4):
                w.rng.shuffle(subscripts)
        self.out, *self.factors = (w.array(len(x)) if x else w.total for x in self.subscripts)
        if self.factors[0].rank == self.factors[-1].rank and w.chance(0.15):
            self.factors[-1] = self.factors[0]
        self.order = list(dict.fromkeys(re.findall("[a-z]", pattern)))
        self.kept = [x for x in self.order if x in pattern.split(",")[0]]
        if w.chance(0.6):
            w.rng.shuffle(self.order)
        square = w.size() if w.chance(0.3 + triangular / 2) else None
        self.sizes = {x: w.window if x in "pq" else square or w.size() for x in self.order}
        self.triangles = {
            x: (w.rng.choice(self.order[:depth]), w.one_of(0, 0, 1, 1, -1, 2), w.chance(0.5))
            for depth, x in enumerate(self.order)
            if depth and w.chance(triangular)
        }
        if "i-k" in pattern and w.chance(0.7):
            self.triangles = {self.order[1]: (self.order[0], *[self.order[0] == "i"] * 2)}

    def _loops(self, letters):
        if not letters:
            yield
            return
        letter, bounds = letters[0], (0, self.sizes[letters[0]])
        outer, offset, is_below = self.triangles.get(letter, (None, 0, False))
        if outer in self.at:
            edge = self.at[outer] + offset
            bounds = (0, edge) if is_below else (edge, bounds[1])
            if is_below and len(self.at) > 1 and self.w.chance(0.2):
                bounds = (self.w.rng.choice([self.at[x] for x in self.at if x != outer]), edge)
        for index in self.w.loop(*bounds):
            self.at[letter] = index
            yield from self._loops(letters[1:])
        del self.at[letter]

    def _place(self, operand):
        return [Affine.of(eval(x, {}, self.at)) for x in self.subscripts[operand]]

    def _term(self, factors):
        w = self.w
        values = [x[self._place(i)] for i, x in enumerate(factors, 1)]
        if factors is self.factors:
            values = [self.hoisted.get(i, x) for i, x in enumerate(values, 1)]
        if w.chance(0.08):
            values[0] = w.one_of(values[0] - 0.25, Op("tanh", [values[0]]))
        if w.chance(0.35):
            values.insert(w.one_of(0, 0, 1, len(values)), w.factor())
        return reduce(mul, values)

    def _inner_loops(self, letters):
        """A factor may be put in a scalar before the last of them, if it does not vary there."""
        w = self.w
        for _ in self._loops(letters[:-1]):
            for i, array in enumerate(self.factors, 1):
                if letters[-1] not in "".join(self.subscripts[i]) and w.chance(0.25):
                    scalar, x = w.array(0), array[self._place(i)]
                    scalar[()] = w.one_of(x, w.factor() * x, x / 1.5, Op("tanh", [x]))
                    self.hoisted[i] = scalar[()]
            yield from self._loops(letters[-1:])

    def _accumulate(self, array, place):
        w, term = self.w, self._term(self.factors)
        if w.chance(0.1):
            term += self._term([w.array(x.rank) for x in self.factors])
        old = array[place]
        if w.chance(0.06):
            with w.if_less(*w.rng.sample(list(self.at.values()), 2)):
                array[place] = old + term
        elif w.chance(0.05):
            array[place] = Op(w.rng.choice(CHOICES), [old, term])
        else:
            array[place] = w.one_of(old + term, old + term, term + old, old - term)
        if len(self.factors) == 2 and w.chance(0.15):
            # A second product shares the loops, and goes the other way.
            other = w.array(self.factors[1].rank)
            weights = w.array(self.out.rank)[self._place(0)] if self.out.rank else w.factor()
            other[self._place(2)] += self.factors[0][self._place(1)] * weights

    def _update(self, depth, values):
        """Write a nest of its own over what the loops from `depth` on write."""
        for _ in self._loops([x for x in self.order[depth:] if x in self.kept]):
            self.out[self._place(0)] = self.w.one_of(*values(self.out[self._place(0)]))

    def write(self):
        w, order, out = self.w, self.order, self.out
        free = next((i for i, x in enumerate(order) if x not in self.kept), len(order) - 1)
        if free == len(self.kept) and w.chance(0.5):
            self._sum_in_a_scalar(free)
            return
        depth = w.one_of(free, free, w.rng.randint(0, free), w.rng.randrange(len(order)))
        for _ in self._loops(order[:depth]):
            if w.chance(0.6):
                self._update(depth, lambda old: [0.0, old * w.factor()])
            for _ in self._inner_loops(order[depth:]):
                self._accumulate(out, self._place(0))
            if w.chance(0.3):
                self._update(depth, lambda old: [old * w.factor(), old * old, old / 1.5])

    def write_perfectly(self):
        if self.w.chance(0.5):
            self._update(0, lambda old: [0.0, old * self.w.factor()])
        for _ in self._loops(self.order):
            self.out[self._place(0)] += self._term(self.factors)

    def _sum_in_a_scalar(self, depth):
        w, out, total = self.w, self.out, self.w.array(0)
        # If it is reset too early, one element's sum runs on into the next.
        reset = w.rng.randint(0, depth) if w.chance(0.1) else depth
        is_kept = w.chance(0.15)
        if is_kept:
            total[()] = 0.0
        for _ in self._loops(self.order[:reset]):
            total[()] = out[self._place(0)] if reset == depth and w.chance(0.3) else 0.0
            for _ in self._loops(self.order[reset:depth]):
                for _ in self._inner_loops(self.order[depth:]):
                    self._accumulate(total, ())
                old, new = out[self._place(0)], total[()]
                scaled = w.factor() * old + w.factor() * new
                out[self._place(0)] = w.one_of(new, new, old + new, scaled, new * new)
        if is_kept:
            w.total[()] += total[()]
