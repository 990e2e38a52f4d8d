"""Replaces our operators with standard ones."""

from collections.abc import Sequence

import onnx_ir as ir

from ort_ops.graph.operator import DOMAINS
from ort_ops.graph.registry import OPERATORS
from ort_ops.graph.value import Node, Value
from ort_ops.passes.normalise import normalise


def uses_our_operators(model: ir.Model) -> bool:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return any(node.domain in DOMAINS for graph in graphs for node in graph.all_nodes())


def _decomposed(node: Node) -> Sequence[Value]:
    operator = OPERATORS.get((node.domain, node.op_type))
    if operator is None:
        return node.outputs
    results = operator.expand(node)
    for result, output in zip(results, node.outputs, strict=True):
        result.shape = output.shape if output.shape is not None else result.shape
    return results


def lower(model: ir.Model) -> ir.Model:
    """The same model in standard operators, each decomposition fitted to the shapes that are known."""
    program = normalise(model, _decomposed)
    return program.export(program.outputs)


def with_functions(model: ir.Model) -> ir.Model:
    """The same model, checked, and carrying a function for each use of our operators."""
    program = normalise(model)
    return program.export(program.outputs)
