"""Makes every float a float32. WebGPU has no float64, and WebAssembly no arithmetic in half types."""

import numpy as np
import onnx_ir

from ort_ops.errors import ModelError
from ort_ops.ir import Graph, Node, Value, all_nodes, dtypes, rewrite

_OTHERS = (dtypes.DOUBLE, *dtypes.HALVES)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "stash_type", "output_datatype")


def as_float32(array: np.ndarray) -> np.ndarray:
    """A finite number stays finite: models mask with the lowest one."""
    wide, largest = array.astype(np.float64), np.finfo(np.float32).max
    return np.where(np.isinf(wide), wide, np.clip(wide, -largest, largest)).astype(np.float32)


def _retype(value: Value) -> None:
    if value.dtype not in _OTHERS:
        return
    if value.container is not None:
        raise ModelError(f"runtime='web' has no sequences of {dtypes.show(value.dtype)}. Convert the model to float32.")
    value.dtype, value.known = dtypes.FLOAT, None if value.known is None else as_float32(value.known)


def _retyped(attribute: onnx_ir.Attr) -> onnx_ir.Attr:
    if attribute.type == onnx_ir.AttributeType.TENSOR and attribute.value.dtype in _OTHERS:
        return onnx_ir.AttrTensor(attribute.name, onnx_ir.Tensor(as_float32(attribute.value.numpy())))
    if (
        attribute.name in _TYPE_ATTRIBUTES
        and attribute.type == onnx_ir.AttributeType.INT
        and attribute.value in _OTHERS
    ):
        return onnx_ir.AttrInt64(attribute.name, int(dtypes.FLOAT))
    return attribute


def _without_cast(node: Node) -> Value | None:
    return node.input(0) if node.is_a("Cast") and node.input(0).dtype == node.output.dtype == dtypes.FLOAT else None


def use_float32(g: Graph) -> None:
    for node in all_nodes(g.nodes):
        node.attributes = {name: _retyped(attribute) for name, attribute in node.attributes.items()}
        for value in (*node.outputs, *(each for body in node.bodies.values() for each in body.inputs)):
            _retype(value)
    for value in g.inputs.values():
        _retype(value)
    later, g.nodes = g.nodes, []
    for value, tensor in list(g.initializers.items()):
        if value.dtype in _OTHERS:
            name, is_half = str(value.name), value.dtype in dtypes.HALVES
            del g.initializers[value], g.named[name]
            _retype(value)
            value.name = None
            if is_half:  # it stays small in the file
                stored = g.add_initializer(name, tensor)
            else:
                stored = g.add_initializer(f"{name}/float32", onnx_ir.Tensor(as_float32(tensor.numpy())))
            g.replace_all_uses({value: stored.astype(dtypes.FLOAT)})
    g.nodes += later
    rewrite(g, _without_cast, in_bodies=True)
