"""Switches off the training behaviour that a model may have been exported with."""

import onnx_ir

from ort_ops.passes.model import edits


def to_inference_mode(model: onnx_ir.Model) -> None:
    """Make Dropout pass its input on, and BatchNormalization use its running statistics."""
    editor = edits.Editor(model)
    for node in list(edits.all_nodes(model)):
        if edits.is_op(node, "Dropout") and edits.stored(flag := (*node.inputs, None, None)[2]) is not None:
            node.resize_inputs(2)
            editor.discard(flag)
        elif edits.is_op(node, "BatchNormalization"):
            node.attributes.pop("training_mode", None)
            assert node.graph is not None
            for position, output in enumerate(node.outputs[1:]):
                if output.uses() or output.is_graph_output():
                    same = onnx_ir.Value(name=output.name, type=output.type, shape=output.shape)
                    node.graph.insert_after(
                        node, onnx_ir.node("Identity", [node.inputs[3 + position % 2]], outputs=[same])
                    )
                    output.replace_all_uses_with(same, replace_graph_outputs=True)
            node.resize_outputs(1)
