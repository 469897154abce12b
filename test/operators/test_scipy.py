"""Sparse matrices, and operators as the callbacks of SciPy's solvers."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from operator_functions import prepared, program, random
from scipy import integrate, optimize, sparse

import enzyme_mlir

ROOT = Path(__file__).parents[2]


def tridiagonal(n):
    return sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(n, n))


@pytest.mark.parametrize(
    ("rows", "columns", "options", "choice"),
    [
        (23, 5, {"width": 2}, "colours; forward at width 2"),
        (23, 5, {"mode": "reverse"}, "colours; reverse at width"),
        (40, 1, {}, "1 colour; forward at width 1"),
    ],
)
def test_sparse_jacobian(rows, columns, options, choice):
    point = random(rows), random(columns), 0.6
    dense = prepared("jacobian", "in_place")(*point)
    jacobian = enzyme_mlir.jacobian(program()["in_place"], sparsity=dense, **options)
    found = jacobian(*point)
    assert choice in repr(jacobian) and isinstance(found, sparse.csr_array)
    np.testing.assert_allclose(found.toarray(), dense, rtol=1e-12)


def test_a_dense_row_goes_in_reverse():
    jacobian = enzyme_mlir.jacobian(program()["squares"], sparsity=np.ones((1, 5000)))
    assert "1 colour; reverse" in repr(jacobian)
    np.testing.assert_equal(jacobian(random(5000)).toarray()[0], 2 * random(5000))


def test_sparse_hessian():
    hessian = enzyme_mlir.hessian(program()["rosenbrock"], sparsity=tridiagonal(30), value=True)
    assert "88 entries in 3 colours" in repr(hessian)
    x, out = random(30), hessian(np.ones(30), 1.0)[2]
    out.indices[:] = 0
    value, gradient, found = hessian(x, 100.0, out=out)
    assert found is out and value == pytest.approx(optimize.rosen(x))
    np.testing.assert_allclose(gradient, optimize.rosen_der(x))
    np.testing.assert_allclose(out.toarray(), optimize.rosen_hess(x))

    for x, out, message in [
        (random(31), None, "has 31 elements, but a sparsity of shape (30, 30) needs 30"),
        (random(30), np.empty((30, 30)), "out must be a CSR array, not ndarray"),
        (random(30), tridiagonal(3).tocsr(), "out must have shape (30, 30), not (3, 3)"),
        (random(30), sparse.eye_array(30, format="csr"), "out must store 88 entries, not 30"),
    ]:
        with pytest.raises(enzyme_mlir.Error, match=re.escape(message)):
            hessian(x, 1.0, out=out)


@pytest.mark.parametrize(("mode", "line"), [("forward", "row"), ("reverse", "column")])
def test_an_entry_that_the_pattern_lacks_is_found(mode, line):
    pattern = tridiagonal(6).toarray()
    pattern[3, 4] = pattern[4, 3] = 0
    hessian = enzyme_mlir.hessian(program()["rosenbrock"], sparsity=pattern, mode=mode)
    assert hessian(np.zeros(6), 100.0).nnz == 14  # Those entries are zero here.
    for _ in range(2):
        with pytest.raises(enzyme_mlir.Error, match=f"lacks a nonzero entry in {line} 3, and in 1"):
            hessian(random(6), 100.0)
    assert np.isnan(hessian(np.full(6, np.nan), 100.0).data).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrt": 1, "sparsity": np.eye(3)}, "has 2 elements, but a sparsity of shape (3, 3)"),
        ({"wrt": (1, 2), "sparsity": np.eye(2)}, "sparsity needs one argument in wrt"),
        ({"wrt": 1, "sparsity": np.full((2, 2), "x")}, "a NumPy array of numbers"),
        ({"wrt": 1, "mode": ["forward"]}, "mode must be 'forward' or 'reverse'"),
        ({"wrt": 1, "sparsity": "banded"}, "sparsity must be a SciPy sparse array"),
    ],
)
def test_wrong_sparsity(options, message):
    with pytest.raises(enzyme_mlir.Error, match=re.escape(message)):
        enzyme_mlir.jacobian(program()["oscillator"], **options)


def test_half_precision_has_no_sparse_form():
    f = enzyme_mlir.compile("func.func @f(%x: f16) -> f16 { return %x : f16 }")["f"]
    with pytest.raises(enzyme_mlir.Error, match="SciPy has no sparse array"):
        enzyme_mlir.jacobian(f, sparsity=np.eye(1))


@pytest.mark.parametrize("method", ["trust-constr", "Newton-CG"])
@pytest.mark.parametrize("keyword", ["hess", "hessp"])
def test_minimize(method, keyword):
    second = {
        "hess": prepared("hessian", "rosenbrock"),
        "hessp": prepared("hvp", "rosenbrock").hessp,
    }
    found = optimize.minimize(
        program()["rosenbrock"],
        random(4),
        args=(10.0,),
        method=method,
        jac=prepared("gradient", "rosenbrock"),
        **{keyword: second[keyword]},
    )
    np.testing.assert_allclose(found.x, 1, atol=1e-3)


def test_solve_ivp():
    problem = program()["oscillator"], (0, 1), [2.0, 0.0]
    options = {"args": (50.0,), "rtol": 1e-6}
    jacobian = prepared("jacobian", "oscillator", wrt=1)
    stiff = integrate.solve_ivp(*problem, "Radau", jac=jacobian, **options)
    explicit = integrate.solve_ivp(*problem, **options)
    assert stiff.njev > 0
    np.testing.assert_allclose(stiff.y[:, -1], explicit.y[:, -1], rtol=1e-3)


def test_the_example_fits_and_plots(tmp_path):
    example = runpy.run_path(str(ROOT / "examples" / "fit_ode.py"))
    np.testing.assert_allclose(example["main"](tmp_path / "fit.svg"), example["TRUTH"], rtol=0.1)
    assert "<svg" in (tmp_path / "fit.svg").read_text()
