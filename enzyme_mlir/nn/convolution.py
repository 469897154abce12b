"""Convolution, as one of the three partial derivatives of the form `<y, conv(x, w)>`.

Each of the three adds to one of `y`, `x` and `w`, and is linear in the other two. So the reverse
rule of each calls the other two, and derivatives of every order run the same three loop nests.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.autodiff.assertions import same_extents
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import buffers, build, floats
from enzyme_mlir.nn import kernel, options, windows
from enzyme_mlir.nn.bodies import arithmetic, copy, loops, store
from enzyme_mlir.nn.convolution_loops import Layer, add_to_w, add_to_x, add_to_y
from enzyme_mlir.nn.kernel import Kernel, buffer_type
from enzyme_mlir.nn.options import Extents
from enzyme_mlir.nn.windows import Padding, Steps

_BODIES = {"y": add_to_y, "x": add_to_x, "w": add_to_w}


@kernel.new_module()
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
    dtype = options.choice("dtype", dtype, options.FLOATS)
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
    result = (images[0], outputs, *(axis.windows for axis in axes))
    flipped = options.flag("flipped", flipped)
    layer = Layer(axes, groups, inputs, outputs // groups, flipped, alpha)
    kinds = {k: buffer_type(x, dtype) for k, x in {"y": result, "x": images, "w": filters}.items()}
    with kernel.entry(name, kinds) as arguments:
        _entry(name, *arguments, beta=beta)
    for target in kinds:
        _adder(name, layer, kinds, target)
    return kernel.finish()


def _entry(name: str, y: ir.Value, x: ir.Value, w: ir.Value, *, beta: float) -> None:
    same_extents([build.dim(y, 0)], [build.dim(x, 0)], "y and x have different batch sizes")
    if beta == 0:
        buffers.clear(y)
    elif beta != 1:
        with loops(build.dims(y), parallel=1) as at:
            store(arithmetic("mulf", buffers.load(y, at), beta), y, at)
    kernel.call(f"{name}.add_to_y", y, x, w)


def _adder(name: str, layer: Layer, kinds: dict[str, ir.Type], target: str) -> None:
    """Build the function that adds to the operand `target`, and its reverse rule."""
    sources = [x for x in kinds if x != target]
    own, arguments = f"{name}.add_to_{target}", [kinds[x] for x in (target, *sources)]
    with kernel.ruled_function(own, arguments) as given:
        wide = list(map(_widened, given))
        _BODIES[target](layer, **dict(zip((target, *sources), wide, strict=True)))
        if wide[0] != given[0]:
            copy(wide[0], given[0])
    with kernel.function(f"{own}.reverse", [*arguments[1:], *arguments]) as (a, b, seed, *shadows):
        factors = dict(zip((target, *sources), (seed, a, b), strict=True))
        for source, shadow in zip(sources, shadows, strict=True):
            others = (factors[x] for x in kinds if x != source)
            kernel.call(f"{name}.add_to_{source}", shadow, *others)


def _widened(buffer: ir.Value) -> ir.Value:
    """A 16-bit float would lose the terms of a long sum, so such a buffer gets a wide copy."""
    if not floats.is_half(buffer.type):
        return buffer
    copy(buffer, wide := buffers.allocate(build.dims(buffer), ir.F32Type.get()))
    return wide
