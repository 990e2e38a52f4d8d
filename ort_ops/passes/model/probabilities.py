"""Finds out whether an output holds probabilities, however they are spelled, and what they were made from."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ort_ops.ir import Kind, dtypes, idioms, table
from ort_ops.ir.queries import number
from ort_ops.ir.value import Node, Value, all_nodes, content_reads, live_nodes, origin

Range = tuple[float, float]
_ANY: Range = (-math.inf, math.inf)
_SQUASHING = {"Softmax": (0.0, 1.0), "Sigmoid": (0.0, 1.0), "HardSigmoid": (0.0, 1.0), "LogSoftmax": (-math.inf, 0.0)}
# Each entry of the result lies between the extremes of the first input, or of all of them.
_MIXING_FIRST = {
    *table.standard(Kind.VIEW, Kind.CAST, Kind.SELECTION),
    *"AveragePool Dropout GlobalAveragePool ReduceMax ReduceMean ReduceMin Resize Split TopK".split(),
}
_MIXING_ALL = {"Concat", "Max", "Mean", "Min"}
_ROUNDING, _TINY = 1e-3, 1e-20


def _span(ends: Sequence[float]) -> Range:
    ends = [0.0 if math.isnan(end) else end for end in ends]  # 0 times infinity
    return min(ends), max(ends)


def _unviewed(value: Value) -> Value:
    while (node := value.producer) is not None and node.traits.rearranges:
        value = node.input(0)
    return value


def _is_share(node: Node, ranges: dict[Value, Range]) -> bool:
    """Whether this divides something that is not negative by a sum that holds it."""
    part, total = _unviewed(node.input(0)), _unviewed(node.input(1)).producer
    while total is not None and total.op_type == "Add":
        terms = [_unviewed(total.input(index)) for index in range(2)]
        if min(ranges[term][0] for term in terms) < 0:
            return False
        if part in terms:
            return True
        total = next((term.producer for term in terms if number(term) is None), None)
    is_sum = total is not None and total.op_type == "ReduceSum" and _unviewed(total.input(0)) is part
    return is_sum and ranges[part][0] >= 0


def _range(node: Node, ranges: dict[Value, Range]) -> Range:
    kind, operands = node.op_type, [ranges[value] for value in node.inputs if value is not None]
    if kind in _SQUASHING:
        return _SQUASHING[kind]
    if kind in _MIXING_FIRST or kind in _MIXING_ALL:
        return _span([end for each in operands[: 1 if kind in _MIXING_FIRST else None] for end in each])
    if kind == "Exp":
        return 0.0, math.exp(min(operands[0][1], 700))
    if kind in ("Add", "Sum"):
        return sum(low for low, _ in operands), sum(high for _, high in operands)
    if kind == "Sub":
        return operands[0][0] - operands[1][1], operands[0][1] - operands[1][0]
    if kind == "Mul":
        return _span([a * b for a in operands[0] for b in operands[1]])
    if kind == "Div" and _is_share(node, ranges):
        return 0.0, 1.0
    if kind in ("Div", "Reciprocal") and operands[-1][0] > 0:
        return _span([a / b for a in (operands[0] if kind == "Div" else [1.0]) for b in operands[-1]])
    if kind == "ReduceSum" and operands[0][0] >= 0:
        return 0.0, math.inf
    if kind == "Clip" and operands[0] != _ANY:
        return _span([end for each in operands for end in each])
    return _ANY


def _add_ranges(nodes: Sequence[Node], ranges: dict[Value, Range]) -> None:
    for node in nodes:
        for value in node.inputs:
            if value is not None and value.shape is not None and set(value.shape) <= {1} and value not in ranges:
                ranges[value] = _ANY if (constant := number(value)) is None else (constant, constant)
        if node.op_type == "If":
            for body in node.bodies.values():
                _add_ranges(body.nodes, ranges)
            for index, output in enumerate(node.outputs):
                ranges[output] = _span([end for body in node.bodies.values() for end in ranges[body.outputs[index]]])
        elif not node.domain and (found := _range(node, ranges)) != _ANY:
            ranges.update(dict.fromkeys(node.outputs, found))


def _ranges(value: Value) -> dict[Value, Range]:
    """Bounds that hold for any input, on this value and those before it."""
    ranges: dict[Value, Range] = defaultdict(lambda: _ANY)
    _add_ranges(live_nodes(value.builder.nodes, [value])[0], ranges)
    return ranges


def are_probabilities(value: Value) -> bool:
    low, high = _ranges(value)[value]
    return -_ROUNDING <= low < high <= 1 + _ROUNDING


def _trunk(value: Value) -> Iterator[Node]:
    """The nodes through which all the data passes on its way to this value, last first."""
    g = value.builder
    fed: set[Value | None] = {each for each in g.inputs.values() if each not in g.initializers}
    for node in all_nodes(g.nodes):
        if not fed.isdisjoint(content_reads(node)):
            fed.update(node.outputs)
    crossing = {value}
    for node in reversed(g.nodes):
        if not crossing.isdisjoint(node.outputs):
            crossing.difference_update(node.outputs)
            if not crossing:
                yield node
            crossing.update(
                each for each in content_reads(node) if each is not None and each in fed and each.dtype in dtypes.FLOATS
            )


def as_logits(scores: Value, axis: int | None) -> Value:
    """The scores, unless they are probabilities: of classes along `axis`, or without one, each of a yes."""
    return _unsquashed(scores, axis) if are_probabilities(scores) else scores


def _unsquashed(p: Value, axis: int | None) -> Value:
    g, node = p.builder, origin(p).producer
    if (
        node is not None
        and axis is not None
        and node.is_a("Softmax")
        and node.attribute("axis") % (p.rank or 1) == axis
    ):
        return node.input(0)
    if node is not None and axis is None and node.is_a("Sigmoid"):
        return node.input(0)
    if node is not None and axis is None and node.traits.kind is Kind.VIEW:
        return g.node(node.op_type, [_unsquashed(node.input(0), None), *node.inputs[1:]], node.attributes).output
    p = idioms.widen(p)
    return g.Log(abs(p) + _TINY) if axis is not None else g.Log(abs(p) + _TINY) - g.Log(abs(1 - p) + _TINY)


def last_layer(value: Value) -> Node | None:
    """The product or convolution that turns a classifier's features into its scores."""
    nodes = (node for node in _trunk(value) if node.bodies or node.traits.kind is Kind.CONTRACTION)
    layer = next(nodes, None)
    return None if layer is None or layer.bodies or layer.attribute("transA") else layer


def decision_function(scores: Value) -> Value:
    """What the last linear layer gives, bias included; else the scores themselves."""
    if (layer := last_layer(scores)) is None:
        return scores
    found = next((node.output for node in layer.output.uses if node.is_a("Add")), layer.output)
    return scores if found.name is None else found
