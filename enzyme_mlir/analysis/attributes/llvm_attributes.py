"""The attributes of the `llvm` dialect. The CPU back end hands them on to LLVM."""

from enzyme_mlir.analysis.attributes.attribute_table import (
    Consumer,
    copied,
    harmless,
    honoured,
    promised,
    refused,
)

_POISON = "it only allows poison"
_HINT = "a hint for speed"
_BYTES = "intr.memcpy intr.memcpy.inline intr.memmove intr.memset intr.memset.inline"

# Arithmetic

harmless("llvm: *", "fastmathFlags", "it only permits, and derivatives have flags of their own")
harmless("llvm: add mul shl sub trunc", "overflowFlags", _POISON)
harmless("llvm: ashr lshr sdiv udiv", "isExact", _POISON)
honoured("llvm: or", "isDisjoint", "the op becomes an addition")
harmless("llvm: uitofp zext", "nonNeg", _POISON)
harmless("llvm: intr.abs intr.ctlz intr.cttz", "is_int_min_poison is_zero_poison", _POISON)
harmless("llvm: intr.expect.with.probability", "prob", _HINT)
honoured("llvm: extractvalue insertvalue", "position")
honoured("llvm: fcmp icmp", "predicate")
honoured("llvm: mlir.constant", "value")
honoured("llvm: shufflevector", "mask")

harmless("llvm: *", "fpExceptionBehavior", "no exception traps, and no op reads the flags")
honoured("llvm: intr.experimental.constrained.fptrunc", "roundingmode", "it becomes `truncf`")
refused(
    "llvm: intr.experimental.constrained.sitofp intr.experimental.constrained.uitofp",
    "roundingmode",
    "integers are rounded to nearest only",
    Consumer.CPU,
    Consumer.CUDA,
    values="^[^17]",  # All but `tonearest` and `dynamic`.
)

# Memory

honoured("llvm: alloca", "alignment elem_type")
refused("llvm: alloca", "inalloca", "it has a fixed place on the stack", Consumer.TRANSFORM)
honoured("llvm: getelementptr", "elem_type rawConstantIndices")
harmless("llvm: getelementptr", "noWrapFlags", "a shadow has the layout of its primal")
honoured("llvm: load store", "alignment", "an access to a shadow claims no more than it needs")
harmless("llvm: load store", "nontemporal", _HINT)
honoured(
    "llvm: load store", "volatile_", "the primal keeps it, and the reverse sweep never reloads"
)
refused(
    "llvm: load store",
    "ordering",
    "a value and its shadow cannot be accessed atomically",
    Consumer.DERIVATIVE,
    values="^[^0]",
)
honoured("llvm: load store", "syncscope", "it stays with the ordering")
promised(
    f"llvm: atomicrmw call cmpxchg load store {_BYTES}",
    "access_groups alias_scopes dereferenceable invariant invariantGroup noalias_scopes tbaa",
    "it speaks of other accesses, which inlining and shadows change",
)
honoured(
    "llvm: atomicrmw cmpxchg",
    "alignment bin_op failure_ordering ordering success_ordering syncscope volatile_ weak",
    "these ops are copied, or refused if they are active",
)
honoured(f"llvm: {_BYTES}", "isVolatile len")
harmless(f"llvm: {_BYTES}", "arg_attrs res_attrs", "promises, which the shadow's op does without")

# Functions and branches

honoured("llvm: call", "callee no_inline var_callee_type")
harmless(
    "llvm: call func",
    "CConv res_attrs",
    "the ABI: the call of a declaration keeps it, and for a body both sides lose it",
)
honoured(
    "llvm: call func", "arg_attrs", "as the ABI, but an llvm.byval argument is copied on entry"
)
promised(
    "llvm: call",
    "TailCallKind",
    "once inlined, a call may be given stack memory, and more follows it",
    neutral="#llvm.tailcallkind<none>",
)
refused(
    "llvm: call",
    "op_bundle_sizes op_bundle_tags",
    "the meaning of an operand bundle is unknown",
    Consumer.TRANSFORM,
    values='"|: ',  # A tag or a size.
)
harmless(
    "llvm: call func",
    "convergent memory_effects no_unwind will_return",
    "it tells LLVM what we find out from the body",
)
harmless("llvm: call func", "always_inline inline_hint", _HINT)
honoured("llvm: func", "function_type no_inline sym_name sym_visibility")
harmless(
    "llvm: func",
    """denormal_fp_math denormal_fp_math_f32 fp_contract no_infs_fp_math no_nans_fp_math
    no_signed_zeros_fp_math reciprocal_estimates""",
    "it only permits: IEEE arithmetic is one of the outcomes",
)
harmless(
    "llvm: func",
    """alignment comdat dso_local frame_pointer function_entry_count instrument_function_entry
    instrument_function_exit intel_reqd_sub_group_size linkage optimize_none passthrough
    personality prefer_vector_width reqd_work_group_size section target_cpu target_features
    tune_cpu unnamed_addr uwtable_kind vec_type_hint visibility_ vscale_range
    work_group_size_hint""",
    "it says how this function is compiled, linked or launched, and a derivative is another",
)
refused(
    "llvm: func",
    """arm_in_za arm_inout_za arm_locally_streaming arm_new_za arm_out_za arm_preserves_za
    arm_streaming arm_streaming_compatible garbageCollector""",
    "the body needs a mode that the new function would lack",
    Consumer.TRANSFORM,
)
honoured("llvm: switch", "case_operand_segments case_values")
harmless("llvm: br cond_br switch", "branch_weights loop_annotation", _HINT)
harmless(
    """llvm: intr.assume intr.dbg.declare intr.dbg.label intr.dbg.value
    intr.experimental.noalias.scope.decl intr.prefetch""",
    "cache hint label locationExpr op_bundle_sizes op_bundle_tags rw scope varInfo",
    "the whole op is a hint",
)

copied("""llvm: blockaddress blocktag call_intrinsic comdat comdat_selector dso_local_equivalent
    fence indirectbr inline_asm intr.invariant.end intr.invariant.start intr.is.fpclass
    intr.masked.compressstore intr.masked.expandload intr.masked.gather intr.masked.load
    intr.masked.scatter intr.masked.store intr.matrix.column.major.load
    intr.matrix.column.major.store intr.matrix.multiply intr.matrix.transpose intr.ubsantrap
    intr.vector.extract intr.vector.insert inttoptr invoke landingpad linker_options
    mlir.addressof mlir.alias mlir.global mlir.global_ctors mlir.global_dtors mlir.ifunc
    module_flags""")
