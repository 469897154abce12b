"""Products, Fourier transforms, Cholesky factors and triangular solves."""

from __future__ import annotations

from math import prod

from mlir import ir

from enzyme_mlir.analysis.choices import ABSORBING
from enzyme_mlir.autodiff.batch.batch_mode import Batch
from enzyme_mlir.autodiff.forward import Forward
from enzyme_mlir.autodiff.reverse.reverse_mode import Reverse
from enzyme_mlir.autodiff.rules.linear import linear
from enzyme_mlir.autodiff.rules.stablehlo.common import bilinear, lift
from enzyme_mlir.autodiff.rules.stablehlo.hlo_elementwise import Algebra
from enzyme_mlir.autodiff.stablehlo.absorbing import absorb, absorbing, guard_matrices
from enzyme_mlir.ir import build, hlo, walk
from enzyme_mlir.ir.hlo_dimensions import Dot


@bilinear("stablehlo.dot_general")
def _dot_adjoint(op: ir.Operation, seed: ir.Value, position: int) -> ir.Value:
    dot, attributes = Dot.of(op), walk.attributes(op)
    left_free, right_free = dot.free(*op.operands)
    batch = list(range(len(dot.left_batch)))
    from_left = list(range(len(batch), len(batch) + len(left_free)))
    from_right = hlo.others(hlo.rank(seed), batch + from_left)
    other = hlo.conj(hlo.convert(op.operands[1 - position], hlo.element_type(seed)))
    pairs = list(zip(dot.left_summed, dot.right_summed, strict=True))
    if position == 0:
        back = Dot(batch, dot.right_batch, from_right, right_free)
        places = dot.left_batch + left_free + [x for x, _ in sorted(pairs, key=lambda x: x[1])]
        return hlo.untranspose(back.apply(seed, other, None, attributes), places)
    back = Dot(dot.left_batch, batch, left_free, from_left)
    places = dot.right_batch + [y for _, y in sorted(pairs)] + right_free
    return hlo.untranspose(back.apply(other, seed, None, attributes), places)


@Batch.rules("stablehlo.dot_general")
def _batch_dot(b: Batch, op: ir.Operation) -> None:
    """Lanes are a batch axis if both operands have them, and otherwise a free axis of one."""
    dot, (left, right) = Dot.of(op), op.operands
    in_left, in_right = b.has_lanes(left), b.has_lanes(right)
    both = [0] * (in_left and in_right)
    dot = Dot(
        both + [axis + in_left for axis in dot.left_batch],
        both + [axis + in_right for axis in dot.right_batch],
        [axis + in_left for axis in dot.left_summed],
        [axis + in_right for axis in dot.right_summed],
    )
    attributes, (left_free, right_free) = walk.attributes(op), dot.free(left, right)
    if not in_left and len(right_free) == 1 and "algorithm" not in attributes:
        # A matrix times vectors. With those on the left, the lanes need no transpose.
        dot = Dot(dot.right_batch, dot.left_batch, dot.right_summed, dot.left_summed)
        left, right, in_right = right, left, False
        if "precision_config" in attributes:
            precisions = list(ir.ArrayAttr(attributes["precision_config"]))
            attributes["precision_config"] = ir.ArrayAttr.get(precisions[::-1])
        if positions := absorbing(op):
            attributes[ABSORBING] = build.i64s(sorted(1 - x for x in positions))
    lanes = 0 if both else len(dot.left_batch) + in_right * len(left_free)
    result = dot.apply(left, right, hlo.element_type(op.result), attributes)
    b.replace(op, [hlo.move_axis(result, lanes, 0)])


@linear("stablehlo.fft")
def _fft_adjoint(op: ir.Operation, seed: ir.Value, _: int) -> ir.Value:
    kind, lengths = hlo.keyword(op, "fft_type"), walk.integers(op, "fft_length")
    extents, count = hlo.shape(op.operands[0]), prod(lengths)

    def transform(name: str, x: ir.Value, element: ir.Type | None = None) -> ir.Value:
        attributes = {**walk.attributes(op), "fft_type": hlo.keyword_attribute("fft_type", name)}
        return hlo.make("fft", [x], extents, element, **attributes)

    def weighted(spectrum: ir.Value, own: float, mirrored: float) -> ir.Value:
        """Each frequency stands for its mirror image too, unless it is its own."""
        twice = hlo.apply("multiply", hlo.iota(hlo.shape(spectrum), hlo.rank(spectrum) - 1), 2)
        is_own = hlo.apply("or", hlo.compare("EQ", twice, 0), hlo.compare("EQ", twice, lengths[-1]))
        weights = hlo.select(is_own, hlo.constant(own, spectrum.type), mirrored)
        return hlo.apply("multiply", spectrum, weights)

    element = hlo.element_type(op.operands[0])
    if kind == "IRFFT":
        return weighted(transform("RFFT", seed, element), 1 / count, 2 / count)
    if kind == "RFFT":
        return transform("IRFFT", weighted(seed, count, count / 2), element)
    back, scale = ("FFT", 1 / count) if kind == "IFFT" else ("IFFT", count)
    return hlo.apply("multiply", transform(back, seed), scale)


def _flipped(x: ir.Value, how: str = "ADJOINT") -> ir.Value:
    """Return the matrices `x` as they are, transposed, or transposed and conjugated."""
    if how == "NO_TRANSPOSE":
        return x
    x = hlo.move_axis(x, hlo.rank(x) - 1, hlo.rank(x) - 2)
    return hlo.conj(x) if how == "ADJOINT" else x


def _times(a: ir.Value, b: ir.Value) -> ir.Value:
    batch = list(range(hlo.rank(a) - 2))
    highest = ir.ArrayAttr.get([hlo.keyword_attribute("precision", "HIGHEST")] * 2)
    dot = Dot(batch, batch, [len(batch) + 1], [len(batch)])
    return dot.apply(a, b, None, {"precision_config": highest})


def _triangle(x: ir.Value, side: str) -> ir.Value:
    """Keep the elements whose row compares to their column as `side` says."""
    row, column = (hlo.iota(hlo.shape(x), hlo.rank(x) - back) for back in (2, 1))
    return hlo.select(hlo.compare(side, row, column), x, 0)


def _solve(a: ir.Value, b: ir.Value, how: str, **flags: bool) -> ir.Value:
    flags = {"left_side": True, "lower": True, "unit_diagonal": False, **flags}
    attributes: dict[str, ir.Attribute] = {x: ir.BoolAttr.get(y) for x, y in flags.items()}
    attributes["transpose_a"] = hlo.keyword_attribute("transpose", how)
    return hlo.make("triangular_solve", [a, b], hlo.shape(b), None, **attributes)


def _half_lower(x: ir.Value) -> ir.Value:
    """The lower triangle with half the diagonal."""
    return hlo.apply("multiply", hlo.apply("add", _triangle(x, "GE"), _triangle(x, "GT")), 0.5)


def _hermitian(x: ir.Value) -> ir.Value:
    return hlo.apply("add", x, _flipped(x))


def _cholesky(op: ir.Operation) -> tuple[ir.Value, str]:
    """Return the lower factor, and what turns the op's triangle into a lower one and back."""
    how = "NO_TRANSPOSE" if hlo.integer(op, "lower") else "ADJOINT"
    return _triangle(_flipped(op.result, how), "GE"), how


@Forward.rules("stablehlo.cholesky")
def _cholesky_forward(f: Forward, op: ir.Operation) -> None:
    """dL = L half_lower(L^-1 dA L^-H), where A is made from the one triangle that is read."""
    factor, how = _cholesky(op)
    change = _hermitian(_half_lower(_flipped(f.dense(op.operands[0]), how)))
    inner = _solve(factor, _solve(factor, change, "NO_TRANSPOSE"), "ADJOINT", left_side=False)
    f.set_shadow(op.result, _flipped(_times(factor, _half_lower(inner)), how))


@Reverse.rules("stablehlo.cholesky")
def _cholesky_reverse(r: Reverse, op: ir.Operation) -> None:
    factor, how = _cholesky(op)
    seed = r.take_dense(op.result)
    inner = _half_lower(_times(_flipped(factor), _flipped(seed, how)))
    change = _solve(factor, _solve(factor, inner, "ADJOINT"), "NO_TRANSPOSE", left_side=False)
    r.add(op.operands[0], _guard(r, op, seed, _flipped(_half_lower(_hermitian(change)), how)))


def _guard(r: Reverse, op: ir.Operation, seed: ir.Value, adjoint: ir.Value) -> ir.Value:
    """A matrix of the batch whose result is discarded may be singular, or hold anything."""
    is_guarded = r.discards.level(op.result).needs_repair
    return guard_matrices([seed], adjoint) if is_guarded else adjoint


class _System:
    """`flipped(A) X = B`, or `X flipped(A) = B`."""

    def __init__(self, op: ir.Operation) -> None:
        self.matrix, self.given = op.operands
        self.how = hlo.keyword(op, "transpose_a")
        self.flags = {x: bool(hlo.integer(op, x)) for x in ("left_side", "lower", "unit_diagonal")}

    def read(self, matrix: ir.Value) -> ir.Value:
        """Keep the elements of `matrix` that the op reads."""
        side = "G" if self.flags["lower"] else "L"
        return _triangle(matrix, side + ("T" if self.flags["unit_diagonal"] else "E"))

    def times(self, a: ir.Value, b: ir.Value) -> ir.Value:
        """Multiply, with `a` on the side where the matrix is."""
        return _times(a, b) if self.flags["left_side"] else _times(b, a)

    def solve(self, given: ir.Value, how: str) -> ir.Value:
        return _solve(self.matrix, given, how, **self.flags)


@Forward.rules("stablehlo.triangular_solve")
def _solve_forward(f: Forward, op: ir.Operation) -> None:
    system = _System(op)
    moved = f.shadow(system.matrix)
    if moved is not None:
        moved = system.times(_flipped(system.read(moved), system.how), op.result)
        moved = hlo.apply("negate", moved)
    if (change := Algebra().total([f.shadow(system.given), moved])) is not None:
        f.set_shadow(op.result, system.solve(change, system.how))


@Reverse.rules("stablehlo.triangular_solve")
def _solve_reverse(r: Reverse, op: ir.Operation) -> None:
    system, seed = _System(op), r.take_dense(op.result)
    if system.how == "TRANSPOSE":
        adjoint = hlo.conj(system.solve(hlo.conj(seed), "NO_TRANSPOSE"))
    else:
        adjoint = system.solve(seed, "NO_TRANSPOSE" if system.how == "ADJOINT" else "ADJOINT")
    adjoint = _guard(r, op, seed, adjoint)
    r.add(system.given, adjoint)
    if r.is_active(system.matrix):
        product = system.times(adjoint, _flipped(op.result))
        if r.discards.level(op.result).needs_repair:
            absorb(product.owner.operation, int(not system.flags["left_side"]))
        outer = hlo.apply("negate", product)
        r.add(system.matrix, system.read(_flipped(outer, system.how)))


@Batch.rules("stablehlo.triangular_solve")
def _batch_solve(b: Batch, op: ir.Operation) -> None:
    """Where all lanes have one matrix, they are more columns or rows of the right-hand side."""
    system = _System(op)
    if b.has_lanes(system.matrix):
        lift(b, op)
        return
    place = hlo.rank(system.given) - (2 if system.flags["left_side"] else 3)
    spread = hlo.move_axis(system.given, 0, place)
    extents = hlo.shape(spread)
    joined = [*extents[:place], prod(extents[place : place + 2]), *extents[place + 2 :]]
    solved = hlo.reshape(system.solve(hlo.reshape(spread, joined), system.how), extents)
    b.replace(op, [hlo.move_axis(solved, place, 0)])
