"""Fusing elementwise generics on tensors, so that what one hands to the next needs no buffer."""

from __future__ import annotations

from mlir import ir

from enzyme_mlir.codegen import simd
from enzyme_mlir.dialect.mlir_passes import run_passes
from enzyme_mlir.ir import build, linalg, rewrite, types, walk
from enzyme_mlir.ir.linalg import Generic, Operand

_MAX_RUN = 64
_MAX_OPERANDS = 16


def fuse_elementwise(module: ir.Operation) -> None:
    """MLIR moves a generic into its only user, if that takes it as an input.

    %a = generic ins(%x) { exp(x) }
    %b = generic ins(%a, %a) { a * a }    =>    %b = generic ins(%x) { a = exp(x); a * a }
    """
    if any(len(op.results) for op in walk.named(module, linalg.GENERIC)):
        rewrite.apply(module, {linalg.GENERIC: _take_init_as_input})
        run_passes(module, "linalg-fuse-elementwise-ops", "canonicalize", "cse")
        _fuse_runs(module)


def _is_map(op: Generic) -> bool:
    return len(op.op.results) == 1 and op.outputs[0].map.is_permutation and not any(op.reductions)


def _take_init_as_input(op: ir.Operation) -> list[ir.Value] | None:
    """Rewrite an update of what a generic has just made, such as an adjoint's second term."""
    update = Generic(op)
    if not _is_map(update) or not walk.is_used(update.previous[0]):
        return None
    (init,) = update.outputs
    source = walk.definer(init.value)
    if source is None or source.name != linalg.GENERIC or source.block != op.block:
        return None
    producer, is_shared = Generic(source), walk.users(init.value) != [op]
    if is_shared or not _is_map(producer) or walk.is_used(producer.previous[0]):
        return None
    body = lambda elements: rewrite.move_block(update.body, elements[:-1])  # noqa: E731
    return list(linalg.create(update.operands, [init.holding(source.operands[-1])], body).results)


def _fuse_runs(module: ir.Operation) -> None:
    """Fuse a run of elementwise generics whose results have several uses.

    %a = generic ins(%x) { exp(x) }
    %b = generic ins(%a) { 1 + a }      =>    %c = generic ins(%x) { a = exp(x); a / (1 + a) }
    %c = generic ins(%a, %b) { a / b }
    """
    for block in dict.fromkeys(op.block for op in walk.named(module, linalg.GENERIC)):
        runs, made = [list[Generic]()], set[ir.Value]()
        for op in walk.ops(block):
            member = _elementwise(op)
            reads_run = bool(made) and not made.isdisjoint(walk.inputs(op))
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
    if op.name != linalg.GENERIC or not simd.is_scalar_arithmetic(walk.body(op)):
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
        fused = linalg.create(inputs, outputs, body)
    for old, new in zip(kept, fused.results, strict=True):
        old.replace_all_uses_with(new)
    for member in reversed(run):
        member.op.erase()
