"""What a program does through an `!llvm.ptr` is checked against the array or object behind it."""

from contextlib import nullcontext
from itertools import product

import ml_dtypes
import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir import Error

DUP, ACTIVE, CONST = (f"#enzyme<activity enzyme_{x}>" for x in ("dup", "activenoneed", "const"))
AT = "llvm.getelementptr %{}[%i] : (!p, i64) -> !p, f64"
ROUTES = {
    "offset": f"%at = {AT.format('x').replace('ptr', 'ptr inbounds')}",
    "callee": "%at = llvm.call @advance(%x, %i) : (!p, i64) -> !p",
    "select": f"""%is_far = llvm.icmp "eq" %i, %three : i64
      %any = llvm.select %is_far, %x, %x : i1, !p
      %at = {AT.format("any")}""",
    "variable": f"""%box = llvm.alloca %three x !p : (i64) -> !p
      llvm.store %x, %box : !p, !p
      %again = llvm.load %box : !p -> !p
      %at = {AT.format("again")}""",
    "record": f"""%box = llvm.alloca %three x !p : (i64) -> !p
      llvm.store volatile %x, %box : !p, !p
      %again = llvm.load volatile %box : !p -> !p
      %at = {AT.format("again")}""",
    "branch": f"""%far = {AT.format("x")}
      %null = llvm.mlir.zero : !p
      llvm.br ^swap(%far, %null : !p, !p)
    ^swap(%a: !p, %b: !p):
      %is_null = llvm.icmp "eq" %b, %null : !p
      llvm.cond_br %is_null, ^swap(%b, %a : !p, !p), ^read(%b : !p)
    ^read(%at: !p):""",
}
OBJECTS = {
    "stack": "%own = llvm.alloca %three x f64 : (i64) -> !p",
    "heap": """%eight = llvm.mlir.constant(8 : i64) : i64
      %own = llvm.call @calloc(%three, %eight) : (i64, i64) -> !p""",
    "global": "%own = llvm.mlir.addressof @table : !p",
}
LOADS = ("f32", "f16", "bf16", "i32", "i64", "vector<3xf32>", "!llvm.struct<(f32, i32)>")
SOURCE = f"""
!p = !llvm.ptr
llvm.func @calloc(i64, i64) -> !p
llvm.mlir.global internal constant @table(dense<1.0> : tensor<3xf64>) : !llvm.array<3 x f64>
llvm.func internal @advance(%x: !p, %i: i64) -> !p attributes {{no_inline}} {{
  %at = {AT.format("x")}
  llvm.return %at : !p
}}
llvm.func @copy(%to: !p, %from: !p, %bytes: i64) {{
  "llvm.intr.memmove"(%to, %from, %bytes) <{{isVolatile = false}}> : (!p, !p, i64) -> ()
  llvm.return
}}
llvm.func @copy_word(%to: !p, %from: !p) {{
  %bits = llvm.load %from : !p -> i64
  llvm.store %bits, %to : i64, !p
  llvm.return
}}
llvm.func @scratch(%i: i64) -> f64 {{
  %x = llvm.alloca %i x f64 : (i64) -> !p
  %one = llvm.mlir.constant(1.0 : f64) : f64
  llvm.store volatile %one, %x : f64, !p
  llvm.return %one : f64
}}
llvm.func @huge() {{
  %one = llvm.mlir.constant(1 : i64) : i64
  %x = llvm.alloca %one x !llvm.array<1000000000 x i64> : (i64) -> !p
  llvm.store volatile %one, %x : i64, !p
  llvm.return
}}
func.func @fill(%x: !p, %n: index, %a: f64) {{
  scf.forall (%k) in (%n) {{
    %i = arith.index_cast %k : index to i64
    %at = {AT.format("x")}
    llvm.store %a, %at : f64, !p
  }}
  return
}}
func.func @gradient(%x: !p, %dx: !p, %i: i64, %seed: f64) {{
  enzyme.autodiff @callee(%x, %dx, %i, %seed)
      {{activity = [{DUP}, {CONST}], ret_activity = [{ACTIVE}]}} : (!p, !p, i64, f64) -> ()
  return
}}
func.func @shifted(%x: !p, %d: !p, %i: i64, %seed: f64) {{
  %dx = {AT.format("d")}
  func.call @inner(%x, %dx, %i, %seed) : (!p, !p, i64, f64) -> ()
  return
}}
func.func private @inner(%x: !p, %dx: !p, %i: i64, %seed: f64) {{
  enzyme.autodiff @offset(%x, %dx, %i, %seed)
      {{activity = [{DUP}, {CONST}], ret_activity = [{ACTIVE}]}} : (!p, !p, i64, f64) -> ()
  return
}}"""
for name, body in (
    ROUTES | {k: f"{x} %at = {AT.format('own')}" for k, x in OBJECTS.items()}
).items():
    SOURCE += f"""llvm.func @{name}(%x: !p, %i: i64) -> f64 {{
      %three = llvm.mlir.constant(3 : i64) : i64
      {body}
      %y = llvm.load %at : !p -> f64
      llvm.return %y : f64
    }}"""
for type_ in LOADS:
    SOURCE += f"""llvm.func @"{type_}"(%x: !p) {{
      %y = llvm.load volatile %x {{alignment = 1}} : !p -> {type_}
      %used = llvm.freeze %y : {type_}
      llvm.return
    }}"""


@pytest.fixture(scope="module")
def program():
    return enzyme_mlir.compile(SOURCE, check_bounds=True)


@pytest.mark.parametrize("name", [*ROUTES, *OBJECTS])
def test_an_index_out_of_range(program, name):
    x = np.arange(8.0)[2:5]
    assert program[name](x, 2) == 4 or name in OBJECTS
    for index in (3, -1, 2**44):
        with pytest.raises(Error, match=r"<string>:\d+:\d+: error: 'llvm.load' is out of bounds"):
            program[name](x, index)
    if name in ROUTES:
        with pytest.raises(Error, match="of f64 reaches an array of another dtype"):
            program[name](np.arange(8), 0)


def test_writes_stop_at_the_end(program):
    memory = np.zeros(300_000)
    with pytest.raises(Error, match="out of bounds"):
        program["fill"](memory[:-1], len(memory), 1.0)
    with pytest.raises(Error, match="out of bounds"):
        program["copy"](memory[-2:-1], np.ones(2), 9)
    assert memory[-1] == 0
    program["fill"](memory, len(memory), 1.0)
    program["copy"](np.zeros(0), memory, 0)
    assert memory.all()


@pytest.mark.parametrize("type_", LOADS)
def test_an_array_is_accessed_as_its_own_dtype(program, type_):
    fitting = {
        **dict.fromkeys(("f32", "vector<3xf32>"), ("f4", "c8")),
        "f16": ["f2"],
        "bf16": [ml_dtypes.bfloat16],
        "i32": ["i4", "u4"],
        "i64": ["i8"],
    }.get(type_, ())
    for dtype in ("f2", ml_dtypes.bfloat16, "f4", "f8", "c8", "i4", "u4", "i8", "?", "u1", "f4,i4"):
        array = np.zeros(max(12 // np.dtype(dtype).itemsize, 2), dtype)
        if dtype in (*fitting, "u1", "f4,i4"):
            program[type_](array)
        else:
            with pytest.raises(Error, match="another dtype"):
                program[type_](array)


def test_an_integer_may_copy_floats(program):
    program["copy_word"](pair := np.zeros(2, np.float32), np.float32([1, 2]))
    assert pair.tolist() == [1, 2]


def test_a_shadow_is_checked_like_its_primal(program):
    x, memory = np.ones(4), np.zeros(6)
    program["gradient"](x, memory, 1, 1.0)
    program["shifted"](x, memory[:5], 2, 1.0)
    for name, shadow, message in [
        ("gradient", memory[:3], "the shadow of argument 0 is shorter than its primal"),
        ("gradient", memory.view(np.int64), "another dtype"),
        ("shifted", memory[:4], "out of bounds"),
    ]:
        with pytest.raises(Error, match=message):
            program[name](x, shadow, 2, 1.0)
    assert memory.tolist() == [0, 1, 0, 0, 1, 0]


def test_too_much_stack(program):
    assert program["scratch"](1000) == 1
    for name, *arguments in [
        ("scratch", 2**30),
        ("scratch", 2**61 + 1),
        ("scratch", -1),
        ("huge",),
    ]:
        with pytest.raises(Error, match=r"'llvm\.alloca' needs more than is left of the stack"):
            program[name](*arguments)


MASKED = {
    "load": "%v = llvm.intr.masked.load %at, %mask {alignment = 8 : i32} : (!p, !m) -> !v",
    "store": "llvm.intr.masked.store %ones, %at, %mask {alignment = 8 : i32} : !v, !m into !p",
    "expandload": '%v = "llvm.intr.masked.expandload"(%at, %mask, %ones) : (!p, !m, !v) -> !v',
    "compressstore": '"llvm.intr.masked.compressstore"(%ones, %at, %mask) : (!v, !p, !m) -> ()',
    "gather": "%v = llvm.intr.masked.gather %each, %mask {alignment = 8 : i32} : (!ps, !m) -> !v",
    "scatter": """%first = llvm.mlir.poison : !ps
      %one = llvm.insertelement %at, %first[%zero : i64] : !ps
      %all = llvm.shufflevector %one, %first [0, 0, 0, 0] : !ps
      %far = llvm.getelementptr inbounds %all[%steps] : (!ps, vector<4xi64>) -> !ps, f64
      llvm.intr.masked.scatter %ones, %far, %mask {alignment = 8 : i32} : !v, !m into !ps""",
}


@pytest.mark.parametrize("name", MASKED)
def test_a_masked_access_needs_only_its_enabled_elements(name):
    function = enzyme_mlir.compile(f"""!p = !llvm.ptr
    !v = vector<4xf64>
    !m = vector<4xi1>
    !ps = vector<4x!p>
    llvm.func @f(%x: !p, %i: i64, %bits: i8) {{
      %zero = llvm.mlir.constant(0 : i64) : i64
      %ones = llvm.mlir.constant(dense<1.0> : !v) : !v
      %steps = llvm.mlir.constant(dense<[0, 1, 2, 3]> : vector<4xi64>) : vector<4xi64>
      %four = llvm.trunc %bits : i8 to i4
      %mask = llvm.bitcast %four : i4 to !m
      %at = {AT.format("x")}
      %each = llvm.getelementptr %at[%steps] : (!p, vector<4xi64>) -> !ps, f64
      {MASKED[name]}
      llvm.return
    }}""")["f"]
    memory = np.zeros(11)
    for start, bits in product(range(-4, 4), range(16)):
        enabled = [k for k in range(4) if bits >> k & 1]
        reached = range(len(enabled)) if name in ("expandload", "compressstore") else enabled
        is_inside = all(start + k in range(3) for k in reached)
        with nullcontext() if is_inside else pytest.raises(Error, match="is out of bounds"):
            function(memory[4:7], start, bits)
    assert not np.delete(memory, [4, 5, 6]).any()
    with pytest.raises(Error, match="another dtype"):
        function(np.zeros(8, np.float32), 0, 1)
