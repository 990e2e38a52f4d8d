"""ONNX Runtime's Attention and MultiHeadAttention (domain com.microsoft), spelled out."""

from typing import Any

import numpy as np

from ort_ops.autodiff.rules.fusions import DOMAIN, plus
from ort_ops.errors import GradientError
from ort_ops.graph import dtypes, idioms
from ort_ops.graph.idioms import shape_of, size_of, widen
from ort_ops.graph.registry import expansion
from ort_ops.graph.value import Node, Value


def _heads(node: Node, x: Value) -> Value:
    count = node.attribute("num_heads")
    return x.reshape(shape_of(x, 0, 2), count, size_of(x, 2) / count).transpose(0, 2, 1, 3)


def _visible_keys(mask: Value, batch: Value, key_count: Value) -> Value:
    """A mask in any of its forms, as booleans that broadcast to [batch, heads, queries, keys]."""
    g, rank = mask.builder, idioms.static_rank(mask)
    if rank == 4:
        raise GradientError("no gradient rule for a mask of rank 4")
    if rank > 1:
        return (mask[:, None, None] if rank == 2 else mask[:, None]) > 0
    # Each sequence's end, then perhaps its start.
    bounds, keys = mask.astype(dtypes.INT64), idioms.arange(key_count)
    ends = bounds[:batch]
    starts = g.Where(shape_of(bounds).equal(batch * 2), g.vector(bounds, ends)[batch : batch * 2], 0)
    return ((keys < ends[:, None]) & (keys >= starts[:, None]))[:, None, None]


def _attend(node: Node, query: Value, key: Value, value: Value, mask: Value | None, bias: Value | None) -> Value:
    g, query_count, key_count = node.builder, size_of(query, 2), size_of(key, 2)
    wide = widen(query)
    scale: Any = node.attribute("scale") or 1 / g.Sqrt(size_of(query, 3).astype(wide))
    scores = plus(wide @ widen(key).transpose(0, 1, 3, 2) * scale, widen(bias))
    if mask is not None:
        hidden = g.operand(node.attribute("mask_filter_value", -10000.0), like=wide)
        scores += g.Where(_visible_keys(mask, size_of(query, 0), key_count), 0, hidden)
    if node.attribute("unidirectional"):
        newest = idioms.arange(query_count)[:, None] + (key_count - query_count)
        scores = g.Where(idioms.arange(key_count) <= newest, scores, -np.inf)
    mixed = (g.Softmax(scores).astype(value) @ value).transpose(0, 2, 1, 3)
    return mixed.reshape(shape_of(mixed, 0, 2), size_of(value, 1) * size_of(value, 3))


def _after(past: Value | None, current: Value) -> Value:
    return current if past is None else current.builder.Concat(past, current, axis=2)


@expansion("Attention", DOMAIN)
def attention(node: Node) -> list[Value]:
    if node.attribute("do_rotary") or node.attribute("past_present_share_buffer"):
        raise GradientError("no gradient rule with `do_rotary` or `past_present_share_buffer`")
    g, past = node.builder, node.optional(4)
    projected = plus(node.input(0) @ node.input(1), node.optional(2))
    sizes = node.attribute("qkv_hidden_sizes") or [size_of(projected, 2) / 3] * 3
    query, key, value = (
        _heads(node, part) for part in g.node("Split", [projected, g.vector(*sizes)], {"axis": 2}, 3).outputs
    )
    if past is not None:
        key, value = _after(past[0], key), _after(past[1], value)
    y = _attend(node, query, key, value, node.optional(3), node.optional(5))
    return [y, g.Concat(key[None], value[None], axis=0)] if len(node.outputs) > 1 else [y]


@expansion("MultiHeadAttention", DOMAIN)
def multi_head_attention(node: Node) -> list[Value]:
    if node.optional(2) is None or node.optional(8) is not None or len(node.outputs) > 3:
        raise GradientError("no gradient rule for packed inputs, a shared cache buffer or the `qk` output")
    parts, bias, start = [], node.optional(3), node.builder.vector(0)
    for x in (node.input(index) for index in range(3)):
        if idioms.static_rank(x) == 4:  # a cached key or value: already in heads, and with its bias
            parts.append(x)
        else:
            end = start + size_of(x, 2)
            parts.append(_heads(node, plus(x, None if bias is None else bias[start:end])))
            start = end
    key, value = _after(node.optional(6), parts[1]), _after(node.optional(7), parts[2])
    return [_attend(node, parts[0], key, value, node.optional(4), node.optional(5)), key, value]
