"""StableHLO text through `compile` and the commands, under upstream's conventions."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir.cli import run

ROOT = Path(__file__).parents[3]


def with_gradient(body, x="tensor<4xf64>", y="tensor<f64>"):
    """Return @f(%x) -> %y, and @main(x, dy) -> dx."""
    return f"""func.func @f(%x: {x}) -> {y} {{
{body}
  return %y : {y}
}}
func.func @main(%x: {x}, %dy: {y}) -> {x} {{
  %dx = enzyme.autodiff @f(%x, %dy) {{activity = [#enzyme<activity enzyme_active>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]}} : ({x}, {y}) -> {x}
  return %dx : {x}
}}"""


def main_of(source):
    return enzyme_mlir.compile(source, target="xla")["main"]


def reduced(name, start):
    return f"""%c = stablehlo.constant dense<{start}> : tensor<f64>
%y = stablehlo.reduce(%x init: %c) applies stablehlo.{name} across dimensions = [0]
  : (tensor<4xf64>, tensor<f64>) -> tensor<f64>"""


def test_a_tie_in_a_reduction_goes_to_the_first_element():
    main = main_of(with_gradient(reduced("maximum", "-5.0")))
    assert main([1, 3, 3, 2], 2).tolist() == [0, 2, 0, 0]
    assert main([-6, -7, -6, -9], 2).tolist() == [0, 0, 0, 0]


def test_a_product_with_zeros():
    main = main_of(with_gradient(reduced("multiply", "1.0")))
    assert main([2, 0, 5, 1], 1).tolist() == [0, 10, 0, 0]
    assert main([0, 0, 5, 1], 1).tolist() == [0, 0, 0, 0]


def test_elementwise_ties_go_to_the_first_operand():
    body = """%z = stablehlo.constant dense<0.0> : tensor<4xf64>
%o = stablehlo.constant dense<1.0> : tensor<4xf64>
%a = stablehlo.maximum %x, %z : tensor<4xf64>
%b = stablehlo.clamp %z, %a, %o : tensor<4xf64>
%y = stablehlo.abs %b : tensor<4xf64>"""
    main = main_of(with_gradient(body, y="tensor<4xf64>"))
    assert main([-1, 0, 1, 2], [1, 2, 3, 4]).tolist() == [0, 2, 3, 0]


def test_a_tie_in_a_scatter_goes_to_the_table_and_then_to_the_first_update():
    body = """%i = stablehlo.constant dense<[1, 1, 2, 9]> : tensor<4xi32>
%y = "stablehlo.scatter"(%x, %i, %x) ({
^bb0(%a: tensor<f64>, %b: tensor<f64>):
  %m = stablehlo.maximum %a, %b : tensor<f64>
  stablehlo.return %m : tensor<f64>
}) {scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0],
  scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}
  : (tensor<4xf64>, tensor<4xi32>, tensor<4xf64>) -> tensor<4xf64>"""
    main = main_of(with_gradient(body, y="tensor<4xf64>"))
    assert main([3, 3, 1, 0], [1, 10, 100, 1000]).tolist() == [1, 10, 100, 1000]
    assert main([3, 2, 1, 0], [1, 10, 100, 1000]).tolist() == [11, 0, 100, 1000]


def test_complex_reverse_mode_conjugates():
    kind = "tensor<complex<f64>>"
    body = f"""%k = stablehlo.constant dense<(3.0, 4.0)> : {kind}
%y = stablehlo.multiply %x, %k : {kind}"""
    assert main_of(with_gradient(body, kind, kind))(1 + 2j, 1j) == 1j * (3 - 4j)


def horner(attributes, test="%less"):
    """`s = 1; for i in 1..7: s = x * s + i`, which is not counted if it tests `%hidden`."""
    body = f"""%one = stablehlo.constant dense<1> : tensor<i32>
%end = stablehlo.constant dense<8> : tensor<i32>
%start = stablehlo.constant dense<1.0> : tensor<f64>
%n, %y = stablehlo.while(%i = %one, %s = %start) : tensor<i32>, tensor<f64>
  attributes {{{attributes}}}
cond {{
  %less = stablehlo.compare LT, %i, %end : (tensor<i32>, tensor<i32>) -> tensor<i1>
  %other = stablehlo.compare NE, %end, %i : (tensor<i32>, tensor<i32>) -> tensor<i1>
  %hidden = stablehlo.and %less, %other : tensor<i1>
  stablehlo.return {test} : tensor<i1>
}} do {{
  %c = stablehlo.convert %i : (tensor<i32>) -> tensor<f64>
  %p = stablehlo.multiply %x, %s : tensor<f64>
  %t = stablehlo.add %p, %c : tensor<f64>
  %j = stablehlo.add %i, %one : tensor<i32>
  stablehlo.return %j, %t : tensor<i32>, tensor<f64>
}}"""
    return with_gradient(body, "tensor<f64>")


ENABLED = "enzyme.enable_checkpointing = true"
BINOMIAL = f"{ENABLED}, enzyme.binomial_checkpointing, enzyme.checkpoint_period = 2"


@pytest.mark.parametrize(
    ("attributes", "test", "tapes"),
    [
        ("a", "%less", {7}),
        (ENABLED, "%less", {3}),
        (
            f"{ENABLED}, enzyme.checkpoint_period = 2".replace("enzyme", "enzymexla"),
            "%less",
            {2, 4},
        ),
        (BINOMIAL, "%less", {3}),
        ("a", "%other", {7}),
        ("a", "%hidden", {64, 65}),
        (BINOMIAL, "%hidden", {3}),
    ],
)
def test_checkpoints(attributes, test, tapes):
    program = enzyme_mlir.compile(horner(attributes, test), target="xla")
    assert (program["f"](2.0), program["main"](2.0, 1.0)) == (375, 970)
    assert set(map(int, re.findall(r"tensor<(\d+)xf64>", program.text()))) - {1} == tapes


def test_scalar_code_runs_too():
    main = main_of(
        with_gradient("%s = math.sin %x : f64\n%y = arith.mulf %s, %x : f64", "f64", "f64")
    )
    assert main(0.5, 2) == pytest.approx(2 * np.sin(0.5) + np.cos(0.5))


RANDOM = """%s = stablehlo.constant dense<> : tensor<0xi64>
%y = stablehlo.rng %x, %x, %s, distribution = NORMAL
  : (tensor<f64>, tensor<f64>, tensor<0xi64>) -> tensor<f64>"""


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (with_gradient("%y = stablehlo.sine %x : (tensor<4xf64>) -> tensor<f64>"), r":2:6: .*sine"),
        (
            with_gradient(
                "%y = stablehlo.sign %x : tensor<?xf64>", "tensor<?xf64>", "tensor<?xf64>"
            ),
            "static tensors",
        ),
        (with_gradient(RANDOM, "tensor<f64>"), r":3:6: .*no reverse rule for 'stablehlo.rng'"),
        (
            with_gradient("%y = stablehlo.custom_call @g(%x) : (tensor<4xf64>) -> tensor<f64>"),
            r":2:6: .*custom call 'g'",
        ),
        (with_gradient("%y = func.call @f(%x) : (tensor<4xf64>) -> tensor<f64>"), "recursive"),
        (
            horner("a", "%hidden").replace(
                "%j =", "stablehlo.custom_call @log() {has_side_effect = true} : () -> ()\n%j ="
            ),
            "tape of unknown length",
        ),
    ],
)
def test_refusal(source, message):
    with pytest.raises(enzyme_mlir.Error, match=message):
        main_of(source)


def test_arguments_and_targets_are_checked():
    source = with_gradient(reduced("add", "0.0"))
    with pytest.raises(enzyme_mlir.Error, match="argument 0 of @main"):
        main_of(source)([1, 2], 1)
    with pytest.raises(enzyme_mlir.Error, match="the target 'xla'"):
        enzyme_mlir.compile(source)


def test_enzyme_run(tmp_path, capsys):
    (path := tmp_path / "f.mlir").write_text(horner("a"))
    assert run.main([str(path), "--target", "xla", "2", "1"]) == 0
    assert capsys.readouterr().out == "970.\n"


def test_without_jax():
    script = """
import sys
sys.modules["jax"] = None
import enzyme_mlir
enzyme_mlir.compile(sys.argv[1])
for action in (lambda: enzyme_mlir.parse(sys.argv[2]), lambda: __import__("enzyme_mlir.jax")):
    try:
        action()
    except enzyme_mlir.Error as error:
        print(error)
"""
    plain = with_gradient("%y = math.sin %x : f64", "f64", "f64")
    command = [sys.executable, "-c", script, plain, horner("a")]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    advice = "error: StableHLO needs JAX: pip install 'enzyme-mlir[jax]'"
    assert printed.splitlines() == [f"<string>:2:8: {advice}", advice]
