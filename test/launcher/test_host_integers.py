"""The host computes as `arith` does."""

from functools import cache

from hypothesis import given, settings
from hypothesis import strategies as st

import enzyme_mlir
from enzyme_mlir.launcher import integers


@cache
def arithmetic():
    """Each binary operation of the host on i8, compiled for the CPU."""
    names = sorted(integers.OPERATIONS - {"select", "trunci", "extui"})
    lines = [
        f"%{x}_ = arith.cmpi {x}, %a, %b : i8 %{x} = arith.extsi %{x}_ : i1 to i8"
        if len(x) <= 3 and x != "ori"
        else f"%{x} = arith.{x} %a, %{'shift' if x.startswith('sh') else 'b'} : i8"
        for x in names
    ]
    results = ", ".join(["i8"] * len(names))
    body = f"{' '.join(lines)} return {', '.join(f'%{x}' for x in names)} : {results}"
    source = f"func.func @main(%a: i8, %b: i8, %shift: i8) -> ({results}) {{ {body} }}"
    return names, enzyme_mlir.compile(source)["main"]


@settings(deadline=None, derandomize=True)
@given(st.integers(-127, 127), st.integers(-128, 127).filter(bool), st.integers(0, 7))
def test_the_hosts_integers_are_those_of_arith(a, b, shift):
    names, function = arithmetic()
    found = [integers.compute(x, 8, [a, shift if x.startswith("sh") else b]) for x in names]
    assert dict(zip(names, found, strict=True)) == dict(
        zip(names, function(a, b, shift), strict=True)
    )
