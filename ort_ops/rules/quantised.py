"""Gradients through frozen quantised weights, and of their scales."""

import numpy as np

from ort_ops.autodiff.engine import crosses_rounding
from ort_ops.errors import GradientError
from ort_ops.ir import Gradients, Node, Value, dtypes, idioms, rule
from ort_ops.ir.handled import refusal
from ort_ops.ir.idioms import reshape_like, shape_of, size_of
from ort_ops.ops.dequantise import DEQUANTISE
from ort_ops.ops.sum_to_shape import sum_to_shape
from ort_ops.rules.contrib import contrib_expansion, probe
from ort_ops.rules.indexing import ungather


@rule("DequantizeLinear")
def dequantize_linear(node: Node, dy: Value) -> Gradients:
    g, scale, axis = node.builder, node.input(1), node.attribute("axis")
    if node.wanted[0] and not crosses_rounding():
        raise GradientError("its input is quantised, and so has no gradient")
    if node.wanted[0]:
        ones = idioms.full(shape_of(dy), 1, dy).astype(dtypes.DataType.INT8)
        return [dy * g.node("DequantizeLinear", [ones, scale], node.attributes).output]
    levels = g.node("DequantizeLinear", [node.input(0), idioms.ones_like(scale), node.optional(2)], node.attributes)
    terms = (dy * levels.output).astype(scale)
    if block := node.attribute("block_size"):
        return [None, ungather(terms, idioms.arange(size_of(dy, axis)) / block, scale, axis)]
    if scale.shape in ((), (1,)):
        return [None, sum_to_shape(terms, shape_of(scale))]
    behind = idioms.repeated(1, idioms.rank_of(dy) - 1 - axis if axis >= 0 else g.vector(-1 - axis))
    return [None, reshape_like(sum_to_shape(terms, g.vector(g.Size(scale), behind)), scale)]


def _unpack(packed: Value, rows: int, bits: int, count: int) -> Value:
    """The first `count` fields of each row of bytes, lowest bits first."""
    g, shifts = packed.builder, 2 ** np.arange(0, 8, bits)
    fields = g.Mod(packed.reshape(rows, -1, 1).astype(dtypes.DataType.INT32) / shifts, 2**bits)
    return fields.reshape(rows, -1)[:, :count]


def _heeds_groups_and_zero_points(node: Node, packed: bool) -> Value:
    """Given both at 4 bits, the CPU's kernel ignores packed zero points, and CUDA's the groups of unpacked ones."""
    ones = np.array([[0x11]], np.uint8) if packed else np.ones((1, 2), np.float32)
    levels, scales, groups = np.zeros((1, 2, 8), np.uint8), np.array([[1, 2]], np.float32), np.ones(32, np.int32)
    return probe(node, np.eye(1, 32), levels, scales, ones, groups, K=32, N=1, bits=4, block_size=16).equal(-2)


@contrib_expansion(
    "MatMulNBits", "A B scales zero_points g_idx bias", "Y", "K N bits block_size accuracy_level", weight_prepacked=0
)
def matmul_nbits(node: Node) -> list[Value]:
    a, zero_points, group_of_row, bias = node.input(0), node.optional(3), node.optional(4), node.optional(5)
    depth, width, block = map(node.attribute, ("K", "N", "block_size"))
    bits, blocks = node.attribute("bits", 4), -(-depth // block)
    if 8 % bits:
        raise refusal(f"its attribute `bits` = {bits}")
    if 0 in (node.input(1).shape or ()):
        raise refusal("an empty input `B`")
    if group_of_row is not None and bits < 4:
        raise refusal(f"its input `g_idx` at {bits} bits")
    if zero_points is not None:
        packed = dtypes.is_exact(zero_points.dtype)
        zero_points = _unpack(zero_points, width, bits, blocks) if packed else zero_points
        if group_of_row is not None and bits == 4:
            heeded = _heeds_groups_and_zero_points(node, packed)
            if packed:
                zero_points = a.builder.Where(heeded, zero_points, 8)
            else:
                group_of_row = a.builder.Where(heeded, group_of_row[:depth], np.arange(depth) // block)

    def per_weight(per_block: Value) -> Value:
        table = per_block.reshape(width, blocks).astype(a)
        if group_of_row is not None:
            return table[:, group_of_row[:depth]]
        return a.builder.Expand(table[:, :, None], [block]).reshape(width, blocks * block)[:, :depth]

    levels = _unpack(node.input(1), width, bits, depth).astype(a)
    weights = (levels - (2 ** (bits - 1) if zero_points is None else per_weight(zero_points))) * per_weight(
        node.input(2)
    )
    y = a @ weights.transpose(1, 0)
    return [y if bias is None else y + bias]


def zero_point_ports(zero_points: Value | None, rows: Value | int) -> list[Value | None]:
    """As Dequantise takes them."""
    if zero_points is None:
        return []
    table = idioms.widen(zero_points).reshape(rows, -1)
    return [None, table] if dtypes.is_exact(table.dtype) else [table]


def looked_up_rows(node: Node) -> Value:
    """GatherBlockQuantized on a table of bytes. Only the rows that are looked up are unpacked."""
    g, table, indices, scales = node.builder, node.input(0), node.input(1), node.input(2)
    bits, block = node.attribute("bits", 4), node.attribute("block_size", 128)
    if table.rank != 2 or node.attribute("quantize_axis", 1) not in (1, -1) or node.attribute("gather_axis", 0):
        raise refusal("a table of bytes that is no matrix with blocks along its rows")
    if not isinstance(row_bytes := (table.shape or ())[1], int):
        raise refusal("a table of unknown width")
    flat, block_bytes = indices.reshape(-1), block * bits // 8
    rows, blocks = size_of(flat, 0), -(-row_bytes // block_bytes)
    levels = idioms.pad(table[flat], 0, -row_bytes % block_bytes, [1]).reshape(rows, blocks, block_bytes)
    zeros = [] if node.optional(3) is None else [None, node.input(3)[flat]]
    operands = g.constant(0, scales.dtype), levels, idioms.widen(scales[flat]), *zeros
    found = DEQUANTISE(*operands, bits=bits, width=row_bytes * 8 // bits, name=node.name)[0]
    return found.reshape(shape_of(indices), row_bytes * 8 // bits)


@contrib_expansion(
    "GatherBlockQuantized", "data indices scales zero_points", "output", "bits block_size gather_axis quantize_axis"
)
def gather_block_quantized(node: Node) -> list[Value]:
    if node.input(0).dtype == dtypes.DataType.UINT8:
        return [looked_up_rows(node)]
    g, block = node.builder, node.attribute("block_size", 128)
    if node.input(0).dtype not in (dtypes.DataType.INT4, dtypes.DataType.UINT4) or g.opsets[""] < 21:
        raise refusal("a table of floats, or one of 4 bits before opset 21")
    blocks = {"axis": node.attribute("quantize_axis", 1), "block_size": block}
    table = g.DequantizeLinear(node.input(0), node.input(2), node.optional(3), **blocks)
    return [g.Gather(table, node.input(1), axis=node.attribute("gather_axis", 0))]
