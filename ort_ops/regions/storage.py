"""Decides which values go to memory. Any other is computed again by each loop that reads it, forward or backward."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from math import prod

from ort_ops.ir import Graph, Kind, Node, Value, contents, dtypes
from ort_ops.ir.dtypes import DataType
from ort_ops.ir.exact_shapes import shape_of
from ort_ops.ir.sizes import typical
from ort_ops.ir.value import content_reads
from ort_ops.regions import elements, formulas

_MOST_STEPS, _MOST_SOURCES = 64, 12  # for one element
_FEW_PARTS = 4  # of a Concat
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def count(value: Value) -> int:
    return prod(max(typical(size), 1) for size in shape_of(value))


def is_number(value: Value) -> bool:
    """Whether all of its entries are one number or size, which a kernel has without reading them."""
    known = value.known
    if known is None or (known.dtype == object and contents.exact(value) is None):
        return False
    entries = known.ravel().tolist() if known.dtype == object else [entry.tobytes() for entry in known.flat]
    return len(set(entries)) == 1


@dataclass(frozen=True)
class _Cost:
    """Of computing an element from what is in memory."""

    sources: frozenset[Value] = frozenset()
    steps: frozenset[object] = frozenset()  # one for each node, and each place at which it is needed
    work: int = 0  # from 2 on, it is worth a load
    is_half: bool | None = None  # whether its large sources are all rounded to bfloat16; None if it has none


@dataclass
class Storage:
    fused: set[Node]
    narrows: bool  # whether what comes from bfloat16 values may be stored in that type
    types: dict[Value, DataType] = field(default_factory=dict)  # of the fused nodes' outputs that are stored
    shared: set[Value] = field(default_factory=set)  # those that others read, and that so need ONNX's layout
    bypassed: set[Value] = field(default_factory=set)  # those of them that only widen, which loops do by themselves
    _costs: dict[Value, _Cost] = field(default_factory=dict)

    @staticmethod
    def plan(g: Graph, fused: set[Node], narrows: bool, settled: Collection[Value]) -> "Storage":
        """`settled` values are stored in any case."""
        plan = Storage(fused, narrows)
        for node in g.nodes:
            if node in fused:
                plan._limit_operands(node)
                for output in node.outputs:
                    plan._decide(node, output, output in settled)
        return plan

    def _outside_readers(self, value: Value) -> list[Node]:
        outside = (node for node in value.uses if node not in self.fused or value not in elements.operands(node))
        return [node for node in outside if value in content_reads(node)]

    def _is_shared(self, value: Value) -> bool:
        return value in value.builder.roots or bool(self._outside_readers(value))

    def _shared_type(self, value: Value) -> DataType:
        is_free = all(node.operator and node.operator.takes_halves for node in self._outside_readers(value))
        return self._type(value) if is_free and value not in value.builder.roots else value.dtype or dtypes.FLOAT

    def _cost(self, value: Value) -> _Cost:
        if is_number(value):
            return _Cost()
        if value in self._costs and (value not in self.types or value in self.bypassed):
            return self._costs[value]
        return _Cost(
            frozenset([value]), frozenset([id(value)]), 0, self.types.get(value, value.dtype) == DataType.BFLOAT16
        )

    def _limit_operands(self, node: Node) -> None:
        given = elements.operands(node)
        if node.is_a("Gather") and not is_number(given[1]):
            if not self._is_stored_view(given[1]):
                self._store(given[1])
            if count(node.output) > count(given[0]) and self._cost(given[0]).work:
                self._store(given[0])
        elif len(given) > _FEW_PARTS:
            for value in given:
                if self._cost(value).work or len(self._cost(value).sources) > 1:
                    self._store(value)

    def _is_stored_view(self, value: Value) -> bool:
        while value in self._costs and value not in self.types and not is_number(value):
            node = value.producer
            assert node is not None
            if node.traits.kind is not Kind.VIEW:
                return False
            value = node.input(0)
        return not is_number(value)

    def _decide(self, node: Node, value: Value, is_settled: bool) -> None:
        cost = self._costs[value] = self._joined(node, value)
        if self._is_shared(value):
            self.shared.add(value)
            self.types[value] = self._shared_type(value)
            widens = node.is_a("Cast") and value.dtype == dtypes.FLOAT and node.input(0).dtype in dtypes.HALVES
            if widens and not cost.work and not is_settled:
                self.bypassed.add(value)
        elif elements.is_reduction(node) or is_settled or self._is_worth_storing(node, value, cost):
            self._store(value)

    def _joined(self, node: Node, value: Value) -> _Cost:
        given = elements.operands(node)
        costs = [self._cost(each) for each in given]
        steps = frozenset[object]().union(*(cost.steps for cost in costs))
        if elements.is_view(node) and not node.is_a(*elements.RESHAPES, "Transpose", "Expand"):
            steps = frozenset((step, id(value)) for step in steps)
        sources = frozenset[Value]().union(*(cost.sources for cost in costs))
        own = (
            0
            if elements.is_view(node) or node.is_a("Cast") or not steps
            else 1
            if node.op_type in formulas.CHEAP
            else 2
        )
        # A mask has no say, nor has what is broadcast, such as a scale for each channel.
        halves = [
            cost.is_half
            for each, cost in zip(given, costs, strict=True)
            if cost.is_half is not None and each.dtype in dtypes.FLOATS and (count(each) >= count(value) or not own)
        ]
        is_half = value.dtype == DataType.BFLOAT16 or (all(halves) if halves else None)
        if elements.is_reduction(node) or (node.is_a("Expand") and count(value) > count(given[0])):
            is_half = None
        steps |= {id(value)} if steps or node.is_a("Range") else set()
        return _Cost(sources, steps, own + max((cost.work for cost in costs), default=0), is_half)

    def _type(self, value: Value) -> DataType:
        if self.narrows and value.dtype == dtypes.FLOAT and self._costs[value].is_half:
            tests = (node for node, _ in self._readers(value) if node is not None and node.is_a(*_COMPARISONS))
            if all(any(map(is_number, elements.operands(node))) for node in tests):  # rounding would break a tie
                return DataType.BFLOAT16
        return value.dtype or dtypes.FLOAT

    def _store(self, value: Value) -> None:
        if value in self._costs:
            self.types.setdefault(value, self._type(value))

    def _readers(self, value: Value) -> Iterator[tuple[Node | None, Value]]:
        """Each node that computes with the value or a view of it, and that view. None stands for a copy."""
        pending, seen = [value], {value}
        while pending:
            if self._is_shared(each := pending.pop()):
                yield None, each
                continue
            for node in each.uses:
                if node not in self.fused:
                    continue
                if node.traits.kind is Kind.VIEW or node.is_a("Cast", "Split", "Tile"):
                    pending += [output for output in node.outputs if output not in seen]
                    seen.update(node.outputs)
                else:
                    yield node, each

    def _is_worth_storing(self, node: Node, value: Value, cost: _Cost) -> bool:
        if len(cost.steps) > _MOST_STEPS or len(cost.sources) > _MOST_SOURCES:
            return True
        if not cost.work or elements.is_view(node) or node.is_a("Cast"):
            return False
        size, readers = count(value), list(self._readers(value))
        if cost.work > 1 and any(self._spread(reader, view) > 2 * size for reader, view in readers):
            return True
        if len(readers) < 2:
            return False
        read = sum(
            min(count(each), size) * self.types.get(each, each.dtype or dtypes.FLOAT).itemsize for each in cost.sources
        )
        is_copied_anyway = any(reader is None and count(view) == size for reader, view in readers)
        return read > size * self._type(value).itemsize * (1.25 if is_copied_anyway else 2.25)

    @staticmethod
    def _spread(reader: Node | None, view: Value) -> int:
        """For how many elements the reader needs it."""
        return count(
            view if reader is None or elements.is_view(reader) or elements.is_reduction(reader) else reader.output
        )
