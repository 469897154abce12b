"""The dependence analysis and the privatizer on random nests, against a run of each."""

import itertools
import operator
import random
from typing import NamedTuple

import pytest
from analysing import analysed

from enzyme_mlir.analysis.privatizable import ScratchBuffers

SIZE = 400
BUFFER = f"memref<{SIZE}x{SIZE}xf64>"
ROW = f"memref<{SIZE // 2}xf64, strided<[?], offset: ?>>"


def truncated(a, b):
    return int(a / b)


def unsigned(compare):
    return lambda a, b: compare(a % 2**64, b % 2**64)


BINARY = {"addi": operator.add, "subi": operator.sub, "minsi": min, "maxsi": max}
BY_CONSTANT = {
    "muli": operator.mul,
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: -(-a // b),
    "divsi": truncated,
    "remsi": lambda a, b: a - b * truncated(a, b),
}
PREDICATES = {"eq": operator.eq, "ne": operator.ne, "slt": operator.lt, "sge": operator.ge}
PREDICATES |= {"ult": unsigned(operator.lt), "uge": unsigned(operator.ge)}


class Event(NamedTuple):
    op: int
    is_write: bool
    element: tuple
    iterations: tuple
    """Each enclosing loop with its induction variable, outermost first."""


class Nest:
    """A random function on one buffer: its text, and a closure for each value and statement."""

    def __init__(self, seed, is_affine, is_scratch=False):
        self.random, self.is_affine = random.Random(seed), is_affine
        self.lines, self.ids, self.loops, self.accesses = [], itertools.count(), [], {}
        self.spread = self.random.choice([0, 0, 1] if is_scratch else [0, 1, 1, 2])
        self.is_scratch = is_scratch
        run = self.block([], 0)
        self.trace = []
        run({"%n": 3})
        self.text = f"""func.func @f(%n: index, %idx: memref<?xindex>, %x: f64) {{
            %a = memref.alloc() : {BUFFER}
            {chr(10).join(self.lines)}
            return }}"""

    def value(self, text, function, *operands):
        self.lines.append(f"{(name := f'%v{next(self.ids)}')} = {text}")
        return name, lambda env: function(*(x[1](env) for x in operands))

    def constant(self, number):
        return self.value(f"arith.constant {number} : index", lambda: number)

    def binary(self, name, function, a, b):
        return self.value(f"arith.{name} {a[0]}, {b[0]} : index", function, a, b)

    def index(self, ivs, depth):
        choose, chance = self.random.choice, self.random.random()
        if not depth or chance < 0.25:
            names = ivs * 3 + ["%n"] * (not self.is_affine) + [None]
            name = choose(names)
            return (name, lambda env: env[name]) if name else self.constant(choose([-1, 0, 1, 2]))
        a, b = self.index(ivs, depth - 1), self.index(ivs, depth - 1)
        if chance < 0.5 and not self.is_affine:
            return self.irregular(a, b)
        if chance < 0.7:
            return self.binary(*choose(list(BINARY.items())), a, b)
        if chance < 0.9:
            return self.binary(*choose(list(BY_CONSTANT.items())), a, self.constant(choose([2, 3])))
        if chance < 0.95:
            narrow = self.value(f"arith.index_cast {a[0]} : index to i2", lambda x: x % 4, a)
            return self.value(f"arith.index_castui {narrow[0]} : i2 to index", int, narrow)
        test = self.condition(ivs)
        select = f"arith.select {test[0]}, {a[0]}, {b[0]} : index"
        return self.value(select, lambda c, x, y: x if c else y, test, a, b)

    def irregular(self, a, b):
        kind = self.random.randrange(3)
        if kind == 0:
            return self.binary("muli", operator.mul, a, b)
        if kind == 1:
            return self.binary("remui", unsigned(operator.mod), a, ("%n", lambda env: env["%n"]))
        return self.value(f"memref.load %idx[{a[0]}] : memref<?xindex>", lambda x: x * x % 3, a)

    def condition(self, ivs):
        name, function = self.random.choice(list(PREDICATES.items()))
        a, b = self.index(ivs, 1), self.index(ivs, 0)
        test = self.value(f"arith.cmpi {name}, {a[0]}, {b[0]} : index", function, a, b)
        if self.random.random() < 0.8:
            return test
        name, function = self.random.choice([("andi", operator.and_), ("ori", operator.or_)])
        other = self.condition(ivs)
        return self.value(f"arith.{name} {test[0]}, {other[0]} : i1", function, test, other)

    def subscript(self, ivs):
        return self.binary("addi", operator.add, self.index(ivs, self.spread), self.constant(99))

    def access(self, ivs):
        i, j, op = self.subscript(ivs), self.subscript(ivs), next(self.ids)
        i = self.constant(99) if self.is_scratch else i
        place, element = f"%a[{i[0]}, {j[0]}] {{id = {op}}} : {BUFFER}", lambda i, j: (i, j)
        if self.random.random() < 0.25 and not self.is_scratch:
            view = f"memref.subview %a[99, {i[0]}] [{SIZE // 2}, 1] [1, 1] : {BUFFER} to"
            static = ROW.replace("[?]", f"[{SIZE}]")
            column = self.value(f"{view} {static}", None)[0]
            cast = self.value(f"memref.cast {column} : {static} to {ROW}", None)[0]
            place, element = f"{cast}[{j[0]}] {{id = {op}}} : {ROW}", lambda i, j: (99 + j, i)
        is_write = self.accesses[op] = (
            self.random.random() < 0.55 or len(self.accesses) < 2 * self.is_scratch
        )
        self.lines.append(
            f"memref.store %x, {place}" if is_write else f"%v{op} = memref.load {place}"
        )
        loops = [int(x[2:]) for x in ivs]

        def run(env):
            iterations = tuple(zip(loops, map(env.get, ivs), strict=True))
            self.trace.append(Event(op, is_write, element(i[1](env), j[1](env)), iterations))

        return run

    def loop(self, ivs, depth):
        op, lower = next(self.ids), self.index(ivs, 0)
        upper = self.binary("addi", operator.add, self.index(ivs, 0), self.constant(3))
        steps = [self.constant(x) for x in (1, 1, 2)]
        step = self.random.choice(steps + [("%n", lambda env: env["%n"])] * (not self.is_affine))
        self.lines.append(f"scf.for %i{op} = {lower[0]} to {upper[0]} step {step[0]} {{")
        body = self.block([*ivs, f"%i{op}"], depth + 1)
        self.lines.append(f"}} {{id = {op}}}")
        self.loops.append(op)
        bounds = (lower[1], upper[1], step[1])
        return lambda env: [body({**env, f"%i{op}": i}) for i in range(*(x(env) for x in bounds))]

    def branch(self, ivs, depth):
        test = self.condition(ivs)
        self.lines.append(f"scf.if {test[0]} {{")
        then = self.access(ivs)
        self.lines.append("} else {")
        otherwise = self.block(ivs, depth + 1)
        self.lines.append("}")
        return lambda env: (then if test[1](env) else otherwise)(env)

    def block(self, ivs, depth):
        statements = [] if depth else [self.loop(ivs, depth)]
        for _ in range(self.random.randint(1, 2) - (not depth)):
            chance = self.random.random() if depth < 3 else 1
            make = self.loop if chance < 0.4 else self.branch if chance < 0.55 else None
            statements.append(make(ivs, depth) if make else self.access(ivs))
        return lambda env: [statement(env) for statement in statements]

    def conflicts(self):
        """Yield each pair of executions in order that touch one element, of which one writes."""
        by_element = {}
        for event in self.trace:
            by_element.setdefault(event.element, []).append(event)
        pairs = (x for events in by_element.values() for x in itertools.combinations(events, 2))
        return [(a, b) for a, b in pairs if a.is_write or b.is_write]

    def is_private(self, loop):
        """Whether nothing that can follow an iteration reads what it, or another, left."""
        writers = {}
        for event in self.trace:
            own = iteration_of(event, loop)
            if event.is_write:
                writers[event.element] = own
            elif writers.get(event.element) != own:
                return False
        return True


def iteration_of(event, loop):
    """Return the iterations of `loop` and of those around it, if `event` is in it."""
    loops = [x for x, _ in event.iterations]
    return event.iterations[: loops.index(loop) + 1] if loop in loops else None


def carrier(a, b):
    """Return the outermost loop that two executions are in different iterations of."""
    pairs = zip(a.iterations, b.iterations, strict=False)
    return next((x[0] if x[0] == y[0] else None for x, y in pairs if x != y), None)


def check_nest(seed, is_affine):
    nest = Nest(seed, is_affine)
    conflicts = nest.conflicts()
    carriers, pairs = {carrier(*x) for x in conflicts}, {(a.op, b.op) for a, b in conflicts}
    agrees = operator.eq if is_affine else operator.ge
    with analysed(nest.text) as (facts, ops):
        for loop in nest.loops:
            found = any(facts.carried(ops[loop]))
            assert agrees(found, loop in carriers), f"seed {seed}, loop {loop}:\n{nest.text}"
        for load in (x for x, is_write in nest.accesses.items() if not is_write):
            for store in (x for x, is_write in nest.accesses.items() if is_write):
                found = facts.overwriter(ops[load], [ops[store]]) is not None
                assert agrees(found, (load, store) in pairs), f"{seed} {load} {store}:\n{nest.text}"


@pytest.mark.parametrize("is_affine", [True, False], ids=["exact", "sound"])
def test_dependences_of_random_nests(is_affine):
    for seed in range(40):
        check_nest(seed, is_affine)


def privatized_reads(seed):
    """Check what is called privatizable in a nest, and count the loops where that took thought."""
    nest, count = Nest(seed, seed % 2 == 0, is_scratch=True), 0
    with analysed(nest.text) as (facts, ops):
        for loop in (x for x in nest.loops if ScratchBuffers(facts.aliasing).of(ops[x])):
            assert nest.is_private(loop), f"seed {seed}, loop {loop}:\n{nest.text}"
            count += any(iteration_of(x, loop) for x in nest.trace if not x.is_write)
    return count


def test_privatization_in_random_nests():
    assert sum(map(privatized_reads, range(100))) >= 5
