"""Loops and branches, structured or not."""

import math

from random_programs import carries, memory, scalars
from random_programs.scalars import apply
from random_programs.writer import (
    BOOL,
    FLOAT,
    INDEX,
    Statement,
    away_from_zero,
    declared,
    kinds,
    names,
    read,
    typed,
)

_ENABLE = "enzyme.enable_checkpointing = true"


def _checkpoints(w):
    period = f"{_ENABLE}, enzyme.checkpoint_period = {w.random.randint(2, 3)}"
    choice = w.random.choice([_ENABLE, period, f"{period}, enzyme.binomial_checkpointing"])
    return f" {{{choice}}}" if w.chance(0.2) else ""


def _bound(w, low, high):
    if w.chance(0.4):
        return w.constant(w.random.randint(low, high))
    return apply(w, "arith.addi", scalars.small(w, high - low + 1), low)


def _initialized(arguments, inits):
    return ", ".join(f"{a} = {b}" for a, b in zip(arguments, inits, strict=True))


def _yielding(block, name="scf.yield"):
    return f"{{\n{block.text(f'{name} {typed(block.yields)}')}\n}}"


def _for(w):
    is_affine = w.chance(0.1)
    if is_affine:
        numbers = w.random.randint(-1, 1), w.random.randint(1, 5), w.random.randint(1, 2)
        bounds = [w.constant(number) for number in numbers]
    elif w.chance(0.5):
        bounds = [w.constant(0), _bound(w, 0, 4), w.constant(1)]
    else:
        bounds = [_bound(w, -2, 2), _bound(w, 1, 5), _bound(w, 1, 3)]
    inits, counter = carries.entering(w), w.value(INDEX)
    carried = w.like(inits)
    with w.inside([counter, *carried]) as block:
        w.offer(apply(w, "arith.addi", counter, 2), *carried)
        carries.body(w, carried)
        _maybe_swap(w, block, carried)

    def compute(env):
        state = read(env, inits)
        for i in range(*read(env, bounds)):
            state = block.run(env, [i, *state])
        return state

    dialect, (lower, upper, step) = ("affine", numbers) if is_affine else ("scf", bounds)
    text = (
        f"{dialect}.for {counter} = {lower} to {upper} step {step}"
        f" iter_args({_initialized(carried, inits)}) -> ({kinds(inits)})"
        f" {_yielding(block, f'{dialect}.yield')}{_checkpoints(w)}"
    )
    w.offer(*w.define(w.like(inits), text, compute))


def _maybe_swap(w, block, carried):
    """Have a carry take the value that another had in the iteration before."""
    for position, own in enumerate(carried):
        others = [x for x in carried if x.type == own.type and x != own]
        if others and w.chance(0.7 if own.is_buffer else 0.25):
            block.yields[position] = others[0]


def _replacing_loop(w):
    """Carry a buffer that each iteration replaces by a new one."""
    first, zero, one, end = memory.new_buffer(w), w.constant(0), w.constant(1), _bound(w, 0, 3)
    counter, old = w.value(INDEX), w.value(first.type)
    with w.inside([counter, old]) as block:
        w.offer(counter, old)
        w.statements(0, 2)
        size = None if first.type == memory.FIXED else _bound(w, 1, 4)
        new, x = memory.allocate(w, size=size), scalars.number(w)

        def element(i):
            memory.store(w, scalars.mix(w, memory.load(w, old, memory.place(w, old, i)), x), new, i)

        memory.for_each(w, new, element)
        block.owned.append(old)
        block.yields = [new]

    def compute(env):
        state = read(env, [first])
        for i in range(env[end.name]):
            state = block.run(env, [i, *state])
        return state

    text = (
        f"scf.for {counter} = {zero} to {end} step {one} iter_args({old} = {first})"
        f" -> ({first.type}) {_yielding(block)}"
    )
    w.block.owned += w.define(w.like([first]), text, compute)
    w.offer(w.block.owned[-1])


def _test_and_body(w, inits):
    """Return the two blocks of a loop that counts down, and may leave early on a number."""
    tested = w.like(inits)
    with w.inside(tested) as test:
        w.offer(*tested)
        w.statements(0, 1)
        more = scalars.less(w, w.constant(0), tested[0])
        if w.chance(0.4):
            x, limit = scalars.number(w), w.constant(-0.45)
            text = f"arith.cmpf ogt, {x}, {limit} : f64"
            large = w.op(BOOL, text, lambda a, b: away_from_zero(a - b) > 0, x, limit)
            more = w.op(BOOL, f"arith.andi {more}, {large} : i1", min, more, large)
        passed = [x for x in tested[1:] if x.type != FLOAT]
        passed += carries.leaving(w, [w.value(FLOAT)] * w.random.randint(1, 2))
        test.yields = [more, tested[0], *passed]
    carried = w.like(test.yields[1:])
    with w.inside(carried) as body:
        w.offer(*carried)
        carries.body(w, inits[1:], most=2)
        body.yields.insert(0, apply(w, "arith.subi", carried[0], 1))

    def compute(env):
        more, *state = test.run(env, read(env, inits))
        while more:
            more, *state = test.run(env, body.run(env, state))
        return state

    return test, body, compute


def _while(w):
    inits = [_bound(w, 0, 3), *carries.entering(w)]
    test, body, compute = _test_and_body(w, inits)
    more, *passed = test.yields
    text = (
        f"scf.while ({_initialized(test.arguments, inits)})"
        f" : ({kinds(inits)}) -> ({kinds(passed)}) {{\n"
        f"{test.text(f'scf.condition({more}) {typed(passed)}')}\n}} do {{\n"
        f"^bb0({declared(body.arguments)}):\n{body.text(f'scf.yield {typed(body.yields)}')}\n}}"
    )
    w.offer(*w.define(w.like(passed), text, compute))


def _branches(w, like, count):
    blocks = []
    for _ in range(count):
        with w.inside() as block:
            carries.body(w, like, most=2)
        blocks.append(block)
    return blocks


def _if(w):
    chosen = scalars.condition(w)
    if w.buffers(writable=True) and w.chance(0.25):
        (then,) = _branches(w, [], 1)
        w.emit(f"scf.if {chosen} {_yielding(then)}", lambda env: env[chosen.name] and then.run(env))
        return
    like = carries.entering(w)
    then, other = _branches(w, like, 2)
    text = f"scf.if {chosen} -> ({kinds(like)}) {_yielding(then)} else {_yielding(other)}"
    w.offer(*w.define(w.like(like), text, lambda env: (other, then)[env[chosen.name]].run(env)))


def _switch(w):
    like, key = carries.entering(w), scalars.small(w, 4)
    default, *blocks = _branches(w, like, 3)
    cases = dict(zip(w.random.sample(range(4), 2), blocks, strict=True))
    lines = [f"case {number} {_yielding(block)}" for number, block in cases.items()]
    lines = [f"scf.index_switch {key} -> {kinds(like)}", *lines, f"default {_yielding(default)}"]

    def compute(env):
        return cases.get(env[key.name], default).run(env)

    w.offer(*w.define(w.like(like), "\n".join(lines), compute))


def _parallel(w):
    """Reduce over the iterations, each of which also writes its own element of a new buffer."""
    out, init = memory.new_buffer(w), scalars.number(w)
    bounds, i = [_bound(w, 0, 1), memory.length(w, out), _bound(w, 1, 2)], w.value(INDEX)
    with w.inside([i], parallel=True) as block:
        w.offer(i, memory.load(w, out, i))
        carries.body(w, [init], most=2)
        memory.store(w, scalars.number(w), out, i)
    name, reduce = w.random.choice([("addf", sum), ("mulf", math.prod)])
    a, b, c = w.like([init] * 3)
    end = (
        f"scf.reduce({typed(block.yields)}) {{\n^bb0({declared([a, b])}):\n"
        f"  {c} = arith.{name} {a}, {b} : f64\n  scf.reduce.return {c} : f64\n}}"
    )
    text = "scf.parallel ({}) = ({}) to ({}) step ({})".format(i, *bounds)

    def compute(env):
        terms = [block.run(env, [k])[0] for k in range(*read(env, bounds))]
        return [reduce([env[init.name], *terms])]

    (total,) = w.define(
        w.like([init]), f"{text} init ({init}) -> f64 {{\n{block.text(end)}\n}}", compute
    )
    w.block.owned.append(out)
    w.offer(out, apply(w, "math.sin", total))


def _jump(label, values):
    return f"{label}({typed(values)})"


def _unstructured(w, like, lines, last, compute):
    """Write blocks that end by jumping to `last`: in the function's own region, if this is it."""
    results = w.like(like)
    if w.block.is_function:
        text = "\n".join([*lines, f"{last}({declared(results)}):"])
        w.emit(text, lambda env: env.update(zip(map(str, results), compute(env), strict=True)))
    else:
        inner = w.like(like)
        lines = [*lines, f"{last}({declared(inner)}):", f"scf.yield {typed(inner)}"]
        text = "\n".join([f"scf.execute_region -> ({kinds(like)}) {{", *lines, "}"])
        w.define(results, text, compute)
    w.offer(*results)


def _diamond(w):
    like, chosen = carries.entering(w), scalars.condition(w)
    blocks, (*labels, last) = _branches(w, like, 2), [w.fresh("^bb") for _ in range(3)]
    lines = [f"cf.cond_br {chosen}, {names(labels)}"]
    for label, block in zip(labels, blocks, strict=True):
        lines += [f"{label}:", block.text(f"cf.br {_jump(last, block.yields)}")]
    _unstructured(w, like, lines, last, lambda env: blocks[not env[chosen.name]].run(env))


def _jumping_loop(w):
    inits = [_bound(w, 0, 3), *carries.entering(w)]
    test, body, compute = _test_and_body(w, inits)
    (more, *passed), (head, again, last) = test.yields, [w.fresh("^bb") for _ in range(3)]
    lines = [
        f"cf.br {_jump(head, inits)}",
        f"{head}({declared(test.arguments)}):",
        test.text(f"cf.cond_br {more}, {_jump(again, passed)}, {_jump(last, passed)}"),
        f"{again}({declared(body.arguments)}):",
        body.text(f"cf.br {_jump(head, body.yields)}"),
    ]
    _unstructured(w, passed, lines, last, compute)


STATEMENTS = [
    Statement(write, weight, nests=True)
    for write, weight in {
        _for: 7,
        _if: 3,
        _while: 2,
        _switch: 0.6,
        _parallel: 0.8,
        _replacing_loop: 0.4,
        _diamond: 0.5,
        _jumping_loop: 0.7,
    }.items()
]
