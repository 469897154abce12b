"""The table of what becomes of each attribute of each op.

An entry covers all the rules, expansions and lowerings of its op. Ops are given as their dialect
and their names, as in "memref: load store", where the name `*` stands for all that have the
attribute.
"""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass


class Consumer(enum.Enum):
    """What rewrites ops, and so may drop an attribute. Each value says what it does with an op."""

    TRANSFORM = "differentiate or batch {}"
    DERIVATIVE = "differentiate {}"
    """Sees only the ops that are active."""
    CPU = "compile {} for the CPU"
    CUDA = "compile {} for the GPU"
    XLA = "compile {} for XLA"


@dataclass(frozen=True)
class Account:
    reason: str
    refused_by: tuple[Consumer, ...] = ()
    refused_values: re.Pattern[str] = re.compile("")
    is_promise: bool = False
    neutral: str | None = None
    """What stands for no promise, where MLIR requires the attribute."""


ACCOUNTS: dict[str, dict[str, Account]] = {}
"""By op name, or `dialect.*`, and then by attribute."""

COPIED: set[str] = set()
"""The ops for which we have no code. They keep all their attributes, or are refused by name."""


def _names(ops: str) -> list[str]:
    dialect, _, names = ops.partition(": ")
    return [f"{dialect}.{name}" for name in names.split()]


def _add(ops: str, attributes: str, account: Account) -> None:
    for name in _names(ops):
        ACCOUNTS.setdefault(name, {}).update(dict.fromkeys(attributes.split(), account))


def honoured(ops: str, attributes: str, how: str = "it is read or passed on") -> None:
    _add(ops, attributes, Account(how))


def harmless(ops: str, attributes: str, why: str) -> None:
    """No value changes if a consumer drops these."""
    _add(ops, attributes, Account(why))


def promised(ops: str, attributes: str, why: str, neutral: str | None = None) -> None:
    """These need not hold for a shadow, a lane or inlined code, so the transforms forget them."""
    _add(ops, attributes, Account(why, is_promise=True, neutral=neutral))


def refused(ops: str, attributes: str, why: str, *by: Consumer, values: str = "") -> None:
    """`by` refuse the `values` that match as they are printed. Other consumers honour them."""
    _add(ops, attributes, Account(why, by, re.compile(values)))


def copied(ops: str) -> None:
    COPIED.update(_names(ops))


def account_of(op_name: str, attribute: str) -> Account | None:
    keys = (op_name, f"{op_name.partition('.')[0]}.*")
    return next((ACCOUNTS[x][attribute] for x in keys if attribute in ACCOUNTS.get(x, ())), None)


_FAST = "it only permits: the primal may keep it, and derivative arithmetic has flags of its own"
_POISON = "it only allows poison, and integer ops have no derivative that could inherit it"
_HINT = "a hint for speed"
_SLICE = "static_offsets static_sizes static_strides"
_BYTES = "intr.memcpy intr.memcpy.inline intr.memmove intr.memset intr.memset.inline"
_BY_TYPE = "the result's type says the same"
_PROMISE = "a promise about the indices, which stays only where they do"

# MLIR's dialects, but for `llvm`

_LOWERED = "MLIR's lower-affine comes first"
honoured("affine: apply load max min store vector_load vector_store", "map", _LOWERED)
honoured("affine: for", "lowerBoundMap step upperBoundMap", _LOWERED)
honoured("affine: if", "condition", _LOWERED)
honoured(
    "affine: parallel",
    "lowerBoundsGroups lowerBoundsMap reductions steps upperBoundsGroups upperBoundsMap",
    _LOWERED,
)
honoured("affine: delinearize_index linearize_index", "static_basis", "MLIR expands these ops")
harmless("affine: linearize_index", "disjoint", _POISON)
harmless("affine: prefetch", "isDataCache isWrite localityHint map", _HINT)

harmless("arith: *", "fastmath", _FAST)
harmless("arith: addi muli shli subi trunci", "overflowFlags", _POISON)
harmless("arith: divsi divui shrsi shrui", "isExact", _POISON)
honoured("arith: cmpf cmpi", "predicate")
honoured("arith: constant", "value")
honoured("arith: scaling_truncf truncf", "roundingmode", "`lower.rounding` serves every target")

harmless("bufferization: alloc_tensor", "memory_space", "a tensor has one value wherever it lies")
harmless(
    "bufferization: materialize_in_destination to_buffer to_tensor",
    "read_only restrict writable",
    "it lets bufferization spare a copy, and we make that copy",
)

copied("builtin: module")

honoured("cf: assert", "msg")
honoured("cf: switch", "case_operand_segments case_values", "MLIR lifts or lowers the branch")
harmless("cf: cond_br", "branch_weights", _HINT)

harmless("complex: *", "fastmath", _FAST)
honoured("complex: constant", "value")

honoured("func: call", "callee no_inline")
promised("func: call", "arg_attrs res_attrs", "a derivative is called with other operands")
honoured("func: func", "function_type no_inline sym_name sym_visibility")
harmless("func: func", "res_attrs", "promises, and the ABI of a call that we make ourselves")
refused(
    "func: func",
    "arg_attrs",
    "an llvm.byval argument would not be copied",
    Consumer.CUDA,
    values=r"llvm\.byval",
)
copied("func: call_indirect constant")

honoured("gpu: block_dim block_id global_id grid_dim thread_id", "dimension")
harmless("gpu: block_dim block_id global_id grid_dim thread_id", "upper_bound", _POISON)
harmless("gpu: launch", "function module", "it names the kernel that MLIR would outline")
copied("""gpu: all_reduce alloc binary cluster_block_id cluster_dim cluster_dim_blocks cluster_id
    create_2to4_spmat func lane_id launch_func module num_subgroups printf rotate sddmm
    sddmm_buffer_size shuffle spgemm_copy spgemm_work_estimation_or_compute spmm spmm_buffer_size
    spmv spmv_buffer_size subgroup_broadcast subgroup_id subgroup_mma_compute
    subgroup_mma_elementwise subgroup_mma_load_matrix subgroup_mma_store_matrix subgroup_reduce
    subgroup_size warp_execute_on_lane_0""")

honoured("index: bool.constant constant", "value")
honoured("index: cmp", "pred")

_GENERALIZED = "MLIR writes it into the maps and the body of a generic"
honoured("linalg: *", "cast dilations indexing_maps strides", _GENERALIZED)
honoured("linalg: broadcast reduce", "dimensions", _GENERALIZED)
honoured("linalg: elementwise", "kind", _GENERALIZED)
honoured("linalg: transpose", "permutation", _GENERALIZED)
honoured("linalg: generic", "iterator_types")
harmless("linalg: generic", "doc library_call", "the body says what the op computes")
honoured("linalg: index", "dim")
honoured("linalg: pack unpack", "inner_dims_pos outer_dims_perm static_inner_tiles")
honoured("linalg: softmax", "dimension")
copied("linalg: winograd_filter_transform winograd_input_transform winograd_output_transform")

harmless("math: *", "fastmath", _FAST)

harmless(
    "memref: alloc alloca assume_alignment realloc",
    "alignment",
    "the back ends keep it, and where a transform does not, no access relies on it any more",
)
promised("memref: load store", "alignment", "a shadow or a lane is aligned only for its elements")
harmless("memref: load store", "nontemporal", _HINT)
honoured("memref: atomic_rmw", "kind")
honoured("memref: collapse_shape expand_shape", "reassociation static_output_shape")
honoured("memref: get_global", "name")
honoured("memref: global", "alignment constant initial_value sym_name sym_visibility type")
harmless("memref: prefetch", "isDataCache isWrite localityHint", _HINT)
honoured("memref: reinterpret_cast subview", _SLICE)
honoured("memref: transpose", "permutation")

harmless("scf: execute_region", "no_inline", "it only keeps canonicalization off the op")
honoured("scf: for", "unsignedCmp", "`joins.Range` has it, and most loop rewrites then decline")
honoured("scf: forall", "staticLowerBound staticStep staticUpperBound")
harmless("scf: forall", "mapping", "it only says where iterations run")
honoured("scf: index_switch", "cases")

honoured("tensor: collapse_shape expand_shape", "reassociation static_output_shape")
honoured("tensor: concat", "dim")
honoured("tensor: extract_slice insert_slice parallel_insert_slice", _SLICE)
honoured("tensor: gather scatter", "gather_dims scatter_dims")
harmless("tensor: gather scatter", "unique", "a promise about the indices")
honoured("tensor: pad", "static_high static_low")
harmless("tensor: pad", "nofold", "it only keeps the op from being folded")

harmless("ub: poison", "value", "any value will do")

harmless(
    "vector: compressstore expandload gather load maskedload maskedstore scatter store",
    "alignment nontemporal",
    "a promise and a hint, which the accesses to single elements do without",
)
honoured("vector: contract", "indexing_maps iterator_types")
honoured("vector: contract multi_reduction outerproduct reduction scan", "kind")
honoured("vector: extract insert", "static_position")
honoured("vector: extract_strided_slice insert_strided_slice", "offsets sizes")
harmless("vector: extract_strided_slice insert_strided_slice", "strides", "MLIR allows only 1")
honoured("vector: constant_mask", "mask_dim_sizes")
honoured("vector: multi_reduction", "reduction_dims")
harmless("vector: reduction", "fastmath", _FAST)
honoured("vector: scan", "inclusive reduction_dim")
honoured("vector: shuffle", "mask")
honoured("vector: transfer_read transfer_write", "in_bounds permutation_map")
honoured("vector: transpose", "permutation")
copied("vector: print scalable.extract scalable.insert")

# The arithmetic of `llvm`. The CPU back end hands the attributes of that dialect on to LLVM.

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

# Its memory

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

# Its functions and branches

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

# StableHLO, CHLO and Shardy. The XLA back end hands their attributes on to XLA.

honoured(
    "stablehlo: *",
    "result_accuracy",
    "the primal keeps it; the ops of a partial derivative have the default accuracy",
)
honoured(
    "stablehlo: batch_norm_grad batch_norm_inference batch_norm_training", "epsilon feature_index"
)
harmless("stablehlo: broadcast", "broadcast_sizes", _BY_TYPE)
honoured("stablehlo: broadcast_in_dim", "broadcast_dimensions")
honoured("stablehlo: cholesky", "lower")
honoured("stablehlo: compare", "compare_type comparison_direction")
honoured("stablehlo: composite", "decomposition")
harmless(
    "stablehlo: composite", "composite_attributes name version", "the decomposition defines it"
)
honoured("stablehlo: concatenate", "dimension")
honoured("stablehlo: constant", "value")
honoured(
    "stablehlo: convolution",
    """batch_group_count dimension_numbers feature_group_count lhs_dilation padding rhs_dilation
    window_reversal window_strides""",
)
honoured(
    "stablehlo: convolution dot dot_general",
    "algorithm precision_config",
    "the products of a derivative get it too",
)
honoured(
    "stablehlo: custom_call",
    """api_version backend_config call_target_name called_computations has_side_effect
    operand_layouts output_operand_aliases result_layouts result_tilings""",
    "the op is copied, or refused unless its target has a rule",
)
honoured("stablehlo: dot_general", "dot_dimension_numbers")
refused(
    "stablehlo: dot_general",
    "block_scaling_config sparsity_config",
    "only a plain product has rules",
    Consumer.TRANSFORM,
)
honoured("stablehlo: dynamic_slice", "slice_sizes")
honoured("stablehlo: fft", "fft_length fft_type")
honoured("stablehlo: gather", "dimension_numbers slice_sizes")
harmless("stablehlo: gather scatter", "indices_are_sorted unique_indices", _PROMISE)
honoured("stablehlo: get_tuple_element", "index")
harmless("stablehlo: map", "dimensions", "it must list all of them")
honoured("stablehlo: pad", "edge_padding_high edge_padding_low interior_padding")
honoured("stablehlo: reduce reverse", "dimensions")
honoured("stablehlo: reduce_precision", "exponent_bits mantissa_bits")
honoured(
    "stablehlo: reduce_window select_and_scatter",
    "base_dilations padding window_dilations window_dimensions window_strides",
)
honoured("stablehlo: scatter", "scatter_dimension_numbers")
honoured("stablehlo: slice", "limit_indices start_indices strides")
honoured("stablehlo: sort", "dimension is_stable")
honoured("stablehlo: transpose", "permutation")
honoured("stablehlo: triangular_solve", "left_side lower transpose_a unit_diagonal")
copied("""stablehlo: all_gather all_reduce all_to_all collective_broadcast collective_permute
    collective_reduce cross-replica-sum dynamic_broadcast_in_dim dynamic_conv dynamic_gather
    dynamic_iota einsum get_dimension_size infeed iota outfeed recv reduce_scatter rng
    rng_bit_generator send set_dimension_size torch_index_select unary_einsum""")

honoured("chlo: *", "broadcast_dimensions")
honoured("chlo: broadcast_compare", "compare_type comparison_direction")
honoured("chlo: top_k", "is_stable k")
copied("chlo: constant constant_like ragged_dot scan")

honoured("sdy: reshard sharding_constraint", "sharding")
copied("""sdy: all_gather all_reduce all_slice all_to_all collective_permute constant data_flow_edge
    manual_computation mesh named_computation propagation_barrier reduce_scatter
    replicated_to_unreduced sharded_to_unreduced sharding_group""")
