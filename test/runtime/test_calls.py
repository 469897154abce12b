"""`compile`, and the Python side of a call."""

import ctypes
import gc
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import enzyme_mlir
from enzyme_mlir import Error


@cache
def identity(type_):
    return enzyme_mlir.compile(f"func.func @f(%x: {type_}) -> {type_} {{ return %x : {type_} }}")[
        "f"
    ]


SHIFT = """
func.func @shift(%from: memref<?xf64>, %to: memref<?xf64>, %by: tensor<?xf64>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = memref.dim %to, %c0 : memref<?xf64>
  %m = memref.dim %from, %c0 : memref<?xf64>
  %same = arith.cmpi eq, %n, %m : index
  %scratch = memref.alloc(%n) : memref<?xf64>
  memref.copy %to, %scratch : memref<?xf64> to memref<?xf64>
  cf.assert %same, "the lengths differ"
  scf.for %i = %c1 to %n step %c1 {
    %j = arith.subi %i, %c1 : index
    %x = memref.load %from[%j] : memref<?xf64>
    %y = tensor.extract %by[%j] : tensor<?xf64>
    %z = arith.addf %x, %y : f64
    memref.store %z, %to[%i] : memref<?xf64>
  }
  memref.dealloc %scratch : memref<?xf64>
  return
}"""


@pytest.fixture(scope="module")
def shift():
    return enzyme_mlir.compile(SHIFT)["shift"]


@pytest.mark.parametrize(
    ("type_", "given", "wanted"),
    [
        ("f64", 2, 2.0),
        ("f64", np.array(0.5, np.float32), 0.5),
        ("f32", 0.1, np.float32(0.1)),
        ("f16", 1.5, np.float16(1.5)),
        ("bf16", 1.5, ml_dtypes.bfloat16(1.5)),
        ("i1", np.True_, True),
        ("i1", 0, False),
        ("i8", 255, -1),
        ("ui16", 65535, 65535),
        ("i32", np.int64(-7), -7),
        ("i64", 2**64 - 2, -2),
        ("index", -3, -3),
        ("complex<f64>", 1 + 2j, 1 + 2j),
        ("complex<f32>", 3, np.complex64(3)),
    ],
)
def test_scalars(type_, given, wanted):
    found = identity(type_)(given)
    assert (found, type(found)) == (wanted, type(wanted))


@pytest.mark.parametrize(
    ("type_", "given"),
    [
        ("tensor<f64>", np.array(2.0)),
        ("tensor<0x2xf32>", np.zeros((0, 2), np.float32)),
        ("tensor<?x2xbf16>", np.arange(6).reshape(3, 2).astype(ml_dtypes.bfloat16)),
        ("tensor<?xi32>", np.zeros(0, np.int32)),
        ("tensor<3x2xf64>", np.arange(6.0).reshape(2, 3).T),
        ("tensor<?x2xf64>", np.broadcast_to([1.0, 2.0], (3, 2))),
        ("tensor<2xf64>", np.frombuffer(b"\1" * 17, offset=1)[::-1]),
        ("tensor<400xi1>", np.arange(400) % 3 == 0),
        ("tensor<2xcomplex<f32>>", np.array([1j, 2], np.complex64)),
        ("vector<2x3xf32>", np.arange(6, dtype=np.float32).reshape(2, 3)),
        ("tensor<?xvector<4xf64>>", np.arange(8.0).reshape(2, 4)),
    ],
)
def test_values_come_back_as_copies(type_, given):
    found = identity(type_)(given)
    np.testing.assert_array_equal(found, given, strict=True)
    assert found.flags.writeable and not np.shares_memory(found, given)


@pytest.mark.parametrize(
    ("element", "numbers"),
    [
        ("f64", [10**30, 1, True, np.float32(0.1)]),
        ("f32", [2**70, 0.1, np.int8(3), np.array(2.0)]),
        ("bf16", [1, 0.1, 10**30, ml_dtypes.bfloat16(3)]),
        ("i1", [1, 0, True, np.int64(1)]),
        ("i8", [255, -128, np.uint8(200), False]),
        ("i64", [2**64 - 1, -1, 0, 2**53 + 1]),
        ("complex<f64>", [10**30, 1j, 0.5, np.complex64(2)]),
    ],
)
def test_lists_convert_as_their_scalars_do(element, numbers):
    tensor = f"tensor<?x2x{element}>"
    program = enzyme_mlir.compile(f"""
    func.func @f(%x: {element}, %t: {tensor}) -> ({element}, {tensor}) {{
      return %x, %t : {element}, {tensor}
    }}""")
    found = [program["f"](x, [numbers[:2], tuple(numbers[2:])]) for x in numbers]
    assert found[0][1].ravel().tolist() == [scalar for scalar, _ in found]


@pytest.mark.parametrize(
    ("type_", "given", "message"),
    [
        ("f64", "1", "must be a real number, not str"),
        ("f64", 1j, "must be a real number, not complex"),
        ("f64", np.ones(2), r"must be a real number, not an array of float64 with shape \(2,\)"),
        ("f64", 10**400, "is too large"),
        ("index", 1.0, "must be an integer, not float"),
        ("i8", 256, "is 256, which does not fit"),
        ("tensor<2xf64>", np.ones(2, np.float32), "must have dtype float64, not float32"),
        ("tensor<2xf64>", np.ones(2, ">f8"), "must have dtype float64, not >f8"),
        ("tensor<2xi32>", [1.5, 2], r"has an element \[0\] that must be an integer, not float"),
        ("tensor<2xi1>", [1, 2], r"has an element \[1\] that is 2, which does not fit"),
        ("tensor<1x2xf64>", [[0, 10**400]], r"has an element \[0, 1\] that is too large"),
        ("tensor<2xf64>", [1, None], r"has an element \[1\] that must be a real number, not None"),
        ("tensor<2x1xf64>", [[1], [1, 2]], r"has an element \[1\] that must have shape \(1,\)"),
        ("tensor<1x1xf64>", [np.ma.masked_all(1)], r"has an element \[0\] that has masked"),
        ("tensor<2xf64>", [1, np.ma.masked], r"has an element \[1\] that has masked"),
        ("tensor<?x2xf64>", np.ones((2, 3)), r"must have shape \(\?, 2\), not \(2, 3\)"),
        ("vector<2xf64>", np.ones(3), r"must have shape \(2,\), not \(3,\)"),
        ("memref<2xf64>", np.ones(2, ">f8"), "must have dtype float64, not >f8"),
        ("memref<2xf64>", np.ma.masked_equal([1.0, 2.0], 2), "has masked elements"),
        ("f64", np.ma.masked, "has masked elements"),
        ("memref<2xf64>", [1.0, 2.0], "must be a NumPy array, not list"),
        ("memref<2xf64>", np.ones(4)[::2], "must be C-contiguous"),
        ("memref<2xf64>", np.frombuffer(bytearray(17), offset=1), "must be aligned"),
        ("memref<2xf64, strided<[3]>>", np.ones(2), r"must have strides \(24\) in bytes"),
    ],
)
def test_a_wrong_argument_is_named(type_, given, message):
    with pytest.raises(Error, match=rf"<string>:1:1: error: argument 0 of @f \(.*\) {message}"):
        identity(type_)(given)


def test_a_wrong_count_shows_the_signature():
    with pytest.raises(Error, match=r"@f\(f64\) -> f64 takes 1 argument, but got 2"):
        identity("f64")(1.0, 2.0)


def test_only_a_written_buffer_must_be_writeable(shift):
    frozen, out = np.ones(3), np.zeros(3)
    frozen.flags.writeable = False
    assert shift(frozen, out, frozen) is None
    assert out.tolist() == [0, 2, 2]
    with pytest.raises(Error, match=r"argument 1 of @shift .* is read-only"):
        shift(out, frozen, out)


def test_any_strides_and_any_subclass(tmp_path):
    view = "memref<?x?xf64, strided<[?, ?], offset: ?>>"
    copy = enzyme_mlir.compile(f"""func.func @f(%a: {view}, %b: {view}) {{
      memref.copy %a, %b : {view} to {view}
      return
    }}""")["f"]
    numbers, strided = np.arange(12.0), np.lib.stride_tricks.as_strided
    repeated, windows = (strided(numbers, (3, 2), strides) for strides in [(0, 8), (8, 8)])
    for source in (repeated, windows, numbers.reshape(3, 4)[::-1, ::-2]):
        for target in (
            np.zeros((2, 3)).T[::-1],
            strided(np.zeros(8), (3, 2), (16, 24)),
            np.zeros((3, 2), "f8,i8")["f0"],
            np.ma.zeros((3, 2)),
            np.memmap(tmp_path / "mapped", float, "w+", shape=(3, 2)),
        ):
            copy(source, target)
            np.testing.assert_array_equal(target, source)
    for target in (repeated, windows):
        with pytest.raises(Error, match=r"argument 1 of @f .* overlaps itself"):
            copy(np.ones((3, 2)), target)


def test_overlapping_arguments(shift):
    ones, values = np.ones(100), np.zeros(100)
    shift(values, values, ones)
    np.testing.assert_array_equal(values, np.arange(100))
    values = np.zeros(101)
    shift(values[:-1], values[1:], ones)
    np.testing.assert_array_equal(values[1:], np.arange(1, 101) // 2)
    shift(np.ones(100), ones, ones)
    np.testing.assert_array_equal(ones[1:], 2)


def test_returned_buffers_alias_as_they_did():
    given, part = "memref<4xf64>", "memref<2xf64, strided<[2], offset: 1>>"
    function = enzyme_mlir.compile(f"""func.func @f(%m: {given}) -> ({part}, {given}, {part}) {{
      %fresh = memref.alloc() : {given}
      memref.copy %m, %fresh : {given} to {given}
      %odd = memref.subview %m[1] [2] [2] : {given} to {part}
      %fresh_odd = memref.subview %fresh[1] [2] [2] : {given} to {part}
      return %odd, %fresh, %fresh_odd : {part}, {given}, {part}
    }}""")["f"]
    values = np.arange(4.0)
    odd, fresh, fresh_odd = function(values)
    function(np.zeros(4))
    odd *= 10
    fresh_odd *= -1
    assert (values.tolist(), fresh.tolist()) == ([0, 10, 2, 30], [0, -1, 2, -3])


def test_a_buffer_of_vectors_is_written_in_place():
    function = enzyme_mlir.compile("""func.func @f(%m: memref<?xvector<3xf64>>, %i: index) {
      %v = memref.load %m[%i] : memref<?xvector<3xf64>>
      %w = arith.negf %v : vector<3xf64>
      memref.store %w, %m[%i] : memref<?xvector<3xf64>>
      return
    }""")["f"]
    values = np.arange(6.0).reshape(2, 3)
    function(values, 1)
    assert values.tolist() == [[0, 1, 2], [-3, -4, -5]]


def test_llvm_functions_take_arrays_as_pointers():
    function = enzyme_mlir.compile("""llvm.func @cbrt(f64) -> f64
    llvm.func @f(%p: !llvm.ptr, %i: i64) -> f64 {
      %q = llvm.getelementptr %p[%i] : (!llvm.ptr, i64) -> !llvm.ptr, f64
      %x = llvm.load %q : !llvm.ptr -> f64
      %y = llvm.call @cbrt(%x) : (f64) -> f64
      llvm.store %y, %p : f64, !llvm.ptr
      llvm.return %x : f64
    }""")["f"]
    values = np.array([0.0, 8.0])
    assert (function(values, 1), values.tolist()) == (8, [2, 8])
    with pytest.raises(Error, match="must have this machine's byte order"):
        function(values.astype(values.dtype.newbyteorder()), 1)


def test_a_failed_check_is_located_and_leaks_nothing(shift):
    short, long = np.ones(2), np.ones(500_000)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(200):
        with pytest.raises(Error, match="<string>:10:3: error: the lengths differ"):
            shift(short, long, long)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200 << 10


@pytest.mark.parametrize("extent", [2**26, 2**40, -1])
def test_a_failed_allocation_is_an_error(extent):
    function = enzyme_mlir.compile("""func.func @f(%n: index) -> memref<?x?xf64> {
      %m = memref.alloc(%n, %n) : memref<?x?xf64>
      return %m : memref<?x?xf64>
    }""")["f"]
    with pytest.raises(Error, match="<string>:2:12: error: cannot allocate"):
        function(extent)
    assert function(3).shape == (3, 3)


def test_calls_release_the_gil():
    program = enzyme_mlir.compile("""llvm.func @wait(%flag: !llvm.ptr) {
      llvm.br ^look
    ^look:
      %set = llvm.load volatile %flag : !llvm.ptr -> i1
      llvm.cond_br %set, ^done, ^look
    ^done:
      llvm.return
    }""")
    flag = np.ones(1, bool)
    program["wait"](flag)
    flag[0] = False
    threading.Timer(0.05, flag.fill, [True]).start()
    program["wait"](flag)
    assert flag[0]


def test_threads_compile_and_call_at_once():
    shared = enzyme_mlir.compile(SHIFT)

    def work(size):
        for program in (shared, enzyme_mlir.compile(SHIFT)):
            for _ in range(100):
                values = np.zeros(size)
                program["shift"](values, values, np.ones(size))
        return values[-1]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1000, 1004))) == list(range(999, 1003))


def test_a_function_outlives_its_program():
    function = identity.__wrapped__("f64")
    gc.collect()
    assert function(2.0) == 2


def test_every_kind_of_source(tmp_path):
    text = "func.func @f(%x: f64) -> f64 { return %x : f64 }"
    path, module = tmp_path / "a file.mlir", enzyme_mlir.parse(text)
    path.write_text(text)
    before = str(module)
    for source in (text.encode(), path, module, f"module {{ module @inner {{ {text} }} }}"):
        assert enzyme_mlir.compile(source)["f"](2.0) == 2
    assert str(module) == before


def test_a_program_is_a_mapping():
    program = enzyme_mlir.compile(f"{SHIFT} func.func private @hidden() {{ return }}")
    assert (list(program), "hidden" in program, program.get("hidden")) == (["shift"], False, None)
    assert repr(program) == "<enzyme_mlir program of @shift>"
    assert "@shift(memref<?xf64>, memref<?xf64>, tensor<?xf64>)>" in repr(program["shift"])
    assert "scf.for" in program.text() and "define void @shift" in program.text("llvm")
    with pytest.raises(Error, match="there is no public function @shiff; there are: @shift"):
        program["shiff"]


@pytest.mark.parametrize("name", ["exp", "free", "llvm.sin", "enzyme.entry", r"a \22b\22 {c}", ""])
def test_any_name_is_only_a_name(name):
    program = enzyme_mlir.compile(f"""
    func.func @"{name}"(%x: f64, %t: tensor<?xf64>) -> (f64, tensor<?xf64>) {{
      %y = math.exp %x : f64
      %u = arith.negf %t : tensor<?xf64>
      %v = linalg.map {{ math.sin }} ins(%u : tensor<?xf64>) outs(%u : tensor<?xf64>)
      return %y, %v : f64, tensor<?xf64>
    }}""")
    (function,) = program.values()
    assert function(0.0, np.zeros(3))[0] == 1


def test_a_declared_function_comes_from_the_process():
    source = """func.func private @{0}(f64, f64) -> f64
    func.func @f(%x: f64) -> f64 {{
      %y = func.call @{0}(%x, %x) : (f64, f64) -> f64
      return %y : f64
    }}"""
    assert hasattr(ctypes.CDLL(None), "hypot")
    assert enzyme_mlir.compile(source.format("hypot"))["f"](1.0) == 2**0.5
    with pytest.raises(Error, match="<string>:3:12: error: @absent has no body"):
        enzyme_mlir.compile(source.format("absent"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('func.func @f() { "foo.bar"() : () -> () return }', "1:18: .* cannot compile 'foo.bar'"),
        (
            "func.func @f() { async.runtime.create : !async.token return }",
            "1:18: .* cannot compile",
        ),
        (
            "func.func @f(%x: f32) -> i64 { %y = llvm.bitcast %x : f32 to i64 return %y : i64 }",
            "1:37: .* cannot turn 32 bits into 64",
        ),
        (3, "cannot compile a int"),
        (Path("a\0b"), "no file can have such a name"),
        ("my models/heat.mlir", "for a file, give pathlib.Path"),
    ],
)
def test_refused_sources(source, message):
    with pytest.raises(Error, match=message):
        enzyme_mlir.compile(source)


def test_other_refusals(tmp_path):
    with pytest.raises(Error, match=r"cannot read .*absent\.mlir"):
        enzyme_mlir.compile(tmp_path / "absent.mlir")
    with pytest.raises(Error, match="unknown target 'abacus'"):
        enzyme_mlir.compile("", target="abacus")
    with pytest.raises(Error, match=r"Python cannot call @f, which takes memref<\*xf64>"):
        identity("memref<*xf64>")
