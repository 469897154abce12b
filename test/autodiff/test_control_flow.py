"""Loops, branches and calls, in both modes, at width 3, batched, and differentiated twice."""

import numpy as np
import pytest
from asking import ask, ask_batch, expanded, program, reverse, run
from numpy.testing import assert_allclose, assert_array_equal

import enzyme_mlir

VECTOR = np.array([0.7, -0.4, 1.1, 0.3, 0.9])


def check(source, *arguments, order=2):
    enzyme_mlir.check_derivatives(program(source), "f", *arguments, order=order)


BOUNDS = """
func.func @f(%x: f64, %y: f64, %lower: T, %upper: T, %step: T) -> (f64, f64) {
  %r:2 = scf.for UNSIGNED %i = %lower to %upper step %step
      iter_args(%a = %x, %b = %y) -> (f64, f64) : T {
    %k = arith.sitofp %i : T to f64
    %s = math.sin %a : f64
    %t = arith.mulf %k, %y : f64
    %u = math.cos %t : f64
    %v = math.fma %s, %b, %u : f64
    scf.yield %v, %a : f64, f64
  }
  return %r#0, %r#1 : f64, f64
}"""


@pytest.mark.parametrize("bounds", [(0, 4, 1), (-3, 5, 3), (2, 2, 1), (5, -1, 2), (-100, 100, 23)])
def test_a_loop_with_any_bounds_and_swapped_carries(bounds):
    check(BOUNDS.replace("UNSIGNED", "").replace("T", "i8"), 0.4, 0.3, *bounds, order=1)


def test_a_loop_that_compares_unsigned():
    check(BOUNDS.replace("UNSIGNED", "unsigned").replace("T", "i8"), 0.4, 0.3, 100, -106, 20)


def test_the_hardest_small_case():
    """A run-time bound, and a buffer that is updated in place through a scratch buffer."""
    check(
        """
    func.func @f(%a: memref<?xf64>, %steps: index) {
      %n = memref.dim %a, %c0 : memref<?xf64>
      %scratch = memref.alloc(%n) : memref<?xf64>
      scf.for %t = %c0 to %steps step %c1 {
        scf.for %i = %c1 to %n step %c1 {
          %j = arith.subi %i, %c1 : index
          %u = memref.load %a[%i] : memref<?xf64>
          %v = memref.load %a[%j] : memref<?xf64>
          %p = arith.mulf %u, %v : f64
          memref.store %p, %scratch[%i] : memref<?xf64>
        }
        scf.for %i = %c1 to %n step %c1 {
          %p = memref.load %scratch[%i] : memref<?xf64>
          %s = math.cos %p : f64
          memref.store %s, %a[%i] : memref<?xf64>
        }
      }
      memref.dealloc %scratch : memref<?xf64>
      return
    }""",
        VECTOR,
        4,
    )


def test_a_ragged_nest_with_a_branch_and_a_while_inside():
    check(
        """
    func.func @f(%a: memref<5xf64>, %x: f64) -> f64 {
      %r = scf.for %i = %c0 to %c5 step %c1 iter_args(%s = %x) -> f64 {
        %inner = scf.for %j = %c0 to %i step %c1 iter_args(%p = %s) -> f64 {
          %v = memref.load %a[%j] : memref<5xf64>
          %positive = arith.cmpf ogt, %v, %f0 : f64
          %q = scf.if %positive -> f64 {
            %w = scf.while (%z = %v) : (f64) -> f64 {
              %grown = math.exp %z : f64
              %small = arith.cmpf olt, %grown, %f5 : f64
              scf.condition(%small) %grown : f64
            } do {
            ^bb0(%z: f64):
              scf.yield %z : f64
            }
            %m = arith.divf %p, %w : f64
            scf.yield %m : f64
          } else {
            %m = arith.mulf %p, %v : f64
            memref.store %m, %a[%i] : memref<5xf64>
            scf.yield %x : f64
          }
          scf.yield %q : f64
        }
        scf.yield %inner : f64
      }
      return %r : f64
    }""",
        VECTOR,
        0.8,
    )


@pytest.mark.parametrize("case", [0, 2, 9])
def test_a_switch_and_a_region_with_blocks(case):
    check(
        """
    func.func @f(%x: f64, %k: index) -> f64 {
      %s = scf.index_switch %k -> f64
      case 0 { %a = math.sin %x : f64
               scf.yield %a : f64 }
      case 2 { scf.yield %f2 : f64 }
      default { %a = arith.mulf %x, %x : f64
                scf.yield %a : f64 }
      %r = scf.execute_region -> f64 {
        %big = arith.cmpf ogt, %s, %f1 : f64
        cf.cond_br %big, ^big, ^small
      ^big:
        %a = arith.mulf %s, %x : f64
        scf.yield %a : f64
      ^small:
        %b = math.exp %s : f64
        scf.yield %b : f64
      }
      return %r : f64
    }""",
        0.6,
        case,
        order=1,
    )


@pytest.mark.parametrize("x", [0.3, 0.9, 2.5])
def test_an_irreducible_loop_with_two_exits(x):
    check(
        """
    func.func @f(%x: f64) -> f64 {
      %low = arith.cmpf olt, %x, %f1 : f64
      cf.cond_br %low, ^a(%x : f64), ^b(%x : f64)
    ^a(%u: f64):
      %v = math.fma %u, %x, %f1 : f64
      %done = arith.cmpf ogt, %v, %f4 : f64
      cf.cond_br %done, ^early, ^b(%v : f64)
    ^b(%w: f64):
      %z = math.fma %w, %w, %x : f64
      %more = arith.cmpf olt, %z, %f5 : f64
      cf.cond_br %more, ^a(%z : f64), ^late
    ^early:
      %e = math.sin %v : f64
      return %e : f64
    ^late:
      return %z : f64
    }""",
        x,
        order=2 if x < 0.5 else 1,
    )


def test_affine_loops_conditions_and_reductions():
    check(
        """
    func.func @f(%a: memref<5xf64>, %n: index) -> f64 {
      affine.for %i = 1 to %n {
        affine.if affine_set<(i) : (i - 2 >= 0)>(%i) {
          %u = affine.load %a[%i] : memref<5xf64>
          %v = affine.load %a[%i - 2] : memref<5xf64>
          %p = arith.mulf %u, %v : f64
          affine.store %p, %a[%i] : memref<5xf64>
        }
      }
      %r = affine.parallel (%i) = (0) to (5) reduce ("mulf") -> f64 {
        %v = affine.load %a[%i] : memref<5xf64>
        affine.yield %v : f64
      }
      return %r : f64
    }""",
        VECTOR,
        5,
    )


SHARED_READS = """
func.func @f(%x: memref<5xf64>, %y: memref<4x4xf64>) -> (f64, f64) {
  %r:2 = scf.parallel (%i, %j) = (%c0, %c0) to (%c4, %c4) step (%c1, %c2)
      init (%f0, %f0) -> (f64, f64) {
    %u = memref.load %x[%i] : memref<5xf64>
    %v = memref.load %x[%c4] : memref<5xf64>
    %p = arith.mulf %u, %v : f64
    memref.store %p, %y[%i, %j] : memref<4x4xf64>
    scf.reduce(%p, %u : f64, f64) {
    ^bb0(%a: f64, %b: f64):
      %s = arith.addf %a, %b : f64
      scf.reduce.return %s : f64
    }, {
    ^bb0(%a: f64, %b: f64):
      %s = arith.maximumf %a, %b : f64
      scf.reduce.return %s : f64
    }
  }
  return %r#0, %r#1 : f64, f64
}"""


def test_a_parallel_loop_with_shared_reads_and_two_reductions():
    check(SHARED_READS, VECTOR, np.ones((4, 4)))


def test_forall_on_buffers_and_on_tensors():
    check(
        """
    func.func @f(%a: memref<5xf64>, %t: tensor<4xf64>) -> tensor<4xf64> {
      scf.forall (%i) = (1) to (5) step (2) {
        %v = memref.load %a[%i] : memref<5xf64>
        %s = math.sin %v : f64
        memref.store %s, %a[%i] : memref<5xf64>
      }
      %r = scf.forall (%i) in (2) shared_outs(%o = %t) -> tensor<4xf64> {
        %v = memref.load %a[%i] : memref<5xf64>
        %part = tensor.extract_slice %o[%i] [2] [2] : tensor<4xf64> to tensor<2xf64>
        %k = tensor.splat %v : tensor<2xf64>
        %p = arith.mulf %part, %k : tensor<2xf64>
        scf.forall.in_parallel {
          tensor.parallel_insert_slice %p into %o[%i] [2] [2] : tensor<2xf64> into tensor<4xf64>
        }
      }
      return %r : tensor<4xf64>
    }""",
        VECTOR,
        VECTOR[:4].copy(),
    )


def test_mutual_recursion_that_writes_memory_between_its_calls():
    check(
        """
    func.func private @g(%a: memref<5xf64>, %n: index, %x: f64) -> f64 {
      %v = memref.load %a[%n] : memref<5xf64>
      %p = arith.mulf %v, %x : f64
      %first = func.call @f(%a, %n, %p) : (memref<5xf64>, index, f64) -> f64
      %s = math.sin %first : f64
      memref.store %s, %a[%n] : memref<5xf64>
      %second = func.call @f(%a, %n, %s) : (memref<5xf64>, index, f64) -> f64
      %r = math.fma %second, %v, %first : f64
      return %r : f64
    }
    func.func @f(%a: memref<5xf64>, %n: index, %x: f64) -> f64 {
      %end = arith.cmpi eq, %n, %c0 : index
      %r = scf.if %end -> f64 {
        scf.yield %x : f64
      } else {
        %m = arith.subi %n, %c1 : index
        %y = func.call @g(%a, %m, %x) : (memref<5xf64>, index, f64) -> f64
        scf.yield %y : f64
      }
      return %r : f64
    }""",
        VECTOR,
        3,
        0.8,
    )


@pytest.mark.parametrize("attributes", ["", "attributes {no_inline}"])
def test_callees_that_return_new_memory_and_views(attributes):
    check(
        f"""
    !tail = memref<2xf64, strided<[1], offset: 3>>
    func.func private @squares(%a: memref<5xf64>) -> memref<5xf64> {attributes} {{
      %b = memref.alloc() : memref<5xf64>
      scf.for %i = %c0 to %c5 step %c1 {{
        %v = memref.load %a[%i] : memref<5xf64>
        %p = arith.mulf %v, %v : f64
        memref.store %p, %b[%i] : memref<5xf64>
      }}
      return %b : memref<5xf64>
    }}
    func.func private @tail(%a: memref<5xf64>) -> !tail {attributes} {{
      %t = memref.subview %a[3] [2] [1] : memref<5xf64> to memref<2xf64, strided<[1], offset: 3>>
      return %t : memref<2xf64, strided<[1], offset: 3>>
    }}
    func.func @f(%a: memref<5xf64>) {{
      scf.for %i = %c0 to %c2 step %c1 {{
        %b = func.call @squares(%a) : (memref<5xf64>) -> memref<5xf64>
        %t = func.call @tail(%b) : (memref<5xf64>) -> memref<2xf64, strided<[1], offset: 3>>
        %v = memref.load %t[%i] : memref<2xf64, strided<[1], offset: 3>>
        memref.store %v, %a[%c4] : memref<5xf64>
        memref.dealloc %b : memref<5xf64>
      }}
      return
    }}""",
        VECTOR,
    )


def test_a_long_chain_of_calls_and_a_deep_nest_of_loops():
    calls = ["func.func private @g0(%x: f64) -> f64 { return %x : f64 }"]
    for i in range(1, 2001):
        calls.append(
            f"func.func private @g{i}(%x: f64) -> f64 {{ %y = call @g{i - 1}(%x) : (f64) -> f64"
            f"  %z = arith.mulf %y, %x : f64  return %z : f64 }}"
        )
    depth = 100
    nest = "".join(
        f"%r{i} = scf.for %i{i} = %c0 to %n step %c1 iter_args(%a{i + 1} = %a{i}) -> f64 {{\n"
        for i in range(depth)
    )
    nest += f"%r{depth} = func.call @g2000(%a{depth}) : (f64) -> f64\n"
    nest += "".join(f"scf.yield %r{i + 1} : f64 }}\n" for i in reversed(range(depth)))
    f = f"func.func @f(%a0: f64, %n: index) -> f64 {{\n{nest}return %r0 : f64 }}"
    source = "\n".join(calls) + program(f)
    assert "scf.for" in expanded(ask(source, "autodiff", "active const", "activenoneed", 2))


def test_a_batch_never_runs_a_branch_for_an_element_that_does_not_take_it():
    source = program("""
    func.func @f(%k: index, %table: memref<3xf64>, %hits: memref<index>) -> f64 {
      %inside = arith.cmpi ult, %k, %c3 : index
      %r = scf.if %inside -> f64 {
        %rest = arith.subi %c3, %k : index
        %q = arith.divui %c6, %rest : index
        memref.store %q, %hits[] : memref<index>
        %v = memref.load %table[%k] : memref<3xf64>
        scf.yield %v : f64
      } else { scf.yield %f5 : f64 }
      return %r : f64
    }""")
    hits = np.zeros(4, np.int64)
    found = run(ask_batch(source, [4], [1]))(np.array([2, 3, 0, 2**40]), VECTOR[:3].copy(), hits)
    assert_array_equal(found, [1.1, 5, 0.7, 5])
    assert_array_equal(hits, [6, 0, 2, 0])


GROWTH = program("""
func.func @f(%x: f64, %n: index) -> f64 {
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%p = %x) -> f64 {
    %q = arith.mulf %p, %x : f64
    scf.yield %q : f64
  }
  return %y : f64
}""")


@pytest.mark.parametrize("shape", [[4], [2, 2], ["?"]])
def test_a_batch_of_gradients_with_a_trip_count_for_each_element(shape):
    main = run(
        ask_batch(ask(GROWTH, "autodiff", "active const", "activenoneed", name="g"), shape, (), "g")
    )
    x, n = np.array([0.5, 2, 3, 1.5]), np.array([3, 0, 1, 7])
    extents = [4] if shape == ["?"] else shape
    found = main(x.reshape(extents), n.reshape(extents), np.ones(extents))
    assert_allclose(found.ravel(), (n + 1) * x**n)


def test_a_batch_that_writes_shared_memory_runs_its_elements_in_order():
    source = program("""
    func.func @f(%x: f64, %total: memref<f64>) -> f64 {
      %old = memref.load %total[] : memref<f64>
      %new = math.fma %old, %f2, %x : f64
      memref.store %new, %total[] : memref<f64>
      return %old : f64
    }""")
    total = np.zeros(())
    assert_array_equal(run(ask_batch(source, [3], [1]))(np.array([1.0, 2, 3]), total), [0, 1, 4])
    assert total == 11


def test_a_width_runs_the_primal_once():
    source = program("""
    func.func @f(%x: f64, %runs: memref<index>) -> f64 {
      %old = memref.load %runs[] : memref<index>
      %new = arith.addi %old, %c1 : index
      memref.store %new, %runs[] : memref<index>
      %y = arith.mulf %x, %x : f64
      return %y : f64
    }""")
    runs = np.zeros((), np.int64)
    found = reverse(source, "active const", "activenoneed", 3)(2.0, runs, np.array([1.0, 2, 3]))
    assert_array_equal(found, [4, 8, 12])
    assert runs == 1
