"""A file as people and tools write it gives the same values, and errors at the right place."""

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir.cli.run import main

UNTIDY = """\
// Größe: enzyme.fwddiff @nothing(
!real = f64
#dup = #enzyme<activity enzyme_dup>
#where = loc("modèle.py":7:3)
module @outer { module @"inner ü" attributes {my.note = "enzyme.batch @f( // }"} {
  func.func private @"skalär \\22f\\22"(%x: !real) -> !real {
    %weights = arith.constant dense_resource<weights> : tensor<2xf64>
    %one = arith.constant 1 : index
    %w = tensor.extract %weights[%one] : tensor<2xf64>
    %square = arith.mulf %x, %x : !real loc(#where)
    %y = arith.mulf %square, %w : !real
    return %y : !real
  }
  func.func @main(%x: !real, %dx: tensor<2xf64>) -> tensor<2xf64> {
    %dy = enzyme.fwddiff // ) } "
        @"skalär \\22f\\22"(%x,
\t\t%dx) {activity = [#dup], ret_activity = [#enzyme<activity enzyme_dupnoneed>], width = 2}
        : (!real, tensor<2xf64>) -> tensor<2xf64> loc(fused[#where, "enzyme.fwddiff"])
    return %dy : tensor<2xf64>
  }
} }
{-# dialect_resources: {builtin: {weights: "0x08000000000000000000F03F0000000000001440"}} #-}"""


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / "my modèl.mlir"
        path.write_text(text, "utf-8-sig", newline="\r\n")
        return path

    return save


def test_the_values(saved):
    tangents = enzyme_mlir.compile(saved(UNTIDY))["main"](3.0, np.array([1.0, 10.0]))
    assert tangents.tolist() == [30, 300]


def test_the_place_of_an_error(saved, capsys):
    path = saved(UNTIDY.replace('22"(%x,\n', '22"(%z,\n'))
    assert main([str(path), "3", "[1, 10]"]) == 1
    message, line, caret = capsys.readouterr().err.splitlines()
    assert message == f"{path}:16:27: error: use of undeclared SSA value name"
    assert line[caret.index("^") :] == "%z,"
