"""Fusing runs of elementwise generics on tensors whose results have several uses.

MLIR fuses a producer only into its one user, so `a = f(x); b = g(a); c = h(a, b)` would take two
passes over memory where one will do.
"""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.codegen import generics
from enzyme_mlir.ir import build, linalg, rewrite, types, walk
from enzyme_mlir.ir.generic import Generic, Operand

_MAX_RUN = 64
_MAX_OPERANDS = 16


def fuse_runs(module: ir.Operation) -> None:
    for block in dict.fromkeys(op.block for op in walk.named(module, generics.NAME)):
        runs, made = [list[Generic]()], set[ir.Value]()
        for op in walk.ops(block):
            member = _elementwise(op)
            reads_run = bool(made) and not made.isdisjoint([*op.operands, *walk.captured(op)])
            if member is not None and reads_run and _extends(runs[-1], member, made):
                runs[-1].append(member)
                made.update(op.results)
            elif member is not None:
                runs.append([member])
                made = set(op.results)
            elif reads_run:
                made = set()
        for run in runs:
            if len(run) > 1:
                _fuse([Generic(member.op) for member in run])


def _is_identity(operand: Operand) -> bool:
    return operand.map == ir.AffineMap.get_identity(operand.map.n_dims)


def _elementwise(op: ir.Operation) -> Generic | None:
    if op.name != generics.NAME or not generics.is_scalar_arithmetic(walk.body(op)):
        return None
    view = Generic(op)
    is_pure = len(op.results) and not any(types.is_memref(x.type) for x in op.operands)
    overwrites = all(map(_is_identity, view.outputs)) and not any(map(walk.is_used, view.previous))
    return view if is_pure and overwrites else None


def _extends(run: list[Generic], op: Generic, made: set[ir.Value]) -> bool:
    """Whether `op` reads what the run makes only elementwise, so that it has the same loops."""
    read = {x.value for member in (*run, op) for x in member.inputs} - made
    return (
        len(run) < _MAX_RUN
        and len(read) <= _MAX_OPERANDS
        and made.isdisjoint(x.value for x in op.outputs)
        and all(_is_identity(x) for x in op.inputs if x.value in made)
    )


def _fuse(run: list[Generic]) -> None:
    members = {member.op for member in run}
    made = {x: y for member in run for x, y in zip(member.op.results, member.outputs, strict=True)}
    kept = [x for x in made if not members.issuperset(walk.users(x))]
    is_written = any(user.name == "enzyme.write" for x in kept for user in walk.users(x))
    if not kept or (is_written and len(kept) > 1):
        return  # Only a single result can be computed straight into its buffer.
    inputs = list(dict.fromkeys(x for member in run for x in member.inputs if x.value not in made))

    def body(elements: list[ir.Value]) -> list[ir.Value]:
        given, computed = dict(zip(inputs, elements, strict=False)), dict[ir.Value, ir.Value]()
        for member in run:
            arguments = [computed[x.value] if x.value in made else given[x] for x in member.inputs]
            yields = rewrite.clone_block(member.body, [*arguments, *member.previous])
            computed.update(zip(member.op.results, yields, strict=True))
        return [computed[x] for x in kept]

    with build.before(run[-1].op):
        outputs = [made[x].blank() if len(kept) > 1 else made[x] for x in kept]
        values = [[x.value for x in side] for side in (inputs, outputs)]
        maps = [x.map for x in (*inputs, *outputs)]
        fused = linalg.generic(values[0], values[1], maps, [False] * run[0].rank, body)
    for old, new in zip(kept, fused.results, strict=True):
        old.replace_all_uses_with(new)
    for member in reversed(run):
        member.op.erase()
