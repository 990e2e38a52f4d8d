"""Finds what exporters write for our operators, and puts the operators there."""

import onnx_ir

from ort_ops.ir import eliminate_dead_code, first_of, rewrite
from ort_ops.onnx_io.export import WEIGHT_MARK
from ort_ops.passes.fuse import repeats, robust_losses
from ort_ops.passes.program import import_model

# A loss that is summed goes first, since its last node alone would hide the others.
_SWEEPS = [[robust_losses.reduced], [robust_losses.elementwise, repeats.by_counts, repeats.by_one_count]]


def fuse(model: onnx_ir.Model) -> tuple[onnx_ir.Model, list[str]]:
    """The model with each pattern of its main graph replaced, and a sentence for each change."""
    program = import_model(model)
    g = program.builder
    for value, tensor in g.initializers.items():
        if WEIGHT_MARK in tensor.metadata_props:
            value.known = None  # no pattern may take a weight for a constant
    eliminate_dead_code(g)
    names = {node: node.output.name for node in g.nodes}
    for patterns in _SWEEPS:
        rewrite(g, first_of(*patterns))
    said = ((name, g.remarks[node]) for node, name in names.items() if node in g.remarks)
    return program.export(program.outputs), [f"'{name}': {each.text}" for name, each in said if not each.is_miss]
