"""Our CrossEntropy. Its kernel gives the mean's gradient by the logits; any other comes from the decomposition."""

from ort_ops.autodiff.engine import through_expansion
from ort_ops.ir import INTERNAL_DOMAIN, Gradients, Node, Value, rule
from ort_ops.ops.cross_entropy import CROSS_ENTROPY, CROSS_ENTROPY_GRAD


@rule("CrossEntropy", INTERNAL_DOMAIN)
def cross_entropy(node: Node, d_mean: Value | None, d_count: Value | None, d_log_sum: Value | None) -> Gradients:
    if d_mean is None or d_log_sum is not None or any(node.wanted[1:]):
        return through_expansion(CROSS_ENTROPY.expand, node, d_mean, d_count, d_log_sum)
    (x, labels, *options), attributes = CROSS_ENTROPY.arguments(node)
    return CROSS_ENTROPY_GRAD(x, labels, d_mean, *node.outputs[1:], *options, name=f"{node.name}_grad", **attributes)
