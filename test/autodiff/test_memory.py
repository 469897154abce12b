"""Buffers: views, aliases, lifetimes, globals, and memory that has no shadow."""

import subprocess
import sys

import numpy as np
import pytest
from asking import ask, ask_batch, expanded, forward, program, reverse, run
from numpy.testing import assert_allclose, assert_array_equal

import enzyme_mlir

VECTOR = np.array([0.7, -0.4, 1.1, 0.3, 0.9, 0.5])


def check(source, *arguments, order=2):
    enzyme_mlir.check_derivatives(program(source), "f", *arguments, order=order)


def test_views_of_views():
    check(
        """
    !row = memref<3xf64, strided<[1], offset: ?>>
    !columns = memref<3x2xf64, strided<[1, 3]>>
    func.func @f(%a: memref<6xf64>, %k: index) -> f64 {
      %m = memref.expand_shape %a [[0, 1]] output_shape [2, 3] : memref<6xf64> into memref<2x3xf64>
      %row = memref.subview %m[%k, 0] [1, 3] [1, 1] : memref<2x3xf64> to !row
      %t = memref.transpose %m (i, j) -> (j, i) : memref<2x3xf64> to !columns
      %sizes = memref.alloca() : memref<2xindex>
      memref.store %c3, %sizes[%c0] : memref<2xindex>
      memref.store %c2, %sizes[%c1] : memref<2xindex>
      %r = memref.reshape %m(%sizes) : (memref<2x3xf64>, memref<2xindex>) -> memref<?x2xf64>
      scf.for %i = %c0 to %c3 step %c1 {
        %u = memref.load %t[%i, %c0] : !columns
        %v = memref.load %r[%i, %c1] : memref<?x2xf64>
        %p = arith.mulf %u, %v : f64
        memref.store %p, %row[%i] : !row
      }
      %flat = memref.collapse_shape %r [[0, 1]] : memref<?x2xf64> into memref<?xf64>
      %fixed = memref.cast %flat : memref<?xf64> to memref<6xf64>
      %y = memref.load %fixed[%c5] : memref<6xf64>
      return %y : f64
    }""",
        VECTOR,
        1,
    )


def test_stores_that_add_to_their_element_and_those_that_only_seem_to():
    def update(name, operands, between=""):
        return f"""
        scf.execute_region {{
          %old = memref.load %a[%k] : memref<6xf64>
          %other = memref.load %a[%c1] : memref<6xf64>
          %term = math.sin %other : f64
          {between}
          %new = arith.{name} {operands} : f64
          memref.store %new, %a[%k] : memref<6xf64>
          scf.yield
        }}
        func.call @mix(%a) : (memref<6xf64>) -> ()"""

    overwrite = "memref.store %term, %a[%c2] : memref<6xf64>"
    updates = [
        update(name, operands, between)
        for name in ("addf", "subf")
        for operands in ("%old, %term", "%term, %old")
        for between in ("", overwrite)
    ]
    source = f"""
    func.func private @mix(%a: memref<6xf64>) {{
      %u = memref.load %a[%c1] : memref<6xf64>
      %v = memref.load %a[%c2] : memref<6xf64>
      %w = math.atan2 %u, %v : f64
      memref.store %w, %a[%c1] : memref<6xf64>
      return
    }}
    func.func @f(%a: memref<6xf64>, %k: index) {{
      {"".join(updates)}
      return
    }}"""
    check(source, VECTOR, 2, order=1)


def test_a_buffer_that_grows_by_realloc():
    check(
        """
    func.func @f(%x: f64, %n: index) -> f64 {
      %first = memref.alloc(%c1) : memref<?xf64>
      memref.store %x, %first[%c0] : memref<?xf64>
      %last = scf.for %i = %c1 to %n step %c1 iter_args(%b = %first) -> memref<?xf64> {
        %size = arith.addi %i, %c1 : index
        %j = arith.subi %i, %c1 : index
        %grown = memref.realloc %b(%size) : memref<?xf64> to memref<?xf64>
        %u = memref.load %grown[%j] : memref<?xf64>
        %v = memref.load %grown[%c0] : memref<?xf64>
        %p = arith.mulf %u, %v : f64
        memref.store %p, %grown[%i] : memref<?xf64>
        scf.yield %grown : memref<?xf64>
      }
      %end = arith.subi %n, %c1 : index
      %y = memref.load %last[%end] : memref<?xf64>
      memref.dealloc %last : memref<?xf64>
      return %y : f64
    }""",
        0.9,
        5,
    )


STEPPING = """
func.func @f(%u: memref<?xf64>, %k: memref<?xf64>, %a: f64, %steps: index) -> f64 {
  %n = memref.dim %u, %c0 : memref<?xf64>
  %spare = memref.alloc(%n) : memref<?xf64>
  %r:3 = scf.for %t = %c0 to %steps step %c1 iter_args(%old = %u, %new = %spare, %e = %f0)
      -> (memref<?xf64>, memref<?xf64>, f64) {
    %local = memref.alloca() : memref<f64>
    memref.store %a, %local[] : memref<f64>
    scf.for %i = %c0 to %n step %c1 {
      %v = memref.load %old[%i] : memref<?xf64>
      %c = memref.load %k[%i] : memref<?xf64>
      %left = memref.load %local[] : memref<f64>
      %p = math.fma %v, %c, %left : f64
      %s = math.sin %p : f64
      memref.store %s, %new[%i] : memref<?xf64>
      memref.store %v, %local[] : memref<f64>
    }
    %end = memref.load %local[] : memref<f64>
    %sum = math.fma %end, %end, %e : f64
    scf.yield %new, %old, %sum : memref<?xf64>, memref<?xf64>, f64
  } {SCHEDULE}
  memref.copy %r#0, %k : memref<?xf64> to memref<?xf64>
  memref.dealloc %spare : memref<?xf64>
  return %r#2 : f64
}"""
ENABLE = "enzyme.enable_checkpointing = true"
BINOMIAL = f"{ENABLE}, enzyme.checkpoint_period = 3, enzyme.binomial_checkpointing"


@pytest.mark.parametrize("schedule", ["", ENABLE, BINOMIAL])
def test_swapped_buffers_and_an_input_that_is_overwritten_later(schedule):
    source, order = STEPPING.replace("SCHEDULE", schedule), 1 if schedule else 2
    check(source, VECTOR, VECTOR[::-1].copy(), 0.3, 11, order=order)


def test_a_checkpointed_loop_over_a_buffer_has_second_derivatives():
    source = f"""
    func.func @f(%u: memref<f64>, %n: index) {{
      scf.for %t = %c0 to %n step %c1 {{
        %v = memref.load %u[] : memref<f64>
        %s = math.sin %v : f64
        memref.store %s, %u[] : memref<f64>
      }} {{{BINOMIAL}}}
      return
    }}"""
    check(source, np.array(0.8), 9)


def test_checkpoints_inside_a_callee_a_loop_and_another_checkpointed_loop():
    inner = STEPPING.replace("SCHEDULE", BINOMIAL).replace("@f(", "private @g(")
    inner = inner.replace("-> f64 {", "-> f64 attributes {no_inline} {", 1)
    outer = f"""
    func.func @f(%u: memref<?xf64>, %a: f64, %n: index) -> f64 {{
      %size = memref.dim %u, %c0 : memref<?xf64>
      %y = scf.for %i = %c0 to %n step %c1 iter_args(%s = %a) -> f64 {{
        %k = memref.alloc(%size) : memref<?xf64>
        linalg.fill ins(%a : f64) outs(%k : memref<?xf64>)
        %e = func.call @g(%u, %k, %s, %i) : (memref<?xf64>, memref<?xf64>, f64, index) -> f64
        memref.dealloc %k : memref<?xf64>
        scf.yield %e : f64
      }} {{{ENABLE}}}
      return %y : f64
    }}"""
    check(inner + outer, VECTOR, 0.3, 6, order=1)


PEAK = """
import resource, sys
import numpy as np
import enzyme_mlir
size, steps = int(sys.argv[1]), int(sys.argv[2])
main = enzyme_mlir.compile(sys.stdin.read())["main"]
main(np.ones(size), np.zeros(size), 1.0, 2, 1.0)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
gradient = main(np.ones(size), np.zeros(size), 1.0, steps, 1.0)
grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
print(gradient, grown / (2**20 if sys.platform == "darwin" else 2**10))
"""


@pytest.mark.parametrize(
    ("size", "steps", "megabytes"), [(1000, 10_000, 4), (10_000, 100_000, 100)]
)
def test_checkpoints_bound_the_memory_of_a_long_adjoint(size, steps, megabytes):
    source = program(f"""
    func.func @f(%u: memref<?xf64>, %a: f64, %steps: index) -> f64 {{
      %n = memref.dim %u, %c0 : memref<?xf64>
      scf.for %t = %c0 to %steps step %c1 {{
        scf.for %i = %c0 to %n step %c1 {{
          %v = memref.load %u[%i] : memref<?xf64>
          %p = arith.mulf %a, %v : f64
          memref.store %p, %u[%i] : memref<?xf64>
        }}
      }} {{{ENABLE}}}
      %y = scf.for %i = %c0 to %n step %c1 iter_args(%s = %f0) -> f64 {{
        %v = memref.load %u[%i] : memref<?xf64>
        %t = arith.addf %s, %v : f64
        scf.yield %t : f64
      }}
      return %y : f64
    }}""")
    source = ask(source, "autodiff", "dup active const", "activenoneed")
    command = [sys.executable, "-c", PEAK, str(size), str(steps)]
    output = subprocess.run(command, input=source, capture_output=True, text=True, check=True)
    gradient, grown = map(float, output.stdout.split())
    assert gradient == size * steps
    assert grown < megabytes


def test_buffers_chosen_by_a_select_and_kept_in_a_buffer():
    check(
        """
    func.func @f(%a: memref<6xf64>, %b: memref<6xf64>) -> f64 {
      %table = memref.alloca() : memref<2xmemref<6xf64>>
      %first = memref.load %a[%c0] : memref<6xf64>
      %positive = arith.cmpf ogt, %first, %f0 : f64
      %chosen = arith.select %positive, %b, %a : memref<6xf64>
      memref.store %a, %table[%c0] : memref<2xmemref<6xf64>>
      memref.store %chosen, %table[%c1] : memref<2xmemref<6xf64>>
      %y = scf.for %i = %c0 to %c5 step %c1 iter_args(%s = %f1) -> f64 {
        %k = arith.remui %i, %c2 : index
        %m = memref.load %table[%k] : memref<2xmemref<6xf64>>
        %v = memref.load %m[%i] : memref<6xf64>
        %p = arith.mulf %s, %v : f64
        memref.store %p, %m[%c5] : memref<6xf64>
        scf.yield %p : f64
      }
      return %y : f64
    }""",
        VECTOR,
        VECTOR[::-1].copy(),
    )


def test_atomic_updates():
    check(
        """
    func.func @f(%a: memref<6xf64>, %bins: memref<2xf64>) -> f64 {
      scf.parallel (%i) = (%c0) to (%c6) step (%c1) {
        %k = arith.remui %i, %c2 : index
        %v = memref.load %a[%i] : memref<6xf64>
        %p = arith.mulf %v, %v : f64
        %unused = memref.atomic_rmw addf %p, %bins[%k] : (f64, memref<2xf64>) -> f64
      }
      %v = memref.load %a[%c0] : memref<6xf64>
      %old = memref.atomic_rmw addf %v, %bins[%c0] : (f64, memref<2xf64>) -> f64
      %other = memref.atomic_rmw mulf %old, %bins[%c1] : (f64, memref<2xf64>) -> f64
      return %other : f64
    }""",
        VECTOR,
        np.ones(2),
    )


SQUARES = program("""
func.func @f(%x: memref<?xf64>, %y: memref<?xf64>) {
  %n = memref.dim %x, %c0 : memref<?xf64>
  scf.for %i = %c0 to %n step %c1 {
    %v = memref.load %x[%i] : memref<?xf64>
    %p = arith.mulf %v, %v : f64
    memref.store %p, %y[%i] : memref<?xf64>
  }
  return
}""")


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("mode", [forward, reverse])
def test_one_buffer_in_two_slots(mode, width):
    x, dx = VECTOR.copy(), np.arange(6.0 * width).reshape((width, 6) if width > 1 else 6)
    expected = 2 * x * dx
    mode(SQUARES, "dup dup", width=width)(x, dx, x, dx)
    assert_allclose(x, VECTOR**2)
    assert_allclose(dx, expected)


@pytest.mark.parametrize("width", [1, 3])
def test_atomic_add_accumulates_atomically(width):
    source = ask(SQUARES, "autodiff", "dup dup", width=width, more="atomic_add = true")
    shape = (width, 6) if width > 1 else 6
    run(source)(VECTOR.copy(), dx := np.ones(shape), np.zeros(6), np.ones(shape))
    assert_allclose(dx, np.ones(shape) + 2 * VECTOR)
    assert "memref.atomic_rmw addf" in expanded(source)


@pytest.mark.parametrize("mode", [forward, reverse])
def test_dupnoneed_drops_the_primal_stores_only(mode):
    x, dx, y, dy = VECTOR.copy(), np.ones(6), np.full(6, 7.0), np.ones(6)
    mode(SQUARES, "dup dupnoneed")(x, dx, y, dy)
    assert_array_equal(y, 7)
    assert_allclose(dy if mode is forward else dx - 1, 2 * VECTOR)


@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("mode", [forward, reverse])
def test_a_shadow_of_the_wrong_shape_is_an_error_at_the_call(mode, width):
    lanes = (width,) if width > 1 else ()
    main, y = mode(SQUARES, "dup dup", width=width), np.zeros(6)
    with pytest.raises(enzyme_mlir.Error, match=r":\d+:\d+: .*shadow of argument 1 .* shape"):
        main(VECTOR.copy(), np.ones((*lanes, 6)), y, np.ones((*lanes, 5)))
    assert not y.any()


@pytest.mark.parametrize("activity", ["const const", "dup const", "const dup"])
def test_a_derivative_never_escapes_through_a_const_alias(activity):
    source = program("""
    func.func @f(%x: f64, %a: memref<1xf64>, %b: memref<1xf64>) -> f64 {
      memref.store %x, %a[%c0] : memref<1xf64>
      %y = memref.load %b[%c0] : memref<1xf64>
      return %y : f64
    }""")
    main, buffer = reverse(source, f"active {activity}", "activenoneed"), np.zeros(1)
    slots = [[buffer, np.zeros(1)][: 1 + (how == "dup")] for how in activity.split()]
    with pytest.raises(enzyme_mlir.Error, match="argument 1 and argument 2 overlap"):
        main(2.0, *slots[0], *slots[1], 1.0)
    slots[1][0] = np.zeros(1)
    assert main(2.0, *slots[0], *slots[1], 1.0) == 0


def test_globals_carry_derivatives_through_callees():
    check(
        """
    memref.global "private" @state : memref<2xf64> = dense<0.0>
    memref.global "private" constant @table : memref<2xf64> = dense<[2.0, 3.0]>
    func.func private @step(%i: index) attributes {no_inline} {
      %s = memref.get_global @state : memref<2xf64>
      %t = memref.get_global @table : memref<2xf64>
      %k = memref.load %t[%i] : memref<2xf64>
      %v = memref.load %s[%c0] : memref<2xf64>
      %p = arith.mulf %v, %k : f64
      %q = math.sin %p : f64
      memref.store %q, %s[%c0] : memref<2xf64>
      return
    }
    func.func @f(%x: f64) -> f64 {
      %s = memref.get_global @state : memref<2xf64>
      memref.store %x, %s[%c0] : memref<2xf64>
      scf.for %i = %c0 to %c2 step %c1 { func.call @step(%i) : (index) -> () }
      %y = memref.load %s[%c0] : memref<2xf64>
      return %y : f64
    }""",
        0.4,
    )


@pytest.mark.parametrize("mode", [forward, reverse])
def test_an_inactive_callee_clears_the_shadow_that_it_overwrites(mode):
    source = program("""
    func.func private @g(%a: memref<2xf64>) attributes {enzyme_inactive} {
      %v = memref.load %a[%c1] : memref<2xf64>
      memref.store %v, %a[%c0] : memref<2xf64>
      return
    }
    func.func @f(%a: memref<2xf64>) {
      func.call @g(%a) : (memref<2xf64>) -> ()
      return
    }""")
    mode(source, "dup")(a := np.array([1.0, 2]), da := np.array([3.0, 4]))
    assert_array_equal([a, da], [[2, 2], [0, 4]])


def test_ignore_derivatives_on_a_value_and_on_a_buffer():
    source = program("""
    func.func @f(%a: memref<f64>) -> f64 {
      %frozen = enzyme.ignore_derivatives %a : memref<f64> -> memref<f64>
      %u = memref.load %a[] : memref<f64>
      %v = memref.load %frozen[] : memref<f64>
      %w = enzyme.ignore_derivatives %u : f64 -> f64
      %p = arith.mulf %u, %v : f64
      %y = arith.mulf %p, %w : f64
      return %y : f64
    }""")
    assert forward(source, "dup", "dup")(np.array(3.0), np.array(1.0)) == (27, 9)


RETURNS = program("""
func.func @f(%x: f64, %n: index) -> memref<?xf64> {
  %b = memref.alloc(%n) : memref<?xf64>
  %s = arith.mulf %x, %x : f64
  linalg.fill ins(%s : f64) outs(%b : memref<?xf64>)
  memref.store %x, %b[%c0] : memref<?xf64>
  return %b : memref<?xf64>
}""")


def test_a_returned_buffer_has_the_layout_that_was_asked_for():
    value, tangent = forward(RETURNS, "dup const", "dup", 3)(2.0, np.array([1.0, 2, 3]), 2)
    assert_array_equal(value, [2, 4])
    assert_array_equal(tangent, [[1, 4], [2, 8], [3, 12]])
    x, expected = np.array([2.0, 3]), [[2, 4, 4], [3, 9, 9]]
    assert_array_equal(run(ask_batch(RETURNS, [2], [1]))(x, 3), expected)
    ragged = run(ask_batch(RETURNS, [2]))
    assert_array_equal(ragged(x, np.array([3, 3])), expected)
    with pytest.raises(enzyme_mlir.Error, match="results of different shapes"):
        ragged(x, np.array([3, 2]))


@pytest.mark.parametrize("layout", ["[1, 3]", "[?, ?], offset: ?"])
def test_a_shadow_may_have_its_lanes_innermost(layout):
    source = ask(SQUARES, "fwddiff", "dup dup", width=3)
    main = run(source.replace("memref<3x?xf64>", f"memref<3x?xf64, strided<{layout}>>"))
    dx, dy = np.arange(18.0).reshape(6, 3).T, np.zeros((6, 3)).T
    main(VECTOR.copy(), dx, np.zeros(6), dy)
    assert_allclose(dy, 2 * VECTOR * dx)


def test_a_shadow_that_cannot_be_reshaped_like_its_primal_is_an_error():
    source = program("""
    func.func @f(%a: memref<2x2xf64>) -> f64 {
      %flat = memref.collapse_shape %a [[0, 1]] : memref<2x2xf64> into memref<4xf64>
      %y = func.call @g(%flat) : (memref<4xf64>) -> f64
      return %y : f64
    }
    func.func private @g(%a: memref<4xf64>) -> f64 attributes {no_inline} {
      %y = memref.load %a[%c1] : memref<4xf64>
      return %y : f64
    }""")
    source = ask(source, "fwddiff", "dup", "dupnoneed", 3)
    main = run(source.replace("memref<3x2x2xf64>", "memref<3x2x2xf64, strided<[?, ?, ?]>>"))
    shadow = np.arange(12.0).reshape(3, 2, 2)
    assert_array_equal(main(np.zeros((2, 2)), shadow), [1, 5, 9])
    with pytest.raises(enzyme_mlir.Error, match="not contiguous"):
        main(np.zeros((2, 2)), shadow.transpose(0, 2, 1))
