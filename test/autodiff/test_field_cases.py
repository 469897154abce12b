"""Kinds of fault that users of automatic differentiation have met, each with its known answer."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from asking import ask, ask_batch, forward, program, reverse, run
from numpy.testing import assert_allclose, assert_array_equal

import enzyme_mlir


def array(*values):
    return np.array(values, dtype=float)


def scalar(body, arguments="%x: f64"):
    return program(f"func.func @f({arguments}) -> f64 {{\n{body}\nreturn %y : f64\n}}")


def gradients(source, *point, **options):
    """Return the gradient by reverse mode, having checked that forward mode agrees."""
    count = len(point)
    found = reverse(source, "active " * count, "activenoneed", **options)(*point, 1.0)
    tangent = forward(source, "dup " * count, "dupnoneed", **options)
    for direction, expected in zip(np.eye(count), np.atleast_1d(found), strict=True):
        assert tangent(*itertools.chain(*zip(point, direction, strict=True))) == expected
    return found


PRODUCT = program("""
func.func @f(%x: memref<?xf64>, %y: memref<?xf64>, %z: memref<?xf64>) {
  %n = memref.dim %z, %c0 : memref<?xf64>
  scf.for %i = %c0 to %n step %c1 {
    %a = memref.load %x[%i] : memref<?xf64>
    %b = memref.load %y[%i] : memref<?xf64>
    %p = arith.mulf %a, %b : f64
    memref.store %p, %z[%i] : memref<?xf64>
  }
  return
}""")


def test_reverse_adds_to_input_shadows_and_consumes_output_shadows():
    main = reverse(PRODUCT, "const dup dup")
    dy, z, dz = array(1, 1, 1), np.zeros(3), array(10, 20, 30)
    main(array(1, 2, 3), array(4, 5, 6), dy, z, dz)
    assert_array_equal([dy, z, dz], [[11, 41, 91], [4, 10, 18], [0, 0, 0]])
    main(array(), array(), dy[:0], z[:0], dz[:0])
    assert_array_equal(dy, [11, 41, 91])


def test_a_returned_buffer_marked_const_keeps_its_derivative():
    source = program("""
    func.func @f(%y: memref<2xf64>, %x: memref<2xf64>) -> memref<2xf64> {
      scf.for %i = %c0 to %c2 step %c1 {
        %a = memref.load %x[%i] : memref<2xf64>
        %p = arith.mulf %a, %f3 : f64
        memref.store %p, %y[%i] : memref<2xf64>
      }
      return %y : memref<2xf64>
    }""")
    dx = np.zeros(2)
    result = reverse(source, "dup dup", "const")(np.zeros(2), array(1, 2), array(5, 6), dx)
    assert_array_equal([dx, result], [[3, 6], [15, 18]])


@pytest.mark.parametrize("width", [1, 3])
def test_an_active_value_passes_through_const_memory(width):
    source = scalar(
        """%s = arith.mulf %x, %x : f64
        memref.store %s, %tmp[%c0] : memref<?xf64>
        scf.for %i = %c0 to %n step %c1 { memref.store %f0, %tmp[%c1] : memref<?xf64> }
        %t = memref.load %tmp[%c0] : memref<?xf64>
        %y = arith.mulf %f3, %t : f64""",
        "%x: f64, %tmp: memref<?xf64>, %n: index",
    )
    seed = np.ones(width) if width > 1 else 1.0
    gradient = reverse(source, "active const const", "activenoneed", width)
    tangent = forward(source, "dup const const", "dupnoneed", width)
    assert_array_equal(gradient(2.0, np.zeros(2), 1, seed), 12 * seed)
    assert_array_equal(tangent(2.0, seed, np.zeros(2), 1), 12 * seed)


def test_a_value_shared_by_a_parallel_loop_gets_its_whole_sum():
    source = program("""
    func.func @f(%a: f64, %x: memref<?xf64>, %out: memref<?xf64>) {
      %n = memref.dim %x, %c0 : memref<?xf64>
      scf.parallel (%i) = (%c0) to (%n) step (%c1) {
        %v = memref.load %x[%i] : memref<?xf64>
        %p = arith.mulf %a, %v : f64
        memref.store %p, %out[%i] : memref<?xf64>
      }
      return
    }""")
    main, x = reverse(source, "active const dup"), np.arange(1.0, 1025)
    assert {main(2.0, x, np.zeros(1024), np.ones(1024)) for _ in range(50)} == {524800}


ENABLE = "enzyme.enable_checkpointing = true"
SCHEDULES = [
    "",
    ENABLE,
    *(f"{ENABLE}, enzyme.checkpoint_period = {k}" for k in (1, 2, 3, 20)),
    *(
        f"{ENABLE}, enzyme.checkpoint_period = {k}, enzyme.binomial_checkpointing"
        for k in (2, 3, 20)
    ),
]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_checkpoint_schedule_gives_the_same_gradient(schedule):
    source = scalar(
        f"""%y = scf.for %i = %c0 to %n step %c1 iter_args(%s = %f1) -> f64 {{
          %c = memref.load %cs[%i] : memref<7xf64>
          %p = arith.mulf %a, %s : f64
          %q = arith.addf %p, %c : f64
          scf.yield %q : f64
        }} {{{schedule}}}""",
        "%a: f64, %cs: memref<7xf64>, %n: index",
    )
    main, c = reverse(source, "active const const", "active"), np.arange(1.0, 8)
    assert main(2.0, c, 7, 1.0) == (375, 970)
    assert [main(2.0, c, n, 1.0) for n in (0, 1, 2)] == [(1, 0), (3, 1), (8, 5)]


def test_the_squared_modulus_of_a_complex_product():
    source = scalar(
        """%z = complex.create %a, %b : complex<f64>
        %k = complex.create %f3, %f4 : complex<f64>
        %p = complex.mul %z, %k : complex<f64>
        %r = complex.abs %p : complex<f64>
        %y = arith.mulf %r, %r : f64""",
        "%a: f64, %b: f64",
    )
    assert_allclose(reverse(source, "active active", "active")(1.0, 2.0, 1.0), [125, 50, 100])


def test_stable_softplus():
    source = scalar("""%m = arith.maximumf %x, %f0 : f64
        %a = math.absf %x : f64
        %n = arith.negf %a : f64
        %e = math.exp %n : f64
        %l = math.log1p %e : f64
        %y = arith.addf %m, %l : f64""")
    assert [gradients(source, x) for x in (-1000.0, 0.0, 1000.0)] == [0, 0.5, 1]


def test_a_product_with_zeros():
    source = scalar(
        """%y = scf.parallel (%i) = (%c0) to (%c3) step (%c1) init (%f1) -> f64 {
          %v = memref.load %x[%i] : memref<3xf64>
          scf.reduce(%v : f64) {
          ^bb0(%a: f64, %b: f64):
            %p = arith.mulf %a, %b : f64
            scf.reduce.return %p : f64
          }
        }""",
        "%x: memref<3xf64>",
    )
    main = reverse(source, "dup", "activenoneed")
    for x, expected in ((array(2, 0, 5), [0, 10, 0]), (array(0, 0, 5), [0, 0, 0])):
        main(x, dx := np.zeros(3), 1.0)
        assert_array_equal(dx, expected)


def test_powers_at_zero_and_of_negative_numbers():
    power = scalar("%y = math.powf %x, %e : f64", "%x: f64, %e: f64")
    assert gradients(power, 0.0, 2.0) == (0, 0)
    assert gradients(power, 0.0, 1.0) == (1, 0)
    assert reverse(power, "active const", "activenoneed")(-2.0, 3.0, 1.0) == 12
    integer = scalar("%y = math.fpowi %x, %n : f64, i32", "%x: f64, %n: i32")
    assert reverse(integer, "active const", "activenoneed")(0.0, 0, 1.0) == 0


def test_strong_zero_keeps_a_nan_out_of_the_branch_not_taken():
    start = "%c = arith.cmpf ogt, %x, %f0 : f64\n%d = arith.mulf %f2, %x : f64\n"
    selected = scalar(start + "%s = math.sqrt %x : f64\n%y = arith.select %c, %s, %d : f64")
    branched = scalar(
        start
        + """%y = scf.if %c -> f64 {
          %s = math.sqrt %x : f64
          scf.yield %s : f64
        } else { scf.yield %d : f64 }"""
    )
    assert gradients(selected, -1.0, more="strong_zero = true") == 2
    assert gradients(branched, -1.0) == 2
    batched = ask_batch(ask(branched, "autodiff", "active", "activenoneed", name="g"), [2], (), "g")
    assert_array_equal(run(batched)(array(-1, 4), array(1, 1)), [2, 0.25])


def test_strong_zero_at_the_tip_of_a_cone():
    source = scalar(
        """%p = arith.mulf %a, %a : f64
        %q = arith.mulf %b, %b : f64
        %s = arith.addf %p, %q : f64
        %r = math.sqrt %s : f64
        %y = arith.mulf %r, %r : f64""",
        "%a: f64, %b: f64",
    )
    assert gradients(source, 0.0, 0.0, more="strong_zero = true") == (0, 0)


def test_each_seed_gets_its_own_lane():
    source = scalar("%y = arith.mulf %a, %b : f64", "%a: f64, %b: f64")
    found = reverse(source, "active active", "activenoneed", 2)(2.0, 5.0, array(1, 10))
    assert_array_equal(found, [[5, 50], [2, 20]])


def test_width_batch_and_separate_calls_agree():
    source = program("""
    func.func @f(%u: tensor<2xf64>) -> tensor<2xf64> {
      %a = tensor.extract %u[%c0] : tensor<2xf64>
      %b = tensor.extract %u[%c1] : tensor<2xf64>
      %p = arith.mulf %a, %b : f64
      %s = arith.addf %a, %b : f64
      %r = tensor.from_elements %p, %s : tensor<2xf64>
      return %r : tensor<2xf64>
    }""")
    u, seeds, expected = array(2, 3), np.eye(2), [[3, 1], [2, 1]]
    single = ask(source, "fwddiff", "dup", "dupnoneed", name="g")
    assert_array_equal(forward(source, "dup", "dupnoneed", 2)(u, seeds), expected)
    assert_array_equal(run(ask_batch(single, [2], [0], "g"))(u, seeds), expected)
    assert_array_equal([enzyme_mlir.compile(single)["g"](u, seed) for seed in seeds], expected)


@pytest.mark.parametrize("op", ["fwddiff", "autodiff"])
def test_the_number_of_ops_does_not_depend_on_the_width(op):
    counts = []
    for width in (7, 64):
        module = enzyme_mlir.compile(ask(PRODUCT, op, "dup dup dup", width=width))
        counts.append(module.text("mlir").count("\n"))
    assert counts[0] == counts[1]


def test_a_hessian_by_width_2_over_reverse():
    source = program("""
    func.func @f(%x: tensor<2xf64>) -> f64 {
      %s0 = tensor.extract_slice %x[0] [1] [1] : tensor<2xf64> to tensor<f64>
      %s1 = tensor.extract_slice %x[1] [1] [1] : tensor<2xf64> to tensor<f64>
      %a = arith.mulf %s0, %s0 : tensor<f64>
      %b = arith.mulf %s1, %s1 : tensor<f64>
      %c = arith.addf %a, %b : tensor<f64>
      %d = arith.mulf %c, %s1 : tensor<f64>
      %y = tensor.extract %d[] : tensor<f64>
      return %y : f64
    }""")
    gradient = ask(source, "autodiff", "active", "activenoneed", name="g")
    main = forward(gradient, "dup const", "dupnoneed", 2, callee="g")
    assert_array_equal(main(array(1, 2), np.eye(2), 1.0), [[4, 2], [2, 12]])


LOOPS = {
    "for": """%y = scf.for %i = %c0 to %n step %c1 iter_args(%p = %f1) -> f64 {
      %q = arith.mulf %p, %x : f64
      scf.yield %q : f64
    }""",
    "while": """%k, %y = scf.while (%i = %c0, %p = %f1) : (index, f64) -> (index, f64) {
      %more = arith.cmpi slt, %i, %n : index
      scf.condition(%more) %i, %p : index, f64
    } do {
    ^bb0(%i: index, %p: f64):
      %j = arith.addi %i, %c1 : index
      %q = arith.mulf %p, %x : f64
      scf.yield %j, %q : index, f64
    }""",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_fifth_power_in_every_mix_of_modes(loop):
    source, expected = scalar(LOOPS[loop], "%x: f64, %n: index"), {}
    for order, value in ((1, 80), (2, 160), (3, 240)):
        for modes in map("".join, itertools.product("FR", repeat=order)):
            inner = f"f{modes[:-1]}"
            if modes[-1] == "F":
                source = ask(source, "fwddiff", "dup const", "dupnoneed", 1, "", inner, f"d{modes}")
                call = f"func.call @d{modes}(%x, %f1, %n) : (f64, f64, index) -> f64"
            else:
                arguments = ("active const", "activenoneed", 1, "", inner, f"d{modes}")
                source = ask(source, "autodiff", *arguments)
                call = f"func.call @d{modes}(%x, %n, %f1) : (f64, index, f64) -> f64"
            source += scalar(f"%y = {call}", "%x: f64, %n: index").replace("@f(", f"@f{modes}(")
            expected[f"f{modes}"] = value
    compiled = enzyme_mlir.compile(source)
    assert {name: compiled[name](2.0, 5) for name in expected} == expected


def test_a_batch_of_batches():
    source = scalar("%s = arith.mulf %x, %x : f64\n%y = arith.addf %s, %f1 : f64")
    x, expected = np.arange(1.0, 7).reshape(2, 3), [[2, 5, 10], [17, 26, 37]]
    assert_array_equal(run(ask_batch(ask_batch(source, [3], name="g"), [2], (), "g"))(x), expected)
    assert_array_equal(run(ask_batch(source, [2, 3]))(x), expected)


def test_a_shared_operand_gets_the_sum_of_its_gradients():
    source = scalar(
        "%s = arith.mulf %x, %x : f64\n%y = arith.mulf %w, %s : f64", "%w: f64, %x: f64"
    )
    main = reverse(ask_batch(source, [3], [0], name="g"), "active const", "active", callee="g")
    values, gradient = main(2.0, array(1, 2, 3), np.ones(3))
    assert_array_equal(values, [2, 8, 18])
    assert gradient == 14


def test_a_missing_seed_is_an_error_that_gives_the_signature():
    source = """func.func @f(%x: f64) -> f64 { return %x : f64 }
    func.func @main(%x: f64) -> f64 {
      %d = enzyme.autodiff @f(%x) {activity = [#enzyme<activity enzyme_active>],
          ret_activity = [#enzyme<activity enzyme_activenoneed>]} : (f64) -> f64
      return %d : f64
    }"""
    with pytest.raises(enzyme_mlir.Error, match=r"(?s):3:12: error: .*\(f64, f64\) -> \(?f64"):
        enzyme_mlir.compile(source)


def test_a_long_unrolled_product():
    """An eighth of the usual stack, and of the 30,000 links that would overflow that in LLVM."""
    count = 30_000 // 8
    steps = [f"%v{i + 1} = arith.mulf %v{i}, %x : f64" for i in range(count)]
    steps = ["%v0 = arith.constant 1.0 : f64", *steps, f"%y = arith.addf %v{count}, %f0 : f64"]
    source = ask(scalar("\n".join(steps)), "autodiff", "active", "activenoneed")
    gradient = run(source.replace("func @f", "func private @f"))
    usual = threading.stack_size(2**20)
    try:
        with ThreadPoolExecutor() as pool:
            assert pool.submit(gradient, 1.0, 1.0).result() == count
    finally:
        threading.stack_size(usual)
