"""Restates a model that computes in a half type in float32, so that `precision` alone says where it rounds."""

import numpy as np
import onnx_ir

from ort_ops.ir import dtypes
from ort_ops.passes.model import edits


def half_type(model: onnx_ir.Model) -> onnx_ir.DataType | None:
    """The one that it computes in, and does not merely store weights in."""
    for value in model.graph.initializers.values():
        dtype = value.const_value and value.const_value.dtype
        if dtype in dtypes.HALVES and not all(edits.is_op(node, "Cast") for node in value.consumers()):
            return dtype
    return None


def widen(model: onnx_ir.Model) -> None:
    """In place. The weights keep their types, and are read through casts."""
    graph, wide = model.graph, dtypes.FLOAT
    for node in graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if edits.is_op(node, "Cast") and name == "to" and attribute.value in dtypes.HALVES:
                node.attributes[name] = onnx_ir.AttrInt64(name, wide)
            elif attribute.type == onnx_ir.AttributeType.TENSOR and attribute.value.dtype in dtypes.HALVES:
                widened = onnx_ir.Tensor(attribute.value.numpy().astype(np.float32))
                node.attributes[name] = onnx_ir.AttrTensor(name, widened)
        for value in (value for value in node.outputs if value.dtype in dtypes.HALVES):
            value.type = onnx_ir.TensorType(wide)
    editor, first = edits.Editor(model), graph[0]
    for value in dict.fromkeys((*graph.inputs, *graph.initializers.values())):
        if value.const_value is None and value.dtype in dtypes.HALVES:
            value.type = onnx_ir.TensorType(wide)
        elif value.const_value is not None and value.const_value.dtype in dtypes.HALVES:
            uses, cast = list(value.uses()), editor.add(first, str(value.name), "Cast", value, to=int(wide))
            for node, index in uses:
                node.replace_input_with(index, cast)
