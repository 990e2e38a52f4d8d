"""ONNX Runtime's own operators, as our operators or as the standard ones that later patterns know."""

from ort_ops.ir import Miss, Node, Results, Value, dtypes, idioms, origin, pattern
from ort_ops.ir.formulas import microsoft
from ort_ops.ops.dequantise import BITS, DEQUANTISE
from ort_ops.ops.row_norm import ROW_NORM
from ort_ops.rules.fusions import plus
from ort_ops.rules.quantised import looked_up_rows, zero_point_ports


@pattern("a quantised product", lambda x, levels, scales: microsoft.MatMulNBits(x, levels, scales))
def quantised_product(node: Node, x: Value, levels: Value, scales: Value) -> Results:
    depth, width, block = map(node.attribute, ("K", "N", "block_size"))
    bits, blocks = node.attribute("bits", 4), -(-depth // block)
    if bits not in BITS or node.optional(4) is not None or 0 in (levels.shape or ()):
        raise Miss("it has `g_idx`, no weights, or other than 2, 4 or 8 bits")
    operands = levels.reshape(width, blocks, block * bits // 8), idioms.widen(scales).reshape(width, blocks)
    like, zeros = x.builder.constant(0, x.dtype), zero_point_ports(node.optional(3), width)
    matrix = DEQUANTISE(like, *operands, *zeros, bits=bits, width=depth, name=node.name)[0]
    return plus(x.builder.op("MatMul", x, matrix.transpose(1, 0), name=node.name), node.optional(5))


@pattern("a quantised lookup", lambda table: microsoft.GatherBlockQuantized(table))
def quantised_lookup(node: Node, table: Value) -> Results:
    return looked_up_rows(node) if table.dtype == dtypes.DataType.UINT8 else None


@pattern(
    "a residual and its norm",
    lambda x, skip, scale: microsoft["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"](x, skip, scale),
)
def skip_norm(node: Node, x: Value, skip: Value, scale: Value) -> Results:
    is_centred = node.op_type == "SkipLayerNormalization"
    shift, bias = (node.optional(3), node.optional(4)) if is_centred else (None, node.optional(3))
    if not node.blank.issuperset(range(1, min(len(node.outputs), 3))):
        raise Miss("it gives its statistics too")
    if x.shape is None or skip.rank != x.rank or (1 in (skip.shape or ()) and skip.shape != x.shape):
        raise Miss("its skip may be broadcast")
    attributes = {"epsilon": node.attribute("epsilon", 1e-12), "centred": int(is_centred)}
    y, total = ROW_NORM(plus(skip, bias), idioms.widen(scale), idioms.widen(shift), x, name=node.name, **attributes)
    return [y, *(idioms.zeros_like(origin(scale)) for _ in range(2)), total]


PATTERNS = [quantised_product, quantised_lookup, skip_norm]
