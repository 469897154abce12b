"""A user's script for `test_pickling.py`: it maps operators over pools of processes."""

import multiprocessing
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir import custom

SOURCE = """
func.func private @cbrt(f64) -> f64
func.func @f(%x: f64) -> f64 {
  %a = math.floor %x : f64
  %b = call @cbrt(%x) : (f64) -> f64
  %y = arith.addf %a, %b : f64
  return %y : f64
}"""
RULES = 'include "Common.td"\ndef : Elementwise<"math.floor", (Operands $x), [(Mul Seed, $x)]>;'


def straight_through(r, op):
    r.add(op.operands[0], r.take(op.result))


def slope_and_identity(gradient, x):
    return gradient(x), (os.getpid(), id(gradient))


def restored_slope(pickled):
    return pickle.loads(pickled)(1.0)


if __name__ == "__main__":
    rules = Path(sys.argv[1], "rules.td")
    rules.write_text(RULES)
    custom.load_rules(rules)
    rules.unlink()
    custom.reverse(callee="cbrt")(straight_through)
    custom.reverse(callee="unused")(lambda r, op: None)
    f = enzyme_mlir.compile(SOURCE)["f"]
    gradient, points = enzyme_mlir.gradient(f), np.arange(1.0, 7.0)
    custom.reverse(callee="cbrt")(lambda r, op: None)
    nameless = pickle.dumps(enzyme_mlir.gradient(f))
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            found = pool.starmap(slope_and_identity, [(gradient, x) for x in points], chunksize=1)
            slopes, identities = zip(*found, strict=True)
            assert list(slopes) == list(points + 1) and len(set(identities)) == 1
            assert pool.map(f, points) == list(map(f, points))
            with pytest.raises(enzyme_mlir.Error, match="must be a real number") as caught:
                pool.map(gradient, ["one"])
            assert caught.value.position.line == 3
            if method == "fork":
                assert pool.apply(restored_slope, [nameless]) == 1
            else:
                with pytest.raises(enzyme_mlir.Error, match="did not reach this process"):
                    pool.apply(restored_slope, [nameless])
