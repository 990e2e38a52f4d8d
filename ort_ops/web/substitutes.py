"""Stands in for the operators that WebGPU lacks, or that are slow on a CPU.

ONNX Runtime would run the former on the CPU, and copy their operands there and back.
"""

from functools import reduce
from typing import Any

import numpy as np

from ort_ops.ir import Node, Results, Value, dtypes, idioms, made_by, origin, pattern, windows
from ort_ops.ir.formulas import op
from ort_ops.ops.seeded_dropout import PRIME
from ort_ops.web.integers import INT32, is_small

_UINT32 = dtypes.DataType.UINT32


def _is_product(x: Value, sums: int = 2) -> bool:
    """Whether a layer's gradient made this. An infinity in it is then a fault, wherever it stands."""
    while node := made_by(x, "Reshape", "Slice", "Pad", "Transpose", "Gather"):
        x = node.input(0)
    if sums and (node := made_by(x, "Add")):
        return any(_is_product(node.input(index), sums - 1) for index in (0, 1))
    return made_by(x, "Conv", "ConvTranspose", "Gemm", "MatMul") is not None


@pattern("Relu", lambda test, x: op.Where(op.LessOrEqual(test, 0), 0, x))
def _where_positive(node: Node, test: Value, x: Value) -> Value | None:
    if x.dtype != dtypes.FLOAT or x.shape is None or x.rank != node.output.rank:
        return None
    if origin(test) is origin(x):
        return x.builder.Relu(x)
    return x * (test > 0).astype(x) if _is_product(x) else None


@pattern("dropout's hash", lambda x, key: op.Mod(x * x + key, PRIME))
def _square_modulo_prime(node: Node, x: Value, key: Value) -> Value | None:
    """By halves of 16 bits, in uint32, where 2^31 counts as 1. Products wrap around, and differences undo that."""
    if node.is_imported:  # a model's own operands may have any size
        return None
    g = x.builder

    def reduced(below_two_primes: Value) -> Value:
        return g.Min(below_two_primes, below_two_primes - PRIME)

    x, key = (each.astype(INT32).astype(_UINT32) for each in (x, key))
    high = x / 2**16
    low = x - high * 2**16
    cross = high * low
    total = reduced(high * high * 2 + (cross * 2**17 - cross / 2**14 * PRIME))
    return reduced(reduced(total + reduced(low * low)) + key).astype(INT32).astype(dtypes.INT64)


@pattern("MaxPool", op.MaxPool(storage_order=0))
def _pooling_indices(node: Node) -> Results:
    """The first tap of each window that sees its maximum."""
    g, x = node.builder, node.input(0)
    if len(node.outputs) < 2 or x.dtype != dtypes.FLOAT:
        return None
    y = g.node("MaxPool", [x], node.attributes, name=node.name).output
    if not node.outputs[1].uses and node.outputs[1] not in g.roots and not g.is_in_body:
        return [y]
    geometry = windows.of_node(node, x, y, g.vector(node.attribute("kernel_shape")))
    table, area = geometry.positions(), idioms.product(geometry.image)
    pixels, maxima = (g.Flatten(each, axis=2).transpose(1, 0) for each in (x, y))
    padding = idioms.full(g.vector(1, idioms.size_of(pixels, 1)), -np.inf, x)
    is_maximum = g.Concat(pixels, padding, axis=0)[table].equal(maxima)
    from_end = g.Max((is_maximum.astype(dtypes.INT64) * (area - table)[:, :, None]).max(0), 1).transpose(1, 0)
    ends = (idioms.arange(idioms.size_of(pixels, 1))[:, None] + 1) * area
    return [y, idioms.reshape_like(ends - from_end, y)]


@pattern("Mod", op.Mod(fmod=0))
def _remainder(node: Node) -> Value | None:
    if node.output.dtype not in (INT32, dtypes.INT64) or node.is_imported:
        return None
    x, by = node.input(0), node.input(1)
    rest = x - x / by * by
    return rest + by * (((rest < 0) & (by > 0)).astype(by) + ((rest > 0) & (by < 0)).astype(by))


@pattern("ConvTranspose", op.ConvTranspose())
def _several_channels_to_one(node: Node) -> Value | None:
    """WebGPU's kernel is wrong for such groups, which the gradient of a depthwise Conv with a multiplier has."""
    g, w, groups = node.builder, node.input(1), node.attribute("group")
    if groups == 1 or w.shape is None or w.shape[1] != 1 or not isinstance(w.shape[0], int) or w.shape[0] == groups:
        return None
    each = g.node("ConvTranspose", node.inputs[:2], {**node.attributes, "group": w.shape[0]}, name=node.name).output
    y = each.reshape(idioms.size_of(each, 0), groups, w.shape[0] // groups, idioms.shape_of(each, 2)).sum(2)
    return y if (bias := node.optional(2)) is None else y + bias.reshape(groups, *[1] * (len(w.shape) - 2))


@pattern("MatMul", op.MatMul())
def _product_with_a_vector(node: Node) -> Value | None:
    """ONNX Runtime's optimiser folds a Transpose into such a product wrongly."""
    g, a, b = node.builder, node.input(0), node.input(1)
    if b.rank == 1 and (a.rank or 0) > 1:
        return g.Squeeze(g.MatMul(a, b[:, None], name=node.name), [-1])
    return g.Squeeze(g.MatMul(a[None], b, name=node.name), [-2]) if a.rank == 1 and (b.rank or 0) > 1 else None


@pattern("And", op.And())
def broadcasting_and(node: Node) -> Value | None:
    """WebGPU's kernel is wrong when it broadcasts some shapes."""
    a, b = node.input(0), node.input(1)
    return None if a.shape is not None and a.shape == b.shape else a.astype(INT32) * b.astype(INT32) > 0


@pattern("Or", op.Or())
def _or(node: Node) -> Value:
    return ~(~node.input(0) & ~node.input(1))


@pattern("Sum", op.Sum())
def _sum(node: Node) -> Value:
    return reduce(Value.__add__, (node.input(index) for index in range(len(node.inputs))))


@pattern("Sign", op.Sign())
def _sign(node: Node) -> Value:
    x = node.input(0)
    return (x > 0).astype(x) - (x < 0).astype(x)


@pattern("LogSoftmax", op.LogSoftmax())
def _log_softmax(node: Node) -> Value:
    g, x, axis = node.builder, node.input(0), node.attribute("axis")
    shifted = x - x.max(axis, keepdims=True)
    return shifted - g.Log(g.Exp(shifted).sum(axis, keepdims=True))


@pattern("Size", op.Size())
def _size(node: Node) -> Value:
    return idioms.scalar(idioms.product(idioms.shape_of(node.input(0))))


@pattern("ConstantOfShape", op.ConstantOfShape())
def _filled(node: Node) -> Value | None:
    if is_small(node.output):
        return None
    given: Any = node.attribute("value")
    value = np.zeros((), np.float32) if given is None else given.numpy().reshape(())
    return node.builder.Expand(value, node.input(0))


PATTERNS = [
    _where_positive,
    _square_modulo_prime,
    _pooling_indices,
    _several_channels_to_one,
    _product_with_a_vector,
    _remainder,
    _or,
    _sum,
    _sign,
    _log_softmax,
    _size,
    _filled,
]
