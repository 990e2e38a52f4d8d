"""The function bodies that ONNX's schemas give for some operators, as expansions."""

from collections.abc import Callable, Sequence

import onnx
import onnx_ir

from ort_ops.errors import GradientError
from ort_ops.ir import Node, Value, schemas, type_protos
from ort_ops.ir.table import Expansion
from ort_ops.onnx_io.importer import Importer


def _schema(node: Node) -> onnx.defs.OpSchema | None:
    return schemas.find(node.op_type, node.domain, node.builder.opsets.get(node.domain))


def find(node: Node) -> Expansion | None:
    schema = _schema(node)
    return expand if schema is not None and _versions(schema, node) else None


def _versions(schema: onnx.defs.OpSchema, node: Node) -> list[int]:
    offered = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined]
    return [version for version in offered if version <= node.builder.opsets[node.domain]]


def _body(schema: onnx.defs.OpSchema, node: Node, attributes: dict[str, onnx_ir.Attr]) -> bytes:
    version = max(_versions(schema, node))
    if version in schema.function_opset_versions:  # type: ignore[attr-defined]
        return schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend("" if value is None else f"in{index}" for index, value in enumerate(node.inputs))
    proto.output.extend(f"out{index}" for index in range(len(node.outputs)))
    proto.attribute.extend(map(onnx_ir.serde.serialize_attribute, attributes.values()))
    types = [
        (onnx.TypeProto() if value is None else type_protos.write(value)).SerializeToString() for value in node.inputs
    ]
    return schema.get_context_dependent_function_with_opset_version(version, proto.SerializeToString(), types)  # type: ignore[attr-defined]


def expand(
    node: Node, rewrite: Callable[[Node], Sequence[Value]] = lambda node: node.outputs
) -> Sequence[Value | None]:
    """Add the body of the node's operator to the graph."""
    schema = _schema(node)
    if schema is None:
        raise GradientError("the model's opset has no such operator")
    defaults = {
        name: onnx_ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    }
    attributes = {**defaults, **node.attributes}
    body = _body(schema, node, attributes)
    if not body:
        raise GradientError("ONNX gives no function body for these inputs; declare the model's input types and shapes")
    proto = onnx.FunctionProto.FromString(body)
    del proto.output[len(node.outputs) :]  # a body lists optional outputs even where it does not make them
    importer = Importer(node.builder, node.builder.opsets[""], rewrite=rewrite)
    return importer.call(onnx_ir.serde.deserialize_function(proto), node.inputs, attributes, node.name or node.op_type)
