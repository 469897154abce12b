"""A kernel's parameters as words. A buffer is its base, and what its type leaves open.

func.func @k(..., %x: memref<?xf64>, %a: f32)
    ==>    func.func @k(..., %base: !llvm.ptr, %extent: i64, %a: i64)
"""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from enzyme_mlir.analysis.aliasing import NOALIAS, is_noalias
from enzyme_mlir.analysis.joins import BLOCKS_MARK
from enzyme_mlir.backends.cuda import chip, host, threads
from enzyme_mlir.backends.cuda.kernels import kernels
from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build, llvm, rewrite, types, walk
from enzyme_mlir.launcher.plan import Operand

_MAX_WORDS = chip.PARAMETER_BYTES // 8


def pack_parameters(module: ir.Operation) -> None:
    for kernel in kernels(module):
        # In a block, other threads change a buffer in ways that `noalias` rules out.
        _take_words(kernel.function, keeps_noalias=BLOCKS_MARK not in kernel.grid.attributes)


def _take_words(kernel: ir.Operation, keeps_noalias: bool) -> None:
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
        raise error_at(
            kernel, f"a GPU's kernel can take {_MAX_WORDS} numbers, and not {len(marks)}"
        )
    for _ in old:
        entry.erase_argument(0)
    kernel.attributes["arg_attrs"] = ir.ArrayAttr.get([*map(ir.DictAttr.get, marks)])
    rewrite.refresh_signature(kernel)


def give_words(translator: host.Translator, values: Sequence[ir.Value]) -> list[Operand]:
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
    bits = (
        word
        if type_.width == 64
        else build.value("arith.trunci", [word], types.integer(type_.width))
    )
    if bits.type == type_:
        return bits
    is_float = isinstance(type_, ir.FloatType)
    return build.value(
        "arith.bitcast" if is_float else "builtin.unrealized_conversion_cast", [bits], type_
    )
