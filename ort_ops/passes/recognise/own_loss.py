"""SoftmaxCrossEntropyLoss, in a model that carries its own loss."""

from collections.abc import Sequence

from ort_ops.graph import dtypes, idioms
from ort_ops.graph.value import Node, Value
from ort_ops.ops.cross_entropy import CROSS_ENTROPY, NO_LABEL, classes_last, divisor
from ort_ops.passes.recognise.norms import with_other_outputs
from ort_ops.passes.recognise.view import View


def cross_entropy(view: View, node: Node) -> Sequence[Value] | None:
    if node.domain or node.op_type != "SoftmaxCrossEntropyLoss" or node.attribute("reduction") not in ("mean", "sum"):
        return None
    x, labels = node.input(0), node.input(1).astype(dtypes.INT64)
    if x.dtype not in dtypes.FLOATS or x.rank is None or x.rank < 2:
        return None
    ignored = node.attribute("ignore_index", NO_LABEL)
    wrong = ((labels < 0) | (labels >= idioms.size_of(x, 1))) & ~labels.equal(ignored)
    labels = idioms.require(labels, wrong, f"{node}: a label is not one of the classes")
    weights = idioms.widen(node.optional(2))
    mean, count, _ = CROSS_ENTROPY(classes_last(x, 1), labels, weights, ignore_index=ignored, name=node.name)
    total = mean * divisor(count)
    # Unlike ours, this operator's mean of nothing is NaN.
    return with_other_outputs((total / count if node.attribute("reduction") == "mean" else total).astype(x), node)
