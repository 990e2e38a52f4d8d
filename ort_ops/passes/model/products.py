"""Finds a model's products with a stored matrix, float or quantised."""

from dataclasses import dataclass

import numpy as np
import onnx_ir

from ort_ops.ir import dtypes
from ort_ops.ops.dequantise import BITS, DEQUANTISE
from ort_ops.passes.model import edits
from ort_ops.passes.model.edits import is_op, maker


@dataclass(frozen=True)
class Matrix:
    """The initializer behind an operand."""

    value: onnx_ir.Value
    tensor: onnx_ir.TensorProtocol
    transposed: bool
    dtype: onnx_ir.DataType  # in which it is used


@dataclass(frozen=True, eq=False)
class Product:
    node: onnx_ir.Node
    reader: onnx_ir.Node  # its first input is the float activation
    result: onnx_ir.Value
    matrix: Matrix
    shape: tuple[int, ...]  # inputs, outputs, and a convolution's window
    dtype: onnx_ir.DataType


def stored_matrix(value: onnx_ir.Value | None) -> Matrix | None:
    transposed, dtype = False, None
    while (node := maker(value, "Identity", "Cast", "Transpose", "DequantizeLinear")) is not None:
        if node.op_type == "Transpose":
            transposed ^= list(node.attributes.get_ints("perm", (1, 0))) == [1, 0]
        elif node.op_type == "Cast":
            dtype = dtype or onnx_ir.DataType(node.attributes.get_int("to", 0))
        elif node.op_type == "DequantizeLinear" and (scale := edits.stored(node.inputs[1])) is not None:
            dtype = dtype or scale.dtype
        value = node.inputs[0]
    if value is None or value.const_value is None or not value.is_initializer():
        return None
    return Matrix(value, value.const_value, transposed, dtype or value.const_value.dtype)


def _is_permuted(value: onnx_ir.Value | None) -> bool:
    while (node := maker(value, "Identity", "Cast", "DequantizeLinear")) is not None:
        value = node.inputs[0]
    return maker(value, "Transpose") is not None


def _only_reader(value: onnx_ir.Value, op_type: str) -> onnx_ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and is_op(readers[0], op_type) else None


def product_of(node: onnx_ir.Node) -> Product | None:
    """The node as the product of an activation and a stored matrix, if it is one."""
    if len(node.inputs) < 2 or (matrix := stored_matrix(node.inputs[1])) is None:
        return None
    result, shape = node.outputs[0], tuple(matrix.tensor.shape.numpy())
    if node.op_type == "MatMulNBits" and (scales := edits.stored(node.inputs[2])) is not None:
        sizes = tuple(node.attributes[name].as_int() for name in "KN")
        return Product(node, node, result, matrix, sizes, scales.dtype)
    if is_op(node, "Conv") and len(shape) > 2 and matrix.dtype in dtypes.FLOATS:
        # A grouped layer has few weights of its own. And a transposed kernel could not be merged into.
        is_plain = node.attributes.get_int("group", 1) == 1 and not _is_permuted(node.inputs[1])
        return Product(node, node, result, matrix, (shape[1], shape[0], *shape[2:]), matrix.dtype) if is_plain else None
    if len(shape) != 2:
        return None
    shape = shape[::-1] if matrix.transposed != bool(node.attributes.get_int("transB", 0)) else shape
    if is_op(node, "MatMul", "Gemm") and matrix.dtype in dtypes.FLOATS:
        return Product(node, node, result, matrix, shape, matrix.dtype)
    if node.op_type == "DynamicQuantizeMatMul":
        return Product(node, node, result, matrix, shape, dtypes.FLOAT)
    if is_op(node, "MatMulInteger") and (quantiser := maker(node.inputs[0], "DynamicQuantizeLinear")) is not None:
        cast = _only_reader(result, "Cast")
        if cast is not None and (rescale := _only_reader(cast.outputs[0], "Mul")) is not None:
            return Product(node, quantiser, rescale.outputs[0], matrix, shape, dtypes.FLOAT)
    return None


def contents(product: Product) -> np.ndarray | None:
    """The matrix as [inputs, outputs], if it is float or in MatMulNBits' blocks."""
    node, matrix = product.node, product.matrix
    if is_op(node, "MatMul", "Gemm") and matrix.tensor.dtype in dtypes.FLOATS:
        is_turned = matrix.transposed != bool(node.attributes.get_int("transB", 0))
        array = matrix.tensor.numpy().astype(np.float32) * np.float32(node.attributes.get_float("alpha", 1.0))
        return array.T if is_turned else array
    scales, zeros, groups = (None if x is None else edits.stored(x) for x in (*node.inputs[2:5], None, None, None)[:3])
    bits, (depth, width, *_) = node.attributes.get_int("bits", 4), product.shape
    if node.op_type != "MatMulNBits" or scales is None or groups is not None or bits not in BITS:
        return None
    table, points = scales.numpy().astype(np.float32).reshape(width, -1), zeros and zeros.numpy().reshape(width, -1)
    ports = (None, points) if points is None or points.dtype == np.uint8 else (points.astype(np.float32), None)  # type: ignore[union-attr]
    return DEQUANTISE.reference(None, matrix.tensor.numpy().reshape(*table.shape, -1), table, *ports, bits, depth)[0].T
