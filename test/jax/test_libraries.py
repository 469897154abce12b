"""Libraries that bring their own rules and primitives, against closed forms where there are any."""

import runpy
from pathlib import Path

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
from hlo_harness import assert_close, real, run
from jax.experimental.ode import odeint

import enzyme_mlir.jax as ours

RATES = real(2)


def test_the_example_fits_its_model():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fit_diffrax.py"))
    np.testing.assert_allclose(example["main"](), example["TRUTH"], rtol=0.1)


def test_solvers_whose_lanes_take_their_own_steps():
    def solve(rate, adjoint):
        term = diffrax.ODETerm(lambda time, y, rate: -rate * y)
        options = {"adjoint": adjoint, "stepsize_controller": diffrax.PIDController(1e-7, 1e-7)}
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 1, 0.1, 1.0, rate, **options).ys[0]

    def slopes(rate):
        return [
            ours.grad(solve)(rate, diffrax.BacksolveAdjoint()),
            ours.jacfwd(solve)(rate, diffrax.ForwardMode()),
            ours.grad(lambda k: odeint(lambda y, _: -k * y, 1.0, jnp.arange(2.0))[1])(rate),
        ]

    assert_close(run(ours.vmap(slopes), RATES), [-np.exp(-RATES)] * 3, 1e-5)


def test_an_implicit_derivative_in_a_branch_and_at_second_order():
    def root(a):
        solver = optimistix.Newton(1e-12, 1e-12)
        return optimistix.root_find(lambda y, a: y**2 - a, solver, jnp.ones(2), a).value.sum()

    found = run(ours.hessian(lambda a: jax.lax.cond(a[0] > 0, root, jnp.sum, a)), RATES)
    assert_close(found, np.diag(-(RATES**-1.5) / 4))


def test_an_iterative_linear_solver():
    def solve(diagonal):
        operator = lineax.FunctionLinearOperator(
            lambda v: diagonal * v, diagonal, lineax.positive_semidefinite_tag
        )
        return lineax.linear_solve(operator, jnp.ones(2), lineax.CG(1e-12, 1e-12)).value

    assert_close(run(ours.jacrev(solve), RATES), np.diag(-(RATES**-2)))


def test_a_module_in_a_loop_with_buffers():
    def loss(layer):
        def step(state):
            count, y, seen = state
            return count + 1, eqx.filter_jit(layer)(y), seen.at[count].set(y[0])

        start, options = (0, RATES, jnp.zeros(4)), {"max_steps": 4, "buffers": lambda x: x[2]}
        end = eqx.internal.while_loop(
            lambda x: x[0] < 3, step, start, kind="checkpointed", **options
        )
        return end[2].sum()

    layer = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    assert_close(run(ours.grad(loss), layer), run(jax.grad(loss), layer))
