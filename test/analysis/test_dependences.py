"""The dependence analysis, against running every iteration of small random nests."""

import itertools
import operator
import random
import subprocess
import sys
from contextlib import contextmanager
from typing import NamedTuple

import pytest
from mlir import ir

from enzyme_mlir.analysis.aliasing import ModuleAliasing
from enzyme_mlir.analysis.calls import Symbols
from enzyme_mlir.analysis.dependences import Cause, Dependences, presburger
from enzyme_mlir.analysis.privatizable import scratch_of
from enzyme_mlir.dialect import io
from enzyme_mlir.ir import walk

SIZE = 400
BUFFER = f"memref<{SIZE}x{SIZE}xf64>"
ROW = f"memref<{SIZE // 2}xf64, strided<[?], offset: ?>>"


@contextmanager
def analysed(text):
    """Yield the dependences of the first function, and its ops by their `id`."""
    module = io.parse(text)
    with module.context, ir.Location.unknown():
        function = walk.ops(module.body)[0]
        named = {x.attributes["id"].value: x for x in walk.nested(function) if "id" in x.attributes}
        yield Dependences(ModuleAliasing(Symbols(module.operation)).of(function)), named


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
        for loop in (x for x in nest.loops if scratch_of(facts.aliasing, ops[x])):
            assert nest.is_private(loop), f"seed {seed}, loop {loop}:\n{nest.text}"
            count += any(iteration_of(x, loop) for x in nest.trace if not x.is_write)
    return count


def test_privatization_in_random_nests():
    assert sum(map(privatized_reads, range(100))) >= 5


def function(body):
    return f"""!v = memref<?xf64>
    !m = memref<?x?xf64>
    !tile = memref<?xf64, strided<[1], offset: ?>>
    !any = memref<?xf64, strided<[?]>>
    !zero = memref<?xf64, strided<[0]>>
    !sliding = memref<?x4xf64, strided<[2, 1]>>
    !lanes = memref<4x?xf64, strided<[1, 4]>>
    func.func @f(%v: !v, %w: !v, %m: !m, %any: !any, %zero: !zero, %sliding: !sliding,
        %lanes: !lanes, %idx: memref<?xindex> {{llvm.noalias}}, %n: index, %x: f64, %c: i1,
        %t: tensor<4xf64>) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c4 = arith.constant 4 : index
      %s = memref.alloc(%n) : !v
      {body}
      return
    }}
    func.func private @unknown()"""


def loop(body, iv="%i", lower="%c0", upper="%n"):
    return f'scf.for {iv} = {lower} to {upper} step %c1 {{\n{body}\n}} {{id = "{iv[1:]}"}}\n'


def narrow(type_, flags=""):
    return f"""%four = arith.constant 4 : {type_}
    %upper = arith.index_cast %n : index to {type_}
    %lower = arith.constant 0 : {type_}
    %step = arith.constant 1 : {type_}
    scf.for %i = %lower to %upper step %step : {type_} {{
      %k = arith.muli %i, %four {flags} : {type_}
      %at = arith.index_cast %k : {type_} to index
      memref.store %x, %v[%at] : !v
    }} {{id = "i"}}"""


def update(place, op="arith.addf", between=""):
    return f"""%old = memref.load {place}
    {between}
    %new = {op} %old, %x : f64
    memref.store %new, {place}"""


def fill_tile(size):
    return f"""%at = arith.muli %i, %n : index
    %tile = memref.subview %v[%at] [{size}] [1] : !v to !tile
    linalg.fill ins(%x : f64) outs(%tile : !tile)"""


def rows_of(stride, extent):
    """Return a loop that stores to `%v` as rows of `extent` elements, `stride` apart."""
    type_ = "memref<?x?xf64, strided<[?, 1]>>"
    layout = f"offset: [0], sizes: [%n, {extent}], strides: [{stride}, 1]"
    view = f"%rows = memref.reinterpret_cast %v to {layout} : !v to {type_}\n"
    return view + loop(loop(f"memref.store %x, %rows[%i, %j] : {type_}", "%j", upper=extent))


def casts(source, names):
    pairs = itertools.pairwise([source, *names])
    return "".join(f"{b} = memref.cast {a} : !v to !v\n" for a, b in pairs)


LOOK_UP = "%k = memref.load %idx[%j] : memref<?xindex>\n"
ELEMENTS = [(Cause.ELEMENTS, None)]
CARRIED = {
    "an indirect column": (loop(loop(LOOK_UP + "memref.store %x, %m[%i, %k] : !m", "%j")), []),
    "a scatter": (
        loop(loop(LOOK_UP + update("%v[%k] : !v"), "%j")),
        [(Cause.ELEMENTS, "arith.addf")],
    ),
    "a greatest value": (
        loop(update("%v[%c0] : !v", "arith.maximumf")),
        [(Cause.ELEMENTS, "arith.maximumf")],
    ),
    "an atomic": (
        loop("%old = memref.atomic_rmw mulf %x, %v[%c0] : (f64, !v) -> f64"),
        [(Cause.ELEMENTS, "arith.mulf")],
    ),
    "no reduction": (loop(update("%v[%c0] : !v", "arith.divf")), ELEMENTS),
    "an interrupted update": (
        loop(update("%v[%c0] : !v", between="memref.store %x, %v[%n] : !v")),
        ELEMENTS,
    ),
    "tiles": (loop(fill_tile("%n")), []),
    "tiles that overlap": (
        loop("%more = arith.addi %n, %c1 : index\n" + fill_tile("%more")),
        ELEMENTS,
    ),
    "lanes": (loop('"enzyme.write"(%t, %lanes, %i) : (tensor<4xf64>, !lanes, index) -> ()'), []),
    "i8 that wraps": (narrow("i8"), ELEMENTS),
    "i32 that wraps": (narrow("i32"), ELEMENTS),
    "i32 that may not": (narrow("i32", "overflow<nsw>"), []),
    "an index that wraps": (
        loop("""%big = arith.constant 0x4000000000000000 : index
        %k = arith.muli %i, %big : index
        memref.store %x, %v[%k] : !v"""),
        ELEMENTS,
    ),
    "an unsigned loop": (
        """%top = arith.constant -1 : index
        scf.for unsigned %i = %c0 to %top step %c1 { memref.store %x, %v[%c0] : !v } {id = "i"}""",
        ELEMENTS,
    ),
    "a parallel loop": (
        """scf.parallel (%i, %j) = (%c0, %c0) to (%n, %n) step (%c1, %c1) {
        memref.store %x, %v[%i] : !v } {id = "i"}""",
        ELEMENTS,
    ),
    "a zero stride": (loop("memref.store %x, %zero[%i] : !zero"), ELEMENTS),
    "any stride": (loop("memref.store %x, %any[%i] : !any"), [(Cause.LAYOUT, None)]),
    "rows that overlap": (
        loop(loop("memref.store %x, %sliding[%i, %j] : !sliding", "%j", upper="%c4")),
        ELEMENTS,
    ),
    "rows that the function lays out": (rows_of("%n", "%n"), []),
    "windows that it lays out": (rows_of("%c1", "%n"), [(Cause.STRIDES, None)]),
    "a long chain of views": (
        loop(
            casts("%s", [f"%view{k}" for k in range(12)])
            + "memref.store %x, %view11[%i] : !v\n%a = memref.load %view7[%c0] : !v"
        ),
        [(Cause.NAMES, None)],
    ),
    "two names": (
        loop("%a = memref.load %w[%i] : !v\nmemref.store %a, %v[%i] : !v"),
        [(Cause.NAMES, None)],
    ),
    "a buffer of its own": (
        loop("%own = memref.alloca(%n) : !v\nmemref.copy %v, %own : !v to !v"),
        [],
    ),
    "a call": (loop("func.call @unknown() : () -> ()"), [(Cause.OPAQUE, None)]),
}


@pytest.mark.parametrize("name", CARRIED)
def test_what_a_loop_carries(name):
    body, expected = CARRIED[name]
    with analysed(function(body)) as (facts, ops):
        found = [(x.cause, x.reduction and x.reduction.name) for x in facts.carried(ops["i"])]
    assert found == expected


def elimination(is_flat=False):
    def element(row, column, id_):
        if not is_flat:
            return "", f'%m[{row}, {column}] {{id = "{id_}"}} : !m'
        offset = f"""%r{id_} = arith.muli {row}, %n : index
        %e{id_} = arith.addi %r{id_}, {column} : index\n"""
        return offset, f'%v[%e{id_}] {{id = "{id_}"}} : !v'

    names = {"ik": "%i %k", "kj": "%k %j", "ij": "%i %j", "store": "%i %j"}
    offsets, places = zip(*(element(*x.split(), id_) for id_, x in names.items()), strict=True)
    body = f"""{"".join(offsets)}
    %a = memref.load {places[0]}
    %b = memref.load {places[1]}
    %old = memref.load {places[2]}
    %new = math.fma %a, %b, %old : f64
    memref.store %new, {places[3]}"""
    rest = loop(loop(body, "%j", "%next"), "%i", "%next")
    return function(loop("%next = arith.addi %k, %c1 : index\n" + rest, "%k"))


def overwritten(facts, ops):
    return [x for x in ("ik", "kj", "ij") if facts.overwriter(ops[x], [ops["store"]])]


@pytest.mark.parametrize("is_flat", [False, True])
def test_elimination_in_place_keeps_its_factors(is_flat):
    with analysed(elimination(is_flat)) as (facts, ops):
        assert overwritten(facts, ops) == ["ij"]
        assert [x for x in "kij" if any(facts.carried(ops[x]))] == ["k"]


def test_a_spent_budget_gives_a_dependence(monkeypatch, capfd):
    for operations in (1, 30, 100):
        monkeypatch.setattr(presburger, "MAX_OPERATIONS", operations)
        with analysed(elimination(is_flat=True)) as (facts, ops):
            assert overwritten(facts, ops) == ["ik", "kj", "ij"]
            assert [x.cause for x in facts.carried(ops["i"])] == [Cause.BUDGET]
        with analysed(function(loop(FILL + READ))) as (facts, ops):
            assert not scratch_of(facts.aliasing, ops["i"])
    assert not capfd.readouterr().err


def many_stores(count):
    """Return a loop whose iterations store `count` elements each, one after another."""
    stores = (
        f"""%k{k} = arith.constant {k} : index
        %e{k} = arith.addi %at, %k{k} : index
        memref.store %x, %v[%e{k}] : !v"""
        for k in range(count)
    )
    first = f"%count = arith.constant {count} : index\n%at = arith.muli %i, %count : index\n"
    return function(loop(first + "\n".join(stores)))


def test_a_loop_has_a_budget_of_its_own():
    for count, expected in ((20, []), (300, [Cause.BUDGET])):
        with analysed(many_stores(count)) as (facts, ops):
            assert [x.cause for x in facts.carried(ops["i"])] == expected


def test_the_pairs_of_buffers_have_a_budget():
    for count, expected in ((20, []), (200, [Cause.BUDGET])):
        rows = (
            f"%k{k} = arith.constant {k} : index\n"
            f"%r{k} = memref.subview %m[%k{k}, 0] [1, %n] [1, 1] : !m to !tile\n"
            for k in range(count)
        )
        stores = (f"memref.store %x, %r{k}[%i] : !tile\n" for k in range(count))
        with analysed(function("".join(rows) + loop("".join(stores)))) as (facts, ops):
            assert [x.cause for x in facts.carried(ops["i"])] == expected


def test_plain_subscripts_do_not_load_isl():
    script = f"""import sys; sys.path[:] = {sys.path!r}
from {__name__} import analysed, many_stores
with analysed(many_stores(4)) as (facts, ops):
    assert not any(facts.carried(ops["i"])) and "islpy" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script], check=True)


STORE = "memref.store %x, %s[%j] : !v"
FILL, READ = loop(STORE, "%j"), loop(LOOK_UP + "%a = memref.load %s[%k] : !v", "%j")
RECURRENCE = loop(
    "%k = arith.subi %j, %c1 : index\n%a = memref.load %s[%k] : !v\n" + STORE, "%j", "%c1"
)
TRIANGLE = loop("%a = memref.load %s[%j] : !v", "%j", upper="%i")
PRIVATIZABLE = {
    "filled": (loop(FILL + READ), True),
    "copied": (loop("memref.copy %v, %s : !v to !v\n" + READ), True),
    "filled but for one element": (loop(loop(STORE, "%j", "%c1") + READ), False),
    "filled too late": (loop(READ + FILL), False),
    "filled in both branches": (loop(f"scf.if %c {{ {FILL} }} else {{ {FILL} }}\n" + READ), True),
    "filled in one branch": (loop(f"scf.if %c {{ {FILL} }}\n" + READ), False),
    "scattered into": (loop(loop(LOOK_UP + STORE.replace("%j", "%k"), "%j") + READ), False),
    "a triangle": (loop(loop(STORE, "%j", upper="%i") + TRIANGLE), True),
    "a recurrence": (loop(STORE.replace("%j", "%c0") + "\n" + RECURRENCE + READ), True),
    "a recurrence without a start": (loop(STORE.replace("%j", "%c1") + "\n" + RECURRENCE), False),
    "read afterwards": (loop(FILL) + READ, False),
    "filled again afterwards": (loop(FILL) + FILL + READ, True),
    "read by the next outer iteration": (FILL + loop(READ + loop(FILL), "%o"), False),
    "filled only before its next run": (
        loop(
            loop(FILL) + f"%first = arith.cmpi eq, %o, %c0 : index\nscf.if %first {{ {FILL} }}",
            "%o",
        )
        + READ,
        False,
    ),
    "used by many loops": (loop(FILL + READ) + loop(FILL + READ, "%o") * 40, True),
}


@pytest.mark.parametrize("name", PRIVATIZABLE)
def test_what_a_loop_can_privatize(name):
    body, expected = PRIVATIZABLE[name]
    with analysed(function(body)) as (facts, ops):
        assert bool(scratch_of(facts.aliasing, ops["i"])) == expected
