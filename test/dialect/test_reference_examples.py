"""Every op's example in the reference parses, prints and parses again to the same text."""

from pathlib import Path

import pytest

from enzyme_mlir import parse, to_text
from enzyme_mlir.dialect.io import to_bytecode
from enzyme_mlir.generator.records import Record, load

OPS = load(Path(__file__).parents[2] / "dialect/EnzymeOps.td").of("Op")
SURROUNDINGS = """
func.func private @square(f64) -> f64
func.func @f({arguments}) {{
  {example}
  return
}}
"""
VALUES = {
    "x": "f64",
    "y": "f64",
    "dx": "f64",
    "dy": "f64",
    "i": "index",
    "steps": "index",
    "budget": "index",
    "xs": "tensor<2xf64>",
    "lanes": "tensor<2xf64>",
    "buffer": "memref<8xf64>",
    "shadow": "memref<2x8xf64>",
    "stack": "!enzyme.Cache<f64>",
    "slot": "!enzyme.Gradient<f64>",
}
OTHER_TYPES = {"fwddiff": {"dx": "tensor<2xf64>"}, "batch": {"xs": "tensor<3xf64>"}}


def program(op: Record) -> str:
    example = op["example"].strip()
    if op["mnemonic"] == "yield":
        example = f"enzyme.fwddiff_region() {{ {example} }} attributes {{activity = [], "
        example += "ret_activity = [#enzyme<activity enzyme_constnoneed>]} : () -> ()"
    defined = example.partition(" = ")[0].split(", ") if example.startswith("%") else []
    values = VALUES | OTHER_TYPES.get(op["mnemonic"], {})
    arguments = [f"%{name}: {type_}" for name, type_ in values.items() if f"%{name}" not in defined]
    return SURROUNDINGS.format(arguments=", ".join(arguments), example=example)


@pytest.mark.parametrize("op", OPS, ids=lambda op: op["mnemonic"])
def test_example_round_trips(op: Record) -> None:
    module = parse(program(op))
    text = to_text(module)
    name = f"enzyme.{op['mnemonic']}"
    assert name in text
    assert (f'"{name}"' in text) == (op["syntax"]["name"] == "generic")
    assert to_text(parse(text)) == text
    assert to_text(parse(to_text(module, generic=True))) == text
    assert to_text(parse(to_text(module, debug_info=True))) == text


def test_the_examples_round_trip_through_bytecode() -> None:
    module = parse("".join(f"module {{{program(op)}}}" for op in OPS))
    assert to_text(parse(to_bytecode(module))) == to_text(module)
