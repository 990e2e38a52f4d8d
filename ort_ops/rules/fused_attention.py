"""ONNX Runtime's Attention and MultiHeadAttention (domain com.microsoft), spelled out."""

from typing import Any

import numpy as np

from ort_ops.ir import Node, Value, contents, dtypes, idioms
from ort_ops.ir.handled import refusal
from ort_ops.ir.idioms import shape_of, size_of, widen
from ort_ops.rules.contrib import contrib_expansion, probe, refused_where
from ort_ops.rules.fusions import plus


def _heads(node: Node, x: Value) -> Value:
    count = node.attribute("num_heads")
    return x.reshape(shape_of(x, 0, 2), count, size_of(x, 2) / count).transpose(0, 2, 1, 3)


def _visible_keys(mask: Value, batch: Value, key_count: Value) -> Value:
    """A mask in any of its forms, as booleans that broadcast to [batch, heads, queries, keys]."""
    g, rank = mask.builder, idioms.static_rank(mask)
    if rank == 4:
        raise refusal("a mask of rank 4")
    if rank > 1:
        return (mask[:, None, None] if rank == 2 else mask[:, None]) > 0
    # Each sequence's end, then perhaps its start.
    bounds, keys = mask.astype(dtypes.INT64), idioms.arange(key_count)
    ends = bounds[:batch]
    starts = g.Where(shape_of(bounds).equal(batch * 2), g.vector(bounds, ends)[batch : batch * 2], 0)
    return ((keys < ends[:, None]) & (keys >= starts[:, None]))[:, None, None]


def _aligns_ends(node: Node) -> Value:
    """Whether the kernel that runs this node lets the first of two causal queries see the second of three keys."""
    keys = np.zeros((1, 3, 8), np.float32)
    values = keys + np.array([[0], [1], [0]], np.float32)
    return probe(node, keys[:, :2], keys, values, num_heads=1, unidirectional=1) > 0


def _attend(
    node: Node, query: Value, key: Value, value: Value, mask: Value | None, bias: Value | None, newest: Value | None
) -> Value:
    g, key_count = node.builder, size_of(key, 2)
    wide = widen(query)
    scale: Any = node.attribute("scale") or 1 / g.Sqrt(size_of(query, 3).astype(wide))
    scores = plus(wide @ widen(key).transpose(0, 1, 3, 2) * scale, widen(bias))
    if mask is not None:
        hidden = g.operand(node.attribute("mask_filter_value", -10000.0), like=wide)
        scores += g.Where(_visible_keys(mask, size_of(query, 0), key_count), 0, hidden)
    if newest is not None:
        scores = g.Where(idioms.arange(key_count) <= newest, scores, -np.inf)
    mixed = (g.Softmax(scores).astype(value) @ value).transpose(0, 2, 1, 3)
    return mixed.reshape(shape_of(mixed, 0, 2), size_of(value, 1) * size_of(value, 3))


def _after(past: Value | None, current: Value) -> Value:
    return current if past is None else current.builder.Concat(past, current, axis=2)


def _newest_keys(node: Node, query: Value, key: Value, past: Value | None) -> Value | None:
    """The last key that each query may see, as [queries, 1], if attention is causal. `key` includes the past."""
    if node.attribute("unidirectional") != 1:
        return None
    g, query_count, key_count = node.builder, size_of(query, 2), size_of(key, 2)
    queries, past_count = idioms.arange(query_count)[:, None], g.vector(0 if past is None else size_of(past, -2))
    from_end = queries + (key_count - query_count)
    if node.op_type == "Attention" or contents.integers(key_count.equal(past_count + query_count)) == [True]:
        return from_end
    # With more or fewer new keys than queries, the kernels differ. CUDA's lines up the last of each. The CPU's lines
    # up the first, and hides nothing from the last query.
    from_start = g.Where(queries < query_count - 1, queries + past_count, key_count - 1)
    aligns_ends = _aligns_ends(node)
    fault = "CUDA's kernel gives no defined result for more causal queries than keys; use a mask, or the CPU"
    return refused_where(
        node, aligns_ends & (key_count < query_count), g.Where(aligns_ends, from_end, from_start), fault
    )


@contrib_expansion(
    "Attention",
    "input weights bias mask_index past attention_bias past_sequence_length",
    "output present",
    "num_heads qkv_hidden_sizes scale unidirectional mask_filter_value rotary_embedding_dim",
    do_rotary=0,  # without which `rotary_embedding_dim` means nothing
    past_present_share_buffer=0,  # and likewise `past_sequence_length`
)
def attention(node: Node) -> list[Value]:
    g, past = node.builder, node.optional(4)
    projected = plus(node.input(0) @ node.input(1), node.optional(2))
    sizes = node.attribute("qkv_hidden_sizes") or [size_of(projected, 2) / 3] * 3
    query, key, value = (
        _heads(node, part) for part in g.node("Split", [projected, g.vector(*sizes)], {"axis": 2}, 3).outputs
    )
    if past is not None:
        key, value = _after(past[0], key), _after(past[1], value)
    y = _attend(node, query, key, value, node.optional(3), node.optional(5), _newest_keys(node, query, key, past))
    return [y, g.Concat(key[None], value[None], axis=0)] if len(node.outputs) > 1 else [y]


def _past_keys(node: Node) -> Value | None:
    """The kernels join the past to the new keys and values in the outputs, and without those read stray memory."""
    past = node.optional(6)
    if past is None or (len(node.outputs) > 2 and node.blank.isdisjoint((1, 2))):
        return past
    fault = "its past needs the outputs `present_key` and `present_value`; add them to the node"
    return refused_where(node, size_of(past, 2) > 0, past, fault)


@contrib_expansion(
    "MultiHeadAttention",
    "query key value bias key_padding_mask attention_bias past_key past_value - cache_indirection",
    "output present_key present_value",
    "num_heads scale unidirectional mask_filter_value",
)
def multi_head_attention(node: Node) -> list[Value]:
    if node.optional(2) is None:
        raise refusal("packing `value` into another input")
    parts, bias, start = [], node.optional(3), node.builder.vector(0)
    for x in (node.input(index) for index in range(3)):
        if idioms.static_rank(x) == 4:  # a cached key or value: already in heads, and with its bias
            parts.append(x)
        else:
            end = start + size_of(x, 2)
            parts.append(_heads(node, plus(x, None if bias is None else bias[start:end])))
            start = end
    query, past = parts[0], _past_keys(node)
    key, value = _after(past, parts[1]), _after(node.optional(7), parts[2])
    newest = _newest_keys(node, query, key, past)
    return [_attend(node, query, key, value, node.optional(4), node.optional(5), newest), key, value]
