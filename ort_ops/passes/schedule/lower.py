"""Replaces our operators with standard ones."""

from collections.abc import Sequence

import onnx_ir

from ort_ops.ir import Graph, Node, Value, rewrite
from ort_ops.ir.operator import DOMAINS


def uses_our_operators(model: onnx_ir.Model) -> bool:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return any(node.domain in DOMAINS for graph in graphs for node in graph.all_nodes())


def _decomposed(node: Node) -> Sequence[Value] | None:
    if node.operator is None:
        return None
    results = node.operator.expand(node)
    for result, output in zip(results, node.outputs, strict=True):
        result.shape = output.shape if output.shape is not None else result.shape
    return results


def lower(g: Graph) -> None:
    """Each decomposition is fitted to the shapes that are known."""
    rewrite(g, _decomposed, in_bodies=True)
