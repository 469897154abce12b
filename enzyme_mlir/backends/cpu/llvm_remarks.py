"""What LLVM's vectorizer does with the user's loops, as remarks. Nothing runs unless asked.

LLVM names a loop by its line. So in a copy of the module each loop gets a line of its own, which
tells apart the loops that come from one place in the source.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.analysis.calls import post_order
from enzyme_mlir.backends.cpu import emit
from enzyme_mlir.backends.cpu.entry import entries_of
from enzyme_mlir.backends.cpu.llvm.call_graph import CallGraph, uses_in
from enzyme_mlir.backends.cpu.llvm.control_flow import ControlFlow
from enzyme_mlir.backends.cpu.llvm.wide_vectors import ELEMENTWISE
from enzyme_mlir.backends.cpu.parallel_accesses import GROUP
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.errors import Position, position_of
from enzyme_mlir.ir import remarks, symbols, types, walk

_LOOPS = tuple(
    """affine.for affine.parallel cf.br cf.cond_br enzyme.batch linalg. llvm.br llvm.cond_br
    scf.for scf.parallel scf.while tensor.generate""".split()
)
_ARITHMETIC = (*ELEMENTWISE, "llvm.call", "llvm.intr.")
_STACK_ROUTINES = ("@enzyme.grow", "@enzyme.shrink")
_RECORD = re.compile(
    r"Name: +(\w+)\n(?:DebugLoc: [^}]*Line: (\d+)[^}]*}\n)?Function: +['\"]?(.*?)['\"]?\n(.*)", re.S
)
_REASONS = {
    "CantReorderFPOps": "a sum or product of floats keeps its order without fastmath<reassoc>",
    "NonReductionValueUsedOutsideLoop": "each iteration needs a value from the one before",
    "UnsafeDep": "an iteration may access memory that another writes",
    "CantIdentifyArrayBounds": "an index is not affine, so iterations may share an element",
    "CantVectorizeLibcall": "it calls a function that has no vector form",
    "EarlyExit|Uncountable|NumberOfIterations": "a check or a test of its data may end it early",
    "CFG": "it has a branch that cannot become a select",
    "VectorizationNotBeneficial": "vectors would be no faster",
}
"""A user's words for LLVM's commonest reasons, by a pattern for their names."""


class _Source(NamedTuple):
    position: Position | None
    is_adjoint: bool


class _Loop(NamedTuple):
    source: _Source
    function: str
    has_vectors: bool
    is_outer: bool
    has_stack: bool


def note_source_loops(module: ir.Operation) -> None:
    """Record where the loops are, before any stage makes loops of its own."""
    if remarks.wanted():
        arithmetic = walk.prefixed(module, "arith.", "math.")
        maps = [op for op in arithmetic if any(types.is_tensor(x.type) for x in op.operands)]
        found = dict.fromkeys(op.location.attr for op in [*walk.prefixed(module, *_LOOPS), *maps])
        module.attributes[remarks.SOURCE_LOOPS] = ir.ArrayAttr.get(list(found))


def remark_on_llvm(module: ir.Operation) -> None:
    """Optimize a copy of a module in the LLVM dialect, and report on each loop that was noted."""
    noted = module.attributes.get(remarks.SOURCE_LOOPS)
    if not (remarks.wanted() and isinstance(noted, ir.ArrayAttr) and len(noted)):
        return
    wanted = {position_of(ir.Location.from_attr(x)) for x in noted}
    copy = symbols.copy_of(walk.ops(walk.body(module)), module.location)
    callers, loops = _callers(copy.operation), _number_loops(copy.operation)
    # The scalar loops beside one that our stages vectorized are its remainder and its fallback.
    ours = {(x.source, name) for x in loops if x.has_vectors for name in callers[x.function]}
    found: dict[tuple[_Source, str], dict[str, None]] = defaultdict(dict)
    outer = {line for line, loop in enumerate(loops, 1) if loop.is_outer}
    for line, function, verdict in _verdicts(copy.operation, outer):
        if line and loops[line - 1].has_stack and verdict.startswith("not"):
            verdict = "not vectorized: its iterations use a tape in turn"
        for name in callers[function] if line else ():
            found[loops[line - 1].source, name][verdict] = None
    for (source, name), verdicts in found.items():
        if source.position and source.position in wanted and (source, name) not in ours:
            where = "one copy " * (len(verdicts) > 1) + "in the adjoint, " * source.is_adjoint
            for verdict in verdicts:
                remarks.remark(source.position, f"{verdict} ({where}in @{name})")


def _callers(module: ir.Operation) -> dict[str, list[str]]:
    """Return for each function the public ones of whose machine code it is a part."""
    public = entries_of(module) or {
        walk.symbol_name(x): x for x in symbols.public_functions(module)
    }
    used_by, roots = uses_in(module), set(public.values())
    found: dict[str, list[str]] = defaultdict(list)
    for name, root in public.items():
        for function in post_order([root], lambda x: (y for y in used_by(x) if y not in roots)):
            found[walk.symbol_name(function)].append(name)
    return found


def _number_loops(module: ir.Operation) -> list[_Loop]:
    """Give the module line tables in which the nth loop starts on line n, and all else is on 0."""
    loops, graph = list[_Loop](), CallGraph(module)
    back_edges: dict[ir.Operation, dict[ir.Operation, int]] = defaultdict(dict)
    looping, long_calls = set[ir.Operation](), set[ir.Operation]()
    for function in post_order(graph.callees, graph.callees.__getitem__):
        flow = ControlFlow(function)
        for header, blocks in flow.loop_blocks.items():
            ops = [op for block in blocks for op in walk.ops(block)]
            computed = (x for op in ops if op.name.startswith(_ARITHMETIC) for x in op.results)
            has_vectors = any(isinstance(x.type, ir.VectorType) for x in computed)
            is_outer = len(blocks & flow.loop_blocks.keys()) > 1 or not long_calls.isdisjoint(ops)
            edges = [walk.terminator(x) for x in flow.predecessors[header]]
            location = next(x for x in edges if x.block not in blocks).location
            position = None if remarks.is_scaffolding(location) else position_of(location)
            source = _Source(position, remarks.is_adjoint(location))
            callees = (str(op.attributes.get("callee")) for op in ops)
            has_stack = any(x.startswith(_STACK_ROUTINES) for x in callees)
            loops.append(
                _Loop(source, walk.symbol_name(function), has_vectors, is_outer, has_stack)
            )
            back_edges[function].update((x, len(loops)) for x in edges if x.block in blocks)
        if flow.loop_blocks or not looping.isdisjoint(graph.callees[function]):
            looping.add(function)
            long_calls.update(graph.sites[function])
    for op in walk.nested(module):
        op.location = ir.Location.file("loops", 0, 0)
    run_passes(module, "ensure-debug-info-scope-on-llvm-func")
    for function, lines in back_edges.items():
        _start_loops_at(function, lines)
    return loops


def _start_loops_at(function: ir.Operation, lines: dict[ir.Operation, int]) -> None:
    """Annotate back edges. They share the function's scope only if they are parsed with it."""
    scope, texts = str(function.location), []
    for branch, line in lines.items():
        given = str(branch.attributes.get("loop_annotation", "<>")).partition("<")[2][:-1]
        start = scope.replace('"loops":0:0', f'"loops":{line}:0')
        kept = given.partition("startLoc")[0].rstrip(", ")
        texts.append(f"#llvm.loop_annotation<startLoc = {start}{', ' * bool(kept)}{kept}>")
    text = f"[{scope}, [{GROUP}], {', '.join(texts)}]"
    location, groups, *annotations = ir.ArrayAttr(ir.Attribute.parse(text))
    function.location = ir.Location.from_attr(location)
    for op in walk.named(function, "llvm.load", "llvm.store"):
        if "access_groups" in op.attributes:
            op.attributes["access_groups"] = groups
    for branch, annotation in zip(lines, annotations, strict=True):
        branch.attributes["loop_annotation"] = annotation


def _verdicts(module: ir.Operation, outer: set[int]) -> Iterator[tuple[int, str, str]]:
    """Yield each loop's line, the function in which it ends up, and what became of it.

    Unless it unrolls the inner loops, LLVM looks only at a copy of an `outer` one for when those
    have no iteration.
    """
    flags = "-disable-output", "-pass-remarks-output=-", "-pass-remarks-filter=loop-(vec|unroll)"
    text = emit.optimize(module, *flags).decode(errors="replace")
    records = [x.groups() for x in map(_RECORD.search, text.split("\n--- !")) if x]
    unrolled = {(line, function) for name, line, function, _ in records if name == "FullyUnrolled"}
    reason, with_unrolled = "", {function for _, function in unrolled}
    for name, line, function, details in records:
        is_outer = int(line or 0) in outer
        if name == "Vectorized":
            width = re.findall(r"VectorizationFactor: '?(.*?)'?\n", details)[0]
            if function in with_unrolled or not is_outer:
                yield int(line or 0), function, f"vectorized (width {width})"
        elif name in ("MissedDetails", "VectorizationNotBeneficial"):
            reason = reason or _reason(name, details)
            if (line, function) not in unrolled and not is_outer:
                yield int(line or 0), function, f"not vectorized: {reason}"
        elif "not vectorized" in details:
            reason = reason or _reason(name, details)
            continue
        reason = ""


def _reason(name: str, details: str) -> str:
    own = "".join(re.findall(r"String: +'?(.*?)'?\n", details))
    known = (reason for pattern, reason in _REASONS.items() if re.search(pattern, name))
    return next(known, own.removeprefix("loop not vectorized: "))
