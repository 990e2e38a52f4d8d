"""The maps that ZipMap gives. onnx_ir has no such type, so it waits in the output's metadata while a model is open."""

import onnx
import onnx_ir

_KEY = "ort_ops.map_type"
REFUSAL = (
    "gives its probabilities as maps, through ZipMap, which only a Trainer takes. "
    'Export it with options={"zipmap": False}.'
)


def without_types(model: onnx.ModelProto) -> onnx.ModelProto:
    if not (names := {node.output[0] for node in model.graph.node if node.op_type == "ZipMap" and node.output}):
        return model
    (copy := onnx.ModelProto()).CopyFrom(model)
    for value in (value for value in (*copy.graph.output, *copy.graph.value_info) if value.name in names):
        value.metadata_props.add(key=_KEY, value=value.type.SerializeToString().hex())
        value.ClearField("type")
    return copy


def are_in(model: onnx_ir.Model) -> bool:
    return any(_KEY in value.metadata_props for value in model.graph.outputs)


def restore_types(model: onnx.ModelProto) -> None:
    for value in (*model.graph.output, *model.graph.value_info):
        for entry in [entry for entry in value.metadata_props if entry.key == _KEY]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)
