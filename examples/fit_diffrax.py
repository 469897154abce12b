"""Fit an epidemic model to noisy counts of the infected, with our gradient through Diffrax.

Usage: python examples/fit_diffrax.py. It needs JAX, Diffrax and SciPy.
"""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

import enzyme_mlir.jax as enzyme

NAMES = ("infection", "recovery", "first infected")
TRUTH = np.array([0.5, 0.15, 0.002])
GUESS = np.array([0.3, 0.1, 0.01])
DAYS, NOISE = np.linspace(0, 60, 31), 0.05


def field(_, state, rates):
    susceptible, infected = state
    infections = rates[0] * susceptible * infected
    return jnp.array([-infections, infections - rates[1] * infected])


def infected(parameters):
    """Return the share of the population that is infected on each of the days."""
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=DAYS[0],
        t1=DAYS[-1],
        dt0=None,
        y0=jnp.array([1 - parameters[2], parameters[2]]),
        args=parameters[:2],
        saveat=diffrax.SaveAt(ts=DAYS),
        stepsize_controller=diffrax.PIDController(rtol=1e-7, atol=1e-9),
    )
    return solution.ys[:, 1]


def loss(logarithms, data):
    """In logarithms, the parameters stay positive and the errors are relative."""
    return jnp.mean(jnp.log(infected(jnp.exp(logarithms)) / data) ** 2)


def main() -> np.ndarray:
    jax.config.update("jax_enable_x64", True)
    data = infected(TRUTH) * np.random.default_rng(0).lognormal(0, NOISE, DAYS.shape)

    objective = jax.jit(enzyme.value_and_grad(loss))
    fit = minimize(objective, np.log(GUESS), args=(data,), jac=True, method="BFGS")

    print(f"After {fit.njev} gradients, the relative error is {np.sqrt(fit.fun):.3f}.\n")
    print(f"{'':<16}{'guess':>8}{'fit':>8}{'truth':>8}")
    for name, *numbers in zip(NAMES, GUESS, np.exp(fit.x), TRUTH, strict=True):
        print(f"{name:<16}" + "".join(f"{number:8.4f}" for number in numbers))
    return np.exp(fit.x)


if __name__ == "__main__":
    main()
