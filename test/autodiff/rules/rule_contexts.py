"""Builds one function that runs several samples, each in a callee and then in a loop."""

import copy

from mlir import ir

import enzyme_mlir
from enzyme_mlir.ir import build, linalg, symbols, types, walk

ITERATIONS = 2
SHRINK = 63 / 64


def packed(samples, bare):
    """Return a module with `@all`, its arguments and those of them that are const.

    The ops of the k-th sample are located in a file called `str(k)`. A sample in `bare` is
    just called once.
    """
    context, args, const = ir.Context(), [ITERATIONS], []
    with context, ir.Location.file("contexts", 1, 1):
        module = ir.Module.create()
        with ir.InsertionPoint(module.body):
            functions = [_adopt(module, sample, str(k)) for k, sample in enumerate(samples)]
            kinds = [walk.function_type(function) for function in functions]
            inputs = [types.index(), *(x for kind in kinds for x in kind.inputs)]
            outer = build.function("all", inputs, [x for kind in kinds for x in kind.results])
        iterations, *parameters = walk.body(outer).arguments
        results = []
        with ir.InsertionPoint(walk.body(outer)):
            for sample, function in zip(samples, functions, strict=True):
                own = parameters[len(args) - 1 :][: len(sample.args)]
                if sample in bare:
                    results += build.call(function, own).results
                else:
                    results += _in_contexts(function, own, iterations)
                const += [len(args) + position for position in sample.const]
                args += map(copy.copy, sample.args)
            build.op("func.return", results)
    return module, args, const


def _adopt(module, sample, filename):
    """Copy the symbols of a sample, under names of their own unless they are declarations."""
    source = enzyme_mlir.parse(sample.text, filename, context=module.context)
    ops = walk.ops(source.body)
    for op in filter(symbols.is_defined, ops):
        old = walk.symbol_name(op)
        for user in ops:
            ir.SymbolTable.replace_all_symbol_uses(old, f"{old}.{filename}", user)
        ir.SymbolTable.set_symbol_name(op, f"{old}.{filename}")
    present = {walk.symbol_name(op) for op in walk.ops(module.body)}
    copies = [op.clone().operation for op in ops if walk.symbol_name(op) not in present]
    return next(op for op in copies if walk.symbol_name(op) == f"f.{filename}")


def _in_contexts(function, arguments, iterations):
    """Sum the results of a call that stays one, and of inlined calls on ever smaller numbers."""
    first = build.call(function, arguments)
    first.attributes["no_inline"] = ir.UnitAttr.get()
    numbers = [x for x in arguments if _is_number(x)]

    def iteration(_, carries):
        shrunk = [
            _elementwise("mul", x, build.full_like(SHRINK, x)) for x in carries[: len(numbers)]
        ]
        current = dict(zip(numbers, shrunk, strict=True))
        call = build.call(function, [current.get(x, x) for x in arguments])
        sums = zip(carries[len(numbers) :], call.results, strict=True)
        return [*shrunk, *(_elementwise("add", a, b) if _is_number(b) else b for a, b in sums)]

    return list(build.for_loop(0, iterations, [*numbers, *first.results], iteration).results)[
        len(numbers) :
    ]


def _is_number(value):
    return types.is_differentiable(value.type) and not types.is_handle(value.type)


def _elementwise(name, a, b):
    element = types.element(a.type)
    if element != a.type and not isinstance(element, ir.FloatType):
        return linalg.map_elements(
            [a, b], [element], lambda elements: [_elementwise(name, *elements)]
        )[0]
    is_complex = isinstance(element, ir.ComplexType)
    return build.value(f"complex.{name}" if is_complex else f"arith.{name}f", [a, b])
