"""Gathering and scattering. Gradients of repeated indices add up, always in the same order."""

from ort_ops.errors import GradientError
from ort_ops.ir import Gradients, Node, Value, dtypes, idioms, rule
from ort_ops.ir.idioms import masked, reshape_like, shape_of, size_of
from ort_ops.ops.index_add import index_add
from ort_ops.rules.exact_outputs import with_exact_output
from ort_ops.rules.layout import by_positions, scatter_flat
from ort_ops.rules.reductions import product_of_others


def _wrapped(indices: Value, size: Value) -> Value:
    indices = indices.astype(dtypes.INT64)
    return indices.builder.Where(indices < 0, indices + idioms.scalar(size), indices)


def ungather(dy: Value, indices: Value, x: Value, axis: int) -> Value:
    """The gradient of `x` through Gather."""
    g, size = x.builder, size_of(x, axis)
    if indices.rank == 0:
        before = _wrapped(indices, size)
        return idioms.pad(g.Unsqueeze(dy, [axis]), before, size - before - 1, [axis])
    flat = indices.reshape(g.Size(indices))
    if axis == 0:
        return index_add(dy.reshape(shape_of(flat), shape_of(x, 1)), flat, size)
    after = g.vector(1) if axis == -1 else idioms.product(shape_of(x, axis + 1))
    rows = dy.reshape(idioms.product(shape_of(x, 0, axis)), shape_of(flat), after).transpose(1, 0, 2)
    return reshape_like(index_add(rows, flat, size).transpose(1, 0, 2), x)


@rule("Gather")
def gather(node: Node, dy: Value) -> Gradients:
    return [ungather(dy, node.input(1), node.input(0), node.attribute("axis"))]


def _ungather_elements(dy: Value, indices: Value, x: Value, axis: int) -> Value:
    g = x.builder
    if x.rank is None:
        return scatter_flat(dy, g.GatherElements(idioms.positions(x), indices, axis=axis), x)
    flat = g.constant(0)
    for each in range(x.rank):
        along = idioms.arange(size_of(indices, each))[(..., *[None] * (x.rank - 1 - each))]
        flat = flat * size_of(x, each) + (_wrapped(indices, size_of(x, each)) if each == axis % x.rank else along)
    return scatter_flat(dy, flat, x)


@rule("GatherElements")
def gather_elements(node: Node, dy: Value) -> Gradients:
    return [_ungather_elements(dy, node.input(1), node.input(0), node.attribute("axis"))]


@rule("TopK")
def top_k(node: Node, dy: Value, d_indices: None = None) -> Gradients:
    chosen = node.extra_output(1, dtypes.INT64, node.output.shape)
    return [_ungather_elements(dy, chosen, node.input(0), node.attribute("axis"))]


def _ungather_nd(dy: Value, indices: Value, x: Value, batch_dims: int = 0) -> Value:
    g, depth = x.builder, size_of(indices, -1) + batch_dims
    indexed, rest = shape_of(x)[:depth], shape_of(x)[depth:]
    row_count = idioms.product(indexed)
    rows = g.GatherND(idioms.arange(row_count).reshape(indexed), indices, batch_dims=batch_dims).reshape(-1)
    return reshape_like(index_add(dy.reshape(shape_of(rows), idioms.product(rest)), rows, row_count), x)


@rule("GatherND")
def gather_nd(node: Node, dy: Value) -> Gradients:
    return [_ungather_nd(dy, node.input(1), node.input(0), node.attribute("batch_dims"))]


@rule("Compress")
def compress(node: Node, dy: Value) -> Gradients:
    return [by_positions(node, dy)]


@rule("Unique")
def unique(node: Node, dy: Value, *_: None) -> Gradients:
    """The gradient goes to the first occurrence."""
    x, axis = node.input(0), node.attribute("axis")
    first = node.extra_output(1, dtypes.INT64, None).reshape(-1)
    return [scatter_flat(dy, first, x) if axis is None else ungather(dy, first, x, axis)]


@rule("ScatterElements")
@rule("ScatterND")
@with_exact_output
def scatter(node: Node, dy: Value) -> Gradients:
    g, data, indices, updates = node.builder, node.input(0), node.input(1), node.input(2)
    axis, reduction = node.attribute("axis"), node.attribute("reduction")

    def at_updates(tensor: Value) -> Value:
        return g.GatherND(tensor, indices) if axis is None else g.GatherElements(tensor, indices, axis=axis)

    def add_up(values: Value) -> Value:
        return _ungather_nd(values, indices, data) if axis is None else _ungather_elements(values, indices, data, axis)

    def again(base: Value, values: Value) -> Value:
        return g.node(node.op_type, [base, indices, values], node.attributes).output

    if reduction == "add":
        return [dy, None, at_updates(dy)]
    if reduction == "none":
        # Of several updates to one place, only the one that was kept has a gradient.
        order = idioms.positions(updates)
        kept = again(idioms.repeated(-1, shape_of(data)), order)
        return [masked(dy, kept < 0), None, masked(at_updates(dy), at_updates(kept).equal(order))]
    if reduction in ("max", "min"):
        # Values that tie share the gradient equally, as in PyTorch.
        data_wins, update_wins = data.equal(node.output).astype(dy), updates.equal(at_updates(node.output)).astype(dy)
        share = dy / (data_wins + add_up(update_wins))
        return [share * data_wins, None, at_updates(share) * update_wins]
    if reduction == "mul":
        others = product_of_others(updates, lambda x: at_updates(add_up(x)), lambda x: at_updates(again(data, x)))
        return [dy * again(idioms.ones_like(data), updates), None, at_updates(dy) * others]
    raise GradientError(f"no gradient rule for the reduction {reduction!r}")


@rule("TensorScatter")
def tensor_scatter(node: Node, dy: Value) -> Gradients:
    g, cache, update = node.builder, node.input(0), node.input(1)
    untouched = idioms.repeated(-1, shape_of(cache))
    source = g.node("TensorScatter", [untouched, idioms.positions(update), node.optional(2)], node.attributes).output
    return [masked(dy, source < 0), scatter_flat(masked(dy, source >= 0), g.Max(source, 0), update)]
