"""Folds the Add, Relu and MaxPool2d that follow a BatchNorm into it."""

from ort_ops.ir import Node, Results, Value, pattern
from ort_ops.ir.formulas import op, ours
from ort_ops.ir.queries import only_reader, readers
from ort_ops.ops.batch_norm import BATCH_NORM
from ort_ops.ops.max_pool2d import MAX_POOL_2D

_IMAGE = ours["BatchNorm", "Conv2d", "MaxPool2d"]()
_OWN_NORM = ours.BatchNorm().where(lambda norm: only_reader(norm.output)).named("norm")
_PLAIN_NORM = _OWN_NORM.where(lambda norm: norm.optional(5) is None)


@pattern(
    "a residual",
    lambda shortcut: _PLAIN_NORM.where(lambda norm: not norm.attribute("relu")) + shortcut | _IMAGE + shortcut,
)
def residual(node: Node, norm: Node | None, shortcut: Value) -> Results:
    if node.input(0).shape is None or node.input(0).shape != node.input(1).shape:
        return None
    if norm is None:
        return BATCH_NORM(node.input(0), *[None] * 4, node.input(1))
    inputs, attributes = BATCH_NORM.arguments(norm)
    return BATCH_NORM(*inputs[:5], shortcut, name=norm.name, **attributes)


@pattern("Relu", op.Relu(_OWN_NORM | _IMAGE))
def relu(node: Node, norm: Node | None) -> Results:
    if norm is None:
        return BATCH_NORM(node.input(0), relu=1)
    return BATCH_NORM(*norm.inputs, name=norm.name, epsilon=norm.attribute("epsilon"), relu=1)


@pattern("pooling", ours.MaxPool2d(_PLAIN_NORM, relu=0))
def pool(node: Node, norm: Node) -> Results:
    if len(node.inputs) > 1 or readers(node.outputs[1]) or readers(node.outputs[2]):
        return None
    attributes = {**MAX_POOL_2D.arguments(node)[1], **BATCH_NORM.arguments(norm)[1]}
    return MAX_POOL_2D(*norm.inputs, name=node.name, **attributes)
