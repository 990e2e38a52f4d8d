"""Trades time for memory: the backward pass computes most activations again, a stretch of layers at a time."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import prod

from ort_ops.ir import Graph, dtypes, eliminate_dead_code
from ort_ops.ir.value import Node, Value, content_reads, live_nodes, origin
from ort_ops.passes.schedule.fixed_values import is_repeatable

_TYPICAL_SIZE = 64  # stands for each run-time size, to weigh tensors against each other
_STRETCH_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48)


def _bytes(value: Value) -> float:
    sizes = (s if isinstance(s, int) else s.scale * _TYPICAL_SIZE ** (len(s.factors) or 1) for s in value.shape or ())
    return prod(sizes) * (value.dtype or dtypes.FLOAT).itemsize


class _Forward:
    """The forward nodes, and what it costs to cut between them."""

    def __init__(self, nodes: Sequence[Node], saved: Collection[Value]) -> None:
        self.nodes = nodes
        self.place = {output: index for index, node in enumerate(nodes) for output in node.outputs}
        self.last_read = {v: i for i, node in enumerate(nodes) for v in content_reads(node) if v in self.place}
        self._saved_before = [0, *accumulate(sum(_bytes(v) for v in node.outputs if v in saved) for node in nodes)]
        change = [0.0] * (len(nodes) + 1)
        for value, last in self.last_read.items():
            change[self.place[value] + 1] += _bytes(value)
            change[last + 1] -= _bytes(value)
        self._crossing = list(accumulate(change))

    def cuts(self, count: int) -> list[int]:
        """Where each of about `count` stretches begins: near even shares, where the least is live."""
        share, cuts = self._saved_before[-1] / count, {0}
        for number in range(1, count):
            near = [(abs(before / share - number), index) for index, before in enumerate(self._saved_before[:-1])]
            choices = [(self._crossing[index], distance, index) for distance, index in near if distance <= 0.5]
            cuts.update(index for *_, index in sorted(choices)[:1])
        return sorted(cuts)

    def peak(self, cuts: Sequence[int]) -> float:
        stretches = (self._saved_before[b] - self._saved_before[a] for a, b in pairwise([*cuts, len(self.nodes)]))
        return sum(self._crossing[cut] for cut in cuts) + max(stretches)

    def dropped(self, cuts: Sequence[int]) -> set[Value]:
        """What only its own stretch reads. The last stretch is needed again at once, and so is kept."""
        return {
            value
            for begin, end in pairwise(cuts)
            for node in self.nodes[begin:end]
            if is_repeatable(node)
            for value in node.outputs
            if self.last_read.get(value, 0) < end
        }


def recompute(g: Graph, forward: Collection[Node], gradients: Sequence[Value]) -> None:
    """Give the nodes that lead to `gradients` their own copies of `forward` nodes, each just before it is needed.

    This saves memory only where the nodes run in their order and equal ones are not merged.
    """
    for node in g.nodes:
        if node.op_type != "Identity":  # an Identity is not a tensor of its own
            with node.relinked():
                node.inputs = [value if value is None else origin(value) for value in node.inputs]
    eliminate_dead_code(g)
    last = max(index for index, node in enumerate(g.nodes) if node in forward and node.op_type != "Constant")
    before = [node for node in g.nodes[: last + 1] if node.op_type not in ("Constant", "Identity")]
    backward = set(live_nodes(g.nodes[last + 1 :], gradients)[0])
    saved = {value for node in backward for value in content_reads(node) if value is not None}
    plan = _Forward(before, saved)
    if not any(_bytes(value) for value in saved if value in plan.place):
        return
    dropped = plan.dropped(min(map(plan.cuts, _STRETCH_COUNTS), key=plan.peak))
    copies: dict[Value, Value] = {}
    nodes, g.nodes = g.nodes, []

    def repeat_for(node: Node) -> None:
        """Add the copies that the node lacks, in their first order."""
        missing, waiting = set(), list(node.inputs)
        while waiting:
            if (value := waiting.pop()) in dropped and value not in copies and plan.place[value] not in missing:
                missing.add(plan.place[value])
                waiting += before[plan.place[value]].inputs
        for original in (before[index] for index in sorted(missing)):
            twin = replace(original, inputs=copied(original), outputs=[each.like() for each in original.outputs])
            copies.update(zip(original.outputs, g.append(twin).outputs, strict=True))

    def copied(node: Node) -> list[Value | None]:
        return [copies[value] if value is not None and value in dropped else value for value in node.inputs]

    for node in nodes:
        if node in backward and node.op_type != "Identity":
            repeat_for(node)
            with node.relinked():
                node.inputs = copied(node)
        g.nodes.append(node)
    eliminate_dead_code(g)
