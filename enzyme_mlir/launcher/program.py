"""A compiled CUDA program, and its functions as Python callables."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from enzyme_mlir.errors import Error, UnknownFunction, expect
from enzyme_mlir.files import read_file, write_file
from enzyme_mlir.launcher import archive, binding
from enzyme_mlir.launcher.arrays import DeviceArray, View
from enzyme_mlir.launcher.binding import Argument, Upload
from enzyme_mlir.launcher.driver import Gpu
from enzyme_mlir.launcher.execute import Execution
from enzyme_mlir.launcher.plan import Operand, Plan, Routine
from enzyme_mlir.pickling import Picklable, Recipe
from enzyme_mlir.runtime.arguments import Mismatch, unmasked
from enzyme_mlir.runtime.signature import Kind, Slot


def load(path: str | os.PathLike[str], *, device: int = 0) -> Program:
    """Read what `Program.save` wrote, to run on the GPU with this number."""
    expect("path", path, (str, os.PathLike), "a path")
    expect("device", device, int, "an int")
    plan = archive.from_bytes(read_file(Path(path)), os.fspath(path))
    return Program(plan, partial(Gpu, plan.ptx, device))


class Program(Picklable, Mapping[str, "Function"]):
    """The public functions of a module, by name. It needs a GPU only once one is called."""

    def __init__(
        self,
        plan: Plan,
        open_device: Callable[[], Gpu] | None = None,
        remarks: Callable[[], str] | None = None,
    ) -> None:
        self._remarks = remarks
        self._plan, self._open_device = plan, open_device or partial(Gpu, plan.ptx, 0)
        self._opening = threading.Lock()
        self._opened: Gpu | None = None
        self._functions = {x.signature.name: Function(x, self) for x in plan.routines}
        self._registered = 0  # It is compiled, and needs no custom rules.

    def _recipe(self) -> Recipe:
        return partial(Program, self._plan, self._open_device)

    def __getitem__(self, name: str) -> Function:
        if name not in self._functions:
            known = ", ".join(f"@{each}" for each in self) or "none"
            raise UnknownFunction(f"there is no public function @{name}; there are: {known}")
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    def __repr__(self) -> str:
        return f"<enzyme_mlir CUDA program of {', '.join(f'@{x}' for x in self) or 'nothing'}>"

    def text(self, form: str = "ptx") -> str:
        """Return the device code, or the "remarks" on what became of each loop."""
        if form == "remarks":
            if self._remarks is None:
                raise Error("a CUDA program from a file or another process has no remarks")
            return self._remarks()
        if form != "ptx":
            raise Error(f"a CUDA program has no text '{form}'; there are: ptx, remarks")
        return self._plan.ptx

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program as one file, whole or not at all."""
        expect("path", path, (str, os.PathLike), "a path")
        write_file(Path(path), archive.to_bytes(self._plan))

    def to_device(self, array: ArrayLike) -> DeviceArray:
        """Copy an array to the program's GPU, to pass it to many calls."""
        try:
            source = np.asarray(unmasked(array), order="C")
        except Mismatch as mismatch:
            raise Error(f"the array {mismatch}") from None
        device = self._device
        if source.dtype.hasobject:
            raise Error("a device array cannot hold Python objects")
        with device.working():
            address = device.allocate(max(source.nbytes, 1))
            copy = DeviceArray(device, address, source.shape, source.dtype)
            device.upload(address, source)
        return copy

    @property
    def _device(self) -> Gpu:
        """The code is loaded only once, since its globals have state."""
        with self._opening:
            if self._opened is None:
                self._opened = self._open_device()
            return self._opened


class Function:
    """Calling it checks the arguments, launches the kernels and waits for them."""

    def __init__(self, routine: Routine, program: Program) -> None:
        self._signature = routine.signature
        self._written = routine.written
        """The positions of the arguments that a call may write."""
        self._routine, self._program = routine, program

    def __repr__(self) -> str:
        return f"<enzyme_mlir CUDA function {self._signature}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, (self._program, self._signature.name)

    def __call__(self, *given: Any) -> Any:
        arguments = self._checked(given)
        execution = Execution(self._program._device, self._program._plan.checks)
        try:
            with execution.device.working(arguments):
                try:
                    results = self._run(arguments, execution)
                finally:
                    execution.release()
        except Error as error:
            raise Error(error.message, error.position or self._signature.position) from None
        return results[0] if len(results) == 1 else tuple(results) or None

    def _checked(self, given: Sequence[Any]) -> list[Argument]:
        slots, arguments = self._signature.arguments, list[Argument]()
        if len(given) != len(slots):
            raise self._signature.miscount(len(given))
        for position, (value, slot) in enumerate(zip(given, slots, strict=True)):
            try:
                arguments.append(binding.checked(value, slot, position in self._written))
            except Mismatch as mismatch:
                raise self._signature.refusal(position, mismatch) from None
        for i, j in combinations(range(len(slots)), 2):
            sizes = slots[i].element.itemsize, slots[j].element.itemsize
            is_written = i in self._written or j in self._written
            if is_written and binding.overlap(arguments[i], arguments[j], sizes):
                reason = f"overlaps argument {i}, and one of them may be written"
                raise self._signature.refusal(j, reason)
        return arguments

    def _run(self, arguments: list[Argument], execution: Execution) -> list[Any]:
        routine, device, uploads = self._routine, execution.device, dict[int, Upload]()
        views = {k: x for k, x in enumerate(arguments) if isinstance(x, View)}
        for position, view in views.items():
            if 0 not in view.shape and not device.holds(view.address):
                reason = f"is not in the memory of GPU {device.ordinal}"
                raise self._signature.refusal(position, reason)
        device.wait_for({view.stream for view in views.values() if view.stream is not None})
        for position, argument in enumerate(arguments):
            if isinstance(argument, np.ndarray):
                slot = self._signature.arguments[position]
                uploads[position] = Upload.of(argument, slot, execution)
                argument = uploads[position].view
            if isinstance(argument, View):
                words = [argument.address, *argument.shape, *argument.strides]
            else:
                words = [argument]
            execution.registers.update(zip(routine.inputs[position], words, strict=True))
        execution.run(routine.steps)
        for position in uploads.keys() & self._written:
            uploads[position].download(device)
        pairs = zip(self._signature.results, routine.outputs, strict=True)
        return [_result(slot, output, execution, bool(views)) for slot, output in pairs]


def _result(slot: Slot, output: Sequence[Operand], execution: Execution, stays: bool) -> Any:
    """Return a result. A scalar is a Python number, if one holds just that type."""
    (address, *shape), dtype = execution.values(output), slot.element
    if stays and slot.kind is not Kind.SCALAR:
        execution.hand_over(address)
        return DeviceArray(execution.device, address, shape, dtype)
    array = np.empty(shape, dtype)
    execution.device.download(array, address)
    if slot.kind is not Kind.SCALAR:
        return array
    is_native = dtype.kind in "biu" or dtype in (np.float64, np.complex128)
    return array.item() if is_native else array[()]
