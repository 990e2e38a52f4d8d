"""Reads the model that is to train, and brings it into the form that the edits and an export start from."""

import os
from pathlib import Path

import onnx
import onnx_ir
from onnx_ir.passes import common as ir_passes

from ort_ops.errors import ModelError
from ort_ops.ir import dtypes, schemas
from ort_ops.ir.operator import DOMAINS
from ort_ops.ir.table import RULES
from ort_ops.onnx_io import files, folders
from ort_ops.onnx_io.base import Base
from ort_ops.onnx_io.folders import Folder
from ort_ops.passes.model import edits, parts, sharing, subgraph_weights
from ort_ops.passes.model.inference_mode import to_inference_mode
from ort_ops.step import layout


def load_for_training(source: files.ModelSource, inline: bool) -> tuple[onnx_ir.Model, Base | None, Folder | None]:
    """The model, with the files of a folder joined, and where it came from."""
    if isinstance(source, onnx.ModelProto):  # the caller may go on to change it
        original, source = source, onnx.ModelProto()
        source.CopyFrom(original)
    if not isinstance(source, str | os.PathLike):
        return _readied(files.load(source), inline), None, None
    folder = folders.read(Path(source)) if folders.is_folder(source) else None
    base, models = Base.load(Path(source), folder.models if folder else [])
    readied = [_readied(model, inline) for model in models]
    return parts.join(dict(zip(base.models, readied, strict=True))) if folder else readied[0], base, folder


def _readied(model: onnx_ir.Model, inline: bool) -> onnx_ir.Model:
    if layout.is_step(model.metadata_props):
        raise ModelError("This is already a training step. Pass the model that it was made from.")
    _check_outline(model)
    files.sort(model)
    if model.ir_version < 4:  # where every initializer had to be an input as well
        ir_passes.RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
    inline = inline or subgraph_weights.are_in_functions(model)
    if model.functions and (inline or any(edits.is_op(node, "BatchNormalization") for node in edits.all_nodes(model))):
        ir_passes.InlinePass(lambda each: each.domain not in DOMAINS and (each.domain, each.name) not in RULES)(model)
    subgraph_weights.lift(model)
    _lift_constants(model)
    to_inference_mode(model)
    sharing.separate_statistics(model)
    return model


def _check_outline(model: onnx_ir.Model) -> None:
    """What the edits below take for granted."""
    if not model.graph.outputs:
        raise ModelError("The model has no outputs. Export it again.")
    for node in edits.all_nodes(model):
        schema = schemas.find(node.op_type, node.domain, model.opset_imports.get(node.domain))
        if schema is not None and len(node.inputs) < schema.min_input:
            raise ModelError(
                f"The model is not valid: {node.op_type} '{node.name or ''}' has {len(node.inputs)} inputs, "
                f"but needs {schema.min_input}. Export it again."
            )


def _lift_constants(model: onnx_ir.Model) -> None:
    """Some converters write every weight as a Constant node."""

    def could_train(tensor: onnx_ir.TensorProtocol | None) -> bool:
        return tensor is not None and tensor.dtype in dtypes.FLOATS and len(tensor.shape) > 0

    if model.producer_name == "ort-ops" or any(could_train(v.const_value) for v in model.graph.initializers.values()):
        return
    editor = edits.Editor(model)
    for node in [node for node in model.graph if edits.is_op(node, "Constant")]:
        tensor = edits.stored(node.outputs[0])
        if tensor is not None and could_train(tensor) and not node.outputs[0].is_graph_output():
            editor.materialise(node, tensor)
