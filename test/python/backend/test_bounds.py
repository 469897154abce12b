"""The bounds checks that a user can turn on."""

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir.cli.run import main

TYPES = "!m = memref<?xf64> !t = tensor<?xf64> !v = memref<2xf64, strided<[2], offset: ?>>"
ACCESSES = {
    # The op, and the largest index that fits four elements.
    "memref.load": ("%v = memref.load %m[%i] : !m", 3),
    "memref.store": ("memref.store %one, %m[%i] : !m", 3),
    "affine.load": ("%v = affine.load %m[symbol(%i) * 2] : !m", 1),
    "vector.load": ("%v = vector.load %m[%i] : !m, vector<3xf64>", 1),
    "memref.subview": ("%v = memref.subview %m[%i] [2] [2] : !m to !v", 1),
    "tensor.extract": ("%v = tensor.extract %t[%i] : !t", 3),
    "tensor.insert": ("%v = tensor.insert %one into %t[%i] : !t", 3),
    "tensor.extract_slice": ("%v = tensor.extract_slice %t[0] [%i] [1] : !t to !t", 4),
    "arith.addf": ("%e = tensor.splat %one[%i] : !t %v = arith.addf %t, %e : !t", 4),
    "linalg.conv_1d": (
        "%o = memref.alloc(%i) : !m linalg.conv_1d ins(%m, %m : !m, !m) outs(%o : !m)",
        1,
    ),
}


def source(access):
    return f"""{TYPES}
    func.func @f(%m: !m, %t: !t, %i: index, %one: f64) {{
      {access}
      return
    }}"""


@pytest.mark.parametrize("name", ACCESSES)
def test_an_access_out_of_bounds_is_a_located_error(name):
    access, last = ACCESSES[name]
    f = enzyme_mlir.compile(source(access), check_bounds=True)["f"]
    f(np.ones(4), np.ones(4), last, 1.0)
    with pytest.raises(enzyme_mlir.Error, match=r"(?s):3:\d+.* is out of bounds"):
        f(np.ones(4), np.ones(4), last + 1, 1.0)
    with pytest.raises(enzyme_mlir.Error):
        f(np.ones(4), np.ones(4), -1, 1.0)


def test_a_shadow_that_is_too_short():
    f = enzyme_mlir.compile(
        """func.func private @pick(%m: memref<?xf64>, %i: index) -> f64 {
          %v = memref.load %m[%i] : memref<?xf64>
          return %v : f64
        }
        func.func @f(%m: memref<?xf64>, %dm: memref<2x?xf64>, %i: index) -> tensor<2xf64> {
          %d = enzyme.fwddiff @pick(%m, %dm, %i) {
            activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_const>],
            ret_activity = [#enzyme<activity enzyme_dupnoneed>], width = 2
          } : (memref<?xf64>, memref<2x?xf64>, index) -> tensor<2xf64>
          return %d : tensor<2xf64>
        }""",
        check_bounds=True,
    )["f"]
    assert f(np.ones(2), np.eye(2), 1).tolist() == [0, 1]
    for length in (2, 3):
        with pytest.raises(enzyme_mlir.Error):
            f(np.ones(length), np.eye(2), 2)


def test_the_command(tmp_path, capsys):
    (path := tmp_path / "f.mlir").write_text(source(ACCESSES["memref.load"][0]))
    assert main([str(path), "[1]", "[1]", "1", "1", "--check-bounds"]) == 1
    assert "f.mlir:3:12: error: 'memref.load' is out of bounds" in capsys.readouterr().err


def test_other_targets_are_refused():
    with pytest.raises(enzyme_mlir.Error, match="only for the target 'cpu'"):
        enzyme_mlir.compile(source(""), target="xla", check_bounds=True)
