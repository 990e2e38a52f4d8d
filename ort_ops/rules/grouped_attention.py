"""ONNX Runtime's GroupQueryAttention (domain com.microsoft), spelled out. Heads are [batch, sequence, heads, size]."""

from typing import Any

import numpy as np

from ort_ops.ir import Node, Value, dtypes, idioms
from ort_ops.ir.idioms import shape_of, size_of, widen
from ort_ops.rules.contrib import contrib_expansion
from ort_ops.rules.fusions import plus

BIAS, SINKS = 10, 11  # among the inputs
_TABLES, _NORMS = (7, 8), (14, 15)


def _normalised(node: Node, x: Value, index: int) -> Value:
    if (scale := node.optional(_NORMS[index])) is None:
        return x
    epsilon = node.attribute("qk"[index] + "_norm_epsilon", node.attribute("qk_norm_epsilon", 1e-6))
    return x / x.builder.Sqrt((x * x).mean(-1, keepdims=True) + epsilon) * widen(scale)


def _rotated(node: Node, x: Value, positions: Value) -> Value:
    if not node.attribute("do_rotary"):
        return x
    g, pairs = node.builder, size_of(node.input(_TABLES[0]), 1)
    cos, sin = (widen(node.input(index)[positions])[:, :, None] for index in _TABLES)
    if node.attribute("rotary_interleaved"):
        a, b = x[..., : pairs * 2 : 2], x[..., 1 : pairs * 2 : 2]
        paired = g.Concat((a * cos - b * sin)[..., None], (a * sin + b * cos)[..., None], axis=4)
        parts = [paired.reshape(shape_of(x, 0, 3), pairs * 2)]
    else:
        a, b = x[..., :pairs], x[..., pairs : pairs * 2]
        parts = [a * cos - b * sin, a * sin + b * cos]
    rest = x[..., pairs * 2 :]
    return g.Concat(*parts, *[rest] * ((rest.shape or (None,))[-1] != 0), axis=3)


def heads(node: Node, positions: Value) -> list[Value]:
    """Q, K and V of the tokens at these positions, with their norms and rotary embedding."""
    g, counts = node.builder, [node.attribute("num_heads"), *[node.attribute("kv_num_heads")] * 2]
    if node.optional(1) is None:
        size = size_of(node.input(0), 2) / sum(counts)
        parts = g.node("Split", [widen(node.input(0)), size * counts], {"axis": 2}, 3).outputs
    else:
        size, parts = size_of(node.input(0), 2) / counts[0], [widen(node.input(index)) for index in range(3)]
    q, k, v = (part.reshape(shape_of(positions), count, size) for part, count in zip(parts, counts, strict=True))
    return [*(_rotated(node, _normalised(node, x, index), positions) for index, x in enumerate((q, k))), v]


def first_key(node: Node, own: Value, earliest: Any) -> Value:
    """The first that the query in place `own` may see. A window counts the query's own key."""
    window = node.attribute("local_window_size", -1)
    return node.builder.Max(own - (window - 1), earliest) if window > 0 else own * 0 + earliest


def attend(node: Node, q: Value, k: Value, v: Value, visible: Value) -> Value:
    """The output. `k` and `v` have their heads first, and `visible` is [batch, queries, keys]."""
    g, (batch, length, count, size) = node.builder, (size_of(q, axis) for axis in range(4))
    key_count, groups = size_of(k, 2), size_of(k, 1)
    scale: Any = node.attribute("scale") or 1 / g.Sqrt(size.astype(q))
    # The query heads of a group stand one below the other, so that their keys need no copies.
    stacked = g.vector(batch, groups, length * (count / groups))
    scores = (q * scale).transpose(0, 2, 1, 3).reshape(stacked, size) @ k.transpose(0, 1, 3, 2)
    scores = scores.reshape(batch, count, length, key_count)
    if cap := node.attribute("softcap"):
        scores = g.Tanh(scores / cap) * cap
    scores = g.Where(visible[:, None], plus(scores, widen(node.optional(BIAS))), -np.inf)
    sinks = node.optional(SINKS)
    if sinks is None and node.attribute("smooth_softmax") != 1:
        weights = g.Softmax(scores)
    else:
        sinks = g.operand(0, like=scores) if sinks is None else widen(sinks)[:, None, None]
        weights = g.Softmax(g.Concat(scores, g.Expand(sinks, g.vector(batch, count, length, 1)), axis=3))[..., :-1]
    mixed = (weights.reshape(stacked, key_count) @ v).reshape(batch, count, length, size)
    return mixed.transpose(0, 2, 1, 3).reshape(batch, length, count * size)


def _cache(past: Value | None, new: Value, cached: Value, keys: Value) -> Value:
    """Each row's new entries right after its `cached` old ones, with the heads first."""
    g, new = new.builder, new.transpose(0, 2, 1, 3)
    if past is None:
        return new
    joined, room = g.Concat(widen(past), new, axis=2), size_of(past, 2)
    places = g.Where(keys < cached, keys, g.Min(keys - cached + room, size_of(joined, 2) - 1))
    shape = g.vector(shape_of(new, 0, 2), shape_of(keys), size_of(new, 3))
    return g.GatherElements(joined, g.Expand(places[:, None, :, None], shape), axis=2)


@contrib_expansion(
    "GroupQueryAttention",
    "query key value past_key past_value seqlens_k total_sequence_length cos_cache sin_cache - attention_bias "
    "head_sink - - q_norm_weight k_norm_weight",
    "output present_key present_value",
    "num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved smooth_softmax "
    "qk_norm_epsilon q_norm_epsilon k_norm_epsilon",
    causal=1,
    qk_output=0,
    sliding_window_cache=0,
)
def group_query_attention(node: Node) -> list[Value]:
    """The kernels leave a row's padding unspecified, and so does this."""
    g, x, past = node.builder, node.input(0), node.optional(3)
    totals, longest = node.input(5).astype(dtypes.INT64).reshape(-1, 1) + 1, g.vector(node.input(6))
    cached = g.Max(totals - size_of(x, 1), 0)
    positions = (cached + idioms.arange(size_of(x, 1))).reshape(shape_of(x, 0, 2))
    q, k, v = heads(node, positions)
    keys = idioms.arange(size_of(x, 1) if past is None else g.Max(size_of(past, 2), longest))
    k, v = _cache(past, k, cached, keys), _cache(node.optional(4), v, cached, keys)
    own = positions[..., None]
    visible = (keys >= first_key(node, own, 0)) & (keys <= own)
    is_filled = (keys < totals)[:, None, :, None]
    return [each.astype(x) for each in (attend(node, q, k, v, visible), *(idioms.masked(c, is_filled) for c in (k, v)))]
