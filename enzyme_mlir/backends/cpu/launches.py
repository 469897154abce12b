"""Handing the calls of tasks to the runtime's threads, in the LLVM dialect."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.codegen import symbols
from enzyme_mlir.codegen.parallel.tasks import TASK
from enzyme_mlir.ir import walk
from enzyme_mlir.runtime.pool import SHARE

_DECLARATION = f"llvm.func @{SHARE}(!llvm.ptr, !llvm.ptr, i64, i64, i64)"


def launch_tasks(module: ir.Operation) -> None:
    """Have each call of a task go through a function that shares its pieces, if it has several."""
    sources: dict[str, str] = {}
    for task in walk.ops(walk.body(module)):
        if task.name == "llvm.func" and TASK in task.attributes:
            name = walk.symbol_name(task)
            sources[name] = _source(name, [str(x) for x in walk.body(task).arguments.types][2:])
    if not sources:
        return
    for call in walk.named(module, "llvm.call"):
        if "callee" in call.attributes and (name := walk.text(call, "callee")) in sources:
            call.attributes["callee"] = ir.FlatSymbolRefAttr.get(f"_mlir_launch.{name}")
    symbols.add_missing(module, "\n".join([_DECLARATION, *sources.values()]))


def _source(task: str, kinds: list[str]) -> str:
    """Return a task's launcher, and the function that runs one piece of it from a context.

    `kinds` are the types of the step and of the values that the task captures.
    """
    record, listed = f"!llvm.struct<({', '.join(kinds)})>", ", ".join(["i64", "i64", *kinds])
    values = [f"%v{position}" for position in range(len(kinds))]
    parameters = ", ".join(f"{value}: {kind}" for value, kind in zip(values, kinds, strict=True))
    call = f"llvm.call @{task}(%first, %end, {', '.join(values)}) : ({listed}) -> ()"
    stores, loads = [], []
    for k, kind in enumerate(kinds):
        place = f"%at{k} = llvm.getelementptr %context[0, {k}] : (!llvm.ptr) -> !llvm.ptr, {record}"
        stores.append(f"{place} llvm.store %v{k}, %at{k} : {kind}, !llvm.ptr")
        loads.append(f"{place} %v{k} = llvm.load %at{k} : !llvm.ptr -> {kind}")
    return f"""
llvm.func @{task}({listed})
llvm.func internal @_mlir_piece.{task}(%first: i64, %end: i64, %context: !llvm.ptr) {{
  {" ".join(loads)}
  {call}
  llvm.return
}}
llvm.func internal @_mlir_launch.{task}(%first: i64, %end: i64, {parameters}) {{
  %one = llvm.mlir.constant(1 : i64) : i64
  %context = llvm.alloca %one x {record} : (i64) -> !llvm.ptr
  %span = llvm.sub %end, %first : i64
  %is_one_piece = llvm.icmp "sle" %span, %v0 : i64
  llvm.cond_br %is_one_piece, ^here, ^shared
^here:
  {call}
  llvm.return
^shared:
  {" ".join(stores)}
  %piece = llvm.mlir.addressof @_mlir_piece.{task} : !llvm.ptr
  llvm.call @{SHARE}(%piece, %context, %first, %end, %v0)
      : (!llvm.ptr, !llvm.ptr, i64, i64, i64) -> ()
  llvm.return
}}"""
