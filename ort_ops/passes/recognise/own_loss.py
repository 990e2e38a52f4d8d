"""SoftmaxCrossEntropyLoss, in a model that carries its own loss."""

from ort_ops.ir import Miss, Node, Results, Value, dtypes, idioms, pattern
from ort_ops.ir.formulas import op
from ort_ops.ops.cross_entropy import CROSS_ENTROPY, NO_LABEL, classes_last, divisor
from ort_ops.passes.recognise.norms import with_other_outputs


@pattern("cross-entropy", lambda x, labels: op.SoftmaxCrossEntropyLoss(x, labels))
def cross_entropy(node: Node, x: Value, labels: Value) -> Results:
    if node.attribute("reduction") == "none" or x.dtype not in dtypes.FLOATS or (x.rank or 0) < 2:
        raise Miss("it gives neither a mean nor a sum, or the rank of its scores is unknown")
    labels = labels.astype(dtypes.INT64)
    ignored = node.attribute("ignore_index", NO_LABEL)
    wrong = ((labels < 0) | (labels >= idioms.size_of(x, 1))) & ~labels.equal(ignored)
    labels = idioms.require(labels, wrong, f"{node}: a label is not one of the classes")
    weights = idioms.widen(node.optional(2))
    mean, count, _ = CROSS_ENTROPY(classes_last(x, 1), labels, weights, ignore_index=ignored, name=node.name)
    total = mean * divisor(count)
    # Unlike ours, this operator's mean of nothing is NaN.
    return with_other_outputs((total / count if node.attribute("reduction") == "mean" else total).astype(x), node)
