"""A derivative takes its buffers for distinct where it can, and is right where they overlap."""

import numpy as np
import pytest
from asking import ask, program
from numpy.testing import assert_allclose

import enzyme_mlir
from enzyme_mlir.passes.manager import run_pipeline

VIEW = "memref<?xf64,strided<[?],offset:?>>"
SQUARES = program(f"""
memref.global "private" @table : memref<4xf64> = dense<[1.0, 2.0, 3.0, 4.0]>
func.func private @f(%x: {VIEW}, %y: {VIEW}) {{
  %n = memref.dim %x, %c0 : {VIEW}
  scf.for %i = %c0 to %n step %c1 {{
    %a = memref.load %x[%i] : {VIEW}
    %square = arith.mulf %a, %a : f64
    memref.store %square, %y[%i] : {VIEW}
  }}
  return
}}
func.func private @g(%x: memref<4xf64>, %n: index) -> f64 {{
  %table = memref.get_global @table : memref<4xf64>
  %sum = scf.for %i = %c0 to %n step %c1 iter_args(%s = %f1) -> f64 {{
    %a = memref.load %x[%i] : memref<4xf64>
    memref.store %f0, %table[%i] : memref<4xf64>
    %next = arith.mulf %s, %a : f64
    scf.yield %next : f64
  }}
  return %sum : f64
}}
func.func private @h(%s: f64, %x: memref<4xf64>, %n: index) -> f64 {{
  %product = call @g(%x, %n) : (memref<4xf64>, index) -> f64
  %y = arith.mulf %s, %product : f64
  return %y : f64
}}""")
ON_THE_GLOBAL = program("""
func.func @on_the_global(%n: index) -> f64 {
  %table = memref.get_global @table : memref<4xf64>
  %d = enzyme.autodiff @h(%f1, %table, %n, %f1) {
    activity = [#enzyme<activity enzyme_active>, #enzyme<activity enzyme_const>,
                #enzyme<activity enzyme_const>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  } : (f64, memref<4xf64>, index, f64) -> f64
  return %d : f64
}""")
PAIRS = {
    "apart": np.s_[:4, 4:8],
    "the same": np.s_[:4, :4],
    "shifted": np.s_[:4, 1:5],
    "interleaved": np.s_[::2, 1::2],
    "backwards and apart": np.s_[3::-1, :3:-1],
    "backwards into the other": np.s_[:4, 5:1:-1],
    "empty": np.s_[:0, :0],
}


@pytest.fixture(scope="module")
def compiled():
    module = enzyme_mlir.parse(ask(SQUARES, "autodiff", "dup dup"))
    run_pipeline(module.operation, ["enzyme-expand"])
    text = enzyme_mlir.to_text(module).strip().removeprefix("module {").removesuffix("}")
    assert "@diffef.distinct" in text
    activity = ", ".join(["#enzyme<activity enzyme_dup>"] * 4)
    kinds, names = ", ".join([VIEW] * 8), [f"%a{i}" for i in range(8)]
    return enzyme_mlir.compile(f"""{text}
      func.func @again({", ".join(f"{x}: {VIEW}" for x in names)}) {{
        enzyme.fwddiff @main({", ".join(names)}) {{activity = [{activity}], ret_activity = []}}
            : ({kinds}) -> ()
        return
      }}""")


def gradient(u, seed, first, second):
    """Step through the squares, and back."""
    u, du, read = u.copy(), seed.astype(u.dtype), []
    pairs = list(zip(np.arange(8)[first], np.arange(8)[second], strict=True))
    for i, j in pairs:
        read.append(u[i])
        u[j] = u[i] ** 2
    for i, j in reversed(pairs):
        adjoint, du[j] = du[j], 0
        du[i] += 2 * read.pop() * adjoint
    return du


@pytest.mark.parametrize("pair", PAIRS)
def test_any_overlap_and_a_second_derivative(compiled, pair):
    u, seed, direction = np.random.default_rng(0).uniform(0.5, 1, (3, 8))
    wanted = gradient(u + 1e-30j * direction, seed, *PAIRS[pair])
    arrays = u.copy(), seed.copy()
    compiled["main"](*(x[part] for part in PAIRS[pair] for x in arrays))
    assert_allclose(arrays[1], wanted.real)
    arrays = u, direction, seed, np.zeros(8)
    compiled["again"](*(x[part] for part in PAIRS[pair] for x in arrays))
    assert_allclose(arrays[3], wanted.imag * 1e30)


def test_a_shadow_may_lie_amid_its_primal(compiled):
    """As in C, only the loop says how much of `y` and `dy` is meant."""
    x, dx, both = np.array([3.0, 4.0]), np.zeros(2), np.array([0.0, 0.0, 1.0, 1.0, 5.0, 5.0])
    compiled["main"](x, dx, both[:4], both[2:])
    assert (dx.tolist(), both.tolist()) == ([6, 8], [9, 16, 0, 0, 5, 5])


def test_an_argument_that_is_a_global():
    module = enzyme_mlir.parse(SQUARES + ON_THE_GLOBAL)
    run_pipeline(module.operation, ["enzyme-expand"])
    assert enzyme_mlir.compile(module)["on_the_global"](4) == 24


def helped(*calls):
    """Return a program whose request is in a private function, which gets these arguments."""
    source = ask(
        SQUARES.partition("\nfunc.func private @g")[0], "autodiff", "dup dup", name="helper"
    )
    source = source.replace("func.func @helper", "func.func private @helper")
    parameters = ", ".join(f"%{x}: {VIEW}" for x in ("x", "dx", "y", "dy"))
    body = "\n".join(f"call @helper({x}) : ({', '.join([VIEW] * 4)}) -> ()" for x in calls)
    source = source[source.index("func.func") :]
    return enzyme_mlir.compile(f"{source}func.func @main({parameters}) {{\n{body}\nreturn\n}}")


def test_a_helper_that_gets_distinct_buffers_tapes_nothing():
    assert "taped" not in helped("%x, %dx, %y, %dy").text("remarks")


def test_a_helper_that_may_not_has_both_versions():
    compiled = helped("%x, %dx, %y, %dy", "%x, %dx, %x, %dx")
    taped = [x for x in compiled.text("remarks").splitlines() if "taped" in x]
    assert [x.endswith("(in the version for buffers that overlap)") for x in taped] == [True]
    x, dx = np.array([3.0]), np.zeros(1)
    compiled["main"](x, dx, np.zeros(1), np.ones(1))
    assert (x, dx) == (9, 36)
