"""A device without a GPU, for tests: it runs the lowered kernels on the CPU, thread by thread.

The code is what PTX is made from. Only the registers that hold ids, barriers and libdevice are
replaced. Threads run one at a time, last first, and new memory holds NaNs and has guards.
"""

from __future__ import annotations

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
from mlir import ir

from enzyme_mlir.backends.cpu.symbols import copy_of
from enzyme_mlir.backends.cuda.pipeline import Lowered
from enzyme_mlir.errors import Error
from enzyme_mlir.ir import build, rewrite, types, walk
from enzyme_mlir.runtime.arguments import Array, address_of
from enzyme_mlir.runtime.engines import engine_for

_IDS = tuple(f"nvvm.read.ptx.sreg.{name}.x" for name in ("tid", "ctaid", "ntid", "nctaid"))
_BARRIER = "emulated_barrier"
_GUARD = 256
_POISON = 0xFF
_HELPERS = f"""
llvm.func @{_BARRIER}()
llvm.func @__nv_rsqrt(%x: f64) -> f64 {{
  %one = llvm.mlir.constant(1.0 : f64) : f64
  %root = llvm.intr.sqrt(%x) : (f64) -> f64
  %y = llvm.fdiv %one, %root : f64
  llvm.return %y : f64
}}
llvm.func @__nv_rsqrtf(%x: f32) -> f32 {{
  %one = llvm.mlir.constant(1.0 : f32) : f32
  %root = llvm.intr.sqrt(%x) : (f32) -> f32
  %y = llvm.fdiv %one, %root : f32
  llvm.return %y : f32
}}
"""
"""What the C library does not have under the name that libdevice gives it."""

_Packed = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class Emulator:
    """The `Device` that is emulated."""

    ordinal = 0

    def __init__(self, lowered: Lowered, max_blocks: int = 3, memory: int = 1 << 30) -> None:
        self.max_blocks, self._room = max_blocks, memory
        self.buffers: dict[int, Array] = {}
        self.launches: list[tuple[str, int, int]] = []
        """Each kernel that has run, with its blocks and the threads of each."""
        self._block = _Block()
        self._barrier = ctypes.CFUNCTYPE(None)(self._block.barrier)
        with lowered.device.context, lowered.device.operation.location:
            module = copy_of(walk.ops(walk.body(lowered.kernels)), lowered.kernels.location)
            self._with_barriers = _retarget(module.operation)
            self._engine = engine_for(module, opt_level=1)
        self._engine.raw_register_runtime(_BARRIER, ctypes.cast(self._barrier, ctypes.c_void_p))

    @contextmanager
    def working(self) -> Iterator[None]:
        yield

    def wait_for(self, streams: Collection[int]) -> None:
        """Nothing runs in the background here."""

    def holds(self, address: int) -> bool:
        return any(0 <= address - start < x.size - 2 * _GUARD for start, x in self.buffers.items())

    def available(self) -> int:
        return self._room - sum(buffer.size for buffer in self.buffers.values())

    def allocate(self, size: int) -> int:
        if size > self.available():
            raise Error(f"cannot allocate {size} bytes: the emulated GPU is out of memory")
        buffer = np.full(size + 2 * _GUARD, _POISON, np.uint8)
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
        self.launches.append((kernel, blocks, threads))
        call = self._caller(kernel)
        for block in reversed(range(blocks)):
            ids = ([thread, block, threads, blocks] for thread in reversed(range(threads)))
            bodies = [partial(call, [*words, *each]) for each in ids]
            if kernel in self._with_barriers:
                self._block.run(bodies)
            else:
                for body in bodies:
                    body()

    def _caller(self, name: str) -> Callable[[Sequence[int]], Sequence[int]]:
        """Return what calls a function on words, and returns them, with its result in the last."""
        function = _Packed(self._engine.raw_lookup(name))

        def call(words: Sequence[int]) -> Sequence[int]:
            values = np.array(words, np.int64)
            pointers = address_of(values) + 8 * np.arange(len(words))
            function(address_of(pointers))
            return values.tolist()

        return call


class _Block:
    """Runs the threads of a block in turns. A turn ends at a barrier or with the thread."""

    def __init__(self) -> None:
        self._waiting: deque[threading.Lock] = deque()

    def run(self, bodies: Sequence[Callable[[], object]]) -> None:
        def main(turn: threading.Lock, body: Callable[[], object]) -> None:
            turn.acquire()
            body()
            if self._waiting:
                self._waiting.popleft().release()

        turns = [self._join() for _ in bodies]
        workers = [threading.Thread(target=main, args=x) for x in zip(turns, bodies, strict=True)]
        for worker in workers:
            worker.start()
        self._waiting.popleft().release()
        for worker in workers:
            worker.join()

    def barrier(self) -> None:
        turn = self._join()
        self._waiting.popleft().release()
        turn.acquire()

    def _join(self) -> threading.Lock:
        turn = threading.Lock()
        turn.acquire()
        self._waiting.append(turn)
        return turn


def _retarget(module: ir.Operation) -> set[str]:
    """Rewrite NVVM code for the CPU. Return the names of the kernels that have barriers."""
    helpers = ir.Module.parse(_HELPERS)
    provided = {walk.symbol_name(op) for op in walk.ops(helpers.body)}
    with_barriers = {walk.symbol_name(op) for op in _kernels(module) if _take_ids(op)}
    for op in walk.ops(walk.body(module)):
        name = walk.symbol_name(op)
        if name in provided:
            op.erase()
        elif name.startswith("__nv_"):
            plain = name.removeprefix("__nv_").removeprefix("fast_")
            ir.SymbolTable.replace_all_symbol_uses(name, plain, module)
            if plain in ir.SymbolTable(module):
                op.erase()
            else:
                ir.SymbolTable.set_symbol_name(op, plain)
        elif op.name == "llvm.mlir.global" and name.startswith("global"):
            locator = ir.Module.parse(
                f"llvm.mlir.global @{name}() : i8\n llvm.func @locate_{name}() -> !llvm.ptr {{"
                f" %p = llvm.mlir.addressof @{name} : !llvm.ptr\n llvm.return %p : !llvm.ptr }}"
            )
            with build.after(op):
                walk.ops(locator.body)[1].clone()
    for op in walk.named(module, "llvm.atomicrmw", "llvm.cmpxchg"):
        rewrite.discard(op, "syncscope")
    with ir.InsertionPoint(walk.body(module)):
        for op in walk.ops(helpers.body):
            op.clone()
    return with_barriers


def _kernels(module: ir.Operation) -> list[ir.Operation]:
    return [op for op in walk.ops(walk.body(module)) if "nvvm.kernel" in op.attributes]


def _take_ids(kernel: ir.Operation) -> bool:
    """Give a kernel its ids as further parameters. Return whether it has a barrier."""
    entry = walk.body(kernel)
    ids = {name: entry.add_argument(types.integer(32), kernel.location) for name in _IDS}
    for op in walk.named(kernel, *_IDS):
        rewrite.replace(op, [ids[op.name]])
    parameters = ", ".join(map(str, entry.arguments.types))
    type_ = ir.Type.parse(f"!llvm.func<void ({parameters})>")
    kernel.attributes["function_type"] = ir.TypeAttr.get(type_)
    rewrite.discard(kernel, "nvvm.kernel", "arg_attrs")
    barriers = walk.named(kernel, "nvvm.barrier0", "nvvm.barrier")
    for op in barriers:
        attributes = {
            "callee": ir.FlatSymbolRefAttr.get(_BARRIER),
            "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
            **build.segment_sizes(0, 0),
        }
        with build.before(op):
            build.op("llvm.call", attributes=attributes)
        op.erase()
    return bool(barriers)
