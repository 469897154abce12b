"""The attributes of StableHLO, CHLO and Shardy. The XLA back end hands them on to XLA."""

from enzyme_mlir.analysis.attributes.attribute_table import (
    Consumer,
    copied,
    harmless,
    honoured,
    refused,
)

_BY_TYPE = "the result's type says the same"
_PROMISE = "a promise about the indices, which stays only where they do"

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
