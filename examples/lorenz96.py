"""The sensitivity matrix of Lorenz-96, three ways, and what each costs.

Usage: python examples/lorenz96.py [FILE], where FILE is lorenz96.mlir before or after enzyme-opt.
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import enzyme_mlir

STEPS = 10_000
TOLERANCES = {"reverse mode": 1e-10, "finite differences": 1e-5}


def best_times(runs: dict[str, Callable[[], object]], rounds: int = 200) -> dict[str, float]:
    """Time the runs in turn, so that a busy moment costs them all alike."""
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def main(path: Path) -> int:
    program = enzyme_mlir.compile(path)
    x0 = 8 + np.sin(np.arange(8.0))

    def primal(start: np.ndarray = x0) -> np.ndarray:
        x = np.empty(8)
        program["lorenz96"](start, x, STEPS)
        return x

    def forward(name: str, directions: np.ndarray) -> np.ndarray:
        dx = np.zeros_like(directions)
        program[name](x0, directions, np.empty(8), dx, STEPS)
        return dx

    def reverse(name: str, seeds: np.ndarray) -> np.ndarray:
        dx0 = np.zeros_like(seeds)
        program[name](x0, dx0, np.empty(8), seeds.copy(), STEPS)
        return dx0

    identity, h = np.eye(8), 1e-6
    matrix = forward("forward8", identity).T
    others = {
        "reverse mode": reverse("reverse8", identity),
        "finite differences": np.transpose(
            [(primal(x0 + h * e) - primal(x0 - h * e)) / (2 * h) for e in identity]
        ),
    }
    print(f"d x[i] / d x0[j] after {STEPS:,} steps, from one forward pass of width 8:\n")
    print(np.array2string(matrix, precision=4, suppress_small=True, max_line_width=100))
    print("\nLargest difference, relative to the largest entry:")
    agreed = True
    for name, other in others.items():
        difference = np.abs(other - matrix).max() / np.abs(matrix).max()
        agreed &= bool(difference < TOLERANCES[name])
        print(f"  {name:<20}{difference:8.1e}")

    times = best_times(
        {
            "primal": primal,
            "forward, width 1": lambda: forward("forward1", identity[0]),
            "forward, width 8": lambda: forward("forward8", identity),
            "reverse, width 1": lambda: reverse("reverse1", identity[0]),
            "reverse, width 8": lambda: reverse("reverse8", identity),
        }
    )
    print("\nTime, and its ratio to the primal's:")
    for name, seconds in times.items():
        print(f"  {name:<20}{seconds * 1e3:8.3f} ms{seconds / times['primal']:8.2f}")
    print()
    for mode in ("forward", "reverse"):
        ratio = times[f"{mode}, width 8"] / times[f"{mode}, width 1"]
        print(f"In {mode} mode, eight directions cost {ratio:.2f} times as much as one.")
    if not agreed:
        print("The derivatives do not agree.", file=sys.stderr)
    return 0 if agreed else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_suffix(".mlir")))
