"""Convolution, as one of the three partial derivatives of the form `<y, conv(x, w)>`.

Each of the three adds to one of `y`, `x` and `w`, and is linear in the other two. So the reverse
rule of each calls the other two, and derivatives of every order run the same three loop nests.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace

from enzyme_mlir.errors import Error
from enzyme_mlir.nn import options, windows
from enzyme_mlir.nn.convolution_loops import Layer, add_to_w, add_to_x, add_to_y
from enzyme_mlir.nn.kernel import Kernel, kernel_of
from enzyme_mlir.nn.options import Extents
from enzyme_mlir.nn.windows import Padding, Steps
from enzyme_mlir.nn.writer import Buffer, Function, reverse_pair, shadow


def conv(
    name: str,
    x: Extents,
    w: Extents,
    *,
    dtype: str = "f32",
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: int = 1,
    flipped: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
) -> Kernel:
    """Emit `name(y, x, w)`, which sets `y = alpha * conv(x, w) + beta * y`.

    `x` is (batch, channels, space...) and `w` is (out channels, channels / groups, space...).
    This is true convolution, unless `flipped` says that `w` is already flipped.
    """
    name, dtype = options.function_name(name), options.choice("dtype", dtype, options.FLOATS)
    images, filters = windows.images(x), options.shape("w", w)
    if len(filters) != len(images):
        raise options.refusal("w", f"a shape of rank {len(images)}, like 'x'", w)
    outputs, inputs, *taps = options.static("w", filters, 0)
    groups = options.integer("groups", groups, 1)
    if outputs % groups:
        raise options.refusal("groups", f"a divisor of the {outputs} output channels", groups)
    if images[1] != inputs * groups:
        wanted = f"'w' takes {inputs} for each of {groups} 'groups'"
        raise Error(f"'x' has {images[1]} channels, but {wanted}")
    axes = windows.axes(images, taps, stride, padding, dilation)
    alpha, beta = options.number("alpha", alpha, dtype), options.number("beta", beta, dtype)
    layer = Layer(
        y=Buffer("%y", (images[0], outputs, *(axis.windows for axis in axes)), dtype),
        x=Buffer("%x", images, dtype),
        w=Buffer("%w", filters, dtype),
        axes=axes,
        groups=groups,
        inputs=inputs,
        outputs=outputs // groups,
        flipped=options.flag("flipped", flipped),
        alpha=alpha,
    )
    return kernel_of(layer.y.shape, _entry(name, layer, beta), *_adders(name, layer))


def _adder(name: str, target: Buffer) -> str:
    return f"{name}.add_to_{target.name[1:]}"


def _entry(name: str, layer: Layer, beta: float) -> Function:
    y, x, w = layer.y, layer.x, layer.w
    f = Function(name, [y, x, w], is_public=True)
    f.require_equal(f.extents(y)[:1], f.extents(x)[:1], "y and x have different batch sizes")
    f.require_apart(y, x)
    f.require_apart(y, w)
    if beta == 0:
        f.fill(y, 0)
    elif beta != 1:
        with f.loops(f.extents(y), parallel=1) as place:
            f.update("arith.mulf", y, place, f.constant(beta, y.element))
    f.call(_adder(name, y), y, x, w)
    return f


def _adders(name: str, layer: Layer) -> Iterator[Function]:
    bodies = {layer.y: add_to_y, layer.x: add_to_x, layer.w: add_to_w}
    for target, body in bodies.items():
        sources = [x for x in bodies if x != target]
        function, augmented, reverse = reverse_pair(_adder(name, target), target, sources)
        _in_f32(function, layer, target, body)
        for source in sources:
            factors = [shadow(x) if x == target else x for x in bodies if x != source]
            reverse.call(_adder(name, source), shadow(source), *factors)
        yield from (function, augmented, reverse)


def _in_f32(
    f: Function, layer: Layer, target: Buffer, body: Callable[[Function, Layer], None]
) -> None:
    """Write `body`. A 16-bit float would lose the terms of a long sum, so it gets wide copies."""
    if target.element not in ("f16", "bf16"):
        body(f, layer)
        return

    def copy(op: str, source: Buffer, into: Buffer) -> None:
        with f.loops(f.extents(source), parallel=1) as at:
            f.store(f.convert(op, f.load(source, at), source.element, into.element), into, at)

    with ExitStack() as stack:
        buffers = (layer.y, layer.x, layer.w)
        wide = {x: stack.enter_context(f.scratch(f.extents(x), "f32")) for x in buffers}
        for buffer in buffers:
            copy("arith.extf", buffer, wide[buffer])
        body(f, replace(layer, y=wide[layer.y], x=wide[layer.x], w=wide[layer.w]))
        copy("arith.truncf", wide[target], target)
