"""Names a transformer's products by their places, as transformers would, for files that have lost the names."""

from collections.abc import Callable, Collection, Iterable, Iterator

import onnx_ir

from ort_ops.passes import globs
from ort_ops.passes.model.edits import is_op, maker

_ATTENTIONS = ("Attention", "GroupQueryAttention", "MultiHeadAttention")
_BARRIERS = ("Shape", "Size", "Softmax", "MatMul", *_ATTENTIONS)
_MOST_VISITED = 64  # nodes between a product and what gives it its role
Nodes = Collection[onnx_ir.Node]


def _nearest(start: Iterable[onnx_ir.Node | None], step: Callable, is_wanted: Callable) -> onnx_ir.Node | None:
    pending = [node for node in start if node is not None]
    for node in pending:
        if is_wanted(node):
            return node
        if node.op_type not in _BARRIERS and len(pending) < _MOST_VISITED:
            pending += [each for each in dict.fromkeys(step(node)) if each is not None and each not in pending]
    return None


def _before(value: onnx_ir.Value | None, is_wanted: Callable) -> onnx_ir.Node | None:
    def makers(node: onnx_ir.Node) -> Iterator[onnx_ir.Node | None]:
        return (each.producer() for each in node.inputs if each is not None)

    return None if value is None else _nearest([value.producer()], makers, is_wanted)


def _after(node: onnx_ir.Node, is_wanted: Callable) -> onnx_ir.Node | None:
    return _nearest(node.successors(), onnx_ir.Node.successors, is_wanted)


def _attention(node: onnx_ir.Node, products: Nodes) -> dict[str, onnx_ir.Node | None]:
    last, operands = node, list(node.inputs[:3])
    if is_op(node, "Softmax"):
        scores = _before(node.inputs[0], lambda each: is_op(each, "MatMul"))
        mixing = _after(node, lambda each: is_op(each, "MatMul"))
        if scores is None or mixing is None or scores in products or mixing in products:
            return {}
        last, operands = mixing, [*scores.inputs, mixing.inputs[1]]
    elif node.op_type not in _ATTENTIONS:
        return {}
    sources = [_before(operand, products.__contains__) for operand in operands]
    names = ("q_proj", "k_proj", "v_proj") if len({*sources} - {None}) > 1 else ("qkv_proj",)
    return {**dict(zip(names, sources, strict=False)), "o_proj": _after(last, products.__contains__)}


def _is_result_of(product: onnx_ir.Node, value: onnx_ir.Value | None) -> bool:
    """With or without a bias or an adapter."""
    while (node := maker(value, "Add")) is not None:
        value = node.inputs[0]
    return value is product.outputs[0]


def _gated_mlp(node: onnx_ir.Node, products: Nodes) -> dict[str, onnx_ir.Node | None]:
    """down(activation(gate(x)) * up(x))"""
    for gated, plain in (node.inputs, node.inputs[::-1]) if is_op(node, "Mul") else ():
        gate, up = _before(gated, products.__contains__), _before(plain, products.__contains__)
        if gate is None or up is None or gate is up or gate.inputs[0] is not up.inputs[0]:
            continue
        if _is_result_of(up, plain) and not _is_result_of(gate, gated):
            return {"gate_proj": gate, "up_proj": up, "down_proj": _after(node, products.__contains__)}
    return {}


def modules_by_structure(graph: onnx_ir.Graph, products: Nodes) -> dict[onnx_ir.Node, str]:
    """A quantiser drops a product's own metadata, but leaves that of the nodes around it."""
    found = {}
    for kind, members_at in (("self_attn", _attention), ("mlp", _gated_mlp)):
        blocks = [(node, members) for node in graph if (members := members_at(node, products))]
        for number, (node, members) in enumerate(blocks):
            path = globs.module_of(node.metadata_props) or f"layers.{number}.{kind}"
            found.update({member: f"{path}.{role}" for role, member in members.items() if member is not None})
    return found
