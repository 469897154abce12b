"""How costs grow: families of programs that differ in one size, each with its gradient."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks import straight_line
from benchmarks.cells import Job
from benchmarks.problems import lorenz96

CASE = "growth"

_CONSTANTS = """  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %half = arith.constant 0.5 : f64
"""


def _program(body: Iterable[str], result: str = "%s", helpers: Iterable[str] = ()) -> str:
    """Make `@f` of a body that may use the buffers `%x` and `%y` of length `%n`, and `%s`."""
    lines = "\n".join
    return f"""!v = memref<?xf64>
{lines(helpers)}
func.func private @f(%x: !v, %y: !v, %n: index, %s: f64) -> f64 {{
{_CONSTANTS}{lines(body)}
  return {result} : f64
}}
func.func @gradient(%x: !v, %dx: !v, %y: !v, %dy: !v, %n: index, %s: f64, %seed: f64) -> f64 {{
  %ds = enzyme.autodiff @f(%x, %dx, %y, %dy, %n, %s, %seed) {{
    activity = [#enzyme<activity enzyme_dup>, #enzyme<activity enzyme_dup>,
                #enzyme<activity enzyme_const>, #enzyme<activity enzyme_active>],
    ret_activity = [#enzyme<activity enzyme_activenoneed>]
  }} : (!v, !v, !v, !v, index, f64, f64) -> f64
  return %ds : f64
}}
"""


def _update(source: str, target: str, i: str, name: str = "") -> str:
    """target[i] = source[i] * x[i] + s"""
    return f"""%a{name} = memref.load {source}[{i}] : !v
      %b{name} = memref.load %x[{i}] : !v
      %p{name} = arith.mulf %a{name}, %b{name} : f64
      %q{name} = arith.addf %p{name}, %s : f64
      memref.store %q{name}, {target}[{i}] : !v"""


def _sweep(source: str, target: str) -> str:
    return f"scf.for %i = %c0 to %n step %c1 {{ {_update(source, target, '%i')} }}"


def nest_on_buffers(depth: int) -> str:
    """Each loop holds the next one, and then updates `y` through a buffer of the function's own."""
    opening = [f"scf.for %i{k} = %c0 to %n step %c1 {{" for k in range(depth)]
    closing = [
        f"{_update('%y', '%t', f'%i{k}', f't{k}')}\n{_update('%t', '%y', f'%i{k}', f'y{k}')} }}"
        for k in reversed(range(depth))
    ]
    return _program(["%t = memref.alloc(%n) : !v", *opening, *closing, "memref.dealloc %t : !v"])


def nest_with_carries(depth: int) -> str:
    opening = [
        f"%r{k} = scf.for %i{k} = %c0 to %n step %c1"
        f" iter_args(%u{k} = {f'%u{k - 1}' if k else '%s'}) -> f64 {{"
        for k in range(depth)
    ]
    closing = [
        f"%p{k} = arith.mulf %r{k + 1}, %u{k} : f64\nscf.yield %p{k} : f64 }}"
        for k in reversed(range(depth))
    ]
    return _program([*opening, f"%r{depth} = math.sin %u{depth - 1} : f64", *closing], "%r0")


def carries(count: int) -> str:
    each, kinds = range(count), ", ".join(["f64"] * count)
    body = [
        f"%r:{count} = scf.for %i = %c0 to %n step %c1",
        f"iter_args({', '.join(f'%u{k} = %s' for k in each)}) -> ({kinds}) {{",
        "%a = memref.load %x[%i] : !v",
        *(f"%p{k} = math.fma %u{k}, {f'%u{k - 1}' if k else '%a'}, %half : f64" for k in each),
        f"scf.yield {', '.join(f'%p{k}' for k in each)} : {kinds} }}",
    ]
    return _program(body, f"%r#{count - 1}")


def nested_branches(depth: int) -> str:
    opening = [
        f"""%v{k} = math.sin {f"%v{k - 1}" if k else "%s"} : f64
        %t{k} = arith.cmpf olt, %v{k}, %half : f64
        %r{k} = scf.if %t{k} -> f64 {{"""
        for k in range(depth)
    ]
    closing = [
        f"""%p{k} = arith.mulf {f"%r{k + 1}" if k < depth - 1 else "%s"}, %v{k} : f64
        scf.yield %p{k} : f64 }} else {{ scf.yield %v{k} : f64 }}"""
        for k in reversed(range(depth))
    ]
    return _program([*opening, *closing], "%r0")


def memory_ops(count: int) -> str:
    """Six ops update an element of `y`, and a later six update it again."""
    indices = [*range(count // 12)] * 2
    return _program(
        f"%k{k} = arith.constant {i} : index\n{_update('%y', '%y', f'%k{k}', str(k))}"
        for k, i in enumerate(indices)
    )


def loops_on_own_buffers(count: int) -> str:
    names = ["%y", *(f"%t{k}" for k in range(1, count)), "%y"]
    return _program(
        [
            *(f"{name} = memref.alloc(%n) : !v" for name in names[1:-1]),
            *map(_sweep, names, names[1:]),
            *(f"memref.dealloc {name} : !v" for name in names[1:-1]),
        ]
    )


def nests_on_one_buffer(count: int) -> str:
    nest = f"scf.for %j = %c0 to %n step %c1 {{ {_sweep('%y', '%t')} {_sweep('%t', '%y')} }}"
    return _program(["%t = memref.alloc(%n) : !v", *[nest] * count, "memref.dealloc %t : !v"])


def chain_of_functions(count: int) -> str:
    calls = [f"func.call @g{k}(%x, %y, %n, %s) : (!v, !v, index, f64) -> ()" for k in range(count)]
    helpers = [
        f"""func.func private @g{k}(%x: !v, %y: !v, %n: index, %s: f64) {{
        {_CONSTANTS}{_sweep("%y", "%y")}\n{call}\nreturn }}"""
        for k, call in enumerate(["", *calls[:-1]])
    ]
    return _program(calls[-1:], helpers=helpers)


class Family(NamedTuple):
    source: Callable[[int], str]
    sizes: tuple[int, int]
    arguments: Callable[[], Sequence[object]] = lambda: (*np.full((4, 1000), 0.5), 1, 0.5, 1.0)


FAMILIES = {
    "depth of a nest on buffers": Family(nest_on_buffers, (8, 16)),
    "depth of a nest with carries": Family(nest_with_carries, (8, 16)),
    "carries": Family(carries, (30, 300)),
    "nested branches": Family(nested_branches, (15, 150)),
    "ops on scalars": Family(straight_line.source, (1500, 15_000), lambda: (0.5, 1.0)),
    "loads, stores and other ops": Family(memory_ops, (600, 6000)),
    "nests on one buffer": Family(nests_on_one_buffer, (3, 30)),
    "loops on buffers of their own": Family(loops_on_own_buffers, (8, 80)),
    "functions in a chain": Family(chain_of_functions, (6, 60)),
}
WIDTHS = (80, 800)
HESSIAN_WAYS = ("a loop of hvp", "hessian")

COMPILE_JOB, RUN_JOB = (Job(CASE, x, "our_growth", one_core=True) for x in ("compile", "run"))
PAIRS = {
    **{(COMPILE_JOB, f"first call, by {name}"): x.sizes for name, x in FAMILIES.items()},
    **{(RUN_JOB, f"Lorenz-96 {mode}, by width"): WIDTHS for mode in lorenz96.MODES},
    (RUN_JOB, "dense Hessian of 10,000 inputs"): HESSIAN_WAYS,
}
"""For each row of the table, its two columns. Each of those is a variant of the job, timed once."""


def variant(title: str, column: object) -> str:
    return f"{title}: {column}"
