"""Callees: inlined or not, recursive, writing their arguments and returning memory."""

from dataclasses import dataclass, replace

from random_programs import carries, memory, scalars, tensors
from random_programs.writer import (
    FLOAT,
    INDEX,
    STRIDED,
    Block,
    Statement,
    declared,
    kinds,
    names,
    read,
    typed,
)


@dataclass
class Function:
    name: str
    parameters: list
    """The first is an index below 3, which a recursive call counts down."""
    results: list
    body: Block
    returns_new_buffer: bool = False


def function_text(header, block, attributes=""):
    signature = f"({declared(block.arguments)}) -> ({kinds(block.yields)}){attributes}"
    return (
        f"func.func {header}{signature} {{\n{block.text(f'func.return {typed(block.yields)}')}\n}}"
    )


def _argument(w, parameter):
    """Return a value for a parameter, or None if no buffer here fits it."""
    if parameter.is_buffer:
        found = [m for m in w.buffers(parameter.writable) if parameter.type in (m.type, STRIDED)]
        return memory.cast(w, w.choose(found), parameter.type) if found else None
    return {FLOAT: scalars.number, INDEX: scalars.index}.get(parameter.type, tensors.tensor)(w)


def _invoke(w, function, arguments):
    results = w.like(function.results)
    text = f"func.call @{function.name}({names(arguments)})"
    text += f" : ({kinds(arguments)}) -> ({kinds(results)})"
    return w.define(results, text, lambda env: function.body.run({}, read(env, arguments)))


def _recurse(w, function):
    """Write `if depth > 0`, a call of the function itself, which may come twice."""
    depth, *rest = function.parameters
    deeper = scalars.less(w, w.constant(0), depth)
    with w.inside() as block:
        for _ in range(w.random.choice([1, 1, 2])):
            arguments = [scalars.apply(w, "arith.subi", depth, 1), *(_argument(w, x) for x in rest)]
            w.offer(*_invoke(w, function, arguments))
        block.yields = [scalars.summary(w)]
    x = scalars.number(w)
    text = (
        f"scf.if {deeper} -> f64 {{\n{block.text(f'scf.yield {typed(block.yields)}')}\n"
        f"}} else {{\n  scf.yield {x} : f64\n}}"
    )

    def compute(env):
        return block.run(env) if env[deeper.name] else read(env, [x])

    w.offer(*w.define([w.value(FLOAT)], text, compute))


def _define(w, arguments):
    parameters = [replace(x, depth=0) for x in w.like(arguments)]
    results = [
        x for x in parameters[1:] if x.writable and w.chance(0.8 if x.type == FLOAT else 0.3)
    ]
    kind = w.random.choice(["plain", "plain", "recursive", "allocating"])
    with w.inside(parameters, function=True) as block:
        function = Function(w.fresh("callee"), parameters, results, block, kind == "allocating")
        w.offer(*parameters)
        if kind == "recursive":
            w.statements(0, 2)
            _recurse(w, function)
        carries.body(w, results)
        if function.returns_new_buffer:
            block.yields.append(memory.new_buffer(w))
            function.results = block.yields
    attributes = " attributes {no_inline}" * w.chance(0.6)
    w.symbols.append(function_text(f"private @{function.name}", block, attributes))
    return function


def _call(w):
    known = [f for f in w.functions if f.body.in_parallel or not w.block.in_parallel]
    function = w.random.choice(known) if known and w.chance(0.4) else None
    arguments = [_argument(w, x) for x in function.parameters[1:]] if function else [None]
    if None in arguments:
        function, arguments = None, carries.entering(w, buffers=False)
        arguments += [memory.buffer(w) for _ in range(w.random.randint(0, 2) * bool(w.buffers()))]
    arguments.insert(0, scalars.small(w, 3))
    if function is None:
        w.functions.append(function := _define(w, arguments))
    w.offer(*(results := _invoke(w, function, arguments)))
    w.block.owned += results[-1:] * function.returns_new_buffer


STATEMENTS = [Statement(_call, 4, nests=True)]
