"""The parameters that each primitive had when the rules for it were written.

A later JAX may add one that changes what the primitive does. Rewrites and proofs then leave such an
equation alone, which costs speed and never correctness.
"""

from jax.extend.core import JaxprEqn

_WINDOW = "padding window_dimensions window_strides"
_INDEXING = "dimension_numbers indices_are_sorted mode unique_indices"
_PRODUCT = "dimension_numbers precision preferred_element_type"
# Primitives on the left, and their parameters on the right. The rest are known to have none.
_TABLE = {
    "argmax argmin": "axes index_dtype",
    "bitcast_convert_type convert_element_type": "new_dtype weak_type",
    "broadcast_in_dim": "broadcast_dimensions shape",
    "concatenate": "dimension",
    "conj": "input_dtype",
    "conv_general_dilated": f"{_PRODUCT} batch_group_count feature_group_count lhs_dilation "
    "padding rhs_dilation window_strides",
    "cumlogsumexp cummax cummin cumprod cumsum": "axis reverse",
    "dot_general": _PRODUCT,
    "dynamic_slice": "slice_sizes",
    "fft": "fft_lengths fft_type",
    "gather": f"{_INDEXING} fill_value slice_sizes",
    "integer_pow": "y",
    "iota": "dimension dtype shape",
    "lu_pivots_to_permutation": "permutation_size",
    "mul": "out_dtype",
    "name": "name",
    "pad": "padding_config",
    "polynomial": "unroll",
    "random_bits random_split": "bit_width num_streams shape",
    "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum": "axes",
    "reduce_precision": "exponent_bits mantissa_bits",
    "reduce_window_max reduce_window_min reduce_window_sum select_and_gather_add "
    "select_and_scatter_add": f"{_WINDOW} base_dilation select_prim window_dilation",
    "reshape": "dimensions new_sizes",
    "rev squeeze": "dimensions",
    "round": "rounding_method",
    "scan": "ft_in ft_out jaxpr length num_carry num_consts reverse unroll",
    "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub": f"{_INDEXING} "
    "update_consts update_jaxpr",
    "slice": "limit_indices start_indices strides",
    "sort": "dimension is_stable num_keys",
    "split": "axis sizes",
    "stack unstack": "axis",
    "tile": "reps",
    "top_k": "axis is_stable k",
    "transpose": "permutation",
}
_KNOWN = {name: set(known.split()) for names, known in _TABLE.items() for name in names.split()}
# Many primitives have these, which say where or how accurately to compute, and never what.
_COMMON = frozenset({"accuracy", "out_sharding", "sharding"})


def has_known_parameters(eqn: JaxprEqn) -> bool:
    """Whether the equation has no parameter that is missing from the table."""
    return bool(eqn.params.keys() - _COMMON <= _KNOWN.get(eqn.primitive.name, set()))
