"""Recognises attention, spelled out or as the standard operator."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_ops.graph import dims, dtypes, idioms
from ort_ops.graph.dims import Dim, Symbol
from ort_ops.graph.idioms import shape_of, size_of
from ort_ops.graph.value import Node, Value, origin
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
from ort_ops.passes.recognise.view import View, made_by

_LARGEST_HEAD = 128  # beyond it the CUDA kernels are slower than separate products


@dataclass(frozen=True)
class _Softmax:
    """What lies between the two products."""

    edits: Sequence[Edit]
    guarded: bool
    dropout: Dropout | None = None


def _fits(softmax: _Softmax, rank: int, heads: int = 1) -> bool:
    """Whether the masks leave the rank and the number of heads as they are."""
    shapes = [each.shape for edit in softmax.edits for each in edit.tensors]
    if any(shape is None or len(shape) > rank for shape in shapes):
        return False
    return rank == 3 or heads > 1 or all(shape[-3:-2] in ((), (1,)) for shape in shapes if shape)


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


def _are_small(*sizes: Dim) -> bool:
    return all(not isinstance(size, int) or size <= _LARGEST_HEAD for size in sizes)


def _is_attribute(scale: float, like: Value) -> bool:
    """Whether a float32 holds the scale well enough."""
    return like.dtype != dtypes.DOUBLE or float(np.float32(scale)) == scale


def _fused(
    view: View,
    parts: list[Value],
    counts: tuple[int, int],
    scale: float,
    softmax: _Softmax,
    rank: int = 4,
    whole: Value | None = None,
) -> Value:
    """The operator on Q, K and V, or on one tensor that holds all three, such as `whole`."""
    mask = mask_inputs(view, softmax.edits, parts[0], has_heads=rank == 4)
    biases = [] if mask[0] is None else [mask[0]]
    q, k, v = (_stretched(part, 0, [(other, 0) for other in (*parts, *biases)]) for part in parts)
    # The second product shows that the scores have as many keys as V.
    q, k = _stretched(q, 1, [(bias, 2) for bias in biases]), _stretched(k, 1, [(v, 1)])
    if not _is_attribute(scale, q):
        q, scale = q * scale, 1.0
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
    return FUSED_ATTENTION(*operands, *mask, dropout and dropout.step, **attributes)[0]


def _in_heads(view: View, q: Heads, k: Heads, v: Heads, scale: float, softmax: _Softmax) -> Value | None:
    """The result as [batch, queries, heads, size]."""
    q, k, v = q.traced(), k.traced(), v.traced(through_scales=False)
    if (few_k := k.unrepeated()) and (few_v := v.unrepeated()) and k.count == v.count == q.count:
        k, v = few_k.traced(), few_v.traced(through_scales=False)
    heads, kv_heads, scale = q.count, k.count, scale * q.scale * k.scale
    if heads is None or kv_heads is None or kv_heads != v.count or heads % kv_heads or not 1e-30 < abs(scale) < 1e30:
        return None
    if not _fits(softmax, 4, heads):
        return None
    parts = [each.side_by_side() for each in (q, k, v)]
    out = _fused(view, parts, (heads, kv_heads), scale, softmax, whole=stacked([q, k, v]))
    return out.reshape(shape_of(out, 0, 2), heads, size_of(out, 2) / heads)


def _one_head(view: View, q: Value, transposed_k: Value, v: Value, scale: float, softmax: _Softmax) -> Value | None:
    """Attention at rank 3, where any heads are part of the batch."""
    if found := scaled(transposed_k):
        transposed_k, scale = found[0], scale * found[1]
    if not 1e-30 < abs(scale) < 1e30 or not _fits(softmax, 3):
        return None
    source, order = transposed_k, [0, 2, 1]
    if (node := made_by(source, "Transpose")) and (perm := node.attribute("perm")):
        source, order = node.input(0), [perm[axis] for axis in order]
    return _fused(view, [q, source.transpose(*order), v], (1, 1), scale, softmax, rank=3)


def _spelled_out(view: View, node: Node) -> Value | None:
    v = node.input(1)
    before, dropout = undropped(view, node.input(0), v.dtype)
    if v.dtype not in dtypes.FLOATS or v.rank not in (3, 4) or not (weights := trace_weights(view, before, v.dtype)):
        return None
    if not (scores := trace_scores(view, weights[0], v.dtype)):
        return None
    q, k = scores.product.input(0), scores.product.input(1)
    if any((each.rank, each.dtype) != (v.rank, v.dtype) for each in (q, k)):
        return None
    if not _are_small(*(each.shape[-1] for each in (q, v) if each.shape)):
        return None
    scale = math.prod(edit.operand for edit in scores.edits if isinstance(edit.operand, float))
    softmax = _Softmax(scores.edits, weights[1], dropout)
    if v.rank == 3:
        return _one_head(view, q, k, v, scale, softmax)
    return _in_heads(view, Heads(q, HEADS_FIRST), Heads(k, TRANSPOSED), Heads(v, HEADS_FIRST), scale, softmax)


def _standard(view: View, node: Node) -> Value | None:
    """The standard operator, without a cache, a cap on the scores, or more than its first output."""
    g, operands, mask = node.builder, [node.input(index) for index in range(3)], node.optional(3)
    (q, k, v), rank = operands, operands[0].rank
    if any(each is not None for each in node.inputs[4:]) or not node.blank.issuperset(range(1, len(node.outputs))):
        return None
    understood = {"scale", "is_causal", "q_num_heads", "kv_num_heads", "softmax_precision", "qk_matmul_output_mode"}
    if any(
        name not in understood and node.attribute(name) != g.default_attributes("Attention", "").get(name)
        for name in node.attributes
    ):
        return None
    if (
        not q.shape
        or not k.shape
        or rank not in (3, 4)
        or any((each.rank, each.dtype) != (rank, q.dtype) for each in (k, v))
    ):
        return None
    counts = node.attribute("q_num_heads"), node.attribute("kv_num_heads")
    size = q.shape[3] if rank == 4 else counts[0] and counts[1] and dims.quotient(q.shape[2:], counts[:1])
    if not isinstance(size, int) or size == 0 or not _are_small(size):
        return None
    edits, hidden = [], g.constant(-np.inf, q.dtype)
    if mask is not None:
        # A mask that is shorter than the keys is padded, and so must not be taken to broadcast.
        if not mask.shape or mask.shape[-1] != k.shape[-2]:
            return None
        if mask.dtype not in (dtypes.BOOL, *dtypes.FLOATS):
            return None
        edits.append(Edit(hidden, mask) if mask.dtype == dtypes.BOOL else Edit(mask))
    if node.attribute("is_causal"):
        edits.append(Edit(hidden, idioms.arange(size_of(k, -2)) <= idioms.arange(size_of(q, -2))[:, None]))
    scale, softmax = node.attribute("scale", size**-0.5), _Softmax(edits, guarded=True)
    if rank == 4:
        return _in_heads(view, Heads(q, HEADS_FIRST), Heads(k, HEADS_FIRST), Heads(v, HEADS_FIRST), scale, softmax)
    return _fused(view, operands, counts, scale, softmax) if _fits(softmax, 4, counts[0]) else None


def _last_node(view: View, product: Node) -> Node:
    """The transpose that puts the heads of this product side by side, or else the product."""
    reader = view.only_reader(product.output)
    if reader and reshapes_nothing(reader):
        reader = view.only_reader(reader.output)
    joins = reader and made_by(reader.output, "Transpose") and reader.attribute("perm") == list(HEADS_FIRST)
    return reader if reader and joins else product


def attention(view: View, node: Node) -> Sequence[Value] | None:
    product = node
    while product.op_type in ("Transpose", "Reshape") and (earlier := origin(product.input(0)).producer):
        product = earlier
    if not made_by(product.output, "MatMul", "Attention") or _last_node(view, product) is not node:
        return None
    out = _spelled_out(view, product) if product.op_type == "MatMul" else _standard(view, product)
    if out is None:
        return None
    return [out.transpose(*HEADS_FIRST) if product is node and out.rank == 4 else out]
