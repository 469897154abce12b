"""The dependence analysis and the privatizer, case by case, and their budgets."""

import itertools
import subprocess
import sys

import pytest
from analysing import analysed

from enzyme_mlir.analysis.dependences import Cause, presburger
from enzyme_mlir.analysis.privatizable import ScratchBuffers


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
            assert not ScratchBuffers(facts.aliasing).of(ops["i"])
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
        assert bool(ScratchBuffers(facts.aliasing).of(ops["i"])) == expected
