"""Where StableHLO leaves a result open, a function and its derivatives still agree on it."""

import functools

import numpy as np
from numpy.testing import assert_allclose

import enzyme_mlir

BODIES = {
    "add": ("%c = stablehlo.add %a, %b : !s", lambda a, b: a + b),
    "multiply": ("%c = stablehlo.multiply %a, %b : !s", lambda a, b: a * b),
    "subtract": ("%c = stablehlo.subtract %a, %b : !s", lambda a, b: a - b),
    "interest": (
        """%p = stablehlo.multiply %a, %b : !s
        %t = stablehlo.add %a, %b : !s
        %c = stablehlo.add %p, %t : !s""",
        lambda a, b: a * b + a + b,
    ),
}
SIZE = 40
X, START = np.random.default_rng(0).uniform(0.5, 1, SIZE), 1.5


def region(body):
    return f"({{\n^bb0(%a: !s, %b: !s):\n{BODIES[body][0]}\nstablehlo.return %c : !s\n}})"


def window(body, size, low=0, high=0, holes=0, dilation=1):
    """Return a `reduce_window` of stride 2, and the elements that each of its windows holds."""
    elements = [None] * low + [x for i in range(SIZE) for x in [i] + [None] * holes]
    elements = elements[: len(elements) - holes] + [None] * high
    span = (size - 1) * dilation + 1
    windows = [elements[i : i + span : dilation] for i in range(0, len(elements) - span + 1, 2)]
    text = f"""%y = "stablehlo.reduce_window"(%x, %start) {region(body)} {{
      window_dimensions = array<i64: {size}>, window_strides = array<i64: 2>,
      padding = dense<[[{low}, {high}]]> : tensor<1x2xi64>,
      base_dilations = array<i64: {holes + 1}>, window_dilations = array<i64: {dilation}>
    }} : (!x, !s) -> tensor<{len(windows)}xf64>"""
    return text, body, [[i for i in each if i is not None] for each in windows]


def whole(body, length):
    text = f"""%y_ = stablehlo.slice %x [0:{length}] : (!x) -> tensor<{length}xf64>
    %y__ = "stablehlo.reduce"(%y_, %start) {region(body)} {{dimensions = array<i64: 0>}}
      : (tensor<{length}xf64>, !s) -> !s
    %y = stablehlo.reshape %y__ : (!s) -> tensor<1xf64>"""
    return text, body, [range(length)]


def evaluate(body, x, seed):
    """Return `@f(x, START)` alone and in its derivatives, a tangent, and the gradients."""
    y = f"tensor<{len(seed)}xf64>"

    def listed(word, count):
        return ", ".join([f"#enzyme<activity enzyme_{word}>"] * count)

    main = enzyme_mlir.compile(
        f"""!s = tensor<f64>
        !x = tensor<{len(x)}xf64>
        !y = {y}
        func.func private @f(%x: !x, %start: !s) -> !y {{
          {body}
          return %all : !y
        }}
        func.func @main(%x: !x, %s: !s, %seed: !y) -> (!y, !y, !y, !y, !x, !s) {{
          %alone = func.call @f(%x, %s) : (!x, !s) -> !y
          %f:2 = enzyme.fwddiff @f(%x, %x, %s, %s) {{activity = [{listed("dup", 2)}],
            ret_activity = [{listed("dup", 1)}]}} : (!x, !x, !s, !s) -> (!y, !y)
          %r:3 = enzyme.autodiff @f(%x, %s, %seed) {{activity = [{listed("active", 2)}],
            ret_activity = [{listed("active", 1)}]}} : (!x, !s, !y) -> (!y, !x, !s)
          return %alone, %f#0, %r#0, %f#1, %r#1, %r#2 : !y, !y, !y, !y, !x, !s
        }}""",
        target="xla",
    )["main"]
    *values, tangent, dx, dstart = main(x, np.array(START), seed)
    return values, tangent, np.append(dx, dstart)


def test_the_initial_value_counts_once_and_padding_not_at_all():
    cases = [
        window("add", 2, low=3),
        window("add", 35, high=2, holes=1),
        window("multiply", 3, low=1, holes=1, dilation=3),
        window("subtract", 3, low=4, high=1, holes=2),
        window("interest", 33, low=34),
        whole("add", 1),
        whole("add", 33),
        whole("multiply", 33),
        whole("subtract", 5),
        whole("interest", 33),
    ]

    def f(point):
        *x, start = point
        return np.array(
            [
                functools.reduce(BODIES[body][1], [x[i] for i in elements], start)
                for _, body, windows in cases
                for elements in windows
            ]
        )

    body = "\n".join(text.replace("%y", f"%y{i}") for i, (text, *_) in enumerate(cases))
    names = ", ".join(f"%y{i}" for i in range(len(cases)))
    kinds = ", ".join(f"tensor<{len(windows)}xf64>" for *_, windows in cases)
    body += f"\n%all = stablehlo.concatenate {names}, dim = 0 : ({kinds}) -> !y"
    point = np.append(X, START)
    jacobian = np.array([f(point + 1e-30j * step).imag * 1e30 for step in np.eye(SIZE + 1)]).T
    seed = 1 / np.abs(jacobian).max(1)
    values, tangent, gradient = evaluate(body, X, seed)
    assert_allclose(values, [f(point)] * 3, rtol=1e-12)
    assert_allclose(tangent, jacobian @ point, rtol=1e-12)
    assert_allclose(gradient, seed @ jacobian, rtol=1e-12)


def test_a_scatter_skips_all_of_a_window_that_is_partly_out_of_bounds():
    body = f"""%at = stablehlo.constant dense<[[3], [-1], [1]]> : tensor<3x1xi32>
    %updates = stablehlo.reshape %x : (!x) -> tensor<3x2xf64>
    %table = stablehlo.broadcast_in_dim %start, dims = [] : (!s) -> !y
    %all = "stablehlo.scatter"(%table, %at, %updates) {region("add")} {{
      scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1],
        scatter_dims_to_operand_dims = [0], index_vector_dim = 1>
    }} : (!y, tensor<3x1xi32>, tensor<3x2xf64>) -> !y"""
    values, tangent, gradient = evaluate(body, np.arange(6.0), np.array([1.0, 10, 100, 1000]))
    assert_allclose([*values, tangent], [np.add([0, 4, 5, 0], START)] * 4)
    assert gradient.tolist() == [0, 0, 0, 0, 10, 100, 1111]
