"""Short static loops: all their iterations at once, or their wide lanes a register at a time."""

from pathlib import Path

import numpy as np
import pytest

import enzyme_mlir

RNG = np.random.default_rng(0)
CONSTANTS = "\n".join(f"%c{k} = arith.constant {k} : index" for k in (0, 1, 2, 3, 9, 10, 20))
BUFFER = "memref<24xf64>"
PLACES = {
    "same": ("%P = arith.addi %i, %c0 : index", lambda i: i),
    "next": ("%P = arith.addi %i, %c1 : index", lambda i: i + 1),
    "around": (
        "%P1 = arith.addi %i, %c3 : index %P = arith.remui %P1, %c10 : index",
        lambda i: (i + 3) % 10,
    ),
    "before": (
        """%P1 = arith.subi %i, %c1 : index %P2 = arith.cmpi slt, %P1, %c0 : index
        %P = arith.select %P2, %c9, %P1 : index""",
        lambda i: (i - 1) % 10,
    ),
    "back": ("%P = arith.subi %c9, %i : index", lambda i: 9 - i),
    "half": ("%P = arith.divui %i, %c2 : index", lambda i: i // 2),
    "even": ("%P = arith.muli %i, %c2 : index", lambda i: 2 * i),
}
PAIRS = [("next", "same"), ("same", "next"), ("around", "back"), ("before", "same")]
PAIRS += [("even", "around"), ("half", "same"), ("same", "half"), ("same", "even")]


def step(read, write):
    """Return functions that set y[write(i)] from x[read(i)], with y apart from x and y being x."""
    name, calls = f"{read}_{write}", f"({BUFFER}, {BUFFER}) -> ()"
    body = f"""(%x: {BUFFER}, %y: {BUFFER}) {{ {CONSTANTS}
      scf.for %i = %c0 to %c10 step %c1 {{
        {PLACES[read][0].replace("%P", "%from")}
        {PLACES[write][0].replace("%P", "%to")}
        %a = memref.load %x[%from] : {BUFFER}
        %b = memref.load %y[%to] : {BUFFER}
        %n = arith.index_cast %i : index to i64
        %f = arith.sitofp %n : i64 to f64
        %p = arith.mulf %a, %b : f64
        %s = arith.addf %p, %f : f64
        memref.store %s, %y[%to] : {BUFFER}
      }}
      return
    }}"""
    in_place = body.replace(f", %y: {BUFFER}", "").replace("%y[", "%x[")
    return f"""func.func private @{name}_apart{body}
    func.func private @{name}_either{body}
    func.func private @{name}_in_place{in_place}
    func.func @run_{name}(%given: {BUFFER}, %wanted: {BUFFER}) {{
      %x = memref.alloca() : {BUFFER}
      %y = memref.alloca() : {BUFFER}
      memref.copy %given, %x : {BUFFER} to {BUFFER}
      memref.copy %wanted, %y : {BUFFER} to {BUFFER}
      func.call @{name}_apart(%x, %y) : {calls}
      func.call @{name}_either(%y, %x) : {calls}
      func.call @{name}_either(%x, %x) : {calls}
      func.call @{name}_in_place(%y) : ({BUFFER}) -> ()
      memref.copy %x, %given : {BUFFER} to {BUFFER}
      memref.copy %y, %wanted : {BUFFER} to {BUFFER}
      return
    }}"""


@pytest.fixture(scope="module")
def steps():
    return enzyme_mlir.compile("\n".join(step(*pair) for pair in PAIRS))


@pytest.mark.parametrize(("read", "write"), PAIRS)
def test_iterations_see_what_earlier_ones_stored(steps, read, write):
    x, y = given = RNG.uniform(-1, 1, (2, 24))
    found = [row.copy() for row in given]
    for source, target in [(x, y), (y, x), (x, x), (y, y)]:
        for i in range(10):
            to = PLACES[write][1](i)
            target[to] = source[PLACES[read][1](i)] * target[to] + i
    steps[f"run_{read}_{write}"](*found)
    np.testing.assert_array_equal(found, given)


def series(name, second_row, between=""):
    """Return a function of two loops on 20 lanes. `second_row` is where the second one reads."""
    return f"""func.func @{name}(%m: memref<?xf64>, %t: memref<?xf64>, %steps: index) {{ {CONSTANTS}
      scf.for %step = %c0 to %steps step %c1 {{
        scf.for %i = %c0 to %c3 step %c1 {{
          %row = arith.muli %i, %c20 : index
          %a = vector.load %m[%row] : memref<?xf64>, !lanes
          %b = arith.mulf %a, %a : !lanes
          vector.store %b, %t[%row] : memref<?xf64>, !lanes
        }}
        {between}
        scf.for %i = %c0 to %c2 step %c1 {{
          %row = arith.muli %i, %c20 : index
          {second_row}
          %b = arith.negf %a : !lanes
          vector.store %b, %m[%row] : memref<?xf64>, !lanes
        }}
      }}
      return
    }}"""


def shifted(distance):
    return f"""%at = arith.addi %row, %c{distance} : index
    %a = vector.load %t[%at] : memref<?xf64>, !lanes"""


SPREAD = "%s = memref.load %t[%c10] : memref<?xf64> %a = vector.broadcast %s : f64 to !lanes"
POKE = "%s = memref.load %t[%c9] : memref<?xf64> memref.store %s, %t[%c20] : memref<?xf64>"
SERIES = {
    "by_lane": ((shifted(20),), lambda t: t[20:]),
    "across_lanes": ((shifted(3),), lambda t: t[3:43]),
    "from_one_lane": ((SPREAD,), lambda t: t[10]),
    "interrupted": ((shifted(20), POKE), lambda t: np.append(t[9], t[21:])),
}


def test_lanes_that_meet_stay_together():
    functions = (series(name, *parts) for name, (parts, _) in SERIES.items())
    program = enzyme_mlir.compile("\n".join(["!lanes = vector<20xf64>", *functions]))
    for name, (_, read) in SERIES.items():
        wanted = RNG.uniform(0.5, 1.5, 60)
        program[name](found := wanted.copy(), np.zeros(60), 3)
        for _ in range(3):
            wanted[:40] = -read(wanted * wanted)
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("request_", ["fwddiff", "autodiff"])
def test_an_integrator_at_a_width_of_three_registers(request_):
    example = (Path(__file__).parents[2] / "examples" / "lorenz96.mlir").read_text()
    signature = "!state, !shadow, !state, !shadow, index"
    program = enzyme_mlir.compile(f"""!state = memref<8xf64> !shadow = memref<17x8xf64>
    {example.partition("// One column")[0]}
    func.func @wide(%x0: !state, %dx0: !shadow, %x: !state, %dx: !shadow, %steps: index) {{
      enzyme.{request_} @lorenz96(%x0, %dx0, %x, %dx, %steps) {{
        activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>,
                    #enzyme<activity enzyme_const>],
        ret_activity = [], width = 17
      }} : ({signature}) -> ()
      return
    }}""")

    def rates(x):
        return (np.roll(x, -1, -1) - np.roll(x, 2, -1)) * np.roll(x, 1, -1) - x + 8

    x0, seeds = RNG.normal(8, 1, 8), RNG.normal(size=(17, 8))
    x, h = x0 + 1e-30j * np.eye(8), 1e-4
    for _ in range(50):
        k1 = rates(x)
        k2 = rates(x + h / 2 * k1)
        k3 = rates(x + h / 2 * k2)
        x = x + h / 6 * (k1 + rates(x + h * k3) + 2 * (k2 + k3))
    columns, products, final = x.imag / 1e-30, np.zeros((17, 8)), np.empty(8)
    is_forward = request_ == "fwddiff"
    dx0, dx = (seeds.copy(), products) if is_forward else (products, seeds.copy())
    program["wide"](x0, dx0, final, dx, 50)
    np.testing.assert_allclose(final, x.real[0], rtol=1e-14)
    np.testing.assert_allclose(products, seeds @ (columns if is_forward else columns.T), atol=1e-13)
