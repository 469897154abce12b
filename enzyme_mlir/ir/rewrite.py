"""Changing IR that exists."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from mlir import ir

from enzyme_mlir.ir import build, walk

ValueMap = dict[ir.Value, ir.Value]
Rewrite = Callable[[ir.Operation], Sequence[ir.Value] | None]
"""Builds what replaces an op and returns its results, or returns None to keep the op."""
_Uses = list[tuple[ir.OpView, int]]


def replace(op: ir.Operation, values: Sequence[ir.Value]) -> None:
    """Give the users of `op` these values instead, and erase it."""
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def uses_of(op: ir.Operation) -> list[_Uses]:
    """Return where each result of `op` is used now, to `redirect` those uses and no later ones."""
    return [[(use.owner, use.operand_number) for use in result.uses] for result in op.results]


def redirect(uses: Sequence[_Uses], values: Sequence[ir.Value]) -> None:
    for places, value in zip(uses, values, strict=True):
        for user, position in places:
            user.operands[position] = value


def substitute(op: ir.Operation, values: Mapping[ir.Value, ir.Value]) -> None:
    """Replace the operands of `op`, and of every op inside it, that `values` maps."""
    for inner in walk.nested(op) if len(op.regions) else (op,):
        operands = inner.operands
        for position, operand in enumerate(operands):
            replacement = values.get(operand)
            if replacement is not None:
                operands[position] = replacement


def clone(op: ir.Operation, values: ValueMap) -> ir.Operation:
    """Copy `op` to the insertion point with its operands mapped, and map its results."""
    copy = op.clone().operation
    substitute(copy, values)
    values.update(zip(op.results, copy.results, strict=True))
    return copy


def clone_block(
    block: ir.Block, arguments: Sequence[ir.Value], values: ValueMap | None = None
) -> list[ir.Value]:
    """Copy `block` but for its terminator to the insertion point. Return what it would yield."""
    values = {} if values is None else values
    values.update(zip(block.arguments, arguments, strict=True))
    *body, last = walk.ops(block)
    for op in body:
        clone(op, values)
    return [values.get(operand, operand) for operand in last.operands]


def move_block(block: ir.Block, arguments: Sequence[ir.Value]) -> list[ir.Value]:
    """Move `block` but for its terminator to the insertion point. Return what it yields."""
    for old, new in zip(block.arguments, arguments, strict=True):
        old.replace_all_uses_with(new)
    *body, last = walk.ops(block)
    move_here(*body)
    return list(last.operands)


def move_here(*ops: ir.Operation) -> None:
    point = ir.InsertionPoint.current
    block, following = point.block, point.ref_operation
    for op in ops:
        if following is None:
            block.append(op)
        else:
            op.move_before(following)


def rebuild(
    op: ir.Operation, operands: Sequence[ir.Value], more_results: Sequence[ir.Type] = ()
) -> ir.Operation:
    """Replace `op` by one that has these operands and, after its own results, `more_results`."""
    count = len(op.results)
    with build.before(op):
        results = [*op.results.types, *more_results]
        made = build.op(op.name, operands, results, walk.attributes(op), len(op.regions))
    build.move_regions(op, made)
    replace(op, list(made.results)[:count])
    return made


def make_conditional(
    op: ir.Operation, condition: ir.Value, when: bool, otherwise: Callable[[], Sequence[ir.Value]]
) -> None:
    """Run `op` only `when` the condition has that value. `otherwise` builds its stand-in."""
    with build.before(op):
        choice = build.op("scf.if", [condition], op.results.types, regions=2)
    for old, new in zip(op.results, choice.results, strict=True):
        old.replace_all_uses_with(new)
    with ir.InsertionPoint(build.block(choice, region=int(when))), op.location:
        build.op("scf.yield", otherwise())
    with ir.InsertionPoint(build.block(choice, region=int(not when))), op.location:
        move_here(op)
        build.op("scf.yield", list(op.results))


def if_convert(op: ir.Operation) -> None:
    """Replace an `scf.if` by the ops of both its branches, and a select for each result."""
    with build.before(op):
        sides = [move_block(block, []) for block in walk.blocks(op)]
        chosen = [build.select(op.operands[0], *pair) for pair in zip(*sides, strict=True)]
    replace(op, chosen)


def erase_unreachable_blocks(root: ir.Operation) -> None:
    """Erase the blocks in `root` to which no path leads from the entry of their region."""
    for op in walk.nested(root, ir.WalkOrder.POST_ORDER):
        for region in op.regions if len(op.regions) else ():
            if len(region.blocks) > 1:
                _erase_blocks(_unreachable(region))


def _unreachable(region: ir.Region) -> list[ir.Block]:
    unreached, pending = dict.fromkeys(region.blocks), [region.blocks[0]]
    while pending:
        if (block := pending.pop()) in unreached:
            del unreached[block]
            pending += block.successors
    return list(unreached)


def _erase_blocks(blocks: Sequence[ir.Block]) -> None:
    """The bindings erase a block only with the op that holds it."""
    if blocks:
        location = blocks[0].owner.location
        holder = ir.Operation.create("scf.execute_region", regions=1, loc=location, ip=False)
        for block in blocks:
            block.append_to(holder.regions[0])
        holder.erase()


def refresh_signature(function: ir.Operation) -> None:
    """Make the type of a one-block function agree with its arguments and its return."""
    entry = walk.body(function)
    results = [operand.type for operand in walk.terminator(entry).operands]
    type_ = ir.FunctionType.get(entry.arguments.types, results)
    function.attributes["function_type"] = ir.TypeAttr.get(type_)
    if "arg_attrs" in function.attributes:
        known = list(ir.ArrayAttr(function.attributes["arg_attrs"]))
        known += [ir.DictAttr.get({})] * (len(entry.arguments) - len(known))
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(known)


def discard(op: ir.Operation, *names: str) -> None:
    """Remove these attributes from `op`, where it has them."""
    for name in names:
        if name in op.attributes:
            del op.attributes[name]


def apply(module: ir.Operation, rewrites: Mapping[str, Rewrite]) -> None:
    """Rewrite each op that `rewrites` names, inner ops first."""
    for op in walk.named(module, *rewrites):
        with build.before(op):
            values = rewrites[op.name](op)
        if values is not None:
            replace(op, values)


def apply_to_values(
    root: ir.Operation, names: Sequence[str], make: Callable[[ir.Operation], ir.Value | None]
) -> None:
    """The same for ops with one result, which all have the rewrite `make`."""
    apply(root, dict.fromkeys(names, lambda op: None if (value := make(op)) is None else [value]))
