"""Carrying out the steps of a plan on a device."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from enzyme_mlir.errors import Error
from enzyme_mlir.launcher import integers, plan
from enzyme_mlir.launcher.driver import Gpu
from enzyme_mlir.launcher.plan import Launch, Operand, Step

_GROWTH = 4


class Execution:
    """One call: its registers, and the device memory that it owns until `release`."""

    def __init__(self, device: Gpu, checks: Sequence[Error]) -> None:
        self.registers: dict[str, int] = {}
        self.device, self._checks = device, checks
        self._owned: set[int] = set()
        self._status = 0
        self._is_clear = False
        """Whether the status on the device is all zeros."""

    def value(self, operand: Operand) -> int:
        return self.registers[operand] if isinstance(operand, str) else operand

    def values(self, operands: Sequence[Operand]) -> list[int]:
        return [self.value(operand) for operand in operands]

    def allocate(self, size: int) -> int:
        address = self.device.allocate(max(size, 1))
        self._owned.add(address)
        return address

    def free(self, address: int) -> None:
        if address not in self._owned:
            raise Error("the program frees a buffer that it did not allocate, or frees one twice")
        self.hand_over(address)
        self.device.free(address)

    def hand_over(self, address: int) -> None:
        self._owned.remove(address)

    def release(self) -> None:
        while self._owned:
            self.device.free(self._owned.pop())

    def run(self, steps: Sequence[Step]) -> None:
        for step in steps:
            match step:
                case plan.Compute(target, operation, bits, given):
                    self.registers[target] = integers.compute(operation, bits, self.values(given))
                case plan.Move(targets, sources):
                    self.registers.update(zip(targets, self.values(sources), strict=True))
                case plan.Allocate(target, factors):
                    if min(self.values(factors)) < 0:
                        raise Error("cannot allocate a buffer with a negative extent")
                    self.registers[target] = self.allocate(math.prod(self.values(factors)))
                case plan.Free(address):
                    self.free(self.value(address))
                case plan.Locate(target, symbol):
                    self.registers[target] = self.device.locate(symbol)
                case plan.Read(targets, address, bits):
                    found = self._read(self.value(address), len(targets), bits)
                    self.registers.update(zip(targets, found, strict=True))
                case plan.Require(condition, check):
                    if not self.value(condition):
                        raise self._failure(check)
                case plan.If(condition, then, otherwise):
                    self.run(then if self.value(condition) else otherwise)
                case plan.While(test, condition, body):
                    self.run(test)
                    while self.value(condition):
                        self.run([*body, *test])
                case Launch():
                    self._launch(step)

    def _failure(self, check: int) -> Error:
        return Error(self._checks[check - 1].message, self._checks[check - 1].position)

    def _read(self, address: int, count: int, bits: int) -> list[int]:
        found = np.empty(count, f"i{-(-bits // 8)}")
        self.device.download(found, address)
        return [integers.signed(number, bits) for number in found.tolist()]

    def _launch(self, step: Launch) -> None:
        if self.value(step.trip_count) <= 0:
            return
        scratch = self._count(step.dry_run, step) if step.dry_run else self.value(step.scratch)
        status = self._run_kernel(step.kernel, step, scratch)
        self._check(status)
        if status[plan.LACKED]:
            raise Error("a thread needs more memory than was counted for it")

    def _check(self, status: Sequence[int]) -> None:
        if status[plan.FAILED]:
            raise self._failure(status[plan.FAILED])

    def _count(self, dry_run: str, step: Launch) -> int:
        """Return the scratch that a thread needs. A dry run that lacks room itself runs again."""
        spans = [(address, size) for address, size in map(self.values, step.updated) if size > 0]
        saved = [self.allocate(size) for _, size in spans]
        for copy, (address, size) in zip(saved, spans, strict=True):
            self.device.copy(copy, address, size)
        scratch = self.value(step.scratch)
        while True:
            status = self._run_kernel(dry_run, step, scratch)
            for copy, (address, size) in zip(saved, spans, strict=True):
                self.device.copy(address, copy, size)
            if status[plan.FAILED] or not status[plan.LACKED]:
                break
            scratch = max(status[plan.LACKED], _GROWTH * scratch)
        for copy in saved:
            self.free(copy)
        self._check(status)
        return status[plan.COUNTED]

    def _run_kernel(self, kernel: str, step: Launch, scratch: int) -> list[int]:
        """Launch with this much scratch for each thread, and return the status."""
        trip_count, workspace = self.value(step.trip_count), 0
        status = np.zeros(len(plan.STATUS), np.int64)
        blocks = min(-(-trip_count // step.iterations_per_block), self.device.max_blocks)
        if scratch:
            # Fewer threads take more iterations each, so long tapes cost time and not an error.
            affordable = self.device.available() // 2 // (step.threads * scratch)
            blocks = max(min(blocks, affordable), 1)
            warps = -(-trip_count * (step.threads // step.iterations_per_block) // plan.WARP)
            workspace = self.allocate(min(blocks * step.threads, warps * plan.WARP) * scratch)
        if step.reports and not self._is_clear:
            self._status = self._status or self.allocate(status.nbytes)
            self.device.upload(self._status, status)
        words = [trip_count, self._status, workspace, scratch, *self.values(step.arguments)]
        self.device.launch(kernel, blocks, step.threads, words)
        if workspace:
            self.free(workspace)
        if step.reports:
            self.device.download(status, self._status)
            self._is_clear = not status.any()
        return status.tolist()
