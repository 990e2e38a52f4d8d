"""Adds new nodes to a model as it stands, in its own opset, so that it still runs where it was deployed."""

from collections.abc import Sequence
from typing import Any

import onnx_ir
from onnx_ir.passes import common as ir_passes

from ort_ops.ir import Node, Value, contents, live_nodes, schemas
from ort_ops.ir.graph import RELEASED
from ort_ops.passes.model import edits
from ort_ops.passes.program import Program

# The opset in which each operator's last input stopped being an attribute.
_WERE_ATTRIBUTES = {
    **dict.fromkeys(("ReduceMax", "ReduceMean"), (18, "axes")),
    **dict.fromkeys(("ReduceSum", "Unsqueeze"), (13, "axes")),
    "Dropout": (12, "ratio"),
}
_FIRST_OPSETS = {"Equal": 11, "Gather": 11, "Max": 8}  # for floats, negative indices and broadcasting


def graft(program: Program, added: Sequence[Node], output: Value) -> onnx_ir.Model | None:
    """The source model with this as its only output. None if its opset or its named values do not suffice."""
    model, g = program.source.clone(), program.builder
    graph, opset = model.graph, model.opset_imports.get("", 0)
    stored = {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
    stored |= {value.name: value for node in graph for value in node.outputs}
    if (clash := stored.pop(output.name, None)) is not None:
        clash.name = next(name for name in reversed(g.named) if name.startswith(RELEASED))
        stored[clash.name] = clash
    editor, nodes = edits.Editor(model), live_nodes(added, [output])[0]
    written: dict[Value | None, Any] = {None: None}

    def read(value: Value) -> onnx_ir.Value | None:
        if value in written or value.name in stored:
            return written[value] if value in written else stored[value.name]
        if value in g.initializers:
            return editor.initializer(str(value.name), g.initializers[value])
        return write(value.producer) if value.producer is not None and value.producer.is_a("Constant") else None

    def write(node: Node) -> onnx_ir.Value | None:
        inputs, attributes = [value for value in node.inputs if value is not None], dict[str, Any](node.attributes)
        since, setting = _WERE_ATTRIBUTES.get(node.op_type, (0, ""))
        if opset < since:
            last = inputs.pop()
            attributes[setting] = contents.integers(last) or float(last.known)  # type: ignore[arg-type]
        operands = [*map(read, inputs)]
        if None in operands or not schemas.find(node.op_type, "", opset) or opset < _FIRST_OPSETS.get(node.op_type, 0):
            return None
        name = editor.fresh(node.name or f"head/{node.op_type}")
        result = written[node.output] = onnx_ir.Value(name=node.output.name or editor.fresh(f"{name}_output"))
        graph.append(onnx_ir.node(node.op_type, operands, attributes, outputs=[result], name=name))
        return result

    if not all(node.is_a("Constant") or write(node) for node in nodes):
        return None
    graph.outputs[:] = [result := written[output]]
    public = {size for value in g.inputs.values() for size in value.shape or () if "?" not in str(size)}
    sizes = [size if isinstance(size, int) else size.name if size in public else None for size in output.shape or ()]
    result.dtype, result.shape = output.dtype, onnx_ir.Shape(sizes)
    ir_passes.RemoveUnusedNodesPass()(model)
    if model.ir_version < 4:  # where every initializer must be an input as well
        graph.inputs[:] = [value for value in graph.inputs if value.const_value is None]
        graph.inputs.extend(graph.initializers.values())
    return model
