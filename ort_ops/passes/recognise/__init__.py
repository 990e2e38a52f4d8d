"""Replaces what exporters spell out with our fused operators, before a graph is differentiated."""

from collections.abc import Callable, Sequence
from functools import partial

from ort_ops.graph.builder import Builder
from ort_ops.graph.value import Node, Value
from ort_ops.passes.recognise import (
    activations,
    attention,
    channels_last,
    linear,
    linear_joins,
    norm_tails,
    norms,
    own_loss,
)
from ort_ops.passes.recognise.view import View, is_plain
from ort_ops.passes.splice import splice

# Is offered each node in turn. It may add nodes that compute the same outputs, and return those.
Recogniser = Callable[[View, Node], Sequence[Value] | None]

# Each makes one pass over the graph, and sees what those before it made.
RECOGNISERS: list[Recogniser] = [
    # Convolutional networks
    channels_last.channels_last,
    norm_tails.norm_tails,

    # Normalisations and activations
    norms.norm,
    norms.residual_norm,
    activations.smooth_activation,
    own_loss.cross_entropy,

    # Attention
    attention.attention,

    # Matrix products
    linear.linear,

    # What joins the operators above
    linear_joins.packed_projections,
    linear_joins.padded_logits,
    activations.relu_or_softmax,

]  # fmt: skip


def _offer(recogniser: Recogniser, view: View, node: Node) -> Sequence[Value] | None:
    # Looking through an Identity, a recogniser would take it for the node before.
    return recogniser(view, node) if node in view.live and node.op_type != "Identity" and is_plain(node) else None


def recognise(g: Builder, outputs: Sequence[Value]) -> None:
    """Rewrite the main graph's nodes that these outputs need. Every value keeps its meaning."""
    view = View(g, outputs)
    for recogniser in RECOGNISERS:
        count = len(g.nodes)
        splice(g, partial(_offer, recogniser, view))
        if len(g.nodes) != count or not view.live.issubset(g.nodes):
            view = View(g, outputs)
