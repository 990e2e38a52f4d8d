"""Finds what exporters write for our operators, and puts the operators there."""

from collections.abc import Sequence

import onnx_ir as ir

from ort_ops.graph.export import live_nodes
from ort_ops.graph.value import Node, Value
from ort_ops.passes.fuse import repeats, robust_losses
from ort_ops.passes.normalise import normalise
from ort_ops.passes.splice import splice

_FINDERS = (robust_losses.find, repeats.find)


def fuse(model: ir.Model) -> tuple[ir.Model, list[str]]:
    """The model with each pattern of its main graph replaced, and a sentence for each change."""
    program = normalise(model)
    g = program.builder
    # Every pattern is found before any is replaced, since a replacement hides the nodes behind it.
    matches = {node: match for node in g.nodes if not node.domain for find in _FINDERS if (match := find(node))}
    results: dict[Node, Value] = {}

    def replace(node: Node) -> Sequence[Value] | None:
        if node in matches:
            results[node] = matches[node].build()
        return [results[node]] if node in results else None

    splice(g, replace)
    needed = live_nodes(g.nodes, program.outputs.values())[1]
    changes = [f"'{node.output.name}': {matches[node].summary}" for node, result in results.items() if result in needed]
    return program.export(program.outputs), changes
