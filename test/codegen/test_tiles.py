"""Contractions over buffers give exactly what their plain loops give."""

from dataclasses import replace

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir.passes import targets

EXTENTS = {"i": 11, "j": 37, "k": 13, "b": 2, "l": 3}


@pytest.mark.parametrize(
    ("element", "is_static", "bits", "registers"),
    [
        ("f32", False, 256, 16),
        ("f32", True, 512, 32),
        ("f64", False, 512, 32),
        ("f64", True, 128, 16),
    ],
)
@pytest.mark.parametrize("spec", ["ik,kj->ij", "ik,jk->ij", "ki,kj->ji", "bikl,ljk->bij"])
def test_contractions(spec, element, is_static, bits, registers, monkeypatch):
    target = replace(targets.host(), vector_bits=bits, registers=registers)
    monkeypatch.setattr(targets, "host", lambda: target)
    operands = spec.replace("->", ",").split(",")
    loops = sorted(set("".join(operands)))
    maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(x)})>" for x in operands)
    a, b, c = (
        f"memref<{''.join(f'{EXTENTS[x]}x' if is_static else '?x' for x in axes)}{element}>"
        for axes in operands
    )
    program = enzyme_mlir.compile(f"""func.func @f(%a: {a}, %b: {b}, %c: {c}) {{
      linalg.contract indexing_maps = [{maps}] ins(%a, %b : {a}, {b}) outs(%c : {c})
      return
    }}""")
    rng, dtype = np.random.default_rng(0), f"float{element[1:]}"
    x, y, z = (rng.normal(size=[EXTENTS[k] for k in axes]).astype(dtype) for axes in operands)
    reduced = "".join(loop for loop in loops if loop not in operands[2])
    terms = np.einsum(f"{operands[0]},{operands[1]}->{reduced}{operands[2]}", x, y)
    wanted = sum(terms.reshape(-1, *z.shape), z.copy())
    program["f"](x, y, z)
    np.testing.assert_array_equal(z, wanted)


def test_a_strided_convolution_and_empty_operands():
    x, w, y = "tensor<?x?x?xf64>", "tensor<3x?x?xf64>", "tensor<?x?x?xf64>"
    program = enzyme_mlir.compile(f"""func.func @f(%x: {x}, %w: {w}, %y: {y}) -> {y} {{
      %r = linalg.conv_1d_nwc_wcf {{strides = dense<2> : vector<1xi64>}}
          ins(%x, %w : {x}, {w}) outs(%y : {y}) -> {y}
      return %r : {y}
    }}""")
    assert "x double>" in program.text("llvm")
    rng = np.random.default_rng(0)
    for channels, features in [(4, 5), (0, 5), (4, 0)]:
        image, kernel = rng.normal(size=(2, 19, channels)), rng.normal(size=(3, channels, features))
        wanted = 1 + sum(image[:, k : k + 17 : 2] @ kernel[k] for k in range(3))
        np.testing.assert_allclose(program["f"](image, kernel, np.ones((2, 9, features))), wanted)
