"""Output sizes of pooling and ConvTranspose where ONNX infers one size and ONNX Runtime computes another.

ONNX Runtime folds `Shape` to the inferred size, so a gradient that read it would be silently wrong.
"""

from ort_ops.ir import dims
from ort_ops.ir.dims import Dim
from ort_ops.ir.value import Node, Value

_POOLS = ("AveragePool", "MaxPool", "LpPool")


def are_disputed(node: Node) -> bool:
    if node.domain or node.op_type not in (*_POOLS, "ConvTranspose"):
        return False
    return bool(node.attribute("ceil_mode") or node.attribute("output_shape") or node.attribute("auto_pad") != "NOTSET")


def computed(node: Node, rank: int) -> list[Dim]:
    """The spatial sizes that ONNX Runtime's kernels give."""
    if stated := node.attribute("output_shape"):
        return list(stated[-rank:])
    weights = node.optional(1)
    kernel = node.attribute("kernel_shape") or (weights.shape[2:] if weights is not None and weights.shape else None)
    strides, dilations = (node.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (node.attribute("auto_pad") == "NOTSET" and node.attribute("pads")) or [0] * (2 * rank)
    is_same, sizes = node.attribute("auto_pad").startswith("SAME"), list(dims.unknown(rank))
    for axis, size in enumerate((node.input(0).shape or ())[2:]):
        if not isinstance(size, int) or kernel is None or not isinstance(taps := kernel[axis], int):
            continue
        stride, extent = strides[axis], (taps - 1) * dilations[axis] + 1
        if node.op_type == "ConvTranspose":
            whole = (size - 1) * stride + extent + (node.attribute("output_padding") or [0] * rank)[axis]
            sizes[axis] = min(whole, size * stride) if is_same else whole
        elif is_same:
            sizes[axis] = -(-size // stride) if extent == taps else dims.fresh()
        else:
            room = size + pads[axis] + pads[rank + axis] - extent
            count = (-(-room // stride) if node.attribute("ceil_mode") else room // stride) + 1
            starts_in_padding = node.attribute("ceil_mode") and (count - 1) * stride >= size + pads[axis]
            sizes[axis] = count - bool(starts_in_padding)
    return sizes


def pinned(value: Value) -> Value:
    """The value, behind a Reshape that tells ONNX Runtime its true sizes if it would infer others."""
    if value.producer is None or not value.producer.misinferred or value.shape is None:
        return value
    return value.builder.Reshape(
        value, [size if axis > 1 and isinstance(size, int) else 0 for axis, size in enumerate(value.shape)]
    )
