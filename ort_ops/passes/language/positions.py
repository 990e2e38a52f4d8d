"""Gives each token its position and the keys that it sees, so that a row may hold padding, or several examples.

A token's position says where its example begins. That is all that attention needs in place of a causal mask.
"""

from dataclasses import replace

import numpy as np

from ort_ops.errors import ModelError
from ort_ops.ir import (
    Graph,
    Node,
    Results,
    Value,
    ValueCheck,
    dtypes,
    first_of,
    handled,
    idioms,
    made_by,
    pattern,
    rewrite,
)
from ort_ops.ir.formulas import microsoft, op
from ort_ops.ir.idioms import shape_of, size_of
from ort_ops.ir.queries import readers
from ort_ops.ir.table import MICROSOFT, UNKNOWN
from ort_ops.ops.attention import FUSED_ATTENTION
from ort_ops.passes.language.caches import is_derived
from ort_ops.passes.program import Program
from ort_ops.passes.recognise import contrib
from ort_ops.passes.recognise.attention import LARGEST_HEAD
from ort_ops.rules import fusions, grouped_attention
from ort_ops.target import DECODER_PREFIX, MASK, POSITIONS, TOKENS, Packing

# These may carry something from one token to another, and cannot be told where an example ends.
_MIXING = ("Conv", "ConvTranspose", "CumSum", "Einsum", "GRU", "LSTM", "RNN", "Attention", "Loop", "Scan")
_BY_TOKEN = ("If", "Gelu", "BiasGelu", "FastGelu", "QuickGelu")  # though the table does not know them


def restate(program: Program, is_packed: bool) -> Program:
    """In place. If `is_packed`, the positions are fed. If not, they follow from the mask."""
    g, checks = program.builder, list[ValueCheck]()
    prefix = DECODER_PREFIX * (DECODER_PREFIX + TOKENS in g.inputs)
    tokens, takes_positions = g.inputs[prefix + TOKENS], POSITIONS in g.inputs
    later, g.nodes = g.nodes, []
    derived = [name for name in g.inputs if name == prefix + MASK or is_derived(name)]
    old = {name: _take_input(g, name) for name in derived}
    own = idioms.expand(idioms.arange(size_of(tokens, 1)), shape_of(tokens))
    if is_packed or prefix:
        mask = g.node("Identity", [idioms.full(shape_of(tokens), 1, own)]).output
        positions = g.add_input(POSITIONS, Value(g, dtypes.INT64, tokens.shape)) if is_packed else own
        begin = own - positions
    else:
        mask = g.add_input(MASK, Value(g, old[MASK].dtype if MASK in old else dtypes.INT64, tokens.shape))
        positions, begin, checks = _from_mask(mask, own)
    stand_ins = {prefix + MASK: mask, POSITIONS: positions, "cache_position": own[0]}
    g.replace_all_uses(
        {x: stand_ins[name].astype(x) if name in stand_ins else _empty(x, tokens) for name, x in old.items()}
    )
    g.nodes += later
    g.roots.update([own, positions, begin, *(vector for check in checks for vector in check.vectors)])

    @pattern("attention", microsoft.GroupQueryAttention())
    def attention(node: Node) -> Results:
        return _grouped_attention(node, own, positions, begin)

    for node in (node for node in g.nodes if node.is_a("GroupQueryAttention", domain=MICROSOFT)):
        if found := list(handled.unhandled(node)):
            raise ModelError(f"{node} cannot train with {' and '.join(found)}. Export the model without that.")
        takes_positions |= bool(node.attribute("do_rotary"))
    rewrite(g, first_of(attention, _rotary_embedding, *contrib.PATTERNS))
    rewrite(g, first_of(_lookup))
    packing = _packing(g, mask) if is_packed and takes_positions and not prefix else "rows"
    if packing == "packed":
        rewrite(g, lambda node: _within_examples(node, begin))
    tables = (node.input(0).shape for node in readers(positions) if node.is_a("Gather") and not node.attribute("axis"))
    longest = min((shape[0] for shape in tables if shape and isinstance(shape[0], int)), default=None)
    g.roots -= {own, positions, begin}
    g.inputs = {name: x for name, x in g.inputs.items() if x.uses or x in (positions, mask) or x in g.initializers}
    left = {*g.inputs.values(), *g.initializers, *(output for node in g.nodes for output in node.outputs)}
    g.named = {name: value for name, value in g.named.items() if value in left}
    return replace(program, packing=packing if is_packed else None, longest=longest, checks=checks)


def _take_input(g: Graph, name: str) -> Value:
    value = g.inputs.pop(name)
    del g.named[name]
    value.name = None
    return value


def _empty(cache: Value, tokens: Value) -> Value:
    if cache.shape is None:
        raise ModelError("The model does not state the shapes of its caches. Export it again, with them.")
    return idioms.full(tokens.builder.vector(size_of(tokens, 0), cache.shape[1:]), 0, cache)


def _from_mask(mask: Value, own: Value) -> tuple[Value, Value, list[ValueCheck]]:
    """The positions, and where each row's text begins."""
    g, is_real = mask.builder, mask.astype(dtypes.BOOL)
    so_far = g.CumSum(is_real.astype(dtypes.INT64), 1)
    positions, leading = g.Max(so_far - 1, 0), so_far.equal(0).astype(dtypes.INT64).sum(1, keepdims=True)
    message = f"{MASK}[{{index}}] is 1 after a gap. Put a row's padding before or after its text."
    gaps = is_real & ~(own - leading).equal(positions)
    return positions, g.Min(leading, own), [ValueCheck(message, gaps.reshape(-1), so_far.reshape(-1))]


def _grouped_attention(node: Node, own: Value, positions: Value, begin: Value) -> Value:
    g, (q, k, v) = node.builder, grouped_attention.heads(node, positions)
    first, last, size = grouped_attention.first_key(node, own, begin)[..., None], own[..., None], (q.shape or [0])[-1]
    extras = node.optional(grouped_attention.BIAS), node.optional(grouped_attention.SINKS)
    is_plain = extras == (None, None) and not node.attribute("softcap") and node.attribute("smooth_softmax") != 1
    if not (is_plain and isinstance(size, int) and size <= LARGEST_HEAD):
        keys = idioms.arange(size_of(own, 1))
        k, v = (each.transpose(0, 2, 1, 3) for each in (k, v))
        return grouped_attention.attend(node, q, k, v, (keys >= first) & (keys <= last))
    counts = {"heads": node.attribute("num_heads"), "kv_heads": node.attribute("kv_num_heads")}
    flat = [x.reshape(shape_of(own), size_of(x, 2) * size) for x in (q, k, v)]
    spans, scale = g.Concat(first, last + 1, last * 0, axis=2)[:, None], node.attribute("scale") or size**-0.5
    return FUSED_ATTENTION(*flat, None, None, spans, scale=scale, name=node.name, **counts)[0]


@pattern("rotary embedding", microsoft.RotaryEmbedding())
def _rotary_embedding(node: Node) -> Results:
    return fusions.rotary_embedding(node)[0]


@pattern("a lookup", lambda table, indices: op.Gather(table, indices, axis=0))
def _lookup(node: Node, table: Value, indices: Value) -> Results:
    """Looks up first, and then casts or transposes just those rows."""
    g, stored, axis = node.builder, table, 0
    while (step := made_by(stored, "Cast", "Transpose")) and stored.rank == 2:
        stored, axis = step.input(0), axis ^ (step.op_type == "Transpose" and step.attribute("perm") != [0, 1])
    if stored is table or stored not in g.initializers or indices.rank is None:
        return None
    rows = g.op("Gather", stored, indices, axis=axis, name=node.name).astype(table)
    return rows.transpose(*range(1, indices.rank + 1), 0) if axis else rows


def _packing(g: Graph, mask: Value) -> Packing:
    softmaxes = [node for node in g.nodes if node.is_a("Softmax")]
    is_known = all(
        node.op_type in _BY_TOKEN or node.is_a("Dropout") or node.operator or node.traits is not UNKNOWN
        for node in g.nodes
    )
    if not is_known or any(node.op_type in _MIXING for node in g.nodes) or any(n.output.rank != 4 for n in softmaxes):
        return "rows"
    # Scores that are stored grow with the square of a row's length. And rotary tables may be chosen by that length.
    return "packed" if softmaxes or mask.uses else "joined"


def _within_examples(node: Node, begin: Value) -> Results:
    """The model's own mask is causal, but knows nothing of where an example begins."""
    if not node.is_a("Softmax") or not node.is_imported:
        return None
    g = node.builder
    is_own = idioms.arange(size_of(begin, 1)) >= begin[:, None, :, None]
    return g.node("Softmax", [g.Where(is_own, node.input(0), -np.inf)], node.attributes, name=node.name).output
