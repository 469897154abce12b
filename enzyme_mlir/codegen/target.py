"""What code generation knows of a machine. A module carries it, so that each pass can run alone."""

from __future__ import annotations

from dataclasses import asdict, dataclass

from mlir import ir

from enzyme_mlir.errors import error_at
from enzyme_mlir.ir import build

TARGET = "enzyme.target"


@dataclass(frozen=True)
class Target:
    vector_bits: int
    """The width of a vector register."""
    registers: int
    """How many of those there are."""
    cache_line_bytes: int
    second_level_bytes: int
    """The cache that a core has to itself."""
    last_level_bytes: int
    frame_bytes: int
    """The room for buffers in a function's stack frame."""
    grid: int
    """The threads that fill a machine on which each parallel iteration gets one. With 0, a few
    threads share long runs of iterations."""

    def lanes(self, element_bytes: int) -> int:
        """Return how many elements of this size fill a register."""
        return max(1, self.vector_bits // (8 * element_bytes))

    def attach(self, module: ir.Operation) -> None:
        fields = {name: build.i64(number) for name, number in asdict(self).items()}
        module.attributes[TARGET] = ir.DictAttr.get(dict(fields))

    @staticmethod
    def of(module: ir.Operation) -> Target | None:
        """Return the target that is attached to `module`, if any."""
        if (given := module.attributes.get(TARGET)) is None:
            return None
        try:
            entries = map(ir.DictAttr(given).__getitem__, range(len(ir.DictAttr(given))))
            numbers = {x.name: ir.IntegerAttr(x.attr).value for x in entries}
            target = Target(**numbers)
        except (KeyError, TypeError, ValueError):
            raise error_at(module, f"{TARGET} is not as --enzyme-attach-target writes it") from None
        for name, number in numbers.items():
            if number < (0 if name == "grid" else 1) or number not in _CHOICES.get(name, [number]):
                raise error_at(module, f"no target has {name} = {number}")
        return target


_CHOICES = {"vector_bits": (128, 256, 512, 1024, 2048), "cache_line_bytes": (32, 64, 128, 256)}
