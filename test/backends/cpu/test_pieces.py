"""Vectors that are wider than a register, which are cut into pieces."""

import numpy as np
import pytest

import enzyme_mlir

RNG = np.random.default_rng(0)
DTYPES = {"f64": np.float64, "f32": np.float32, "i8": np.int8}
MASKS = {
    "transpose": ("f64", 88, np.arange(88).reshape(8, 11).T.ravel()),
    "random": ("f64", 28, RNG.integers(0, 56, 45)),
    "repeats": ("f64", 40, RNG.choice([0, 9, 18, 27, 39, 79], 17)),
    "narrow": ("f64", 3, RNG.integers(0, 6, 21)),
    "few": ("f32", 100, np.array([99, 0, 150])),
    "floats": ("f32", 37, RNG.permutation(74)),
    "bytes": ("i8", 130, RNG.integers(0, 260, 129)),
}


def shuffles(name, element, length, mask):
    """Return a function that shuffles two vectors, and then reverses all but the last element."""
    given, made = f"vector<{length}x{element}>", f"vector<{len(mask)}x{element}>"
    return f"""func.func @{name}(%in: memref<?x{element}>, %out: memref<2x?x{element}>) {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %n = arith.constant {length} : index
      %a = vector.load %in[%c0] : memref<?x{element}>, {given}
      %b = vector.load %in[%n] : memref<?x{element}>, {given}
      %r = vector.shuffle %a, %b {mask.tolist()} : {given}, {given}
      %s = vector.shuffle %r, %r {[*range(len(mask) - 1)[::-1], len(mask) - 1]} : {made}, {made}
      vector.store %r, %out[%c0, %c0] : memref<2x?x{element}>, {made}
      vector.store %s, %out[%c1, %c0] : memref<2x?x{element}>, {made}
      return
    }}"""


# Two carries that swap, a branch, a mask, two widths of element, a call and an op that stays whole.
CARRIES = """
!v = vector<19xf64>
func.func private @halve(%x: !v) -> !v attributes {no_inline} {
  %half = arith.constant dense<0.5> : !v
  %r = arith.mulf %x, %half : !v
  return %r : !v
}
func.func @carries(%m: memref<2x19xf64>, %steps: index) -> f64 {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %first = vector.load %m[%c0, %c0] : memref<2x19xf64>, !v
  %second = vector.load %m[%c1, %c0] : memref<2x19xf64>, !v
  %r:2 = scf.for %i = %c0 to %steps step %c1 iter_args(%a = %first, %b = %second) -> (!v, !v) {
    %is_second = arith.cmpi eq, %i, %c1 : index
    %next = scf.if %is_second -> !v {
      %half = func.call @halve(%a) : (!v) -> !v
      scf.yield %half : !v
    } else {
      %short = arith.truncf %a : !v to vector<19xf32>
      %long = arith.extf %short : vector<19xf32> to !v
      %is_less = arith.cmpf olt, %a, %b : !v
      %sum = arith.addf %long, %b : !v
      %chosen = arith.select %is_less, %sum, %long : vector<19xi1>, !v
      scf.yield %chosen : !v
    }
    scf.yield %b, %next : !v, !v
  }
  vector.store %r#0, %m[%c0, %c0] : memref<2x19xf64>, !v
  %top = vector.reduction <maximumf>, %r#1 : !v into f64
  return %top : f64
}"""


@pytest.fixture(scope="module")
def program():
    return enzyme_mlir.compile(CARRIES + "\n".join(shuffles(k, *x) for k, x in MASKS.items()))


@pytest.mark.parametrize("name", MASKS)
def test_shuffles(program, name):
    element, length, mask = MASKS[name]
    given = RNG.permutation(2 * length).astype(DTYPES[element])
    out = np.full((2, len(mask) + 9), 77, given.dtype)
    program[name](given, out)
    first = given[mask].tolist()
    assert out.tolist() == [[*first, *[77] * 9], [*first[-2::-1], first[-1], *[77] * 9]]


@pytest.mark.parametrize("steps", [0, 1, 2, 5])
def test_carries(program, steps):
    memory = RNG.normal(size=(2, 19))
    a, b = memory.copy()
    untouched = b
    for i in range(steps):
        rounded = a.astype(np.float32).astype(float)
        a, b = b, a / 2 if i == 1 else np.where(a < b, rounded + b, rounded)
    assert program["carries"](memory, steps) == b.max()
    np.testing.assert_array_equal(memory, [a, untouched])
