"""An index out of range or shapes that disagree raise a located error, and touch no memory."""

import re

import numpy as np
import pytest
from llvm_effort import unoptimised

import enzyme_mlir
from enzyme_mlir.cli.run import main

TYPES = """!m = memref<?xf64> !t = tensor<?xf64> !v = vector<3xf64> !bits = vector<3xi1>
!any = memref<?xf64, strided<[?], offset: ?>> !grid = memref<?x2xf64> !u = memref<*xf64>"""
SETUP = """%c0 = arith.constant 0 : index %c1 = arith.constant 1 : index
%c2 = arith.constant 2 : index %ones = vector.broadcast %one : f64 to !v
%two = vector.create_mask %c2 : !bits %middle = arith.constant dense<[false, true, false]> : !bits
%offsets = arith.constant dense<[-9, 2, 9]> : vector<3xi32>
%g = memref.expand_shape %m [[0, 1]] output_shape [%c2, 2] : !m into !grid"""
SPLAT = "%e = tensor.splat %one[%i] : !t"
PART = "%s = memref.subview %m[0] [%i] [1] : !m to memref<?xf64, strided<[1]>>"
STEPPED = "%s = memref.subview %m[0] [%c2] [%i] : !m to memref<?xf64, strided<[?]>>"

ACCESSES = {
    # An op on four elements, and the values of %i at which it is in bounds.
    "load": ("%v = memref.load %m[%i] : !m", range(4)),
    "store": ("memref.store %one, %m[%i] : !m", range(4)),
    "atomic": ("%v = memref.atomic_rmw addf %one, %m[%i] : (f64, !m) -> f64", range(4)),
    "affine": ("%v = affine.load %m[symbol(%i) mod 8 - 1] : !m", range(1, 5)),
    "dim": ("%v = memref.dim %g, %i : !grid", range(2)),
    "extract": ("%v = tensor.extract %t[%i] : !t", range(4)),
    "insert": ("%v = tensor.insert %one into %t[%i] : !t", range(4)),
    "subview": (
        "%v = memref.subview %m[%i] [%c2] [2] : !m to memref<?xf64, strided<[2], offset: ?>>",
        range(2),
    ),
    "subview_stride": (STEPPED, range(4)),
    "extract_slice": ("%v = tensor.extract_slice %t[0] [%i] [1] : !t to !t", range(5)),
    "insert_slice": (f"{SPLAT} %v = tensor.insert_slice %e into %t[0] [%c2] [1] : !t into !t", [2]),
    "elementwise": (f"{SPLAT} %v = arith.addf %t, %e : !t", [4]),
    "concat": (f"{SPLAT} %v = tensor.concat dim(0) %t, %e : (!t, !t) -> tensor<5xf64>", [1]),
    "tensor_cast": (f"{SPLAT} %v = tensor.cast %e : !t to tensor<3xf64>", [3]),
    "memref_cast": (
        f"{PART} %v = memref.cast %s : memref<?xf64, strided<[1]>> to memref<3xf64>",
        [3],
    ),
    "layout_cast": (f"{STEPPED} %v = memref.cast %s : memref<?xf64, strided<[?]>> to !m", [1]),
    "unranked_cast": (
        f"""{PART} %u = memref.cast %s : memref<?xf64, strided<[1]>> to !u
        %v = memref.cast %u : !u to memref<2xf64>""",
        [2],
    ),
    "copy": (f"{PART} memref.copy %m, %s : !m to memref<?xf64, strided<[1]>>", [4]),
    "expand_shape": (
        "%v = memref.expand_shape %m [[0, 1]] output_shape [%i, 2] : !m into !grid",
        [2],
    ),
    "reshape": (
        """%shape = tensor.from_elements %i, %c1 : tensor<2xindex>
        %v = tensor.reshape %t(%shape) : (!t, tensor<2xindex>) -> tensor<?x?xf64>""",
        [4],
    ),
    "reinterpret_cast": (
        """%v = memref.reinterpret_cast %m to offset: [%i], sizes: [%c2], strides: [%c1]
        : !m to !any""",
        range(3),
    ),
    "view": (
        """%b = memref.alloc() : memref<18xi8>
        %v = memref.view %b[%i][] : memref<18xi8> to memref<2xf64>""",
        range(3),
    ),
    "pad": (
        """%v = tensor.pad %t low[%i] high[0] { ^bb0(%j: index): tensor.yield %one : f64 }
        : !t to tensor<5xf64>""",
        [1],
    ),
    "tensor_gather": (
        """%at = tensor.from_elements %c1, %i : tensor<2x1xindex>
        %v = tensor.gather %t[%at] gather_dims([0]) : (!t, tensor<2x1xindex>) -> tensor<2xf64>""",
        range(4),
    ),
    "linalg_add": (f"{SPLAT} %v = linalg.add ins(%t, %e : !t, !t) outs(%t : !t) -> !t", [4]),
    "linalg_map": (f"{SPLAT} %v = linalg.map {{ math.exp }} ins(%e : !t) outs(%t : !t)", [4]),
    "convolution": (
        f"{SPLAT} %v = linalg.conv_1d ins(%t, %t : !t, !t) outs(%e : !t) -> !t",
        range(2),
    ),
    "linalg_body": (
        f"""{SPLAT} %v = linalg.generic {{indexing_maps = [affine_map<(d) -> (d)>],
          iterator_types = ["parallel"]}} outs(%e : !t) {{ ^bb0(%old: f64):
          %j = linalg.index 0 : index %a = tensor.extract %t[%j] : !t linalg.yield %a : f64
        }} -> !t""",
        range(5),
    ),
    "linalg_halves": (
        f"""{SPLAT} %v = linalg.generic {{iterator_types = ["parallel"],
          indexing_maps = [affine_map<(d) -> (d floordiv 2 + 2)>, affine_map<(d) -> (d)>]}}
          ins(%t : !t) outs(%e : !t) {{ ^bb0(%a: f64, %old: f64): linalg.yield %a : f64 }} -> !t""",
        range(5),
    ),
    "forall": (
        """%v = scf.forall (%j) = (%i) to (%c2) step (1) shared_outs(%o = %t) -> !t {
          %s = tensor.from_elements %one : tensor<1xf64>
          scf.forall.in_parallel { tensor.parallel_insert_slice %s into %o[%j] [1] [1]
            : tensor<1xf64> into !t } }""",
        [*range(6), 2**62],
    ),
    "vector_load": ("%v = vector.load %m[%i] : !m, !v", range(2)),
    "past_a_row": ("vector.store %ones, %g[%c0, %i] : !grid, !v", range(2)),
    "masked": ("vector.maskedstore %m[%i], %two, %ones : !m, !bits, !v", range(3)),
    "any_mask": ("vector.maskedstore %m[%i], %middle, %ones : !m, !bits, !v", range(-1, 3)),
    "compress": ("vector.compressstore %m[%i], %middle, %ones : !m, !bits, !v", range(4)),
    "scatter": (
        "vector.scatter %m[%i] [%offsets], %middle, %ones : !m, vector<3xi32>, !bits, !v",
        range(-2, 2),
    ),
    "transfer": ("vector.transfer_write %ones, %m[%i] {in_bounds = [true]} : !v, !m", range(2)),
    "clipped": ("vector.transfer_write %ones, %m[%i] : !v, !m", [*range(6), 2**62]),
    "masked_transfer": (
        """vector.mask %two { vector.transfer_write %ones, %m[%i] {in_bounds = [true]} : !v, !m }
        : !bits""",
        range(3),
    ),
    "position": ("%v = vector.extract %ones[%i] : f64 from !v", range(3)),
    "step": (
        "scf.for %j = %c0 to %c2 step %i { memref.store %one, %m[%j] : !m }",
        [*range(1, 6), 2**62],
    ),
    "parallel_step": (
        "scf.parallel (%j) = (%c0) to (%c2) step (%i) { memref.store %one, %m[%j] : !m }",
        [*range(1, 6), 2**62],
    ),
    "unsigned_step": (
        "scf.for unsigned %j = %c0 to %c1 step %i { memref.store %one, %m[%j] : !m }",
        [-2, -1, *range(1, 6), 2**62, -(2**63)],
    ),
    "wrapping_stride": (
        """%c4 = arith.constant 4 : index scf.for %j = %c0 to %i step %c1 {
          %at = arith.muli %j, %c4 : index memref.store %one, %m[%at] : !m }""",
        [-2, -1, 0, 1, -(2**63)],
    ),
    "counter": (
        """%n = scf.for %j = %c0 to %i step %c1 iter_args(%k = %c1) -> index {
          memref.store %one, %m[%k] : !m %next = arith.addi %k, %c2 : index scf.yield %next : index
        }""",
        [*range(-2, 3), -(2**63)],
    ),
    "guarded_by_data": (
        """scf.for %j = %c0 to %i step %c1 { %is_set = arith.cmpf oeq, %one, %one : f64
          scf.if %is_set { memref.store %one, %m[%j] : !m } }""",
        [*range(-2, 5), -(2**63)],
    ),
    "truncated": (
        """%low = arith.index_castui %i : index to i2 %j = arith.index_castui %low : i2 to index
        memref.store %one, %m[%j] : !m""",
        [*range(-2, 6), 2**62, -(2**63)],
    ),
}


@pytest.fixture(scope="module")
def program():
    functions = [
        f"""func.func @{name}(%m: !m, %t: !t, %i: index, %one: f64) {{ {SETUP}
        {text}
        return }} // @{name}"""
        for name, (text, _) in ACCESSES.items()
    ]
    source = "\n".join([TYPES, *functions])
    return source, enzyme_mlir.compile(source)


@pytest.mark.parametrize("name", ACCESSES)
def test_exactly_the_accesses_out_of_bounds_fail(name, program):
    source, functions = program
    first, last = (source[: x.start()].count("\n") + 1 for x in re.finditer(rf"@{name}\b", source))
    accepted = []
    for index in (*range(-2, 6), 2**62, -(2**63)):
        memory = np.zeros(24)
        try:
            with unoptimised():
                functions[name](memory[10:14], np.ones(4), index, 1.0)
            accepted.append(index)
        except enzyme_mlir.Error as error:
            assert first + SETUP.count("\n") < error.position.line < last
        assert not memory[:10].any() and not memory[14:].any()
    assert accepted == list(ACCESSES[name][1])


def test_a_cast_is_checked_before_the_ops_that_it_folds_into():
    f = enzyme_mlir.compile(
        """!t = tensor<?xf64>
        func.func @f(%x: !t) -> tensor<99999999xf64> {
          %y = linalg.mul ins(%x, %x : !t, !t) outs(%x : !t) -> !t
          %z = tensor.cast %y : !t to tensor<99999999xf64>
          return %z : tensor<99999999xf64>
        }""",
    )["f"]
    with pytest.raises(enzyme_mlir.Error, match=r":4:\d+: .*'tensor.cast' is out of bounds"):
        f(np.ones(3))


GATHER = """!m = memref<?xf64>
func.func @pick(%m: !m, %i: index) -> f64 {
  %v = memref.load %m[%i] : !m
  %square = arith.mulf %v, %v : f64
  return %square : f64
}
func.func @picks(%m: !m, %at: tensor<?xindex>, %few: tensor<3xindex>)
    -> (tensor<?xf64>, tensor<3xf64>) {
  %y = enzyme.batch @pick(%m, %at) {batch_shape = array<i64: -9223372036854775808>}
      : (!m, tensor<?xindex>) -> tensor<?xf64>
  %z = enzyme.batch @pick(%m, %few) {batch_shape = array<i64: 3>}
      : (!m, tensor<3xindex>) -> tensor<3xf64>
  return %y, %z : tensor<?xf64>, tensor<3xf64>
}
func.func @lookup(%t: tensor<?xf64>, %at: tensor<?xindex>, %y: tensor<?xf64>) -> tensor<?xf64> {
  %r = linalg.map ins(%at : tensor<?xindex>) outs(%y : tensor<?xf64>) (%i: index, %old: f64) {
    %v = tensor.extract %t[%i] : tensor<?xf64>
    linalg.yield %v : f64
  }
  return %r : tensor<?xf64>
}"""


def test_the_primal_checks_for_its_derivatives_and_batches():
    program, x = enzyme_mlir.compile(GATHER), np.arange(4.0)
    pick, lookup, at = program["pick"], program["lookup"], np.arange(200) % 4
    calls = [
        (lambda i: enzyme_mlir.gradient(pick)(x, i), [0, 0, 0, 6]),
        (lambda i: enzyme_mlir.jacobian(pick, mode="forward")(x, i), [0, 0, 0, 6]),
        (lambda i: program["picks"](x, np.r_[at[:99], i, at], [0, 1, 2])[0][99], 9),
        (lambda i: program["picks"](x, at, [0, i, 2])[1], [0, 9, 4]),
        (lambda i: enzyme_mlir.pullback(lookup)(x, [i, 1], x[:2], x[2:]), [0, 3, 0, 2]),
    ]
    for call, expected in calls:
        with unoptimised():
            np.testing.assert_array_equal(call(3), expected)
        with pytest.raises(enzyme_mlir.Error, match=r":(3|17):\d+: .* is out of bounds"):
            call(4)


def nest(index, upper="%n", guard="%true"):
    return f"""!m = memref<?xf64>
    func.func private @at(%x: !m, %i: index) -> f64 {{
      %v = memref.load %x[%i] : !m
      return %v : f64
    }}
    func.func @f(%x: !m, %y: !m) {{
      %c0 = arith.constant 0 : index %c1 = arith.constant 1 : index %true = arith.constant true
      %n = memref.dim %y, %c0 : !m
      scf.for %i = %c0 to %n step %c1 {{ scf.for %j = %c0 to {upper} step %c1 {{
        %row = arith.muli %i, %n : index %flat = arith.addi %row, %j : index
        %left = arith.subi %j, %c1 : index %clamped = arith.maxsi %left, %c0 : index
        %right = arith.addi %j, %c1 : index %periodic = arith.remui %right, %n : index
        %is_inner = arith.cmpi ne, %j, %c0 : index
        scf.if {guard} {{
          %v = func.call @at(%x, {index}) : (!m, index) -> f64
          memref.store %v, %y[%j] : !m
        }}
      }} }}
      return
    }}"""


@pytest.mark.parametrize(
    "source",
    [
        nest("%flat"),
        nest("%flat", upper="%i"),
        nest("%clamped"),
        nest("%periodic"),
        nest("%left", guard="%is_inner"),
    ],
    ids=["flat", "triangular", "clamped", "periodic", "guarded"],
)
def test_checks_leave_the_loops_and_go_where_they_can_be_proved(source):
    def checks(text):
        function = text[text.index("func.func @f") :]
        return function.count("cf.assert"), function[function.rindex("\n    scf.for") :]

    count, loops = checks(enzyme_mlir.compile(source).text())
    assert count == 1 and "cf.assert" not in loops
    if "@at(%x, %flat)" not in source:
        own = source.replace("func.call @at(%x", "func.call @at(%y")
        assert checks(enzyme_mlir.compile(own).text())[0] == 0


NARROW_CUBE = """
func.func private @set(%x: memref<?xi8>, %i: i32, %value: i8) {
  %at = arith.index_cast %i : i32 to index
  memref.store %value, %x[%at] : memref<?xi8>
  return
}
func.func @f(%x: memref<?xi8>, %n: i32, %shift: i32) {
  %c0 = arith.constant 0 : i32 %c1 = arith.constant 1 : i32 %one = arith.constant 1 : i8
  scf.for %i = %c0 to %n step %c1 : i32 { scf.for %j = %c0 to %n step %c1 : i32 {
    scf.for %k = %c0 to %n step %c1 : i32 {
      %moved = arith.addi %i, %shift : i32 %is_inside = arith.cmpi ult, %moved, %n : i32
      scf.if %is_inside {
        %a = arith.muli %moved, %n : i32 %b = arith.addi %a, %j : i32
        %c = arith.muli %b, %n : i32 %d = arith.addi %c, %k : i32
        func.call @set(%x, %d, %one) : (memref<?xi8>, i32, i8) -> ()
      }
    }
  } }
  return
}"""


def test_one_check_serves_a_nest_whose_index_is_computed_in_32_bits():
    program = enzyme_mlir.compile(NARROW_CUBE)
    text = program.text().partition("func.func @f")[2]
    assert text.count("cf.assert") == 1 and text.index("cf.assert") < text.index("\n    scf.for")
    for size, shift in ((27, 0), (27, 2), (18, -1), (0, 2**31 - 1)):
        program["f"](np.zeros(size, np.int8), 3, shift)
        if size:
            with pytest.raises(enzyme_mlir.Error, match=":4:"):
                program["f"](np.zeros(size - 1, np.int8), 3, shift)


def test_the_command(tmp_path, capsys):
    (path := tmp_path / "f.mlir").write_text(GATHER)
    assert main([str(path), "--entry", "pick", "[1]", "1"]) == 1
    assert "f.mlir:3:8: error: 'memref.load' is out of bounds" in capsys.readouterr().err


def test_two_checks_serve_a_run_of_constant_offsets():
    loads = "\n".join(
        f"%v{k} = affine.load %x[symbol(%i) + {k}] : memref<?xf64>" for k in range(50)
    )
    program = enzyme_mlir.compile(
        f"func.func @f(%x: memref<?xf64>, %i: index) {{\n{loads} return }}"
    )
    assert program.text().count("cf.assert") == 2
    program["f"](np.zeros(50), 0)
    for start, line in ((-1, 2), (1, 51)):
        with pytest.raises(enzyme_mlir.Error, match=f":{line}:"):
            program["f"](np.zeros(50), start)


def test_an_argument_without_dimensions_has_one_element():
    f = enzyme_mlir.compile("""func.func @f(%x: memref<f64>, %n: index) {
      %v = memref.reinterpret_cast %x to offset: [0], sizes: [%n], strides: [1]
          : memref<f64> to memref<?xf64>
      return
    }""")["f"]
    f(np.zeros(()), 1)
    with pytest.raises(enzyme_mlir.Error, match=r":2:.*reaches outside the buffer"):
        f(np.zeros(()), 2)


def test_a_carry_whose_next_shape_is_made_in_a_branch():
    source = f"""{TYPES}
    func.func @f(%x: !t, %sizes: memref<?xindex>, %n: index, %c: i1) -> !t {{
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %r = scf.for %i = %c0 to %n step %c1 iter_args(%t = %x) -> !t {{
        %v = tensor.extract %t[%i] : !t
        %next = scf.if %c -> !t {{
          %size = memref.load %sizes[%i] : memref<?xindex>
          %new = tensor.splat %v[%size] : !t
          %sum = arith.addf %new, %x : !t
          scf.yield %sum : !t
        }} else {{
          scf.yield %t : !t
        }}
        scf.yield %next : !t
      }}
      return %r : !t
    }}"""
    f, x = enzyme_mlir.compile(source)["f"], np.array([1.0, 10.0])
    assert f(x, np.array([2, 2]), 2, True).tolist() == [12, 21]
    with pytest.raises(enzyme_mlir.Error, match=r"arith\.addf"):
        f(x, np.array([2, 3]), 2, True)
