"""Connecting the kernels to the launcher: its steps replace the host's code, kernels take words
from it, and their failed checks report to it.

    func.func @main.entry(%x) {              module attributes {enzyme.launch_plan = "{...}"} {
      call @k0(%n, 0, %x)             ==>      func.func @k0(..., %base: !llvm.ptr, %extent: i64)
    }                                        }
    module @device { func.func @k0(..., %x: memref<?xf64>) }
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis.aliasing import NOALIAS, is_noalias
from enzyme_mlir.analysis.joins import BLOCKS_MARK
from enzyme_mlir.backends.cuda import chip, entries, status, threads
from enzyme_mlir.backends.cuda.host import Translator
from enzyme_mlir.backends.cuda.kernels import DRY_RUN, Kernel, kernels, launches
from enzyme_mlir.errors import Error, error_at
from enzyme_mlir.ir import build, llvm, rewrite, symbols, types, walk
from enzyme_mlir.launcher import archive, plan
from enzyme_mlir.launcher.plan import Operand

LAUNCH_PLAN = "enzyme.launch_plan"

_MAX_WORDS = chip.PARAMETER_BYTES // 8


def plan_launches(module: ir.Operation) -> None:
    named, launched = {x.name: x for x in kernels(module)}, launches(module)
    for function in symbols.public_functions(module):
        if function not in entries.entries(module):
            raise error_at(function, "this function has not passed --enzyme-make-entries")
    for kernel in launched.values():
        if walk.constant_int(kernel.grid.operands[2]) is not None:
            raise error_at(kernel.grid, "this loop has not passed --enzyme-distribute-grids")
    checks: list[Error] = []
    for kernel in named.values():
        status.lower_checks(kernel, checks)

    def launch(translator: Translator, call: ir.Operation) -> plan.Launch:
        return _launch(translator, call, launched[call], named.get(launched[call].dry_run_name))

    routines = [_routine(entry, Translator(checks, launch)) for entry in entries.entries(module)]
    steps = archive.host_side(plan.Plan("", routines, checks))
    module.attributes[LAUNCH_PLAN] = ir.StringAttr.get(json.dumps(steps))
    for kernel in named.values():
        # In a block, other threads change a buffer in ways that `noalias` rules out.
        _take_words(kernel.function, keeps_noalias=BLOCKS_MARK not in kernel.grid.attributes)
    for op in walk.ops(walk.body(module)):
        for inner in walk.ops(walk.body(op)) if op.name == "builtin.module" else ():
            inner.move_before(op)
        op.erase()


def _routine(entry: ir.Operation, translator: Translator) -> plan.Routine:
    block, (signature, written) = walk.body(entry), entries.interface_of(entry)
    inputs = [translator.take(argument) for argument in block.arguments]
    translator.block(block)
    results = map(translator.buffer, walk.terminator(block).operands)
    outputs = [[buffer.base, *buffer.extents] for buffer in results]
    return plan.Routine(signature, written, inputs, translator.steps, outputs)


def _launch(
    translator: Translator, call: ir.Operation, kernel: Kernel, dry_run: Kernel | None
) -> plan.Launch:
    trip_count, scratch, *given = call.operands
    updated = [given[k] for k in walk.integers(dry_run.function, DRY_RUN)] if dry_run else []
    return plan.Launch(
        kernel=kernel.name,
        trip_count=translator.word(trip_count),
        threads=kernel.block_size,
        iterations_per_block=1 if BLOCKS_MARK in kernel.grid.attributes else kernel.block_size,
        arguments=_give_words(translator, given),
        scratch=translator.word(scratch),
        reports=walk.is_used(kernel.status) or dry_run is not None,
        dry_run=dry_run.name if dry_run else None,
        updated=[[translator.address(x), translator.size(x)] for x in updated],
    )


def _take_words(kernel: ir.Operation, keeps_noalias: bool) -> None:
    """Make each parameter a word. A buffer is its base, and what its type leaves open."""
    entry, i64 = walk.body(kernel), types.integer(64)
    old, marks = list(entry.arguments), list[dict[str, ir.Attribute]]()

    def word(type_: ir.Type = i64, is_alone: bool = False) -> ir.Value:
        marks.append({NOALIAS: ir.UnitAttr.get()} if is_alone else {})
        return entry.add_argument(type_, kernel.location)

    with build.at_start(entry):
        for position, argument in enumerate(old):
            type_ = argument.type
            if types.is_memref(type_):
                is_alone = keeps_noalias and is_noalias(kernel, position)
                pointer = word(llvm.pointer(), is_alone)
                given = [word() for number in _layout(type_) if number == types.DYNAMIC]
                numbers = [build.cast_integer(x, types.index()) for x in given]
                offset, *rest = build.join_extents(_layout(type_), numbers)
                new = threads.buffer_at(pointer, type_, offset, rest)
            else:
                new = word(type_) if types.is_pointer(type_) else _from_word(word(), type_)
            argument.replace_all_uses_with(new)
    if len(marks) > _MAX_WORDS:
        problem = f"a GPU's kernel can take {_MAX_WORDS} numbers, and not {len(marks)}"
        raise error_at(kernel, problem)
    for _ in old:
        entry.erase_argument(0)
    symbols.set_argument_marks(kernel, marks)
    rewrite.refresh_signature(kernel)


def _give_words(translator: Translator, values: Sequence[ir.Value]) -> list[Operand]:
    """Return what the host passes for `values`."""
    words: list[Operand] = []
    for value in values:
        if types.is_memref(value.type):
            base, *rest = translator.buffer(value).words
            pairs = zip(_layout(value.type), rest, strict=True)
            words += [base, *(word for number, word in pairs if number == types.DYNAMIC)]
        else:
            words.append(translator.word(value))
    return words


def _layout(type_: ir.Type) -> list[int]:
    strides, offset = types.layout(type_)
    return [offset, *types.shape(type_), *strides]


def _from_word(word: ir.Value, type_: ir.Type) -> ir.Value:
    if not isinstance(type_, (ir.FloatType, ir.IntegerType)):
        return build.cast_integer(word, type_)
    if type_.width != 64:
        word = build.value("arith.trunci", [word], types.integer(type_.width))
    is_float = isinstance(type_, ir.FloatType)
    name = "arith.bitcast" if is_float else "builtin.unrealized_conversion_cast"
    return word if word.type == type_ else build.value(name, [word], type_)
