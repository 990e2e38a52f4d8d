"""What ONNX's schemas say about operators, and attributes converted to fit them."""

from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir

from ort_ops.errors import InputError, nearest
from ort_ops.ir.value import Node

_KINDS = onnx_ir.AttributeType


@cache
def find(op_type: str, domain: str, version: int | None) -> onnx.defs.OpSchema | None:
    if version is None or not onnx.defs.has(op_type, version, domain):
        return None
    return onnx.defs.get_schema(op_type, version, domain)


@cache
def defaults(op_type: str, domain: str, version: int | None) -> dict[str, Any]:
    schema = find(op_type, domain, version)
    return {
        name: onnx_ir.serde.deserialize_attribute(attribute.default_value).value
        for name, attribute in (schema.attributes.items() if schema else ())
        if attribute.default_value.type
    }


@cache
def input_kinds(op_type: str, domain: str, version: int | None) -> tuple[str, ...]:
    """The type parameter of each input, or "" if it ties nothing; the last stands for any further inputs."""
    schema = find(op_type, domain, version)
    return tuple(formal.type_str * formal.is_homogeneous for formal in schema.inputs) if schema else ()


def attribute(name: str, value: Any, schema: onnx.defs.OpSchema | None) -> onnx_ir.Attr:
    if isinstance(value, onnx_ir.Attr):
        return value if value.name == name else onnx_ir.Attr(name, value.type, value.value)
    if isinstance(value, np.ndarray):
        # The general constructor spends longer on telling types apart than a whole node takes.
        return onnx_ir.AttrTensor(name, onnx_ir.Tensor(value) if value.dtype.kind in "biuf" else onnx_ir.tensor(value))
    if isinstance(value, np.generic):
        value = value.item()
    declared: Any = schema.attributes.get(name) if schema else None
    kind = None if declared is None else _KINDS(int(declared.type))
    if kind == _KINDS.FLOAT or (kind is None and isinstance(value, float)):
        with np.errstate(over="ignore"):
            return onnx_ir.AttrFloat32(name, float(np.float32(value)))  # the value that a saved file will hold
    if kind == _KINDS.FLOATS:
        return onnx_ir.AttrFloat32s(name, [float(entry) for entry in value])
    if kind == _KINDS.INTS:
        return onnx_ir.AttrInt64s(name, [int(entry) for entry in value])
    return onnx_ir.convenience.convert_attribute(name, int(value) if isinstance(value, bool) else value, kind)


def constant_tensor(attributes: dict[str, onnx_ir.Attr]) -> onnx_ir.TensorProtocol:
    """The value of a Constant node, whichever attribute holds it."""
    ((name, given),) = attributes.items()
    if name == "value":
        return given.value
    if name.startswith("value_string"):
        return onnx_ir.StringTensor(np.char.encode(np.array(given.value, dtype=str), "utf-8"))
    return onnx_ir.tensor(np.array(given.value, dtype=np.float32 if name.startswith("value_float") else np.int64))


def check_signature(node: Node, schema: onnx.defs.OpSchema) -> None:
    if not schema.min_input <= len(node.inputs) <= schema.max_input:
        raise InputError(f"{node}: takes {schema.min_input} to {schema.max_input} inputs, but has {len(node.inputs)}.")
    for name in node.attributes.keys() - schema.attributes.keys() if node.attributes else ():
        raise InputError(f"{node} has no attribute {name!r}. {nearest(name, schema.attributes)}")
