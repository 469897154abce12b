"""How a prepared operator is called: `out`, shapes, threads, memory and mistakes."""

import re
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from operator_functions import prepared, program, random

import enzyme_mlir
from enzyme_mlir.program.jit import Jit

X = np.array([1.0, 2.0])


def refused(message):
    return pytest.raises(enzyme_mlir.Error, match=re.escape(message))


def test_a_hessian_that_a_rule_makes_unsymmetric_keeps_its_sides():
    f = enzyme_mlir.compile("""
    func.func private @same(%x: f64) -> f64
        attributes {enzyme.augmented_rule = @keep, enzyme.reverse_rule = @double} {
      return %x : f64
    }
    func.func private @keep(%x: f64) -> f64 { return %x : f64 }
    func.func private @double(%dy: f64) -> f64 {
      %dx = arith.addf %dy, %dy : f64
      return %dx : f64
    }
    func.func @f(%x: f64, %y: f64) -> f64 {
      %a = call @same(%x) : (f64) -> f64
      %p = arith.mulf %a, %y : f64
      return %p : f64
    }""")["f"]
    assert enzyme_mlir.hessian(f, wrt=(0, 1))(3.0, 5.0) == ((0, 2), (1, 0))


def test_out_is_overwritten():
    out = np.full(2, np.nan)
    for _ in range(3):
        assert prepared("gradient", "squares")(X, out=out) is out
        assert out.tolist() == [2, 4]


@pytest.mark.parametrize("start", [0, 1])
def test_an_out_that_overlaps_the_input_is_refused(start):
    memory = np.array([1.0, 2.0, 3.0])
    with refused("out overlaps argument 0 (memref<?xf64>)"):
        prepared("gradient", "squares")(memory[:2], out=memory[start : start + 2])
    assert memory.tolist() == [1, 2, 3]


def test_out_for_several_results():
    gradient = prepared("gradient", "rosenbrock", wrt=(0, 1), value=True)
    value, dx, dk = np.empty(()), np.empty(2), np.empty(())
    for out in [(dx, None), (None, (dx, None)), (value, dx, dk)]:
        dx[:] = np.nan
        found = gradient(X, 3.0, out=out)
        assert found[1][0] is dx
        np.testing.assert_equal(found, (3, ([-12, 6], 1)))
    assert (value, dk) == (3, 1)
    with refused("out must have 2 or 3 entries, not 1"):
        gradient(X, 3.0, out=dx)
    with refused("out for the gradient of argument 1 overlaps another out"):
        gradient(X, 3.0, out=(value, dx, value))


@pytest.mark.parametrize(
    ("given", "out", "message"),
    [
        ((X, X), None, "it takes 1 argument, but got 2: the arguments of @squares("),
        (
            (X.astype("f4"),),
            None,
            "argument 0 (memref<?xf64>) must have dtype float64, not float32",
        ),
        ((np.eye(2),), None, "argument 0 (memref<?xf64>) must have shape (?,), not (2, 2)"),
        ((X,), np.empty(3), "out must have shape (2,), not (3,)"),
        ((X,), np.empty(2, "f4"), "out must have dtype float64, not float32"),
        ((X,), np.empty(4)[::2], "out must be writable, aligned and C-contiguous"),
        ((X,), np.broadcast_to(np.empty(2), 2), "out must be writable"),
        ((X,), [0.0, 0.0], "must be a NumPy array, not list"),
    ],
)
def test_a_wrong_argument_is_named(given, out, message):
    with refused(message):
        prepared("gradient", "squares")(*given, out=out)


def test_a_wrong_seed_is_named():
    hvp, seed = prepared("hvp", "rosenbrock"), np.ones(2)
    with refused("the tangent of argument 0 must have shape (2,), not (3,)"):
        hvp(X, 3.0, np.ones(3))
    with refused("the tangent of argument 0 must have dtype float64, not float32"):
        hvp(X, 3.0, np.ones(2, "f4"))
    with refused("out overlaps the tangent of argument 0"):
        hvp(X, 3.0, seed, out=seed)
    batched = prepared("pushforward", "wave", wrt=(0, 1), batch=True, width=3)
    with refused("the tangent of argument 1 must have shape (4, 2), not (5, 2)"):
        batched(0.5, X, np.ones(4), np.ones((5, 2)))
    with refused("the tangent of argument 0 must have shape (?,), not ()"):
        batched(0.5, X, 1.0, np.ones((5, 2)))


def test_written_arguments_may_not_overlap():
    with refused("argument 0 (memref<?xf64>) is written, and overlaps argument 1"):
        prepared("jacobian", "in_place")(X, X, 0.5)


def test_inputs_come_in_any_form():
    for x in ([1, 2], np.array([2.0, 1.0])[::-1], np.broadcast_to(X, 2)):
        assert prepared("gradient", "squares")(x).tolist() == [2, 4]
    u = np.array([3.0, 2.0, 1.0])[::-1]
    assert prepared("pushforward", "step", wrt=0)(u, 0.5, [1, 1, 1]).tolist() == [2, 3, 4]


def test_no_call_compiles(monkeypatch):
    gradient, jacobian = (
        enzyme_mlir.gradient(program()["squares"]),
        prepared("jacobian", "in_place"),
    )
    monkeypatch.delattr(Jit, "code")
    for n in (0, 1, 40):
        np.testing.assert_equal(gradient(random(n)), 2 * random(n))
    for rows, columns in [(0, 3), (0, 0), (20, 9), (9, 20)]:
        expected = np.zeros((rows, columns))
        for i in range(1, rows):
            expected[i, (i + 1) % columns] = 1
        out = np.full((rows, columns), np.nan)
        np.testing.assert_equal(jacobian(random(rows), random(columns), 0.0, out=out), expected)


def test_the_shape_of_a_result_may_depend_on_values():
    derivative = prepared("derivative", "powers")
    assert derivative(2.0, 3).tolist() == [0, 1, 4]
    assert derivative(2.0, 4).tolist() == [0, 1, 4, 12]
    assert derivative(2.0, 2, out=np.empty(2)).tolist() == [0, 1]
    with refused("out must have shape (3,), not (2,)"):
        derivative(2.0, 3, out=np.empty(2))


def test_a_call_with_out_allocates_no_array():
    hessian, x, out = prepared("hessian", "rosenbrock"), random(1000), np.empty((1000, 1000))
    hessian(x, 3.0, out=out)
    tracemalloc.start()
    hessian(x, 3.0, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2


def test_threads_share_an_operator_and_its_cache():
    gradient = prepared("gradient", "clobber", caches=1)
    points = [(np.full(n, 1.0001), np.empty(n)) for n in (3000, 3001, 3002)]
    expected = [gradient(*point) for point in points]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda point: gradient(*point), points * 50))
    np.testing.assert_equal(found, expected * 50)


def test_repr_and_text():
    signature = "@in_place(memref<?xf64>, memref<?xf64>, f64)"
    choice = "forward at width 8 or reverse at width 8"
    assert repr(prepared("jacobian", "in_place")) == (
        f"<enzyme_mlir Jacobian of {signature} in argument 1; {choice}>"
    )
    assert "reverse at width 1" in repr(prepared("jacobian", "layer"))
    assert "call @diffesquares" in prepared("gradient", "squares").text()


@pytest.mark.parametrize(
    ("operator", "name", "options", "message"),
    [
        ("gradient", "oscillator", {}, "must be one real scalar, not result 0 (tensor<2xf64>)"),
        ("derivative", "squares", {}, "argument 0 (memref<?xf64>) must be a real scalar"),
        ("gradient", "squares", {"wrt": 1}, "wrt has 1, no argument of @squares("),
        ("gradient", "squares", {"wrt": (0, 0)}, "wrt has argument 0 twice"),
        ("gradient", "squares", {"wrt": ()}, "there is no argument to differentiate in"),
        ("jacobian", "powers", {"wrt": 1}, "argument 1 (index) is not a floating-point"),
        (
            "gradient",
            "squares",
            {"caches": 0},
            "(memref<?xf64>), which is no buffer that it writes",
        ),
        ("gradient", "clobber", {"caches": 1, "wrt": 1}, "is both in wrt and a cache"),
        ("jacobian", "clobber", {"caches": 1, "outputs": 1}, "is both an output and a cache"),
        ("jacobian", "in_place", {"caches": 0}, "has no floating-point output"),
        ("jacobian", "squares", {"mode": "up"}, "mode must be 'forward' or 'reverse', not 'up'"),
        ("hessian", "squares", {"width": 0}, "width must be an integer from 1 to 65536, not 0"),
        ("pullback", "squares", {"width": 2}, "width needs batch=True"),
    ],
)
def test_wrong_options(operator, name, options, message):
    with refused(message):
        prepared(operator, name, **options)


def test_only_compiled_functions_and_known_keywords():
    source = "func.func @f(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
    for f in (abs, enzyme_mlir.compile(source, target="xla")["f"]):
        with refused("needs a function that enzyme_mlir.compile made for the target 'cpu'"):
            enzyme_mlir.gradient(f)
    with pytest.raises(TypeError, match="unexpected keyword argument 'argnums'"):
        prepared("gradient", "squares", argnums=0)
