"""What one op does, apart from the ops in its regions and the body of its callee."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mlir import ir

from enzyme_mlir.ir import hlo, types, walk
from enzyme_mlir.ir.buffers import Slice

CALLS = ("func.call", "llvm.call")
RETURNS = ("func.return", "llvm.return")

MALLOC, CALLOC, FREE = "llvm.call @malloc", "llvm.call @calloc", "llvm.call @free"
"""The `role`s of calls of the C allocator."""

ALLOCATIONS = frozenset(
    {"memref.alloc", "memref.alloca", "llvm.alloca", "enzyme.init", MALLOC, CALLOC}
)
"""Ops whose result is memory that nothing else refers to."""

NULLS = ("llvm.mlir.poison", "llvm.mlir.undef", "llvm.mlir.zero", "ub.poison")
"""Ops whose result, if it is a handle, refers to nothing."""

BYTE_COPIES = ("llvm.intr.memcpy", "llvm.intr.memcpy.inline", "llvm.intr.memmove")
BYTE_FILLS = ("llvm.intr.memset", "llvm.intr.memset.inline")

REINTERPRET = "enzyme.reinterpret"
"""What a `memref.reinterpret_cast` is while it is transformed: see `reinterpretations.py`."""

STRIDED_VIEWS = frozenset(
    {
        REINTERPRET,
        "arith.select",
        "memref.cast",
        "memref.collapse_shape",
        "memref.expand_shape",
        "memref.memory_space_cast",
        "memref.subview",
        "memref.transpose",
    }
)
"""The `VIEWS` that mean the same whatever the strides of their operand."""

FOLDING = (
    REINTERPRET,
    "memref.reinterpret_cast",
    "memref.subview",
    "memref.alloc",
    "memref.alloca",
)
"""The ops that choose the strides of their result."""

VIEWS = STRIDED_VIEWS | {
    "llvm.getelementptr",
    "memref.assume_alignment",
    "memref.reinterpret_cast",
    "memref.view",
}
"""Ops that compute a handle from handles without touching memory."""

SHAPE_QUERIES = frozenset({"memref.dim", "memref.rank", "tensor.dim", "tensor.rank"})

LOADS = frozenset({"memref.load", "enzyme.read", "llvm.load"})
"""Ops that do nothing but read their first operand."""

STORES = frozenset({"affine.store", "enzyme.write", "llvm.store", "memref.store"})
"""Ops that do nothing but write their first operand to their second."""

DEALLOCATORS: dict[str, str] = {}
"""The functions that a user has named as allocators, each with the one that frees."""

DESCRIBED: dict[str, frozenset[int]] = {}
"""The ops and `@callees` that a user has given rules, with the operands that each only reads.

They depend on nothing but their operands.
"""

SHADOWED = "enzyme.shadowed"
SHADOW_MARK = "enzyme.shadow"
"""Marks the allocation or release of a shadow that reverse mode makes in its forward sweep."""
UNNEEDED_MARK = "enzyme.unneeded"
"""Marks a store whose derivative is wanted, and that is erased once it has been differentiated."""

PURE_ENZYME_OPS = frozenset(
    f"enzyme.{name}"
    for name in "binomial_progress broadcast concat extract ignore_derivatives reinterpret".split()
)

_PURE_INTRINSICS = (
    "bitreverse bswap frexp fshl fshr is.fpclass ldexp llrint llround lrint lround scmp ucmp"
    " sadd.sat ssub.sat sshl.sat uadd.sat usub.sat ushl.sat sadd.with.overflow ssub.with.overflow"
    " smul.with.overflow uadd.with.overflow usub.with.overflow umul.with.overflow"
    " vector.reduce.add vector.reduce.mul vector.reduce.and vector.reduce.or vector.reduce.xor"
    " vector.reduce.smax vector.reduce.smin vector.reduce.umax vector.reduce.umin"
)
"""Those that have no expansion to `arith` or `math`."""
_PURE_DIALECTS = frozenset({"arith", "complex", "index", "math", "tensor", "ub", "vector"})
_PURE_OPS = frozenset(
    {
        *VIEWS,
        *SHAPE_QUERIES,
        *ALLOCATIONS,
        *PURE_ENZYME_OPS,
        *NULLS,
        SHADOWED,
        "affine.apply",
        "affine.delinearize_index",
        "affine.linearize_index",
        "affine.max",
        "affine.min",
        "func.return",
        "llvm.bitcast",
        "llvm.extractelement",
        "llvm.extractvalue",
        "llvm.freeze",
        "llvm.icmp",
        "llvm.insertelement",
        "llvm.insertvalue",
        *(f"llvm.intr.{name}" for name in _PURE_INTRINSICS.split()),
        "llvm.intr.lifetime.end",
        "llvm.intr.lifetime.start",
        "llvm.inttoptr",
        "llvm.mlir.addressof",
        "llvm.mlir.constant",
        "llvm.ptrtoint",
        "memref.extract_aligned_pointer_as_index",
        "memref.extract_strided_metadata",
        "memref.get_global",
        "memref.prefetch",
    }
)
_READS_ONLY = frozenset(
    {
        *LOADS,
        "affine.load",
        "enzyme.depth",
        "vector.expandload",
        "vector.gather",
        "vector.load",
        "vector.maskedload",
        "vector.transfer_read",
    }
)
DIVISIONS = frozenset(
    {
        *(f"arith.{name}" for name in "divsi divui remsi remui ceildivsi ceildivui".split()),
        *(f"index.{name}" for name in "divs divu rems remu ceildivs ceildivu floordivs".split()),
        "arith.floordivsi",
        "math.ipowi",
    }
)
_TENSOR_ACCESSES = frozenset(
    f"tensor.{name}" for name in "extract extract_slice gather insert insert_slice scatter".split()
)
_NO_HIDDEN_STATE = frozenset({"affine", "cf", "enzyme", "linalg", "memref", "scf", "bufferization"})


class Access(NamedTuple):
    """The handles that an op reads, writes and frees. An opaque op may do anything besides."""

    reads: Sequence[ir.Value] = ()
    writes: Sequence[ir.Value] = ()
    frees: Sequence[ir.Value] = ()
    opaque: bool = False


NOTHING = Access()


def dialect(name: str) -> str:
    return name.partition(".")[0]


def role(op: ir.Operation) -> str:
    """Return the name of `op`, or for a call of an allocator that of the like one of C."""
    name = op.name
    if DEALLOCATORS and name in CALLS and "callee" in op.attributes:
        callee, given, made = walk.text(op, "callee"), handles(op.operands), handles(op.results)
        if callee in DEALLOCATORS and len(made) == len(op.results) == 1:
            return MALLOC
        if callee in DEALLOCATORS.values() and len(given) == len(op.operands) == 1:
            return FREE
    if name == "llvm.call" and len(op.operands):
        call = f"{name} {op.attributes.get('callee')}"
        passed = list(op.operands) if call == FREE else list(op.results)
        if call in (MALLOC, CALLOC, FREE) and len(handles(passed)) == 1:
            return call
    return name


def is_arithmetic(name: str) -> bool:
    """Whether this is a pure op without regions that never has to do with a handle."""
    return name.startswith(("arith.", "math.", "complex.")) and name != "arith.select"


def handles(values: Sequence[ir.Value]) -> list[ir.Value]:
    return [value for value in values if types.is_handle(value.type)]


def given_to(op: ir.Operation) -> list[ir.Value]:
    """Return the operands of `op`, and what the last op of each of its blocks hands to it."""
    ends = (ops[-1] for ops in map(walk.ops, walk.blocks(op)) if ops)
    return [x for each in (op, *ends) for x in each.operands]


def access(op: ir.Operation) -> Access:
    """Return what `op` itself does to memory. An unknown op reads and writes all that it can."""
    name = role(op)
    if name == "memref.load":  # The commonest, without a look at its indices.
        return Access(reads=[op.operands[0]])
    if name in STORES:
        return Access(writes=[op.operands[1]])
    prefix = dialect(name)
    if name in _PURE_OPS or prefix == "scf" or (prefix in _PURE_DIALECTS and prefix != "vector"):
        return NOTHING
    if name.startswith(hlo.PREFIXES) and not hlo.has_effects(op):
        return NOTHING
    touched = handles(op.operands)
    if name == "llvm.call" and "callee" not in op.attributes:
        touched = touched[1:]
    if name in _READS_ONLY:
        return Access(reads=touched)
    if name == "enzyme.push":
        return Access(writes=touched[:1])
    if name in BYTE_COPIES or name in BYTE_FILLS:
        return Access(reads=touched[1:], writes=touched[:1])
    if name == "memref.copy":
        return Access(reads=touched[:1], writes=touched[1:])
    if name in ("memref.dealloc", "memref.realloc", FREE):
        return Access(reads=touched if len(op.results) else (), frees=touched)
    if prefix == "linalg" and touched and "operandSegmentSizes" in op.attributes:
        written = handles(walk.segments(op)[1])
        return Access(reads=() if name == "linalg.fill" else touched, writes=written)
    if name in DESCRIBED:
        written = handles([x for i, x in enumerate(op.operands) if i not in DESCRIBED[name]])
        return Access(touched, written) if touched or handles(op.results) else NOTHING
    known = (
        prefix in _NO_HIDDEN_STATE
        and name not in ("enzyme.fwddiff", "enzyme.autodiff", "enzyme.batch")
    ) or (prefix == "vector" and name != "vector.print")
    return Access(touched, touched, opaque=not known) if touched or not known else NOTHING


def viewed(handle: ir.Value) -> ir.Value:
    """Return the handle from which views alone, and no choice, lead to `handle`."""
    while (op := walk.definer(handle)) and op.name in VIEWS and op.name != "arith.select":
        handle = op.operands[0]
    return handle


def may_fold(op: ir.Operation) -> bool:
    """Whether `op` can make a buffer that overlaps itself from one that does not."""
    if op.name == "memref.subview":
        return not all(isinstance(step, int) and step for step in Slice.of(op).strides)
    return op.name in FOLDING and not types.has_identity_layout(op.result.type)


def freed_allocation(free: ir.Operation) -> ir.Operation | None:
    """Return the `memref.alloc` whose buffer the op `free` frees, if views alone lead to it."""
    source = walk.definer(viewed(free.operands[0])) if free.name == "memref.dealloc" else None
    return source if source is not None and source.name == "memref.alloc" else None


def is_pure(op: ir.Operation) -> bool:
    """Whether `op` gives equal results for equal operands, and does nothing else."""
    return is_arithmetic(op.name) or all(
        access(inner) is NOTHING and role(inner) not in ALLOCATIONS and inner.name != "cf.assert"
        for inner in (walk.nested(op) if len(op.regions) else (op,))
    )


def may_fault(op: ir.Operation) -> bool:
    """Whether `op`, though pure, may divide by zero or reach outside a tensor."""
    if op.name in DIVISIONS:
        return (walk.constant_int(op.operands[1]) or 0) <= 0
    if op.name not in _TENSOR_ACCESSES:
        return False
    indices = [x for x in op.operands if types.element_or_self(x.type) == types.index()]
    is_dynamic = any(types.is_dynamic(x.type) for x in op.operands)
    return is_dynamic or any(walk.constant_int(x) is None for x in indices)


def is_speculatable(op: ir.Operation) -> bool:
    """Whether `op` is safe and cheap to run even where the program would not have run it."""
    return all(_may_run_anyway(inner) and not may_fault(inner) for inner in walk.nested(op))


def _may_run_anyway(op: ir.Operation) -> bool:
    if hlo.is_hlo(op):
        return not hlo.has_effects(op) and op.name != "stablehlo.custom_call"
    others = ("enzyme.broadcast", "enzyme.ignore_derivatives", "scf.if", "scf.yield")
    return dialect(op.name) in ("arith", "complex", "index", "math", "ub") or op.name in others
