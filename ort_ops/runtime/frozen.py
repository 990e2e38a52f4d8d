"""Frozen weights: each is held once, in the type in which it is used, for all the sessions of a run."""

from collections.abc import Callable

import onnx_ir

from ort_ops.ir import INTERNAL_DOMAIN, Graph, Node, Results, Value, dtypes, origin, rewrite

_SHARED_TYPES = (*dtypes.FLOATS, onnx_ir.DataType.INT8, onnx_ir.DataType.UINT8)
_SMALLEST_SHARED = 4096


def _convert_once(g: Graph) -> None:
    """A cast of a frozen weight becomes a weight of its own, which is made when it is first read."""
    widened: dict[Value, Value] = {}  # and the weight that each holds exactly

    def convert(node: Node) -> Results:
        if not node.is_a("Cast") and not node.is_a("Narrow", domain=INTERNAL_DOMAIN):
            return None
        source, dtype = origin(node.input(len(node.inputs) - 1)), node.output.dtype
        source = widened.get(source, source)
        if (tensor := g.initializers.get(source)) is None or tensor.size < _SMALLEST_SHARED:
            return None
        if dtype is None or not {dtype, tensor.dtype}.issubset(dtypes.FLOATS):
            return None
        if dtype == tensor.dtype:
            return source
        if (name := f"{source.name}/{dtypes.show(dtype)}") not in g.named:
            shape = onnx_ir.Shape(tensor.shape.numpy())
            lazy = onnx_ir.LazyTensor(
                lambda: onnx_ir.Tensor(tensor.numpy().astype(dtype.numpy())), dtype, shape, name=name
            )
            g.add_initializer(name, lazy)
        if dtype.itemsize > tensor.dtype.itemsize:
            widened[g.named[name]] = source
        return g.named[name]

    rewrite(g, convert)


def take_frozen(g: Graph, suits: Callable[[Value], bool] = lambda value: True) -> dict[str, onnx_ir.TensorProtocol]:
    """Turn the large frozen weights into inputs, and return what to feed them."""
    _convert_once(g)
    taken = {}
    for value, tensor in list(g.initializers.items()):
        if tensor.dtype in _SHARED_TYPES and tensor.size >= _SMALLEST_SHARED and value.uses and suits(value):
            g.inputs[str(value.name)], taken[str(value.name)] = value, g.initializers.pop(value)
    return taken
