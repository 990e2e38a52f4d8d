"""Replaces what exporters spell out with our fused operators, before a graph is differentiated."""

from ort_ops.ir import Graph, eliminate_dead_code, first_of, rewrite
from ort_ops.passes.recognise import (
    activations,
    attention,
    channels_last,
    contrib,
    linear,
    linear_joins,
    norm_tails,
    norms,
    own_loss,
    recurrent,
    scatter,
    sequences,
    windows,
)

# Each group makes one sweep over the graph, and sees what those before it made.
SWEEPS = [
    [*sequences.PATTERNS, *contrib.PATTERNS],
    [windows.padded_convolution, recurrent.layer, *scatter.PATTERNS],
    windows.PATTERNS,
    channels_last.PATTERNS,
    [norm_tails.residual, norm_tails.relu, norm_tails.pool],
    [norms.norm_node, norms.layer_norm, norms.rms_norm, norms.bias],
    [norms.sum_before_norm, norms.norm_after_sum],
    [activations.gelu, activations.microsoft_gelu, activations.swish, activations.spelled_out, own_loss.cross_entropy],
    [attention.attention],
    [linear.product, linear.bias, linear.sum_of_products, linear.flattened_rows, linear.stacked_product],
    [linear_joins.packed_projections, linear_joins.padded_logits, activations.relu, activations.softmax],
]


def recognise(g: Graph) -> None:
    """Rewrite the main graph. Every root keeps its meaning."""
    eliminate_dead_code(g)
    for patterns in SWEEPS:
        rewrite(g, first_of(*patterns))
