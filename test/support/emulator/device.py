"""The memory and the launches of the emulated device. New memory holds NaNs, and has guards."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from mlir import ir

from emulator import retarget, trace
from emulator.turns import Block, Turn
from enzyme_mlir.backends.cpu.llvm.halves import lower_halves
from enzyme_mlir.backends.cuda.chip import SHARED_BYTES
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import walk
from enzyme_mlir.ir.symbols import copy_of
from enzyme_mlir.runtime.arguments import Array, address_of
from enzyme_mlir.runtime.engines import engine_for

_GUARD = 256
_ALIGNMENT = 256
_POISON = 0xFF

_Packed = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

Observer = Callable[[dict[str, Array], dict[str, Array]], None]
"""Takes the `trace.FIELDS` of a launch's accesses to device memory, and of those to shared."""


class Launched(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    scratch: int


class Emulator:
    """Stands in for the launcher's `Gpu`."""

    ordinal = 0

    def __init__(
        self,
        lowered: ir.Module,
        max_blocks: int = 3,
        memory: int = 1 << 30,
        observer: Observer | None = None,
    ) -> None:
        self.max_blocks, self._room, self._observer = max_blocks, memory, observer
        self.buffers: dict[int, Array] = {}
        self.launches: list[Launched] = []
        self._recorder = trace.Recorder()
        self._block: Block
        with lowered.context, lowered.operation.location:
            (kernels,) = walk.ops(lowered.body)
            copy = copy_of(walk.ops(walk.body(kernels)), kernels.location)
            module = copy.operation
            slots = max(
                (len(retarget.shared_names(x)) for x in retarget.kernels(module)), default=0
            )
            self._shared = _poisoned(max(slots, 1) * SHARED_BYTES)
            self._with_barriers = retarget.retarget(module, address_of(self._shared))
            if observer is not None:
                self._recorder.instrument(module)
            lower_halves(module)
            self._engine = engine_for(copy, opt_level=1)
        barrier = ctypes.CFUNCTYPE(None, ctypes.c_int64)(lambda number: self._block.barrier(number))
        vote = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(lambda x: self._block.vote(x))
        self._callbacks = {
            retarget.BARRIER: barrier,
            retarget.VOTE: vote,
            trace.FLUSH: ctypes.CFUNCTYPE(None)(self._recorder.flush),
        }
        for name, callback in self._callbacks.items():
            self._engine.raw_register_runtime(name, ctypes.cast(callback, ctypes.c_void_p))

    @contextmanager
    def working(self, *used: object) -> Iterator[None]:
        yield

    def wait_for(self, streams: Collection[int]) -> None:
        """Nothing runs in the background here."""

    def wait_for_all(self) -> None:
        """Nor is there another stream."""

    def holds(self, address: int) -> bool:
        buffers = list(self.buffers.items())
        return any(0 <= address - start < x.size - 2 * _GUARD for start, x in buffers)

    def available(self) -> int:
        return self._room - sum(buffer.size for buffer in list(self.buffers.values()))

    def allocate(self, size: int) -> int:
        if size > self.available():
            raise Error(f"cannot allocate {size} bytes: the emulated GPU is out of memory")
        buffer = _poisoned(size + 2 * _GUARD)
        self.buffers[address := address_of(buffer) + _GUARD] = buffer
        return address

    def free(self, address: int) -> None:
        buffer = self.buffers.pop(address)
        if min(buffer[:_GUARD].min(), buffer[-_GUARD:].min()) != _POISON:
            raise Error("a kernel wrote outside a buffer")
        buffer.fill(_POISON)

    def upload(self, address: int, source: Array) -> None:
        self.copy(address, address_of(source), source.nbytes)

    def download(self, target: Array, address: int) -> None:
        self.copy(address_of(target), address, target.nbytes)

    def copy(self, target: int, source: int, size: int) -> None:
        ctypes.memmove(target, source, size)

    def locate(self, symbol: str) -> int:
        return self._caller(f"locate_{symbol}")([0])[0]

    def launch(self, kernel: str, blocks: int, threads: int, words: Sequence[int]) -> None:
        self.launches.append(Launched(kernel, blocks, threads, scratch=words[3]))
        call = self._caller(kernel)

        def run(block: int, thread: int) -> None:
            call([*words, thread, block, threads, blocks])

        for block in reversed(range(blocks)):
            self._shared.fill(_POISON)
            if kernel in self._with_barriers:
                self._block = Block(threads, partial(self._end_turn, block))
                self._block.run(partial(run, block))
            else:
                for thread in reversed(range(threads)):
                    run(block, thread)
                    self._end_turn(block, Turn(thread))
        if self._observer is not None:
            groups = self.buffers.values(), [self._shared]
            self._observer(*self._recorder.take(*groups))

    def _end_turn(self, block: int, turn: Turn) -> None:
        if self._observer is not None:
            self._recorder.end_turn(block, turn)

    def _caller(self, name: str) -> Callable[[Sequence[int]], Sequence[int]]:
        """Return what calls a function on words, and returns them, with its result in the last."""
        function = _Packed(self._engine.raw_lookup(name))

        def call(words: Sequence[int]) -> Sequence[int]:
            values = np.array(words, np.int64)
            pointers = address_of(values) + 8 * np.arange(len(words))
            function(address_of(pointers))
            return values.tolist()

        return call


def _poisoned(size: int) -> Array:
    """Return bytes that are aligned as the driver's are."""
    spacious = np.full(size + _ALIGNMENT, _POISON, np.uint8)
    return spacious[-address_of(spacious) % _ALIGNMENT :][:size]
