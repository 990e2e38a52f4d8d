"""Converts between what a value knows about itself and ONNX's TypeProto."""

from collections.abc import Callable

import onnx

from ort_ops.ir import dims
from ort_ops.ir.dims import Dim, Symbol
from ort_ops.ir.dtypes import DataType
from ort_ops.ir.value import Value


def _innermost(proto: onnx.TypeProto) -> onnx.TypeProto:
    while (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        proto = getattr(proto, kind).elem_type
    return proto


def write(value: Value, keep: Callable[[Symbol], bool] = lambda symbol: True) -> onnx.TypeProto:
    """The value's type, naming only the symbols that `keep` accepts."""
    if value.container is not None:
        return value.container
    if value.dtype is None:
        return onnx.TypeProto()
    if value.shape is None:
        return onnx.helper.make_tensor_type_proto(value.dtype, None)
    shape = [dim if isinstance(dim, int) else dim.name if keep(dim) else None for dim in value.shape]
    return onnx.helper.make_tensor_type_proto(value.dtype, shape)


def read(proto: onnx.TypeProto, value: Value, lookup: Callable[[str], Dim] = lambda name: dims.fresh()) -> Value:
    """Give the value this type; `lookup` resolves named dimensions."""
    element = _innermost(proto).tensor_type
    value.dtype = DataType(element.elem_type) if element.elem_type else None
    if proto.WhichOneof("value") not in ("tensor_type", None):
        value.container = onnx.TypeProto()
        value.container.CopyFrom(proto)
        # The elements of a sequence may differ in size, so only their rank is kept.
        for dim in _innermost(value.container).tensor_type.shape.dim:
            dim.Clear()
    elif element.HasField("shape"):
        value.shape = tuple(
            dims.of_input(dim.dim_value) if dim.HasField("dim_value") else lookup(dim.dim_param)
            for dim in element.shape.dim
        )
    return value


def without_shape(container: onnx.TypeProto) -> onnx.TypeProto:
    bare = onnx.TypeProto()
    bare.CopyFrom(container)
    if _innermost(bare).HasField("tensor_type"):
        _innermost(bare).tensor_type.ClearField("shape")
    return bare
