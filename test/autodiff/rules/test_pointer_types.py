"""What lies behind a pointer is found across calls and copies, or the derivative is refused."""

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir import Error

ACTIVE, CONST, DUP = (f"#enzyme<activity enzyme_{name}>" for name in ("active", "const", "dup"))
LIBRARY = """
!p = !llvm.ptr
!pair = !llvm.struct<(f32, f64)>
llvm.func @malloc(i64) -> !p
llvm.func @copy(%to: !p, %from: !p) attributes {no_inline} {
  "llvm.intr.memcpy.inline"(%to, %from) <{len = 16 : i64, isVolatile = false}> : (!p, !p) -> ()
  llvm.return
}
llvm.func @single(%at: !p) -> f64 attributes {no_inline} {
  %narrow = llvm.load %at : !p -> f32
  %wide = llvm.fpext %narrow : f32 to f64
  llvm.return %wide : f64
}"""


def slope(body, mode):
    """Return the derivative at 3 of a function that has the buffers %a, %b and %c."""
    op, activity = {"forward": ("fwddiff", DUP), "reverse": ("autodiff", ACTIVE)}[mode]
    buffers = "".join(f"%{x} = llvm.call @malloc(%size) : (i64) -> !p\n" for x in "abc")
    return enzyme_mlir.compile(f"""{LIBRARY}
    llvm.func @f(%x: f64, %i: i64) -> f64 {{
      %size = llvm.mlir.constant(16 : i64) : i64
      {buffers} {body}
      llvm.return %y : f64
    }}
    func.func @slope(%x: f64, %i: i64, %one: f64) -> f64 {{
      %y, %d = enzyme.{op} @f({"%x, %one, %i" if mode == "forward" else "%x, %i, %one"})
          {{activity = [{activity}, #enzyme<activity enzyme_const>], ret_activity = [{activity}]}}
          : ({"f64, f64, i64" if mode == "forward" else "f64, i64, f64"}) -> (f64, f64)
      return %d : f64
    }}""")["slope"](3.0, 0, 1.0)


CLASHES = {
    "the high half, in a callee": """llvm.store %x, %a : f64, !p
      %high = llvm.getelementptr %a[4] : (!p) -> !p, i8
      %y = llvm.call @single(%high) : (!p) -> f64""",
    "an array of two types": """%wide = llvm.getelementptr %a[%i] : (!p, i64) -> !p, f64
      %narrow = llvm.getelementptr %a[%i] : (!p, i64) -> !p, f32
      llvm.store %x, %wide : f64, !p
      %y = llvm.call @single(%narrow) : (!p) -> f64""",
    "through a copy": """llvm.store %x, %a : f64, !p
      llvm.call @copy(%b, %a) : (!p, !p) -> ()
      %y = llvm.call @single(%b) : (!p) -> f64""",
    "through a stored pointer": """llvm.store %x, %a : f64, !p
      llvm.store %a, %b : !p, !p
      %again = llvm.load %b : !p -> !p
      %y = llvm.call @single(%again) : (!p) -> f64""",
    "through two copies": """llvm.store %x, %a : f64, !p
      "llvm.intr.memcpy"(%b, %a, %size) <{isVolatile = false}> : (!p, !p, i64) -> ()
      "llvm.intr.memcpy"(%c, %b, %size) <{isVolatile = false}> : (!p, !p, i64) -> ()
      %y = llvm.call @single(%c) : (!p) -> f64""",
    "a pointer and then a float": """llvm.store %a, %b : !p, !p
      llvm.store %x, %b : f64, !p
      %y = llvm.load %b : !p -> f64""",
}


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("name", CLASHES)
def test_a_place_of_two_types_is_refused(name, mode):
    with pytest.raises(Error, match=r"<string>:\d+:\d+: error: .* its memory is used as"):
        slope(CLASHES[name], mode)


def test_members_of_two_types():
    body = """%second = llvm.getelementptr %a[0, 1] : (!p) -> !p, !pair
      %narrow = llvm.fptrunc %x : f64 to f32
      llvm.store %narrow, %a : f32, !p
      llvm.store %x, %second : f64, !p
      %u = llvm.call @single(%a) : (!p) -> f64
      %v = llvm.load %second : !p -> f64
      %y = llvm.fmul %u, %v : f64"""
    assert slope(body, "reverse") == 6


def test_a_callee_copies_what_only_its_caller_gives_a_type():
    body = """llvm.store %x, %a : f64, !p
      llvm.call @copy(%b, %a) : (!p, !p) -> ()
      %u = llvm.load %a : !p -> f64
      %v = llvm.load %b : !p -> f64
      %y = llvm.fmul %u, %v : f64"""
    assert slope(body, "reverse") == 6


def test_a_callee_copies_a_pointer():
    body = """llvm.store %c, %a : !p, !p
      llvm.call @copy(%b, %a) : (!p, !p) -> ()
      %same = llvm.load %b : !p -> !p
      %square = llvm.fmul %x, %x : f64
      llvm.store %square, %same : f64, !p
      %y = llvm.load %c : !p -> f64"""
    assert slope(body, "forward") == 6
    with pytest.raises(Error, match=r"cannot tell what .* copies: .* used as !llvm\.ptr"):
        slope(body, "reverse")


@pytest.mark.parametrize("unit", ["[8] : (!p) -> !p, i8", "[1] : (!p) -> !p, f64"])
def test_bytes_that_only_pass_through(unit):
    source = f"""{LIBRARY}
    llvm.func @f(%to: !p, %from: !p) {{
      llvm.call @copy(%to, %from) : (!p, !p) -> ()
      %last = llvm.getelementptr %to{unit}
      %zero = llvm.mlir.zero : f64
      llvm.store %zero, %last : f64, !p
      llvm.return
    }}
    func.func @pull(%to: !p, %seed: !p, %from: !p, %sum: !p) {{
      enzyme.autodiff @f(%to, %seed, %from, %sum) {{activity = [{DUP}, {DUP}], ret_activity = []}}
          : (!p, !p, !p, !p) -> ()
      return
    }}"""
    if unit.endswith("i8"):
        with pytest.raises(Error, match="only some of its memory is used as f64"):
            enzyme_mlir.compile(source)
        return
    to, seed, from_, total = np.ones((4, 2))
    enzyme_mlir.compile(source)["pull"](to, seed, from_, total)
    assert total.tolist() == [2, 1]


def at_offsets(body):
    """Return both modes' slopes at 3 of a function of two offsets, %i and %j, into its bytes."""
    marks = f"activity = [{{0}}, {CONST}, {CONST}], ret_activity = [{{0}}]"
    return f"""{LIBRARY}
    !body = !llvm.struct<(f32, array<3 x f64>)>
    llvm.func @f(%x: f64, %i: i64, %j: i64) -> f64 {{
      %zero = llvm.mlir.constant(0 : i8) : i8
      %size = llvm.mlir.constant(128 : i64) : i64
      %bytes = llvm.call @malloc(%size) : (i64) -> !p
      "llvm.intr.memset.inline"(%bytes, %zero) <{{len = 128 : i64, isVolatile = false}}>
          : (!p, i8) -> ()
      %first = llvm.getelementptr %bytes[%i] : (!p, i64) -> !p, i8
      %second = llvm.getelementptr %bytes[%j] : (!p, i64) -> !p, i8
      %narrow = llvm.fptrunc %x : f64 to f32
      {body}
      llvm.return %y : f64
    }}
    func.func @forward(%x: f64, %i: i64, %j: i64, %one: f64) -> f64 {{
      %y, %d = enzyme.fwddiff @f(%x, %one, %i, %j) {{{marks.format(DUP)}}}
          : (f64, f64, i64, i64) -> (f64, f64)
      return %d : f64
    }}
    func.func @reverse(%x: f64, %i: i64, %j: i64, %one: f64) -> f64 {{
      %y, %d = enzyme.autodiff @f(%x, %i, %j, %one) {{{marks.format(ACTIVE)}}}
          : (f64, i64, i64, f64) -> (f64, f64)
      return %d : f64
    }}"""


PRODUCT = """%u = llvm.call @single(%first) : (!p) -> f64
  %v = llvm.load %second : !p -> f64
  %y = llvm.fmul %u, %v : f64"""
AT_RUN_TIME = {
    "two widths": (
        f"llvm.store %narrow, %first : f32, !p llvm.store %x, %second : f64, !p {PRODUCT}",
        [(0, 8), (16, 8)],
        [(8, 8), (12, 8)],
    ),
    "one width, out of step": (
        """llvm.store %x, %first : f64, !p
        llvm.store %x, %second : f64, !p
        %u = llvm.load %first : !p -> f64
        %y = llvm.fmul %u, %x : f64""",
        [(0, 8), (8, 8)],
        [(8, 12)],
    ),
    "a copy, out of step": (
        """llvm.store %x, %first : f64, !p
        llvm.call @copy(%second, %first) : (!p, !p) -> ()
        %far = llvm.getelementptr %bytes[8] : (!p) -> !p, f64
        %u = llvm.load %far : !p -> f64
        %y = llvm.fmul %u, %x : f64""",
        [(0, 64)],
        [(0, 60)],
    ),
    "a member before an indexed array": (
        """%element = llvm.getelementptr %bytes[%j] : (!p, i64) -> !p, f64
        llvm.store %narrow, %bytes : f32, !p
        llvm.store %x, %element : f64, !p
        """
        + PRODUCT.replace("%first", "%bytes").replace("%second", "%element"),
        [(0, 1), (0, 5)],
        [(0, 0)],
    ),
    "an array of structs with arrays": (
        """%mass = llvm.getelementptr %bytes[%i, 0] : (!p, i64) -> !p, !body
        %place = llvm.getelementptr %bytes[%i, 1, %j] : (!p, i64, i64) -> !p, !body
        %last = llvm.getelementptr %bytes[3, 0] : (!p) -> !p, !body
        llvm.store %narrow, %last : f32, !p
        llvm.store %narrow, %mass : f32, !p
        llvm.store %x, %place : f64, !p
        """
        + PRODUCT.replace("%first", "%mass").replace("%second", "%place"),
        [(0, 0), (1, 2)],
        [],
    ),
}


@pytest.mark.parametrize("name", AT_RUN_TIME)
def test_offsets_that_only_a_run_shows(name):
    body, right, wrong = AT_RUN_TIME[name]
    program = enzyme_mlir.compile(at_offsets(body))
    for function in (program["forward"], program["reverse"]):
        assert [function(3.0, *offsets, 1.0) for offsets in right] == [6] * len(right)
        for offsets in wrong:
            with pytest.raises(Error, match=r"<string>:\d+:\d+: error: .* its memory is used as"):
                function(3.0, *offsets, 1.0)


MOVES = {
    "a copy": "llvm.call @copy(%second, %first) : (!p, !p) -> ()",
    "an integer": "%bits = llvm.load %first : !p -> i64 llvm.store %bits, %second : i64, !p",
}


@pytest.mark.parametrize("name", MOVES)
def test_bits_that_move_to_a_place_of_another_type(name):
    body = f"""llvm.store %x, %first : f64, !p
      {MOVES[name]}
      %y = llvm.call @single(%second) : (!p) -> f64"""
    with pytest.raises(Error, match=r"its memory is used as f\d+ and as an overlapping"):
        enzyme_mlir.compile(at_offsets(body))


STORE_BYTE = "llvm.store %byte, %at : i8, !p"
FILL = '"llvm.intr.memset"({}, %byte, {}) <{{isVolatile = false}}> : (!p, i8, i64) -> ()'
OVERWRITES = {
    "the low half": ("llvm.store %word, %a : i32, !p", None),
    "the sign": ("%at = llvm.getelementptr %a[7] : (!p) -> !p, i8\n" + STORE_BYTE, None),
    "any byte": ("%at = llvm.getelementptr %a[%i] : (!p, i64) -> !p, i8\n" + STORE_BYTE, None),
    "a short fill": (FILL.format("%a", "%four"), None),
    "a fill of any length": ("%n = llvm.add %i, %four : i64\n" + FILL.format("%a", "%n"), None),
    "a whole fill": ("%n = llvm.add %i, %size : i64\n" + FILL.format("%a", "%n"), 0),
    "all of it": ("llvm.store %four, %a : i64, !p", 0),
    "all of it, at any byte": (
        "%at = llvm.getelementptr %a[%i] : (!p, i64) -> !p, i8\nllvm.store %four, %at : i64, !p",
        0,
    ),
    "a byte beside it": (
        """%far = llvm.getelementptr %a[8] : (!p) -> !p, i8
        %at = llvm.getelementptr %far[%i] : (!p, i64) -> !p, i8
        """
        + STORE_BYTE,
        1,
    ),
}


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("name", OVERWRITES)
def test_an_integer_may_replace_a_float_but_no_part_of_one(name, mode):
    write, expected = OVERWRITES[name]
    body = f"""%byte = llvm.mlir.constant(0 : i8) : i8
      %word = llvm.mlir.constant(1 : i32) : i32
      %four = llvm.mlir.constant(4 : i64) : i64
      llvm.store %x, %a : f64, !p
      {write}
      %y = llvm.load %a : !p -> f64"""
    if expected is None:
        with pytest.raises(Error, match=r":\d+: error: cannot differentiate .* used as .*f64"):
            slope(body, mode)
    else:
        assert slope(body, mode) == expected
