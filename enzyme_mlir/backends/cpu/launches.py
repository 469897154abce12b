"""The tasks of a module: merging them, and in the LLVM dialect handing them to threads."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from mlir import ir

from enzyme_mlir.backends.cpu.library import Library
from enzyme_mlir.backends.cpu.llvm.call_graph import defined_functions
from enzyme_mlir.backends.cpu.llvm.words import (
    binary,
    constant,
    function,
    icmp,
    make_internal,
    struct,
)
from enzyme_mlir.codegen.parallel.tasks import TASK
from enzyme_mlir.ir import build, llvm, rewrite, types, walk
from enzyme_mlir.runtime.native import SHARE


def merge_tasks(module: ir.Operation) -> None:
    """Keep one of the tasks that are the same, as those of repeated layers or products are.

    call @task_1(…); call @task_2(…)   =>   call @task_1(…); call @task_1(…)

    Before their conversion to the LLVM dialect, their assertions must have the same locations too.
    """
    firsts, merged = dict[str, str](), dict[str, str]()
    tasks = _tasks(walk.ops(walk.body(module)))
    alike = Counter(map(_outline_of, tasks.values()))
    for name, task in tasks.items():
        if alike[_outline_of(task)] == 1:
            continue
        text = str(task.get_asm(use_local_scope=True, assume_verified=True))
        text += "".join(str(x.location) for x in walk.named(task, "cf.assert"))
        if (first := firsts.setdefault(text.replace(f"@{name}(", "", 1), name)) != name:
            merged[name] = first
            task.erase()
    _redirect_calls(module, merged)


def _outline_of(task: ir.Operation) -> tuple[object, ...]:
    """Return what tells most tasks apart, without the cost of printing them."""
    return task.attributes["function_type"], *(len(x.operations) for x in walk.blocks(task))


def launch_tasks(module: ir.Operation) -> None:
    """Have each call of a task go through a function that shares its pieces, if it has several.

    llvm.call @task(%first, %end, %step, …)   =>   llvm.call @_mlir_launch.task(%first, %end, …)
    """
    tasks, library = _tasks(defined_functions(module)), Library(module)
    _redirect_calls(module, {name: f"_mlir_launch.{name}" for name in tasks})
    for name, task in tasks.items():
        is_elastic = not isinstance(task.attributes[TASK], ir.UnitAttr)
        rewrite.discard(task, TASK)
        with build.after(task):
            _build_launcher(name, list(walk.body(task).arguments.types), is_elastic, library)


def _tasks(functions: Sequence[ir.Operation]) -> dict[str, ir.Operation]:
    return {walk.symbol_name(x): x for x in functions if TASK in x.attributes}


def _redirect_calls(module: ir.Operation, callees: Mapping[str, str]) -> None:
    for call in walk.named(module, "func.call", "llvm.call") if callees else ():
        if "callee" in call.attributes and (name := walk.text(call, "callee")) in callees:
            call.attributes["callee"] = ir.FlatSymbolRefAttr.get(callees[name])


def _build_launcher(task: str, inputs: list[ir.Type], is_elastic: bool, library: Library) -> None:
    """The step and what the task captures reach the other threads in a context on the stack."""
    record, piece = struct(inputs[2:]), f"_mlir_piece.{task}"
    with ir.InsertionPoint(body := _procedure(piece, [*inputs[:2], llvm.pointer()])):
        first, end, context = body.arguments
        places = (llvm.element_pointer(context, record, [0, k]) for k in range(len(inputs) - 2))
        llvm.call(task, [first, end, *map(llvm.load, places, inputs[2:])], [])
        build.op("llvm.return")
    body = _procedure(f"_mlir_launch.{task}", inputs)
    first, end, *captured = body.arguments
    here, shared = (build.block(body.owner.operation) for _ in range(2))
    with ir.InsertionPoint(body):
        context = llvm.alloca(record)
        is_one_piece = icmp("sle", binary("sub", end, first), captured[0])
        ir.Operation.create(
            "llvm.cond_br", [], [is_one_piece], build.segment_sizes(1, 0, 0), [here, shared]
        )
    with ir.InsertionPoint(here):
        llvm.call(task, list(body.arguments), [])
        build.op("llvm.return")
    with ir.InsertionPoint(shared):
        for position, value in enumerate(captured):
            llvm.store(value, llvm.element_pointer(context, record, [0, position]))
        elastic = constant(is_elastic, types.integer(1))
        library.call(SHARE, [llvm.address_of(piece), context, first, end, captured[0], elastic])
        build.op("llvm.return")


def _procedure(name: str, inputs: Sequence[ir.Type]) -> ir.Block:
    make_internal(made := function(name, inputs))
    return walk.body(made)
