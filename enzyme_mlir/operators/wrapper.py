"""The public function that does all of an operator's work, and the arrays that it exchanges."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from mlir import ir

from enzyme_mlir.autodiff.prepare.normalize import mark_distinct
from enzyme_mlir.dialect.marks import IDEMPOTENT
from enzyme_mlir.dialect.requests import Mode
from enzyme_mlir.ir import buffers, build, rewrite, types, walk
from enzyme_mlir.operators import ports, sweeps
from enzyme_mlir.operators.ports import Port, Tree, leaves
from enzyme_mlir.operators.problem import Problem
from enzyme_mlir.operators.scope import Scope, arguments_of, new_function, parameter
from enzyme_mlir.operators.sweeps import Subject, Sweep
from enzyme_mlir.runtime.arguments import Array


@dataclass
class Interface:
    """What a wrapper takes and gives.

    It takes the function's arguments, the seeds, the extents of a `Scope`, a buffer for each result
    that is an array, and constant arrays. It returns the results that are numbers.
    """

    orders: Sequence[Tree]
    """The value, if that is wanted, and the derivatives, lowest first."""
    seeds: Sequence[Port] = ()
    with_arguments: bool = True
    constants: list[Array] = field(default_factory=list)
    symbol: str = ""
    measure: str | None = None
    """The function that finds the dynamic extents of the results."""

    @property
    def results(self) -> list[Port]:
        return leaves(tuple(self.orders))


class Wrapper:
    """A wrapper that is being built, with a buffer for each seed and result."""

    def __init__(self, problem: Problem, subject: Subject, interface: Interface) -> None:
        self.subject, self.interface = subject, interface
        arguments = arguments_of(problem) if interface.with_arguments else []
        self.seeds = [
            parameter(port.type) if port.rank else _box(port, parameter(port.like.element))
            for port in interface.seeds
        ]
        self.scope = Scope(problem, arguments)
        self.results = [parameter(x.type) if x.rank else _box(x) for x in interface.results]
        lower = len(self.results) - len(leaves(interface.orders[-1]))
        self._values, self.products = self.results[:lower], self.results[lower:]
        self.returned: list[ir.Value] = []
        """What it returns after the numbers."""
        self._entry = ir.InsertionPoint.current.block

    def sweep(self, mode: Mode) -> Sweep:
        return Sweep(self.subject, self.scope, mode, self._values)

    def table(self, array: Array) -> ir.Value:
        """Add a parameter for a constant array of rank 1, of floats or unsigned integers."""
        self.interface.constants.append(array)
        element = ir.Type.parse(array.dtype.name.replace("uint", "i").replace("float", "f"))
        type_ = types.memref([array.size], element)
        return self._entry.add_argument(type_, self._entry.owner.location)


def _box(port: Port, number: ir.Value | None = None) -> ir.Value:
    box = buffers.allocate([], port.like.element, "memref.alloca")
    if number is not None:
        buffers.write(number, box)
    return box


@contextmanager
def new_wrapper(
    problem: Problem, subject: Subject, interface: Interface, name: str
) -> Iterator[Wrapper]:
    with new_function(problem, name) as function:
        wrapper = Wrapper(problem, subject, interface)
        yield wrapper
        pairs = zip(wrapper.results, interface.results, strict=True)
        numbers = [buffers.load(box, []) for box, port in pairs if not port.rank]
        build.op("func.return", [*numbers, *wrapper.returned])
        interface.symbol = _publish(function)
    results = (part for part in problem.outputs if part.argument is None)
    if interface.with_arguments and any(part.size is None for part in results):
        with new_function(problem, "extents") as function:
            returned = sweeps.call_on_copies(problem, arguments_of(problem))
            extents = [n for result in returned for n in build.dims(result)]
            build.op("func.return", build.split_extents(extents)[1])
            interface.measure = _publish(function)


def wrapping(
    problem: Problem, inner: Mode | None, highest: Tree, seeds: Sequence[Port] = ()
) -> AbstractContextManager[Wrapper]:
    """Build a wrapper of the function or its `inner` derivative. Its products are `highest`."""
    subject, lower = sweeps.subject_of(problem), [ports.value(problem)]
    if inner is not None:
        subject = sweeps.derivative_of(problem, subject, inner)
        lower.append(ports.derivative(problem, inner))
    interface = Interface([*lower, highest] if problem.value else [highest], seeds)
    return new_wrapper(problem, subject, interface, problem.name)


def _publish(function: ir.Operation) -> str:
    rewrite.discard(function, "sym_visibility")
    function.attributes[IDEMPOTENT] = ir.UnitAttr.get()
    arguments = enumerate(walk.body(function).arguments.types)
    mark_distinct(function, [i for i, type_ in arguments if types.is_memref(type_)])
    return walk.symbol_name(function)
