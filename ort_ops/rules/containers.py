"""Operators on ONNX's sequences and optionals. `autodiff.containers` gives the form of their gradients."""

from ort_ops.autodiff import containers
from ort_ops.autodiff.engine import through
from ort_ops.ir import Gradients, Node, Value, control, idioms, rule
from ort_ops.ir.idioms import reshape_like, shape_of
from ort_ops.rules.control_flow import refuse_randomness


@rule("Optional")
@rule("OptionalGetElement")
def optional(node: Node, dy: Value) -> Gradients:
    return [dy]


@rule("SequenceConstruct")
def construct(node: Node, dy: Value) -> Gradients:
    g, elements = node.builder, [node.input(index) for index in range(len(node.inputs))]
    parts = g.node("Split", [dy, g.vector(*map(g.Size, elements))], {}, len(elements)).outputs
    return list(map(reshape_like, parts, elements))


@rule("SequenceAt")
def at(node: Node, dy: Value) -> Gradients:
    sizes, position = containers.sizes(node.input(0)), node.input(1)
    before, flat = sizes[:position].sum(), dy.reshape(-1)
    return [idioms.pad(flat, before, sizes.sum() - before - shape_of(flat))]


@rule("SequenceInsert")
def insert(node: Node, dy: Value) -> Gradients:
    g, element, position = node.builder, node.input(1), node.optional(2)
    size = g.Size(element)
    # Appending needs nothing of the sequence itself, which spares a loop from keeping it.
    start = g.Size(dy) - size if position is None else containers.sizes(node.input(0))[:position].sum()
    return [g.Concat(dy[:start], dy[start + size :], axis=0), reshape_like(dy[start : start + size], element)]


@rule("SequenceErase")
def erase(node: Node, dy: Value) -> Gradients:
    g, sizes = node.builder, containers.sizes(node.input(0))
    position = g.vector(-1 if node.optional(1) is None else node.input(1))
    start = sizes[:position].sum()
    return [g.Concat(dy[:start], idioms.full(sizes[position], 0, dy), dy[start:], axis=0)]


@rule("SplitToSequence")
def split(node: Node, dy: Value) -> Gradients:
    dropped = node.optional(1) is None and not node.attribute("keepdims")
    parts = containers.unflatten(dy, node.output)
    return [node.builder.ConcatFromSequence(parts, axis=node.attribute("axis"), new_axis=int(dropped))]


@rule("ConcatFromSequence")
def concat(node: Node, dy: Value) -> Gradients:
    g, axis = node.builder, node.attribute("axis")
    lengths = None if node.attribute("new_axis") else containers.each(node.input(0), lambda part: shape_of(part)[axis])
    return [containers.flatten(g.SplitToSequence(dy, lengths, axis=axis))]


@rule("SequenceMap")
def sequence_map(node: Node, *gradients: Value | None) -> Gradients:
    g, body, captured, count = node.builder, node.bodies["body"], node.captured, len(node.inputs)
    refuse_randomness(body)

    def as_loop(*operands: Value) -> list[Value]:
        def append(index: Value, *results: Value) -> list[Value]:
            arguments = [g.SequenceAt(v, index) if containers.is_sequence(v) else v for v in operands[:count]]
            outputs = control.inline(body, arguments, dict(zip(captured, operands[count:], strict=True)))
            return list(map(g.SequenceInsert, results, outputs))

        empty = [g.SequenceEmpty(dtype=output.dtype) for output in node.outputs]
        return containers.repeat(g.SequenceLength(operands[0]), append, empty)

    return through(as_loop, node.reads, gradients, node.wanted)
