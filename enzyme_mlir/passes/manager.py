"""Running pipelines that mix our passes with MLIR's."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from mlir import ir
from mlir.passmanager import PassManager

from enzyme_mlir.compiling import compiling
from enzyme_mlir.dialect import io
from enzyme_mlir.dialect.callees import FUNCTIONS, MODULES
from enzyme_mlir.dialect.diagnostics import mlir_errors
from enzyme_mlir.dialect.mlir_passes import CANONICALIZE, run_passes
from enzyme_mlir.dialect.verifier import enzyme_ops, verify
from enzyme_mlir.errors import Error, error_at, expect
from enzyme_mlir.ir import rewrite, walk
from enzyme_mlir.ir.bindings import plain_ops
from enzyme_mlir.passes import stock
from enzyme_mlir.passes.generated_passes import PASSES
from enzyme_mlir.passes.syntax import Element, parse_options, parse_pipeline

OURS = {definition.flag: definition for definition in PASSES}

_MODULE = "builtin.module"
_RESTRICTED = re.compile(r"restricted to '([\w.]+)'")
_ANY = (*MODULES, *FUNCTIONS, "gpu.func")


Observer = Callable[[str, ir.Operation], AbstractContextManager[object]]
"""Is entered around each pass, a pipeline's own included, with its name and the op."""


def _unobserved(name: str, op: ir.Operation) -> AbstractContextManager[object]:
    return nullcontext()


class Step(NamedTuple):
    """One pass, ready to run on the op that its pipeline is for."""

    name: str
    run: Callable[[ir.Operation, Observer], None]
    is_ours: bool


def _targets(root: ir.Operation, anchors: Sequence[str]) -> list[ir.Operation]:
    found = [root]
    for anchor in anchors:
        names = _ANY if anchor == "any" else (anchor,)
        inner = (op for outer in found for block in walk.blocks(outer) for op in walk.ops(block))
        found = [op for op in inner if op.name in names]
    return found


def _is_optimization(element: Element) -> bool:
    return element.name in OURS and OURS[element.name].kind == "Optimization"


def without_optimizations(passes: Sequence[str]) -> list[str]:
    return [str(x) for x in parse_pipeline(",".join(passes)) if not _is_optimization(x)]


def expanded(element: Element) -> list[Element]:
    """Return the passes that a pipeline of ours stands for. Any other stands for itself."""
    definition = OURS.get(element.name)
    if definition is None or definition.kind != "Pipeline":
        return [element]
    arguments = definition.arguments(parse_options(element.options))
    disabled = arguments.pop("disable")
    parts = parse_pipeline(",".join(definition.load()(**arguments)))
    optional = [x.name for x in parts if _is_optimization(x)]
    for name in disabled:
        if name not in optional:
            choices = ", ".join(dict.fromkeys(optional))
            raise Error(f"{element.name}: '{name}' is none of its optimizations: {choices}")
    kept = (x for x in parts if x.name not in disabled)
    return [x._replace(anchors=element.anchors + x.anchors) for x in kept]


def _stage(element: Element) -> Callable[[ir.Operation], object]:
    if element.name not in OURS:
        return lambda op: run_passes(op, str(element))
    run = OURS[element.name].bind(parse_options(element.options))
    return lambda op: [run(inner) for inner in _targets(op, element.anchors)]


def _pipeline(elements: Sequence[Element]) -> Callable[[ir.Operation, Observer], None]:
    stages = [(element.name, _stage(element)) for element in elements]

    def run(op: ir.Operation, observe: Observer) -> None:
        for name, stage in stages:
            with observe(name, op), op.context, op.location, mlir_errors():
                stage(op)

    return run


def run_pipeline(
    module: ir.Operation, passes: Sequence[str], observe: Observer = _unobserved
) -> None:
    """Run passes as a pipeline of ours does: on a valid module without unreachable blocks."""
    elements = parse_pipeline(",".join(passes))
    _pipeline([part for element in elements for part in expanded(element)])(module, observe)


def _our_step(element: Element) -> Step:
    kind, alone = OURS[element.name].kind, element._replace(anchors=())
    pipeline = _pipeline(expanded(alone))

    def run(root: ir.Operation, observe: Observer) -> None:
        for op in _targets(root, element.anchors):
            if kind != "Pass" and op.name not in MODULES:
                raise error_at(op, f"'{element.name}' runs on a module, not on '{op.name}'")
            rewrite.erase_unreachable_blocks(op)
            pipeline(op, observe if kind == "Pipeline" else _unobserved)

    return Step(element.name, run, is_ours=True)


def _refusal(element: Element, reason: str) -> Error:
    if "does not refer to a registered pass" not in reason:
        return Error(f"{element.name}: {'; '.join(filter(None, reason.splitlines()))}")
    close = difflib.get_close_matches(element.name, OURS, n=1, cutoff=0.8)
    hint = f"; did you mean '{close[0]}'?" if close else ""
    return Error(f"unknown pass or option '{element.name}'{hint}")


def _stock_step(element: Element, context: ir.Context, root_name: str, nest: bool) -> Step:
    text = str(element)
    if element.name == "canonicalize" and not element.options:
        text = text.replace(element.name, CANONICALIZE)
    manager = PassManager(root_name, context)
    try:
        manager.add(text)
    except ValueError as error:
        if nest and (home := _RESTRICTED.search(str(error))):
            return _stock_step(element._replace(anchors=(home[1],)), context, root_name, False)
        raise _refusal(element, str(error)) from None

    def run(root: ir.Operation, _: Observer) -> None:
        with root.context, root.location, mlir_errors():
            targets = _targets(root, element.anchors)
            stock.run(element.name, lambda: manager.run(root), targets)

    return Step(element.name, run, is_ours=False)


def prepare(
    elements: Sequence[Element], context: ir.Context, root_name: str, nest: bool = False
) -> list[Step]:
    """Check each pass and its options. With `nest`, a pass for one kind of op is nested in it."""
    return [
        _our_step(element)
        if element.name in OURS
        else _stock_step(element, context, root_name, nest)
        for element in elements
    ]


@compiling()
@plain_ops()
def run_steps(
    steps: Sequence[Step],
    root: ir.Operation,
    verify_each: bool = True,
    observe: Observer = _unobserved,
) -> None:
    """Run passes on valid IR. It is verified at least before each of ours, and at the end."""
    for position, step in enumerate(steps, 1):
        with observe(step.name, root):
            step.run(root, observe)
        if verify_each or position == len(steps) or steps[position].is_ours:
            verify(root)


def _replace_contents(module: ir.Operation, source: ir.Operation) -> None:
    """Make `module` equal to `source`, which belongs to another context."""
    with mlir_errors():
        copy = ir.Module.parse(io.to_bytecode(source), module.context)
    old = walk.body(module)
    for op in reversed(walk.ops(old)):
        op.erase()
    for op in walk.ops(copy.body):
        old.append(op)
    rewrite.discard(module, *walk.attributes(module))
    for name, attribute in walk.attributes(copy.operation).items():
        module.attributes[name] = attribute


@compiling()
def add_passes(manager: PassManager, pipeline: str) -> None:
    """Append passes to a pass manager that runs on a module.

    `pipeline` is as for `PassManager.add`, and may name our passes.
    """
    expect("manager", manager, PassManager, "a PassManager")
    expect("pipeline", pipeline, str, "a string")
    elements = parse_pipeline(pipeline)
    prepare(elements, io.new_context(), _MODULE)  # Refuses a bad pipeline now, not later.

    @compiling()
    def run(op: ir.Operation, _: object) -> None:
        if op.name != _MODULE:
            raise error_at(op, f"enzyme passes need a pass manager for modules, not '{op.name}'")
        # Our passes run pass managers themselves, on which a context that is running one aborts.
        text = io.to_text(op, generic=True, debug_info=True)
        copy = io.parse(text, allow_unregistered=True)
        run_steps(prepare(elements, copy.context, _MODULE), copy.operation)
        if not op.context.allow_unregistered_dialects:  # MLIR aborts if a pass sets it.
            for left in enzyme_ops(copy.operation):
                advice = "set its allow_unregistered_dialects, or end with enzyme-expand"
                raise error_at(left, f"the module's context cannot hold '{left.name}'; {advice}")
        _replace_contents(op, copy.operation)

    manager.add(run, name=pipeline, argument="enzyme-mlir")
