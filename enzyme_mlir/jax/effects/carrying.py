"""Carries values through the opaque calls that use them: tokens, an error, or a Ref's contents.

func @main(%x) {                       func @main(%x, %t) {
  stablehlo.while(%y = %x) {    ==>      %r:2 = stablehlo.while(%y = %x, %u = %t) {
    custom_call(%y) }                      %v = custom_call(%y, %u) }
  return }                               return %r#1 }
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from mlir import ir

from enzyme_mlir.analysis.calls import Symbols, post_order
from enzyme_mlir.dialect import io
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, hlo, rewrite, walk
from enzyme_mlir.jax.code import Body, Code, custom_calls, main_of, numbers_of
from enzyme_mlir.jax.equations.opaque import Opaque
from enzyme_mlir.jax.jaxprs.tracing import Aval, element_name

_BRANCHES = ("stablehlo.case", "stablehlo.if")


def with_state(
    code: Code, calls: Mapping[int, Opaque], state: Sequence[Aval], counterpart: Callable[..., Any]
) -> Code:
    """Return `code` with these `calls`. It and they take and give last values like `state`."""
    kinds = tuple(f"tensor<{'x'.join([*map(str, x.shape), element_name(x)])}>" for x in state)

    def make() -> Body:
        with code.body.opened() as module:
            carry(module, calls, kinds)
            return Body(io.to_bytecode(module))

    return replace(
        code,
        body=code.body.once((carry, tuple(calls), kinds), make),
        calls=[calls.get(i, x) for i, x in enumerate(code.calls)],
        inputs=[*code.inputs, *state],
        outputs=[*code.outputs, *state],
        counterpart=counterpart,
    )


def carry(module: ir.Operation, numbers: Collection[int], kinds: Sequence[str]) -> None:
    """Have `@main` and the calls with these numbers take and give last values of these types."""
    symbols, main = Symbols(module), main_of(module)
    carrier = _Carrier(symbols, numbers, list(map(ir.Type.parse, kinds)))
    for function in post_order([main], symbols.definitions):
        if function == main or carrier.users(function):
            for loop in walk.named(function, "stablehlo.while"):
                if any(map(carrier.users, walk.ops(walk.body(loop)))):
                    _rotate(loop)
            carrier.through(walk.body(function))
            rewrite.discard(function, "res_attrs")
            rewrite.refresh_signature(function)
            carrier.callees.add(function)


class _Carrier:
    def __init__(self, symbols: Symbols, numbers: Collection[int], kinds: list[ir.Type]) -> None:
        self.symbols, self.numbers, self.kinds = symbols, numbers, kinds
        self.callees: set[ir.Operation] = set()
        """The functions that carry the values already."""

    def users(self, root: ir.Operation) -> list[ir.Operation]:
        """Return the calls in `root` that need the values."""
        direct = [op for op in custom_calls(root) if numbers_of(op)[0] in self.numbers]
        calls = walk.named(root, "func.call")
        return direct + [op for op in calls if self.symbols.definition(op) in self.callees]

    def arguments(self, block: ir.Block) -> list[ir.Value]:
        return [block.add_argument(x, block.owner.location) for x in self.kinds]

    def through(self, block: ir.Block, state: list[ir.Value] | None = None) -> None:
        """Have `block` yield the values, which it is given as `state` or takes as arguments."""
        state = self.arguments(block) if state is None else state
        *ops, end = walk.ops(block)
        for op in filter(self.users, ops):
            state = list(self.across(op, state).results)[-len(state) :]
        rewrite.rebuild(end, [*end.operands, *state])

    def across(self, op: ir.Operation, state: list[ir.Value]) -> ir.Operation:
        if op.name in _BRANCHES:
            for block in walk.blocks(op):
                self.through(block, state)
            return rewrite.rebuild(op, list(op.operands), self.kinds)
        if op.name == "stablehlo.while":
            self.arguments(walk.body(op))
            self.through(walk.body(op, 1))
        elif op.name not in ("func.call", "stablehlo.custom_call"):
            raise error_at(op, f"a check or an ordered effect cannot be inside '{op.name}'")
        return rewrite.rebuild(op, [*op.operands, *state], self.kinds)


def _rotate(loop: ir.Operation) -> None:
    """A test yields nothing else, so run it before the loop and at the end of the body instead."""
    test, body = walk.blocks(loop)

    def tested(carries: list[ir.Value]) -> list[ir.Value]:
        return [*rewrite.clone_block(test, carries), *carries]

    with build.before(loop):
        inits = tested(list(loop.operands))
        made = hlo.while_loop(
            inits, lambda x: x[:1], lambda x: tested(rewrite.move_block(body, x[1:]))
        )
    rewrite.replace(loop, made[1:])
