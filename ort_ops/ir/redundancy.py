"""Removes nodes that repeat another, or that compute nothing."""

from collections.abc import Callable, Hashable, Mapping

import onnx_ir

from ort_ops.ir.graph import Graph
from ort_ops.ir.rewriting import Results, eliminate_dead_code, rewrite
from ort_ops.ir.value import Node, Value, origin


def _meaning(value: Value | None) -> Hashable:
    """Equal for values that are sure to hold the same."""
    if value is None or (known := (value := origin(value)).known) is None:
        return value
    if known.dtype != object:
        return value.dtype, known.shape, known.tobytes()
    return value if None in (entries := tuple(known.flat)) else (value.dtype, known.shape, entries)


def _setting(attribute: onnx_ir.Attr) -> Hashable:
    value = attribute.value
    return (value.dtype, value.tobytes()) if attribute.type == onnx_ir.AttributeType.TENSOR else repr(value)


def eliminate_common_subexpressions(g: Graph, among: Callable[[Node], bool] = lambda node: True) -> None:
    """Of pure nodes with equal inputs and attributes, keep the first."""
    firsts: dict[Hashable, Node] = {}

    def merged(node: Node) -> Results:
        if not node.traits.is_pure or node.aliased or node.is_a("Constant", "Identity") or not among(node):
            return None
        attributes = frozenset((name, _setting(each)) for name, each in node.attributes.items())
        first = firsts.setdefault((node.key, attributes, len(node.outputs), *map(_meaning, node.inputs)), node)
        return None if first is node else first.outputs

    rewrite(g, merged)


def remove_identities(g: Graph, outputs: Mapping[str, Value]) -> dict[str, Value]:
    """Drop the nodes that only name or describe a value. Returns what the outputs have become, which are the roots."""
    sources: dict[Value, Value] = {}
    for node in g.nodes:
        if not sources.keys().isdisjoint(node.reads):
            with node.relinked():
                node.substitute(sources)
        if node.aliased or node.is_a("Identity"):
            for output, source in zip(node.outputs, node.aliased or [node.input(0)], strict=True):
                sources[output] = source
                if source.producer is not None and source.container is None:
                    source.dtype = source.dtype or output.dtype
                    source.shape = output.shape if source.shape is None else source.shape
    found = {name: sources.get(value, value) for name, value in outputs.items()}
    g.roots = set(found.values())
    eliminate_dead_code(g)
    return found
