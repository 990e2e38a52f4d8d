"""Folds the Add, Relu and MaxPool2d that follow a BatchNorm into it."""

from collections.abc import Sequence

from ort_ops.graph.operator import INTERNAL_DOMAIN
from ort_ops.graph.value import Node, Value
from ort_ops.ops.batch_norm import BATCH_NORM
from ort_ops.ops.max_pool2d import MAX_POOL_2D
from ort_ops.passes.recognise.view import View, made_by


def _own_norm(view: View, value: Value) -> Node | None:
    """The BatchNorm that makes the value, if only one node reads it."""
    return made_by(value, "BatchNorm", domain=INTERNAL_DOMAIN) if view.only_reader(value) is not None else None


def _is_ours(value: Value) -> bool:
    return made_by(value, "BatchNorm", "Conv2d", "MaxPool2d", domain=INTERNAL_DOMAIN) is not None


def _add(view: View, first: Value, second: Value) -> Sequence[Value] | None:
    if first.shape is None or first.shape != second.shape:
        return None
    for main, residual in ((first, second), (second, first)):
        if (norm := _own_norm(view, main)) and norm.optional(5) is None and not norm.attribute("relu"):
            inputs, attributes = BATCH_NORM.arguments(norm)
            return BATCH_NORM(*inputs[:5], residual, name=norm.name, **attributes)
    return BATCH_NORM(first, *[None] * 4, second) if _is_ours(first) or _is_ours(second) else None


def _relu(view: View, x: Value) -> Sequence[Value] | None:
    if norm := _own_norm(view, x):
        return BATCH_NORM(*norm.inputs, name=norm.name, epsilon=norm.attribute("epsilon"), relu=1)
    return BATCH_NORM(x, relu=1) if _is_ours(x) else None


def _pool(view: View, node: Node) -> Sequence[Value] | None:
    norm = _own_norm(view, node.input(0))
    if norm is None or norm.optional(5) is not None or len(node.inputs) > 1 or node.attribute("relu"):
        return None
    if view.readers(node.outputs[1]) or view.readers(node.outputs[2]):
        return None
    attributes = {**MAX_POOL_2D.arguments(node)[1], **BATCH_NORM.arguments(norm)[1]}
    return MAX_POOL_2D(*norm.inputs, name=node.name, **attributes)


def norm_tails(view: View, node: Node) -> Sequence[Value] | None:
    kind = (node.domain, node.op_type)
    if kind == ("", "Add"):
        return _add(view, node.input(0), node.input(1))
    if kind == ("", "Relu"):
        return _relu(view, node.input(0))
    return _pool(view, node) if kind == (INTERNAL_DOMAIN, "MaxPool2d") else None
