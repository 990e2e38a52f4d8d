"""Recognises attention, spelled out or as the standard operator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_ops.ir import Miss, Node, Results, Value, dims, dtypes, idioms, made_by, only_reader, pattern
from ort_ops.ir.dims import Dim, Symbol
from ort_ops.ir.formulas import op
from ort_ops.ir.idioms import shape_of, size_of
from ort_ops.ops.attention import FUSED_ATTENTION
from ort_ops.passes.recognise.attention_heads import (
    HEADS_FIRST,
    TRANSPOSED,
    Heads,
    packed,
    reshapes_nothing,
    scaled,
    stacked,
)
from ort_ops.passes.recognise.attention_scores import Dropout, Edit, mask_inputs, trace_scores, trace_weights, undropped

LARGEST_HEAD = 128  # beyond it the CUDA kernels are slower than separate products
_HEAD_MULTIPLE = 8  # that tensor cores need


@dataclass(frozen=True)
class _Softmax:
    """What lies between the two products."""

    edits: Sequence[Edit]
    guarded: bool
    dropout: Dropout | None = None


def _check_masks(softmax: _Softmax, rank: int, heads: int = 1) -> None:
    shapes = [each.shape for edit in softmax.edits for each in edit.tensors]
    if any(shape is None or len(shape) > rank for shape in shapes):
        raise Miss("a mask may have more axes than the scores")
    if rank == 4 and heads == 1 and any(shape[-3:-2] not in ((), (1,)) for shape in shapes if shape):
        raise Miss("a mask may have more heads than the scores")


def _covers(size: Dim, other: Dim) -> bool:
    """Whether broadcasting against `other` provably leaves an axis as it is."""
    if other in (1, size) or not isinstance(size, Symbol):
        return size != 1 or other == 1
    if isinstance(other, Symbol) and other.clipped == size:
        return True
    return ((isinstance(other, Symbol) and other.broadcast_of) or {other}) <= size.broadcast_of


def _stretched(x: Value, axis: int, against: Sequence[tuple[Value, int]]) -> Value:
    """`x`, broadcast along an axis as these axes of other tensors may have done. The operator broadcasts only Bias."""
    for other, its_axis in against:
        if x.shape is None or other.shape is None or not _covers(x.shape[axis], other.shape[its_axis]):
            x = x.builder.Expand(x, x.builder.vector(size_of(other, its_axis), [1] * (2 - axis)))
    return x


def _check_head_sizes(*sizes: Dim) -> None:
    for size in sizes:
        if isinstance(size, int) and size > LARGEST_HEAD:
            raise Miss(f"a head has {size} elements, and the kernels take up to {LARGEST_HEAD}")


def _check_operands(q: Value, k: Value, v: Value) -> None:
    if v.rank not in (3, 4) or any((each.rank, each.dtype) != (v.rank, v.dtype) for each in (q, k)):
        raise Miss("Q, K and V are not known to have one type, and all rank 3 or all rank 4")


def _is_attribute(scale: float, like: Value) -> bool:
    """Whether a float32 holds the scale well enough."""
    return like.dtype != dtypes.DOUBLE or float(np.float32(scale)) == scale


def _with_head_size(x: Value, heads: int, size: Any) -> Value:
    """Each head cut short, or filled up with zeros."""
    width: Any = (x.shape or ())[2]
    apart = x.reshape(shape_of(x, 0, 2), heads, width // heads)
    return x.builder.Pad(apart, [0, size - width // heads], None, [3]).reshape(shape_of(x, 0, 2), heads * size)


def _in_whole_chunks(x: Value, heads: int) -> Value:
    size = dims.quotient(x.shape[2:], [heads]) if x.shape else None
    is_odd = isinstance(size, int) and size > _HEAD_MULTIPLE and size % _HEAD_MULTIPLE
    return _with_head_size(x, heads, size + -size % _HEAD_MULTIPLE) if is_odd else x  # type: ignore[operator]


def _fused(
    parts: list[Value],
    counts: tuple[int, int],
    scale: float,
    softmax: _Softmax,
    rank: int = 4,
    whole: Value | None = None,
) -> Value:
    """The operator on Q, K and V, or on one tensor that holds all three, such as `whole`."""
    if not 1e-30 < abs(scale) < 1e30:
        raise Miss("its scale does not fit a float32")
    _check_masks(softmax, rank, counts[0])
    mask = mask_inputs(softmax.edits, parts[0], has_heads=rank == 4)
    biases = [] if mask[0] is None else [mask[0]]
    q, k, v = (_stretched(part, 0, [(other, 0) for other in (*parts, *biases)]) for part in parts)
    # The second product shows that the scores have as many keys as V.
    q, k = _stretched(q, 1, [(bias, 2) for bias in biases]), _stretched(k, 1, [(v, 1)])
    if not _is_attribute(scale, q):
        q, scale = q * scale, 1.0
    size = dims.quotient(v.shape[2:], counts[1:]) if v.shape else None
    given = v
    if all(each.shape and isinstance(each.shape[2], int) for each in (q, k, v)):
        q, k, v = _in_whole_chunks(q, counts[0]), _in_whole_chunks(k, counts[1]), _in_whole_chunks(v, counts[1])
    operands: list[Value | None] = [q, k, v]
    if operands == parts and (whole := packed(parts, counts) if whole is None else whole) is not None:
        operands = [whole, None, None]
    attributes: dict[str, Any] = {
        "heads": counts[0],
        "kv_heads": counts[1],
        "scale": scale,
        "guarded": int(softmax.guarded),
    }
    if dropout := softmax.dropout:
        attributes.update(dropout=dropout.ratio, keys=dropout.keys)
    out = FUSED_ATTENTION(*operands, *mask, dropout and dropout.step, **attributes)[0]
    return out if v is given else _with_head_size(out, counts[0], size)


def _in_heads(q: Heads, k: Heads, v: Heads, scale: float, softmax: _Softmax) -> Value:
    """The result as [batch, queries, heads, size]."""
    q, k, v = q.traced(), k.traced(), v.traced(through_scales=False)
    if (few_k := k.unrepeated()) and (few_v := v.unrepeated()) and k.count == v.count == q.count:
        k, v = few_k.traced(), few_v.traced(through_scales=False)
    heads, kv_heads, scale = q.count, k.count, scale * q.scale * k.scale
    if heads is None or kv_heads is None or kv_heads != v.count or heads % kv_heads:
        raise Miss("the numbers of heads are not constants that divide each other")
    parts = [each.side_by_side() for each in (q, k, v)]
    out = _fused(parts, (heads, kv_heads), scale, softmax, whole=stacked([q, k, v]))
    return out.reshape(shape_of(out, 0, 2), heads, size_of(out, 2) / heads)


def _one_head(q: Value, transposed_k: Value, v: Value, scale: float, softmax: _Softmax) -> Value:
    """Attention at rank 3, where any heads are part of the batch."""
    if found := scaled(transposed_k):
        transposed_k, scale = found[0], scale * found[1]
    source, order = transposed_k, [0, 2, 1]
    if (node := made_by(source, "Transpose")) and (perm := node.attribute("perm")):
        source, order = node.input(0), [perm[axis] for axis in order]
    return _fused([q, source.transpose(*order), v], (1, 1), scale, softmax, rank=3)


def _spelled_out(node: Node) -> Value | None:
    v = node.input(1)
    before, dropout = undropped(node.input(0), v.dtype)
    if v.dtype not in dtypes.FLOATS or v.rank == 2 or not (weights := trace_weights(before, v.dtype)):
        return None
    if not (scores := trace_scores(weights[0], v.dtype)):
        raise Miss("the scores are more than a product, scaled and masked, or something else reads them")
    q, k = scores.product.input(0), scores.product.input(1)
    _check_operands(q, k, v)
    _check_head_sizes(*(each.shape[-1] for each in (q, v) if each.shape))
    scale = math.prod(edit.operand for edit in scores.edits if isinstance(edit.operand, float))
    softmax = _Softmax(scores.edits, weights[1], dropout)
    if v.rank == 3:
        return _one_head(q, k, v, scale, softmax)
    return _in_heads(Heads(q, HEADS_FIRST), Heads(k, TRANSPOSED), Heads(v, HEADS_FIRST), scale, softmax)


def _standard(node: Node) -> Value:
    """The standard operator, without a cache, a cap on the scores, or more than its first output."""
    g, operands, mask = node.builder, [node.input(index) for index in range(3)], node.optional(3)
    (q, k, v), rank = operands, operands[0].rank
    if any(each is not None for each in node.inputs[4:]) or not node.blank.issuperset(range(1, len(node.outputs))):
        raise Miss("it has a cache, or further outputs")
    understood = {"scale", "is_causal", "q_num_heads", "kv_num_heads", "softmax_precision", "qk_matmul_output_mode"}
    for name in node.attributes.keys() - understood:
        if node.attribute(name) != g.default_attributes("Attention", "").get(name):
            raise Miss(f"it has the attribute {name}")
    _check_operands(q, k, v)
    assert q.shape and k.shape
    counts = node.attribute("q_num_heads"), node.attribute("kv_num_heads")
    size = q.shape[3] if rank == 4 else counts[0] and counts[1] and dims.quotient(q.shape[2:], counts[:1])
    if not isinstance(size, int) or size == 0:
        raise Miss("the size of a head is not known")
    _check_head_sizes(size)
    edits, hidden = [], g.constant(-np.inf, q.dtype)
    if mask is not None:
        # A mask that is shorter than the keys is padded, and so must not be taken to broadcast.
        if not mask.shape or mask.shape[-1] != k.shape[-2] or mask.dtype not in (dtypes.BOOL, *dtypes.FLOATS):
            raise Miss("its mask holds integers, or may be shorter than the keys")
        edits.append(Edit(hidden, mask) if mask.dtype == dtypes.BOOL else Edit(mask))
    if node.attribute("is_causal"):
        edits.append(Edit(hidden, idioms.arange(size_of(k, -2)) <= idioms.arange(size_of(q, -2))[:, None]))
    scale, softmax = node.attribute("scale", size**-0.5), _Softmax(edits, guarded=True)
    if rank == 4:
        return _in_heads(Heads(q, HEADS_FIRST), Heads(k, HEADS_FIRST), Heads(v, HEADS_FIRST), scale, softmax)
    return _fused(operands, counts, scale, softmax)


def _last_node(product: Node) -> Node:
    """The transpose that puts the heads of this product side by side, or else the product."""
    reader = only_reader(product.output)
    if reader and reshapes_nothing(reader):
        reader = only_reader(reader.output)
    joins = reader and made_by(reader.output, "Transpose") and reader.attribute("perm") == list(HEADS_FIRST)
    return reader if reader and joins else product


_PRODUCT = op["MatMul", "Attention"]().named("product")


@pattern("attention", op.Transpose(_PRODUCT | op.Reshape(_PRODUCT)) | _PRODUCT)
def attention(node: Node, product: Node) -> Results:
    if _last_node(product) is not node:
        return None
    out = _spelled_out(product) if product.op_type == "MatMul" else _standard(product)
    if out is None:
        return None
    return [out.transpose(*HEADS_FIRST) if product is node and out.rank == 4 else out]
