"""The ops of `arith` and `math` mean on the target `xla` what they mean in MLIR."""

import itertools
import math
import operator
import re

import numpy as np
import pytest

import enzyme_mlir

INTEGERS = {
    "addi": ("s", operator.add),
    "subi": ("s", operator.sub),
    "muli": ("s", operator.mul),
    "andi": ("s", operator.and_),
    "ori": ("s", operator.or_),
    "xori": ("s", operator.xor),
    "divsi": ("s", lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)),
    "divui": ("u", operator.floordiv),
    "floordivsi": ("s", operator.floordiv),
    "ceildivsi": ("s", lambda a, b: -(-a // b)),
    "ceildivui": ("u", lambda a, b: -(-a // b)),
    "remsi": ("s", lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1)),
    "remui": ("u", operator.mod),
    "maxsi": ("s", max),
    "maxui": ("u", max),
    "minsi": ("s", min),
    "minui": ("u", min),
    "shli": ("u", operator.lshift),
    "shrui": ("u", operator.rshift),
    "shrsi": ("s", operator.rshift),
    **{f"cmpi {x},": ("s", getattr(operator, x)) for x in ("eq", "ne")},
    **{
        f"cmpi {sign}{x},": (sign, getattr(operator, x))
        for sign in "su"
        for x in ("lt", "le", "gt", "ge")
    },
}


def run(arguments, lines, *values, target="xla"):
    """Each line is an op and the element type of its result. `!T` is a row of elements `T`."""
    used = {kind for _, kind in lines} | {"i1", "i4", "i8", "i32", "i64", "index", "f32", "f64"}
    aliases = "".join(f"!{x} = tensor<{len(values[0])}x{x}>\n" for x in sorted(used))
    body = "\n".join(line.replace("%r", f"%r{i}") for i, (line, _) in enumerate(lines))
    names, kinds = (f"%r{i}" for i in range(len(lines))), ", ".join(f"!{x}" for _, x in lines)
    source = f"""{aliases}func.func @f({arguments}) -> ({kinds}) {{
      {body}
      return {", ".join(names)} : {kinds}
    }}"""
    return enzyme_mlir.compile(source, target=target)["f"](*values)


def wrapped(number, width, sign):
    number %= 2**width
    return number - 2**width * (sign == "s" and number >= 2 ** (width - 1))


def is_defined(name, a, b, width):
    if name.startswith("sh"):
        return 0 <= b < width
    overflows = (a, b) == (-(2 ** (width - 1)), -1)
    return not ("div" in name or "rem" in name) or not (b == 0 or overflows)


@pytest.mark.parametrize("width", [1, 4, 64])
def test_integers(width):
    top, kind = 2 ** (width - 1), f"!i{width}"
    numbers = sorted({wrapped(x, width, "s") for x in (0, 1, 2, 3, 7, -1, -2, -7, top - 1, top)})
    pairs = list(itertools.product(numbers, repeat=2))

    def narrowed(name):
        cast = (
            f"arith.trunci %{name}64 : !i64 to"
            if width < 64
            else f"tensor.cast %{name}64 : !i64 to"
        )
        return f"%{name} = {cast} {kind}\n"

    def widened(op, result=kind):
        if result == "!i64":
            return f"%r = {op}", "i64"
        return f"%r_ = {op}\n%r = arith.extui %r_ : {result} to !i64", "i64"

    lines = [
        widened(f"arith.{name} %a, %b : {kind}", "!i1" if "cmpi" in name else kind)
        for name in INTEGERS
    ]
    lines[0] = narrowed("a") + narrowed("b") + lines[0][0], "i64"
    lines += [
        widened(f"math.absi %a : {kind}"),
        (f"%r = arith.index_cast %a : {kind} to !index", "index"),
        (f"%r = arith.index_castui %a : {kind} to !index", "index"),
        (f"%r = arith.sitofp %a : {kind} to !f64", "f64"),
        (f"%r = arith.uitofp %a : {kind} to !f64", "f64"),
    ]
    *results, size, signed, unsigned, real, positive = run(
        "%a64: !i64, %b64: !i64", lines, *np.array(pairs).T.copy()
    )
    for (name, (sign, function)), got in zip(INTEGERS.items(), results, strict=True):
        for pair, number in zip(pairs, got.tolist(), strict=True):
            a, b = (wrapped(x, width, sign) for x in pair)
            if is_defined(name, a, b, width):
                assert number % 2**width == function(a, b) % 2**width, (name, a, b)
    firsts = [a for a, _ in pairs]
    assert [x % 2**width for x in size.tolist()] == [abs(a) for a in firsts]
    assert signed.tolist() == firsts
    assert [x % 2**64 for x in unsigned.tolist()] == [a % 2**width for a in firsts]
    assert real.tobytes() == np.array(firsts, float).tobytes()
    assert positive.tolist() == [float(a % 2**width) for a in firsts]


def test_floats_become_integers_by_truncation():
    lines = [
        ("%r = arith.fptosi %negative : !f64 to !i1", "i1"),
        ("%r = arith.fptoui %positive : !f64 to !i1", "i1"),
        ("%r = arith.fptosi %negative : !f64 to !i8", "i8"),
        ("%r = arith.fptoui %large : !f64 to !i64", "i64"),
    ]
    x = np.array([0, 0.5, 1, 1.75])
    got = run("%negative: !f64, %positive: !f64, %large: !f64", lines, -x, x, x * 2.0**63)
    assert [y.tolist() for y in got[:3]] == [[0, 0, 1, 1], [0, 0, 1, 1], [0, 0, -1, -1]]
    assert got[3].view(np.uint64).tolist() == [0, 2**62, 2**63, 7 * 2**61]


def test_floats_against_the_cpu():
    numbers = [0.0, -0.0, 0.5, -1.5, 2.5, -7.0, 1 + 2.0**-30, math.inf, -math.inf, math.nan]
    a, b = np.array(list(itertools.product(numbers, repeat=2))).T.copy()
    predicates = "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true".split()
    binary = "remf maximumf minimumf maxnumf minnumf".split()
    lines = [(f"%r = arith.cmpf {x}, %a, %b : !f64", "i1") for x in predicates]
    lines += [(f"%r = arith.{x} %a, %b : !f64", "f64") for x in binary]
    lines += [(f"%r = math.{x} %a : !f64", "f64") for x in "round roundeven ceil floor".split()]
    lines += [
        (f"%r_ = arith.truncf %a : !f64 to {x}\n%r = arith.extf %r_ : {x} to !f64", "f64")
        for x in ("!f32", "tensor<100xbf16>", "tensor<100xf16>")
    ]
    quotient = """%r_a = arith.truncf %a : !f64 to tensor<100xbf16>
    %r_b = arith.truncf %b : !f64 to tensor<100xbf16>
    %r_ = arith.divf %r_a, %r_b : tensor<100xbf16>
    %r = arith.extf %r_ : tensor<100xbf16> to !f32"""
    lines.append((quotient, "f32"))
    got = run("%a: !f64, %b: !f64", lines, a, b)
    want = run("%a: !f64, %b: !f64", lines, a, b, target="cpu")
    for (line, _), x, y in zip(lines, got, want, strict=True):
        np.testing.assert_array_equal(x, y, err_msg=line)
        if x.dtype == float and not re.search("max|min", line):
            assert (np.signbit(x) == np.signbit(y))[~np.isnan(y)].all(), line


def test_a_sum_of_bits_and_a_loop_with_unsigned_bounds():
    f = enzyme_mlir.compile(
        """func.func @f(%bits: tensor<3xi1>, %start: tensor<i1>, %end: i8) -> (tensor<i1>, i8) {
          %sum = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>],
              iterator_types = ["reduction"]} ins(%bits : tensor<3xi1>) outs(%start : tensor<i1>) {
          ^bb0(%bit: i1, %total: i1):
            %next = arith.addi %total, %bit : i1
            linalg.yield %next : i1
          } -> tensor<i1>
          %zero = arith.constant 0 : i8
          %ten = arith.constant 10 : i8
          %last = scf.for unsigned %i = %zero to %end step %ten iter_args(%j = %zero) -> i8 : i8 {
            scf.yield %i : i8
          }
          return %sum, %last : tensor<i1>, i8
        }""",
        target="xla",
    )["f"]
    assert f(np.ones(3, bool), np.array(True), 200 - 256) == (False, 190 - 256)
