"""The kernels at ties, zeros and bad input, inside other programs, and in the examples."""

import runpy
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from nn_support import WIDTH, request, run
from numpy.testing import assert_allclose, assert_array_equal

import enzyme_mlir
from enzyme_mlir import nn

ROOT = Path(__file__).parents[2]


def compiled(kernel):
    return enzyme_mlir.compile(kernel.text)[kernel.name]


def pullback(kernel):
    """Return a function from the arguments and a seed to the output and all the gradients."""
    function = enzyme_mlir.compile(kernel.text + request(kernel, "autodiff", "g"))["g"]

    def call(output, source, *rest, seed):
        primals, shadows = run(function, [output, source, *rest], [seed, np.zeros_like(source)])
        return [x.ravel().tolist() for x in (primals[0], *shadows)]

    return call


def row(*numbers, dtype=float):
    return np.array([[numbers]], dtype)


@pytest.mark.parametrize(("flipped", "expected"), [(False, [12, 23]), (True, [21, 32])])
def test_convolution_is_true_unless_flipped(flipped, expected):
    kernel = nn.conv("f", (1, 1, 3), (1, 1, 2), dtype="f64", flipped=flipped)
    compiled(kernel)(y := row(np.nan, np.inf), row(1, 2, 3), row(1, 10))
    assert_array_equal(y, row(*expected))


def test_an_infinite_weight_spoils_only_the_gradients_that_it_reaches():
    kernel = nn.conv("f", (1, 1, 4), (1, 1, 2), dtype="f64", flipped=True)
    pullback = enzyme_mlir.pullback(compiled(kernel), wrt=1)
    dx = pullback(row(0, 0, 0), row(1, 1, 1, 1), row(np.inf, 2), row(1, 1, 1))
    assert_array_equal(dx, row(np.inf, np.inf, np.inf, 2))


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (row(1, 5, 2), [0, 2, 0]),
        (row(3, 3), [1, 0]),
        (row(1.0, 1.0001, dtype=np.float32), [0, 1]),
        (row(-np.inf, -np.inf, np.nan, np.nan, 1), [1, 0, 2, 1, 0]),
    ],
)
def test_one_element_wins_a_window(x, expected):
    kernel = nn.max_pool("f", x.shape, 2, stride=1, dtype=f"f{8 * x.itemsize}")
    y, dy, dx = pullback(kernel)(x[..., 1:], x, seed=np.ones_like(x[..., 1:]))
    assert_array_equal(y, np.maximum(x[0, 0, 1:], x[0, 0, :-1]))
    assert (dx, any(dy)) == (expected, False)


def test_the_last_axis_is_scanned_fastest():
    x, one = row([0, 7], [7, 0]), row([1])
    assert pullback(nn.max_pool("f", x.shape, 2, dtype="f64"))(one, x, seed=one)[2] == [0, 1, 0, 0]


@pytest.mark.parametrize("p", [1, 2, 3])
def test_lp_pool_of_zeros_and_of_huge_elements(p):
    x, ones = row(0, 0, 0, -1e300), row(1, 1)
    kernel = nn.lp_pool("f", x.shape, 2, p, dtype="f64")
    assert pullback(kernel)(ones, x, seed=ones) == [[0, 1e300], [0, 0], [0, 0, 0, -1]]
    forward = enzyme_mlir.compile(kernel.text + request(kernel, "fwddiff", "g"))["g"]
    assert_allclose(run(forward, [ones, x], [ones, np.ones_like(x)])[1][0], row(0, -1))


@pytest.mark.parametrize(
    ("op", "dst", "src", "expected"),
    [
        ("add", [0, 0, 4], [1, 5, 2], [[6, 2, 4], [10, 20, 30], [10, 10, 20]]),
        ("mean", [0, 0, 4], [1, 5, 2], [[3, 2, 4], [10, 20, 30], [5, 5, 20]]),
        ("max", [0, 0, 4], [1, 5, 2], [[5, 2, 4], [0, 0, 30], [0, 10, 20]]),
        ("min", [9, 2, 4], [3, 3, 2], [[3, 2, 4], [0, 20, 30], [10, 0, 0]]),
        ("multiply", [3, 7, 4], [0, 5, 2], [[0, 14, 4], [0, 40, 30], [150, 0, 140]]),
    ],
)
def test_scatter_with_ties_zeros_and_an_empty_group(op, dst, src, expected):
    pull = pullback(nn.scatter("f", (3,), (3,), op, dtype="f64"))
    dst, src, seed = np.array([dst, src, [10, 20, 30]], float)
    assert pull(dst, src, np.array([0, 0, 1]), seed=seed) == expected


@pytest.mark.parametrize("emit", [nn.gather, partial(nn.scatter, op="mean")])
def test_an_index_out_of_range_is_an_error_before_any_write(emit):
    kernel = emit("f", (None,), (None,), dtype="f64", index_dtype="i32")
    requests = request(kernel, "autodiff", "reverse") + request(kernel, "fwddiff", "forward")
    program = enzyme_mlir.compile(kernel.text + requests)
    dst, src = np.zeros(2), np.ones(2)
    for indices in np.array([[0, 2], [0, -1]], np.int32):
        with pytest.raises(enzyme_mlir.Error, match="f: an index is out of range for axis 0"):
            program["f"](dst, src, indices)
        for name in ("reverse", "forward"):
            with pytest.raises(enzyme_mlir.Error, match="out of range"):
                run(program[name], [dst, src, indices], [src, src])
    with pytest.raises(enzyme_mlir.Error, match="does not match those of indices"):
        program["f"](dst, src, np.zeros(3, np.int32))
    assert not dst.any()


def test_convolution_checks_its_buffers():
    function, x = compiled(nn.conv("f", (None, 1, 2), (1, 1, 1), dtype="f64")), np.ones((3, 1, 2))
    with pytest.raises(enzyme_mlir.Error, match="y overlaps x"):
        function(x[1:], x[:2], row(2))
    with pytest.raises(enzyme_mlir.Error, match="different batch sizes"):
        function(x[:1], x[1:], row(2))
    function(np.ones((0, 1, 2)), np.ones((0, 1, 2)), row(2))
    assert x.all()


@pytest.mark.parametrize(
    ("kernel", "source", "rest"),
    [
        (nn.max_pool("f", (1, 1, 4), 2, dtype="f64", stride=1), (1, 1, 4), []),
        (nn.mean_pool("f", (1, 1, 4), 2, dtype="f64"), (1, 1, 4), []),
        (nn.gather("f", (4,), (3,), dtype="f64"), (4,), [np.arange(3)]),
        (nn.scatter("f", (3,), (4,), dtype="f64"), (4,), [np.zeros(4, int)]),
        (nn.dropout("f", (4,), 0.5, dtype="f64"), (4,), [1]),
    ],
    ids=["max_pool", "mean_pool", "gather", "scatter", "dropout"],
)
def test_an_output_may_not_overlap_an_input(kernel, source, rest):
    function, memory = compiled(kernel), np.arange(8.0)
    x, count = memory[:4].reshape(source), np.prod(kernel.shape)
    with pytest.raises(enzyme_mlir.Error, match=r"f: (y overlaps x|dst overlaps src)"):
        function(memory[3 : 3 + count].reshape(kernel.shape), x, *rest)
    assert memory.tolist() == list(range(8))
    function(memory[4 : 4 + count].reshape(kernel.shape), x, *rest)


def test_a_batch_of_kernels_on_parts_of_one_buffer():
    y, x = (
        f"memref<3x1x1x{n}xf64, strided<[{n}, {n}, {n}, 1], offset: {at}>>"
        for n, at in ((1, 6), (2, 0))
    )
    program = enzyme_mlir.compile(f"""{nn.max_pool("pool", (1, 1, 2), 2, dtype="f64")}
    func.func @f(%m: memref<9xf64>) {{
      %y = memref.reinterpret_cast %m to offset: [6], sizes: [3, 1, 1, 1], strides: [1, 1, 1, 1]
          : memref<9xf64> to {y}
      %x = memref.reinterpret_cast %m to offset: [0], sizes: [3, 1, 1, 2], strides: [2, 2, 2, 1]
          : memref<9xf64> to {x}
      enzyme.batch @pool(%y, %x) {{batch_shape = array<i64: 3>}} : ({y}, {x}) -> ()
      return
    }}""")
    program["f"](memory := np.arange(9.0))
    assert memory[6:].tolist() == [1, 3, 5]


def test_dropout_in_place():
    function, y, x = compiled(nn.dropout("f", (9,), 0.5, dtype="f64")), *np.ones((2, 9))
    function(y, x, 1)
    function(x, x, 1)
    assert x.tolist() == y.tolist()


def test_dropout_masks():
    function, x = (
        compiled(nn.dropout("f", (200, 3, 100), 0.25, axes=(0, 2))),
        np.ones((200, 3, 100), np.float32),
    )
    first, again, other = (np.empty_like(x) for _ in range(3))
    for y, seed in ((first, 1), (again, 1), (other, 2)):
        function(y, x, seed)
    assert_array_equal(first, again)
    assert_array_equal(first, np.broadcast_to(first[:, :1], x.shape))
    assert_allclose(np.unique(first), [0, 4 / 3])
    dropped = first == 0
    assert_allclose(dropped.mean(), 1 / 4, atol=0.01)
    for independent in (other == 0, np.roll(dropped, 1, 0), np.roll(dropped, 1, 2)):
        assert_allclose((dropped & independent).mean(), 1 / 16, atol=0.01)


@pytest.mark.parametrize(("p", "expected"), [(0, [np.inf, 2]), (1, [0, 0])])
def test_dropout_of_none_and_of_all(p, expected):
    x = np.array([np.inf, 2])
    assert pullback(nn.dropout("f", (2,), p, dtype="f64"))(x, x, 5, seed=x) == [
        expected,
        [0, 0],
        expected,
    ]


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_a_mean_of_short_floats_is_summed_in_f32(name, dtype):
    x, y = np.full((1, 1, 4096), 32, dtype), row(0, dtype=dtype)
    compiled(nn.mean_pool("f", x.shape, 4096, dtype=name))(y, x)
    assert y.item() == 32


def test_kernels_in_a_loop_under_a_batch_and_a_second_derivative():
    shape, type_ = (1, 2, 4), "memref<1x2x4xf64>"
    same = {"dtype": "f64", "padding": [(1, 0)], "stride": 1}
    conv = nn.conv("conv", shape, (2, 2, 2), **same)
    lp = nn.lp_pool("lp", shape, 2, **same)
    source = f"""{conv}{lp}
    func.func @f(%x: {type_}, %w: {conv.types[2]}, %n: index) {{
      affine.for %i = 0 to %n {{
        %y = memref.alloc() : {type_}
        {conv.call("%y", "%x", "%w")}
        {lp.call("%x", "%y")}
        memref.dealloc %y : {type_}
      }}
      return
    }}"""
    normal = np.random.default_rng(0).standard_normal
    enzyme_mlir.check_derivatives(source, "f", normal(shape), normal((2, 2, 2)), 2, width=WIDTH)
    enzyme_mlir.check_derivatives(
        source, "f", normal(shape), normal((2, 2, 2)), 2, width=1, order=2
    )


def test_a_name_is_only_data():
    kernel = nn.lp_pool('a"(%x) {\\ é', (1, 1, 2), 2, dtype="f64")
    compiled(kernel)(y := row(0), row(3, -4))
    assert_allclose(y, row(5))


CONV = partial(nn.conv, name="f", x=(1, 4, 5), w=(6, 4, 3))
POOL = partial(nn.max_pool, "f", (1, 1, 2), window=2)


@pytest.mark.parametrize(
    ("emit", "option", "value"),
    [
        (CONV, "name", ""),
        (CONV, "x", (4, 5)),
        (CONV, "x", (1, 3, 5)),
        (CONV, "x", (1, 4, None)),
        (CONV, "w", (6, 4, 3, 3)),
        (CONV, "dtype", "i32"),
        (CONV, "stride", 0),
        (CONV, "stride", (1, 1)),
        (CONV, "padding", -1),
        (CONV, "padding", [(1, 2, 3)]),
        (CONV, "dilation", 3),
        (CONV, "groups", 4),
        (CONV, "flipped", "no"),
        (CONV, "alpha", 1e39),
        (POOL, "window", 1.5),
        (POOL, "padding", 2),
        (partial(POOL, dilation=3, stride=1), "padding", 3),
        (partial(nn.lp_pool, "f", (1, 1, 2), 2), "p", 0.5),
        (partial(nn.scatter, "f", (3,), (3,)), "op", "divide"),
        (partial(nn.gather, "f", (3,), (3,)), "depth", 2),
        (partial(nn.gather, "f", (3, 3), depth=2), "indices", (3,)),
        (partial(nn.dropout, "f", (3,)), "p", float("nan")),
        (partial(nn.dropout, "f", (3,), 0.5), "axes", (1,)),
    ],
)
def test_a_bad_option_is_named(emit, option, value):
    with pytest.raises(enzyme_mlir.Error, match=rf"'{option}['\[]"):
        emit(**{option: value})


def test_a_call_takes_every_operand():
    with pytest.raises(enzyme_mlir.Error, match="takes 3 operands"):
        CONV().call("%y", "%x")


@pytest.mark.parametrize("name", ["conv_gradient", "train_network"])
def test_example(name):
    assert runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]() == 0
