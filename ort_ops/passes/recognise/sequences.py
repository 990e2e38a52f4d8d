"""ONNX's sequences of a fixed length, as exporters write `chunk`, `unbind` and `stack`, become plain tensors."""

from ort_ops.ir import Node, Results, Value, contents, made_by, pattern
from ort_ops.ir.formulas import op


def _elements(sequence: Value) -> list[Value] | None:
    node = made_by(sequence, "SequenceConstruct", "SequenceEmpty")
    return None if node is None else [node.input(index) for index in range(len(node.inputs))]


@pattern("a split", lambda x: op.SplitToSequence(x))
def split(node: Node, x: Value) -> Results:
    g, axis, given = node.builder, node.attribute("axis"), node.optional(1)
    length, step = x.shape[axis] if x.shape else None, 1 if given is None else contents.integers(given)
    if isinstance(length, int) and isinstance(step, int) and step > 0:
        sizes = g.constant([min(step, length - start) for start in range(0, length, step)])
    elif given is not None and given.rank == 1:
        sizes = given.astype("int64")
    else:
        return None
    if not sizes.shape or not isinstance(count := sizes.shape[0], int) or not count:
        return None
    parts = g.node("Split", [x, sizes], {"axis": axis}, count).outputs
    drops_axis = given is None and not node.attribute("keepdims")
    return g.SequenceConstruct(*(g.Squeeze(part, [axis]) if drops_axis else part for part in parts))


@pattern("an element", lambda sequence, position: op.SequenceAt(sequence, position))
def element(sequence: Value, position: Value) -> Results:
    elements, index = _elements(sequence), contents.integers(position)
    is_there = elements is not None and isinstance(index, int) and -len(elements) <= index < len(elements)
    return elements[index] if is_there else None  # type: ignore[index]


@pattern("an appended element", lambda sequence, x: op.SequenceInsert(sequence, x))
def appended(node: Node, sequence: Value, x: Value) -> Results:
    elements = _elements(sequence)
    return None if elements is None or node.optional(2) is not None else x.builder.SequenceConstruct(*elements, x)


@pattern("a join", lambda sequence: op.ConcatFromSequence(sequence))
def joined(node: Node, sequence: Value) -> Results:
    g, axis = node.builder, node.attribute("axis")
    if not (elements := _elements(sequence)):
        return None
    return g.Concat(*(g.Unsqueeze(x, [axis]) if node.attribute("new_axis") else x for x in elements), axis=axis)


PATTERNS = [split, element, appended, joined]
