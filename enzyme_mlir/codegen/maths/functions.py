"""Calls for the `math` ops that LLVM would leave to the C library one element at a time."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.codegen.maths import elementary
from enzyme_mlir.codegen.target import Target
from enzyme_mlir.ir import build, remarks, rewrite, symbols, types, vectors, walk
from enzyme_mlir.ir.loops import keep_rolled

_NO_INTRINSIC = frozenset("acosh asinh atanh cbrt erf erfc expm1 log1p".split())
_SUFFIXES = {"f32": "f", "f64": "", "f80": "l", "f128": "f128"}
"""What libm adds to a function's name."""


def call_math_functions(module: ir.Operation, target: Target) -> None:
    """Give vectors, and loops that LLVM may vectorize, our kernels. Other scalars call libm.

    math.exp %v : vector<8xf64>   =>   func.call @enzyme.exp.8xf64(%v)
    math.erf %x : f32             =>   func.call @erff(%x)
    """
    library, streams = _Library(module, target), dict[ir.Operation, bool]()
    for op in walk.named(module, *(f"math.{name}" for name in _NO_INTRINSIC | elementary.NAMES)):
        name, x = op.name.removeprefix("math."), op.operands[0]
        supplied = _SUFFIXES if name in _NO_INTRINSIC else ("f32", "f64")
        if str(types.element_or_self(x.type)) not in supplied:
            continue
        with build.before(op):
            if isinstance(x.type, ir.VectorType):
                value = library.on_vector(name, x)
            elif name in _NO_INTRINSIC:
                value = library.from_libm(name, x)
            elif not _is_in_stream(op, streams):
                continue
            elif name in elementary.PERIODIC:
                value = library.with_variants(name, x)
            else:
                value = elementary.evaluate(name, x)
        rewrite.replace(op, [value])


def _is_in_stream(op: ir.Operation, known: dict[ir.Operation, bool]) -> bool:
    """Whether `op` is in an innermost loop that reads memory and may be worth vectorizing."""
    loop = next((parent for parent in walk.ancestors(op) if parent.name != "scf.if"), op)
    if loop.name == "scf.for" and loop not in known:
        names = {inner.name for inner in walk.nested(loop)[1:]}
        upper = walk.constant_int(loop.operands[1])
        is_innermost = names.isdisjoint({"scf.for", "scf.while", "func.call"})
        known[loop] = is_innermost and "memref.load" in names and (upper is None or upper >= 8)
    return known.get(loop, False)


class _Library:
    """Builds calls, and each function that they need once."""

    def __init__(self, module: ir.Operation, target: Target) -> None:
        self._module, self._target = module, target
        self._symbols = ir.SymbolTable(module)
        self._helpers: dict[str, ir.Operation] = {}

    def from_libm(self, name: str, scalar: ir.Value) -> ir.Value:
        type_ = scalar.type
        name += _SUFFIXES[str(type_)]
        if name not in self._symbols:
            with build.at_start(walk.body(self._module)):
                self._symbols.insert(declared := build.prototype(name, [type_], [type_]))
            declared.attributes["llvm.readnone"] = ir.UnitAttr.get()
        return symbols.call(self._symbols[name].operation, [scalar], [type_]).result

    def on_vector(self, name: str, vector: ir.Value) -> ir.Value:
        flat = vectors.flatten(vector)
        helper = self._helper(name, flat.type, partial(self._vector_body, name))
        return vectors.reshape(build.call(helper, [flat]).result, vector.type)

    def with_variants(self, name: str, scalar: ir.Value) -> ir.Value:
        """Call libm through a function that names vector versions of itself to LLVM's vectorizer.

        A kernel that branches to libm for huge angles would stop the vectorizer if it were inlined.
        """
        type_ = scalar.type
        helper = self._helper(name, type_, lambda x: build.value(f"math.{name}", [x]))
        if "passthrough" not in helper.attributes:
            lanes = self._target.lanes(simd.width(type_) // 8)
            lengths = [n for n in (lanes // 2, lanes) if n > 1]
            own = walk.symbol_name(helper)
            variants = [f"_ZGV_LLVM_N{n}v_{own}({self._variant(name, n, type_)})" for n in lengths]
            symbols.mark(helper, "noinline", ("vector-function-abi-variant", ",".join(variants)))
        return build.call(helper, [scalar]).result

    def _variant(self, name: str, length: int, element: ir.Type) -> str:
        vector = simd.flat_vector(length, element)
        variant = self._helper(f"{name}.variant", vector, partial(self._vector_body, name))
        # Nothing calls it until the vectorizer has run, and it must last until then.
        rewrite.discard(variant, "sym_visibility")
        variant.attributes["llvm.linkage"] = ir.Attribute.parse("#llvm.linkage<weak>")
        return walk.symbol_name(variant)

    def _vector_body(self, name: str, x: ir.Value) -> ir.Value:
        if name in _NO_INTRINSIC:
            return self._each_from_libm(name, x)
        result = elementary.evaluate(name, x)
        if name not in elementary.PERIODIC:
            return result
        is_far = elementary.is_out_of_range(x)

        def mended() -> list[ir.Value]:
            return [build.select(is_far, self._each_from_libm(name, x), result)]

        return build.if_else(vectors.reduce("or", is_far), mended, lambda: [result]).result

    def _each_from_libm(self, name: str, vector: ir.Value) -> ir.Value:
        def one(position: ir.Value, carries: list[ir.Value]) -> list[ir.Value]:
            scalar = self.from_libm(name, vectors.extract(vector, [position]))
            return [vectors.insert(scalar, carries[0], [position])]

        with remarks.scaffolding(self._module):
            loop = build.for_loop(0, simd.length_of(vector), [vector], one)
        keep_rolled(loop)
        return loop.result

    def _helper(
        self, role: str, type_: ir.Type, body: Callable[[ir.Value], ir.Value]
    ) -> ir.Operation:
        name = f"enzyme.{role}.{str(type_).removeprefix('vector<').removesuffix('>')}"
        if name not in self._helpers:
            with build.at_start(walk.body(self._module)):
                function = self._helpers[name] = build.function(name, [type_], [type_])
            self._symbols.insert(function)
            with ir.InsertionPoint(walk.body(function)):
                build.op("func.return", [body(walk.body(function).arguments[0])])
        return self._helpers[name]
