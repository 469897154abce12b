"""Overlaps that would spoil a derivative are errors, and harmless ones are not."""

from itertools import product

import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir import Error
from enzyme_mlir.codegen.overlaps import check_overlaps

CONST, DUP = (f"#enzyme<activity enzyme_{name}>" for name in ("const", "dup"))
BUFFERS = f"""
!m = memref<2xf64, strided<[1], offset: ?>>
func.func private @square(%x: !m, %y: !m) {{
  affine.for %i = 0 to 2 {{
    %a = affine.load %x[%i] : !m
    %b = arith.mulf %a, %a : f64
    affine.store %b, %y[%i] : !m
  }}
  return
}}
func.func @forward(%x: !m, %dx: !m, %y: !m, %dy: !m) {{
  enzyme.fwddiff @square(%x, %dx, %y, %dy) {{activity = [{DUP}, {DUP}], ret_activity = []}}
      : (!m, !m, !m, !m) -> ()
  return
}}
func.func private @inner(%x: !m, %dx: !m, %y: !m, %dy: !m) {{
  enzyme.autodiff @square(%x, %dx, %y, %dy) {{activity = [{DUP}, {DUP}], ret_activity = []}}
      : (!m, !m, !m, !m) -> ()
  return
}}
func.func @reverse(%dy: !m, %y: !m, %dx: !m, %x: !m) {{
  func.call @inner(%x, %dx, %y, %dy) : (!m, !m, !m, !m) -> ()
  return
}}
func.func @parts(%both: memref<4xf64>, %k: index, %y: !m, %dy: !m) {{
  %j = affine.apply affine_map<(k) -> (k floordiv 8)>(%k)
  %x = memref.subview %both[%j] [2] [1] : memref<4xf64> to !m
  %dx = memref.subview %both[%k] [2] [1] : memref<4xf64> to !m
  func.call @inner(%x, %dx, %y, %dy) : (!m, !m, !m, !m) -> ()
  return
}}"""
POINTERS = f"""
!p = !llvm.ptr
llvm.func @relay(%p: !p, %q: !p, %x: f64) -> f64 {{
  %next = llvm.getelementptr %p[1] : (!p) -> !p, f64
  llvm.store %x, %next : f64, !p
  %y = llvm.load %q : !p -> f64
  llvm.return %y : f64
}}
llvm.func @f(%p: !p, %dp: !p, %q: !p, %x: f64) -> f64 {{
  %y, %dy = enzyme.fwddiff @relay(%p, %dp, %q, %x, %x)
      {{activity = [{DUP}, {CONST}, {DUP}], ret_activity = [{DUP}]}}
      : (!p, !p, !p, f64, f64) -> (f64, f64)
  llvm.return %dy : f64
}}
llvm.func @own_shadow(%p: !p, %q: !p, %x: f64) -> f64 {{
  %dy = llvm.call @f(%p, %p, %q, %x) : (!p, !p, !p, f64) -> f64
  llvm.return %dy : f64
}}"""


@pytest.fixture(scope="module")
def program():
    return enzyme_mlir.compile(BUFFERS)


def test_a_point_may_be_its_own_direction(program):
    x, dy = np.array([2.0, 3.0]), np.zeros(2)
    program["forward"](x, x, np.zeros(2), dy)
    assert dy.tolist() == [8, 18]
    with pytest.raises(Error, match=r":12:3: error: the shadow of argument 1 overlaps argument 0"):
        program["forward"](x, dy, np.zeros(2), x)


def test_arguments_that_reach_a_request_through_a_call(program):
    x = np.ones(3)
    with pytest.raises(Error, match="the shadow of argument 0 overlaps argument 0"):
        program["reverse"](np.ones(2), np.ones(2), x[1:], x[:2])
    assert x.tolist() == [1, 1, 1]


def test_parts_of_one_buffer(program):
    both = np.array([2.0, 3.0, 0.0, 0.0])
    program["parts"](both, 2, np.zeros(2), np.ones(2))
    assert both.tolist() == [2, 3, 4, 6]
    with pytest.raises(Error, match="the shadow of argument 0 overlaps argument 0"):
        program["parts"](both, 1, np.zeros(2), np.ones(2))


def test_pointers_that_start_apart():
    pointers, memory = enzyme_mlir.compile(POINTERS), np.zeros(3)
    assert pointers["f"](memory[:2], np.zeros(2), memory[2:], 2.0) == 0
    with pytest.raises(Error, match="both must be enzyme_dup"):
        pointers["f"](memory[:2], np.zeros(2), memory[1:], 2.0)
    with pytest.raises(Error, match="the shadow of argument 0 overlaps argument 0"):
        pointers["own_shadow"](memory, np.zeros(1), 2.0)


def test_offsets_of_one_pointer():
    caller = """llvm.func @g(%p: !p, %dp: !p, %x: f64) -> f64 {
      %q = llvm.getelementptr %p[1] : (!p) -> !p, f64
      %dy = llvm.call @f(%p, %dp, %q, %x) : (!p, !p, !p, f64) -> f64
      llvm.return %dy : f64
    }"""
    with pytest.raises(Error, match=r":10:\d+: error: argument 0 and argument 1 overlap"):
        enzyme_mlir.compile(POINTERS + caller)["g"](np.zeros(2), np.zeros(2), 1.0)


def test_pointers_into_one_array_whose_accesses_are_known():
    program = enzyme_mlir.compile(f"""{POINTERS}
    llvm.func @g(%p: !p, %i: i64, %x: f64) -> f64 {{
      %dp = llvm.getelementptr %p[4] : (!p) -> !p, f64
      %q = llvm.getelementptr %p[%i] : (!p, i64) -> !p, f64
      %dq = llvm.getelementptr %p[7] : (!p) -> !p, f64
      %y, %dy = enzyme.fwddiff_region(%p, %dp, %q, %dq, %x, %x) {{
      ^bb0(%a: !p, %b: !p, %c: f64):
        %r = llvm.call @relay(%a, %b, %c) : (!p, !p, f64) -> f64
        enzyme.yield %r : f64
      }} attributes {{activity = [{DUP}, {DUP}, {DUP}], ret_activity = [{DUP}]}}
          : (!p, !p, !p, !p, f64, f64) -> (f64, f64)
      llvm.return %dy : f64
    }}""")
    assert [program["g"](np.arange(8.0), i, 2.0) for i in (0, 2)] == [7, 7]
    for i, message in [(1, "must overlap as their shadows do"), (5, "overlaps argument 1")]:
        with pytest.raises(Error, match=message):
            program["g"](np.arange(8.0), i, 2.0)


def test_a_readonly_argument_may_not_be_written_under_another_name():
    marked = BUFFERS.replace("@square(%x: !m,", "@square(%x: !m {enzyme.readonly},")
    x, dx = np.ones((2, 2))
    with pytest.raises(Error, match=r"overlaps argument 0, which is marked enzyme\.readonly"):
        enzyme_mlir.compile(marked)["reverse"](dx, x, dx, x)


def request(mode, callee, operands, type_, activity="dup dup", more=""):
    kinds = ", ".join(type_ if isinstance(type_, list) else [type_] * len(operands.split(",")))
    listed = ", ".join(f"#enzyme<activity enzyme_{x}>" for x in activity.split())
    marks = f"activity = [{listed}], ret_activity = []{more}"
    return f"enzyme.{mode} @{callee}({operands}) {{{marks}}} : ({kinds}) -> ()"


def function(name, parameters, body):
    return f"func.func @{name}({parameters}) {{ {body}\n return }}"


FOUR, WIDE = "%x, %dx, %y, %dy", ["!v", "!w", "!v", "!w"]
STRIDED = f"""
!v = memref<?xf64, strided<[?], offset: ?>>
!w = memref<2x?xf64, strided<[?, ?], offset: ?>>
// For each i in turn, y[i] = x[i] * x[0] + y[i].
func.func private @f(%x: !v, %y: !v) {{
  %c0 = arith.constant 0 : index
  %n = memref.dim %x, %c0 : !v
  affine.for %i = 0 to %n {{
    %a = affine.load %x[%i] : !v
    %first = affine.load %x[0] : !v
    %old = affine.load %y[%i] : !v
    %new = math.fma %a, %first, %old : f64
    affine.store %new, %y[%i] : !v
  }}
  return
}}
func.func private @reads(%x: !v, %y: !v, %sum: !v) {{
  %a = affine.load %x[0] : !v
  %b = affine.load %y[1] : !v
  %c = arith.mulf %a, %b : f64
  affine.store %c, %sum[0] : !v
  return
}}
func.func private @inner(%x: !v, %dx: !v, %y: !v, %dy: !v) {{
  {request("autodiff", "f", FOUR, "!v")}
  return
}}"""
STRIDED += "".join(
    function(mode, "%x: !v, %dx: !v, %y: !v, %dy: !v", request(mode, "f", FOUR, "!v"))
    + function(
        f"wide_{mode}",
        "%x: !v, %dx: !w, %y: !v, %dy: !w",
        request(mode, "f", FOUR, WIDE, more=", width = 2"),
    )
    + function(
        f"reads_{mode}",
        "%x: !v, %dx: !v, %y: !v, %dy: !v, %s: !v, %ds: !v",
        request(mode, "reads", f"{FOUR}, %s, %ds", "!v", "dup dup dup"),
    )
    for mode in ("fwddiff", "autodiff")
)
STRIDED += "".join(
    function(
        name,
        ", ".join(f"%a{i}: {x}" for i, x in enumerate(kinds)),
        f"""enzyme.batch @{callee}({", ".join(f"%a{i}" for i in range(len(kinds)))})
            {{batch_shape = array<i64: 2>}} : ({", ".join(kinds)}) -> ()""",
    )
    for name, callee, kinds in [
        ("batch", "f", ["!w", "!w"]),
        ("shares_x", "f", ["!v", "!w"]),
        ("shares_y", "f", ["!w", "!v"]),
        ("gradients", "inner", ["!w"] * 4),
    ]
)
STRIDED += function(
    "const", "%x: !v, %y: !v, %dy: !v", request("fwddiff", "f", "%x, %y, %dy", "!v", "const dup")
)


@pytest.fixture(scope="module")
def strided():
    return enzyme_mlir.compile(STRIDED)


def f(x, y):
    for i in range(len(x)):
        y[i] += x[i] * x[0]


def jacobian(memory, x, y):
    """Return that of `f` on two slices of `memory`, by a complex step."""
    columns = memory + 1e-30j * np.eye(len(memory))
    for column in columns:
        f(column[x], column[y])
    return columns.imag.T * 1e30


SLICES = [np.s_[0:3], np.s_[1:4], np.s_[3:6], np.s_[0:6:2], np.s_[1:7:2], np.s_[2::-1]]


@pytest.mark.parametrize("mode", ["fwddiff", "autodiff"])
def test_shadows_must_overlap_as_their_primals_do(strided, mode):
    def meetings(a, b):
        return np.equal.outer(np.arange(7)[a], np.arange(7)[b])

    start, seeds = np.arange(1.0, 8), np.random.default_rng(0).random((2, 7))
    for x, y in product(SLICES, repeat=2):
        matrix = jacobian(start, x, y)
        wanted = seeds @ (matrix.T if mode == "fwddiff" else matrix)
        memory, shadow = start.copy(), np.repeat(seeds[0], 2)[::2]
        strided[mode](memory[x], shadow[x], memory[y], shadow[y])
        np.testing.assert_allclose(shadow, wanted[0])
        for order in "CF":
            memory, lanes = start.copy(), seeds.copy(order)
            strided[f"wide_{mode}"](memory[x], lanes[:, x], memory[y], lanes[:, y])
            np.testing.assert_allclose(lanes, wanted)
        for dx, dy in product(SLICES, repeat=2):
            arguments = memory[x], shadow[dx], memory[y], shadow[dy]
            if (meetings(x, y) != meetings(dx, dy)).any():
                with pytest.raises(Error, match="argument 0 and argument 1 must overlap as their"):
                    strided[mode](*arguments)
            elif not meetings(x, y).any():
                strided[mode](*arguments)


def test_buffers_that_are_only_read_may_overlap_in_any_way(strided):
    x, y, d, e = np.array([[2.0, 3], [5, 7], [1, 10], [100, 1000]])
    strided["reads_fwddiff"](x, d, x, e, np.zeros(1), slope := np.zeros(1))
    assert slope == 3 + 2000
    strided["reads_fwddiff"](x, d, y, d, np.zeros(1), slope)
    assert slope == 7 + 20
    strided["reads_autodiff"](x, d, y, d, np.zeros(1), np.ones(1))
    assert d.tolist() == [1 + 7, 10 + 2]


def test_lanes_must_not_meet_one_another(strided):
    x, y, lanes = np.ones(2), np.ones(2), np.ones((3, 2))
    for primals in ((x, x), (x, y)):
        with pytest.raises(Error, match="must overlap as their shadows do"):
            strided["wide_fwddiff"](primals[0], lanes[:2], primals[1], lanes[1:])


def test_a_const_buffer_that_overlaps_at_another_stride(strided):
    memory = np.ones(6)
    strided["const"](memory[::2], memory[1::2], np.ones(3))
    with pytest.raises(Error, match="both must be enzyme_dup"):
        strided["const"](memory[::2], memory[2:5], np.ones(3))


def test_a_batch_is_a_loop_or_an_error(strided):
    rows = [np.s_[:2, :2], np.s_[:2, 1:3], np.s_[1:, :2], np.s_[1:, 2:]]
    refused = 0
    for name, x, y in [
        *(("batch", *pair) for pair in product(rows, repeat=2)),
        *(("shares_x", np.s_[1, :2], y) for y in rows),
        *(("shares_y", x, np.s_[1, :2]) for x in rows),
    ]:
        found, wanted = np.arange(12.0).reshape(3, 4), np.arange(12.0).reshape(3, 4)
        a, b = ([z[0], z[1]] if z.ndim == 2 else [z, z] for z in (wanted[x], wanted[y]))
        try:
            strided[name](found[x], found[y])
        except Error as error:
            assert "elements of the batch" in error.message and name != "shares_y"
            assert np.shares_memory(a[0], b[1]) or np.shares_memory(a[1], b[0])
            refused += 1
        else:
            for pair in zip(a, b, strict=True):
                f(*pair)
        np.testing.assert_array_equal(found, wanted)
    assert refused > 5


def test_a_batch_of_gradients(strided):
    windows = np.lib.stride_tricks.sliding_window_view(np.array([2.0, 3, 5]), 2)
    dx, y, dy = memory = np.ones((2, 2, 3)).transpose(2, 0, 1)
    strided["gradients"](windows, dx, y, dy)
    assert dx.tolist() == [[8, 3], [12, 4]]
    with pytest.raises(Error, match="must overlap as their shadows do"):
        strided["gradients"](y, dx, y, dy)
    assert memory[0].tolist() == [[8, 3], [12, 4]]


SQUARE = """
!c = memref<f64>
!pair = memref<2xf64, strided<[?], offset: ?>>
memref.global "private" @scale : !c = dense<2.0>
func.func private @square(%x: !c) {
  %scale = memref.get_global @scale : !c
  %a = memref.load %x[] : !c
  %k = memref.load %scale[] : !c
  %b = math.powf %a, %k : f64
  memref.store %b, %x[] : !c
  return
}
func.func private @pick(%same: i1, %a: !c, %b: !c) -> !c {
  cf.cond_br %same, ^done(%a : !c), ^done(%b : !c)
^done(%picked: !c):
  return %picked : !c
}"""
ROUTES = {
    "select": "%dx = arith.select %same, %x, %other : !c",
    "callee": "%dx = func.call @pick(%same, %x, %other) : (i1, !c, !c) -> !c",
    "carry": """%n = arith.index_castui %same : i1 to index
      %dx, %_ = affine.for %i = 0 to %n iter_args(%a = %other, %b = %x) -> (!c, !c) {
        affine.yield %b, %a : !c, !c
      }""",
    "stored": """%box = memref.alloca() : memref<!c>
      memref.store %other, %box[] : memref<!c>
      scf.if %same { memref.store %x, %box[] : memref<!c> }
      %dx = memref.load %box[] : memref<!c>""",
    "global": """%scale = memref.get_global @scale : !c
      %dx = arith.select %same, %scale, %other : !c""",
}
LANES = """%lanes = memref.reinterpret_cast %d to offset: [0], sizes: [2], strides: [%step]
    : memref<2xf64> to memref<2xf64, strided<[?]>>"""


@pytest.mark.parametrize("has_state", [False, True])
def test_a_shadow_that_is_a_primal_by_any_route(has_state):
    tangent = request("fwddiff", "square", "%x, %dx", "!c", "dup")
    source = (
        SQUARE if has_state else SQUARE.replace('"private" @scale', '"private" constant @scale')
    )
    routes = {name: body for name, body in ROUTES.items() if has_state == (name == "global")}
    for name, body in routes.items():
        source += function(name, "%x: !c, %other: !c, %same: i1", f"{body}\n{tangent}")
    program = enzyme_mlir.compile(source)
    for name in routes:
        x, dx = np.array(3.0), np.array(1.0)
        program[name](x, dx, False)
        with pytest.raises(
            Error, match=r"the shadow of argument 0 overlaps (argument 0|the global)"
        ):
            program[name](x, dx, True)
        assert (x, dx) == (9, 6)


def test_the_lanes_of_one_shadow():
    kinds = ["!c", "memref<2xf64, strided<[?]>>"]
    tangents = request("fwddiff", "square", "%x, %lanes", kinds, "dup", ", width = 2")
    source = function("f", "%x: !c, %d: memref<2xf64>, %step: index", f"{LANES}\n{tangents}")
    tangents, lanes = enzyme_mlir.compile(SQUARE + source)["f"], np.array([1.0, 2])
    tangents(np.array(3.0), lanes, 1)
    with pytest.raises(Error, match="the lanes of the shadow of argument 0 overlap"):
        tangents(np.array(3.0), lanes, 0)
    assert lanes.tolist() == [6, 12]


def test_distinct_arguments_need_no_check():
    with (module := enzyme_mlir.parse(STRIDED)).context:
        check_overlaps(module.operation)
    assert "cf.assert" not in str(module)
