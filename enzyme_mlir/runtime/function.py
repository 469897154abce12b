"""A compiled function, callable with Python numbers and NumPy arrays."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import combinations, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from enzyme_mlir.caching import cached_property
from enzyme_mlir.errors import OVER_BUDGET, Error
from enzyme_mlir.pickling import Picklable, Recipe
from enzyme_mlir.runtime import arguments, results
from enzyme_mlir.runtime.arguments import Array, Mismatch, address_of, bounds
from enzyme_mlir.runtime.native import core
from enzyme_mlir.runtime.signature import WORD, Kind, Signature, element_code

_MAY_WRITE = "and the function may write to it"


class Code(NamedTuple):
    """The machine code of one entry."""

    address: int
    """That of an `int32_t entry(void *frame)`, which any thread may call."""
    checks: Sequence[Error]
    """What each run-time check says when it fails. They count from 1."""
    owner: object
    """Keeps the code in memory."""

    def messages(self) -> ctypes.Array[ctypes.c_char_p]:
        """Return a C array in which a native caller finds the text for a positive status."""
        texts = [None, *(str(check).encode(errors="replace") for check in self.checks)]
        return (ctypes.c_char_p * len(texts))(*texts)


class Compiler(Protocol):
    """What a function needs from its back end, each thing at most once and only on demand."""

    def code(self, name: str, general: bool, over_budget: bool = False) -> Code:
        """Compile `name`. Only `general` code may get overlapping arrays or negative strides.

        Unless it is for calls that go `over_budget`, it may fail with `OVER_BUDGET`.
        """

    def written(self, name: str) -> Collection[int]:
        """Return the positions of the arguments that `name` may write."""


class Function(Picklable):
    """Calling it checks the arguments and runs the code with the GIL released.

    Users get this object, so even what the rest of the package calls has an underscore.
    """

    _build: Any
    """The `program.Build` that made it."""

    def __init__(self, signature: Signature, compiler: Compiler) -> None:
        self._signature = signature
        self._compiler = compiler
        self._call_entry = core().call
        slots = signature.arguments
        self._encoders = [
            arguments.scalar_encoder(x) if x.kind is Kind.SCALAR else arguments.array_checker(x)
            for x in slots
        ]
        self._buffers = [k for k, x in enumerate(slots) if x.kind in (Kind.MEMREF, Kind.POINTER)]
        self._arrays = [k for k, slot in enumerate(slots) if slot.kind is not Kind.SCALAR]
        self._strided = [k for k, slot in enumerate(slots) if slot.strides is not None]
        self._staged = [k for k, slot in enumerate(slots) if slot.vector]
        # From the last to the first, so that an array's fields can take its place in a list.
        self._expanded = [
            (k, slots[k].is_plain, slots[k].kind is Kind.POINTER, k in self._strided)
            for k in reversed(self._arrays)
        ]
        layout = signature.layout
        outputs = [x for x in layout.results if x.slot.is_output]
        self._descriptors = [x for x in layout.results if x.slot.is_descriptor]
        self._outputs = [(results.output_maker(slot), slot.shape) for slot, _ in outputs]
        self._new_frame = ctypes.c_uint64 * (layout.size // WORD)
        self._pack = arguments.packer(layout.arguments + outputs).pack_into
        # Each gives a result from the frame, or from a list of the outputs and described arrays.
        places = {x.offset: k for k, x in enumerate(outputs + self._descriptors)}
        self._readers = [
            _picker(places[offset]) if offset in places else results.scalar_reader(slot, offset)
            for slot, offset in layout.results
        ]

    def __repr__(self) -> str:
        return f"<enzyme_mlir function {self._signature}>"

    def _recipe(self) -> Recipe:
        return partial(self._build.function, self._signature.name)

    def __call__(self, *given: Any) -> Any:
        if len(given) != len(self._encoders):
            raise self._signature.miscount(len(given))
        return self._call_with_vectors(given) if self._staged else self._call(given)

    def _call(self, given: Sequence[Any]) -> Any:
        values: list[Any] = []
        try:
            for encode, value in zip(self._encoders, given):  # noqa: B905
                values.append(encode(value))
        except Mismatch as mismatch:
            raise self._signature.refusal(len(values), mismatch) from None
        return self._run(values, bool(self._buffers) and self._needs_general_code(values))

    def _prepare(self) -> Function:
        """Do now the compiling that the first call would, and return this function."""
        _ = self._code
        return self

    def _run(self, values: list[Any], is_general: bool) -> Any:
        """Call it, with no checks, on what the encoders in `arguments` gave.

        Only `is_general` allows a negative stride, or a written buffer that overlaps another.
        """
        code = self._general_code if is_general else self._code

        fields = values.copy()
        for position, is_plain, is_pointer, is_strided in self._expanded:
            array = values[position]
            if is_plain:
                fields[position] = address_of(array)
            elif is_pointer:
                code_of_type = element_code(array.dtype)
                fields[position : position + 1] = address_of(array), array.nbytes, code_of_type
            elif is_strided:
                fields[position : position + 1] = address_of(array), *array.shape, *array.strides
            else:
                fields[position : position + 1] = address_of(array), *array.shape
        arrays = []
        for make, shape in self._outputs:
            try:
                arrays.append(output := make())
            except (MemoryError, ValueError):
                raise self._error(f"cannot allocate a result of shape {shape}") from None
            fields.append(address_of(output))
        frame = self._new_frame()
        self._pack(frame, 0, *fields)

        try:
            status = self._call_entry(code.address, frame)
        finally:
            # Ctrl-C may raise just as a call succeeds. One that fails has stored no owner.
            owners = results.owners_in(frame, self._descriptors) if self._descriptors else ()
        if status < 0:
            raise self._error(f"cannot allocate memory for a call of @{self._signature.name}")
        if (
            status
            and code.checks[status - 1].message == OVER_BUDGET
            and self._add_checkpoints(is_general, code)
        ):
            return self._run(values, is_general)
        if status:
            raise Error(code.checks[status - 1].message, code.checks[status - 1].position)
        if owners:
            buffers = [values[position] for position in self._buffers]
            for member, owner in zip(self._descriptors, owners, strict=True):
                arrays.append(results.described_array(frame, member, owner, owners, buffers))
        if len(self._readers) == 1:
            return self._readers[0](frame, arrays)
        return tuple([read(frame, arrays) for read in self._readers]) or None

    def _add_checkpoints(self, is_general: bool, old: Code) -> bool:
        """From now on, run code that has checkpoints. Return whether that differs from `old`."""
        code = self._compiler.code(self._signature.name, is_general, over_budget=True)
        setattr(self, "_general_code" if is_general else "_code", code)
        return code.address != old.address

    def _needs_general_code(self, values: list[Any]) -> bool:
        """Also refuse a buffer that cannot take its writes, and copy tensors that writes reach."""
        owners = set()
        for position in self._arrays:
            array = values[position]
            flags = array.flags
            if not flags.writeable and position in self._written:
                raise self._signature.refusal(position, f"is read-only, {_MAY_WRITE}")
            if not flags.forc and position in self._written and arguments.overlaps_itself(array):
                raise self._signature.refusal(position, f"overlaps itself, {_MAY_WRITE}")
            if flags.owndata:
                owners.add(id(array))
        if len(owners) == len(self._arrays):
            return False
        needed = any(min(values[k].strides, default=0) < 0 for k in self._strided)
        spans = sorted([bounds(values[position]) for position in self._arrays])
        for earlier, later in pairwise(spans):
            if later[0] < earlier[1]:
                return self._resolve_overlaps(values) or needed
        return needed

    def _resolve_overlaps(self, values: list[Any]) -> bool:
        """Return whether buffers overlap in a way that matters, having moved the tensors away."""
        overlap = False
        for pair in combinations(self._arrays, 2):
            is_written = pair[0] in self._written or pair[1] in self._written
            if is_written and np.may_share_memory(values[pair[0]], values[pair[1]]):
                tensors = [position for position in pair if position not in self._buffers]
                overlap |= not tensors
                for position in tensors:
                    values[position] = values[position].copy()
        return overlap

    def _call_with_vectors(self, given: Sequence[Any]) -> Any:
        """Pass aligned copies of the arrays that hold vectors, and copy the buffers back."""
        values, copies = list(given), dict[int, tuple[Array, Array]]()
        for position in self._staged:
            slot, value = self._signature.arguments[position], given[position]
            try:
                staged = arguments.stage_vectors(value, slot)
            except Mismatch as mismatch:
                raise self._signature.refusal(position, mismatch) from None
            if slot.kind is Kind.MEMREF:
                staged[0].flags.writeable = value.flags.writeable
                for other in (given[k] for k in self._buffers if given[k] is not value):
                    if self._written and np.may_share_memory(value, other):
                        reason = "holds vectors and overlaps another buffer"
                        raise self._signature.refusal(position, reason)
                staged = copies.setdefault(id(value), staged)
            values[position] = staged[0]
        result = self._call(values)
        for position in set(self._staged).intersection(self._buffers):
            if position in self._written:
                given[position][...] = copies[id(given[position])][1]
        return result

    @cached_property
    def _code(self) -> Code:
        return self._compiler.code(self._signature.name, general=False)

    @cached_property
    def _general_code(self) -> Code:
        return self._compiler.code(self._signature.name, general=True)

    @cached_property
    def _written(self) -> Collection[int]:
        """The positions of the arguments that a call may write."""
        return self._compiler.written(self._signature.name) if self._buffers else ()

    def _error(self, message: str) -> Error:
        return Error(message, self._signature.position)


def _picker(position: int) -> Callable[[results.Frame, list[Array]], object]:
    return lambda _, arrays: arrays[position]
