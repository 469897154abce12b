"""The attributes of MLIR's dialects, but for `llvm`."""

from enzyme_mlir.analysis.attributes.attribute_table import (
    Consumer,
    copied,
    harmless,
    honoured,
    promised,
    refused,
)

_FAST = "it only permits: the primal may keep it, and derivative arithmetic has flags of its own"
_POISON = "it only allows poison, and integer ops have no derivative that could inherit it"
_HINT = "a hint for speed"
_SLICE = "static_offsets static_sizes static_strides"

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
