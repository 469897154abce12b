"""Fit the parameters of a predator and prey model to noisy data, and plot the fit.

Usage: python examples/fit_ode.py [PLOT], by default fit.svg. It needs SciPy and Matplotlib.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import least_squares

import enzyme_mlir

NAMES = ("birth", "predation", "death", "feeding", "first prey", "first predators")
TRUTH = np.array([1.5, 1.0, 3.0, 1.0, 1.0, 1.0])
GUESS = np.array([1.3, 1.2, 3.2, 1.3, 1.2, 0.8])
DURATION, SAMPLES, NOISE = 10.0, 51, 0.2


def main(plot: Path) -> np.ndarray:
    residuals = enzyme_mlir.compile(Path(__file__).with_suffix(".mlir"))["residuals"]

    def solve(parameters: np.ndarray, samples: int) -> tuple[np.ndarray, np.ndarray]:
        times, dt = np.linspace(0, DURATION, samples, retstep=True)
        return times, residuals(parameters, np.zeros(2 * samples), dt).reshape(samples, 2)

    times, exact = solve(TRUTH, SAMPLES)
    data = exact + np.random.default_rng(0).normal(0, NOISE, exact.shape)

    jacobian = enzyme_mlir.jacobian(residuals)
    fit = least_squares(residuals, GUESS, jac=jacobian, args=(data.ravel(), times[1]))

    print(f"{jacobian}\nwas called {fit.njev} times.\n")
    print(f"{'':<16}{'guess':>8}{'fit':>8}{'truth':>8}")
    for name, *numbers in zip(NAMES, GUESS, fit.x, TRUTH, strict=True):
        print(f"{name:<16}" + "".join(f"{number:8.3f}" for number in numbers))

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "time", "ylabel": "population"})
    (fine, fitted), (_, guessed) = solve(fit.x, 500), solve(GUESS, 500)
    for i, species in enumerate(("prey", "predators")):
        axes.plot(times, data[:, i], f"C{i}o", markersize=3, label=f"{species}: data")
        axes.plot(fine, fitted[:, i], f"C{i}-", label="fit")
        axes.plot(fine, guessed[:, i], f"C{i}:", linewidth=1, label="first guess")
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(plot)
    print(f"\nThe plot is in {plot}.")
    return fit.x


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "fit.svg"))
