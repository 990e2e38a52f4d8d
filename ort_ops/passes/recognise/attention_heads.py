"""Traces attention's operands back from [batch, heads, sequence, size] to [batch, sequence, heads x size]."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ort_ops.ir import Node, Shape, Symbol, Value, contents, dims, origin
from ort_ops.ir.formulas import formula, op
from ort_ops.ir.idioms import size_of
from ort_ops.ir.queries import made_by, number

IN_ORDER, HEADS_FIRST, TRANSPOSED = (0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 1, 2)
_SWAP = formula(lambda x: op.Reshape(op.Transpose(op.Reshape(x).named("stack"), perm=[0, 2, 1])))
_REPEAT = formula(lambda x, axes: op.Reshape(op.Expand(op.Unsqueeze(x, axes)).named("expand")))


def scaled(value: Value) -> tuple[Value, float] | None:
    """The tensor and the constant whose product this is."""
    if (node := made_by(value, "Mul", "Div")) is None:
        return None
    for tensor, factor in [(0, 1), (1, 0)][: 1 + (node.op_type == "Mul")]:
        if (found := number(node.input(factor))) and node.input(tensor).rank == node.output.rank is not None:
            return node.input(tensor), found if node.op_type == "Mul" else 1 / found
    return None


def reshapes_nothing(node: Node | None) -> bool:
    """Whether this is a Reshape to the shape that its input has, which the TorchScript exporter leaves in."""
    if node is None or made_by(node.output, "Reshape") is not node:
        return False
    return node.output.shape is not None and node.output.shape == node.input(0).shape


def _shape(value: Value, rank: int) -> Shape | None:
    return value.shape if value.rank == rank else None


def _swapped_through_stack(value: Value) -> Value | None:
    """`x`, if this swaps the last axes of `x` by way of rank 3, as the dynamo exporter does."""
    found = _SWAP.find(value)
    if not found or not (before := _shape(found["x"], 4)) or not (stack := _shape(found["stack"].output, 3)):
        return None
    is_swap = stack[1:] == before[2:] and value.shape == (*before[:2], before[3], before[2])
    return found["x"] if is_swap else None


@dataclass(frozen=True)
class Heads:
    """`scale` times a tensor of rank 4. `axes` says which of its axes are batch, sequence, heads and size."""

    tensor: Value
    axes: tuple[int, ...]
    scale: float = 1.0

    @property
    def shape(self) -> Shape:
        assert self.tensor.shape is not None
        return tuple(self.tensor.shape[axis] for axis in self.axes)

    def traced(self, through_scales: bool = True) -> "Heads":
        """The same, from as early a tensor as transposes and scales lead to."""
        if node := made_by(self.tensor, "Transpose"):
            order = node.attribute("perm") or [3, 2, 1, 0]
            earlier = Heads(node.input(0), tuple(order[axis] for axis in self.axes), self.scale)
        elif (node := made_by(self.tensor, "Reshape")) and reshapes_nothing(node):
            earlier = replace(self, tensor=node.input(0))
        elif through_scales and (found := scaled(self.tensor)):
            earlier = Heads(found[0], self.axes, self.scale * found[1])
        elif (source := _swapped_through_stack(self.tensor)) is not None:
            earlier = Heads(source, tuple((0, 1, 3, 2)[axis] for axis in self.axes), self.scale)
        else:
            return self
        return earlier.traced(through_scales) if earlier.tensor.rank == 4 else self

    def unrepeated(self) -> "Heads | None":
        """The heads that were each repeated, for a group of query heads, to make these."""
        found = _REPEAT.find(self.tensor)
        if self.axes != HEADS_FIRST or not found or contents.integers(found["axes"]) not in ([2], [-3]):
            return None
        before, grown = _shape(found["x"], 4), _shape(found["expand"].output, 5)
        if not before or not grown or not isinstance(before[1], int) or (grown[1], grown[4]) != (before[1], before[3]):
            return None
        batch, length, count, size = self.shape
        if (count, size) != (dims.product(grown[1:3]), grown[4]):
            return None
        if not (batch, length) == (grown[0], grown[3]) == (before[0], before[2]):
            return None
        return replace(self, tensor=found["x"])

    def _projection(self) -> Value | None:
        """The tensor whose last axis was split into these heads."""
        split = made_by(self.tensor, "Reshape")
        if not split or self.axes != IN_ORDER or not (whole := _shape(split.input(0), 3)):
            return None
        batch, length, count, size = self.shape
        if not isinstance(whole[2], int) or not isinstance(size, int) or size == 0 or whole[2] % size:
            return None
        is_split = whole[:2] == (batch, length) and (count == whole[2] // size or isinstance(count, Symbol))
        return split.input(0) if is_split else None

    @property
    def count(self) -> int | None:
        """How many heads there are, if that is known before the run."""
        projection = self._projection()
        found = (
            dims.quotient(projection.shape[2:], self.shape[3:])
            if projection is not None and projection.shape
            else self.shape[2]
        )
        return found if isinstance(found, int) and found > 0 else None

    def side_by_side(self) -> Value:
        """As [batch, sequence, heads x size], without the scale."""
        if (projection := self._projection()) is not None:
            return projection
        ordered = self.tensor.transpose(*self.axes)
        return ordered.reshape(size_of(ordered, 0), size_of(ordered, 1), size_of(ordered, 3) * self.count)


def _columns(part: Value) -> tuple[Value, int, int] | None:
    """The tensor of rank 3 of whose last axis this is a part, and the part's bounds."""
    part = origin(part)
    node = part.producer
    if node is None or made_by(node.output, "Split", "Slice") is None or not (whole := _shape(node.input(0), 3)):
        return None
    if node.op_type == "Split":
        widths = [each.shape and each.shape[2] for each in node.outputs[: node.outputs.index(part) + 1]]
        known = [width for width in widths if isinstance(width, int)]
        fits = node.attribute("axis") in (2, -1) and known == widths
        return (origin(node.input(0)), sum(known[:-1]), sum(known)) if fits else None
    starts, ends, axes, steps = (contents.integers(node.optional(index)) for index in range(1, 5))
    if axes not in ([2], [-1]) or not starts or not ends or (node.optional(4) is not None and steps != [1]):
        return None
    return (origin(node.input(0)), *slice(*starts, *ends).indices(whole[2])[:2]) if isinstance(whole[2], int) else None


def packed(parts: Sequence[Value], counts: tuple[int, int]) -> Value | None:
    """The tensor that was cut into Q, K and V, if there is one."""
    q, k, v = map(_columns, parts)
    if not q or not k or not v or not q[0] is k[0] is v[0] or q[0].shape is None:
        return None
    in_order = (0, q[2], k[2], v[2]) == (q[1], k[1], v[1], q[0].shape[2])
    return q[0] if in_order and k[2] - k[1] == v[2] - v[1] and q[2] * counts[1] == (k[2] - k[1]) * counts[0] else None


def _unstacked(value: Value) -> tuple[Value, int] | None:
    """The tensor along whose first axis this is an entry, and its index."""
    if (pick := made_by(value, "Gather")) and pick.attribute("axis") == 0:
        index = contents.integers(pick.input(1))
        return (pick.input(0), index) if isinstance(index, int) else None
    if not (squeeze := made_by(value, "Squeeze")) or contents.integers(squeeze.optional(1)) != [0]:
        return None
    part = origin(squeeze.input(0))
    cut: Node | None = part.producer and made_by(part.producer.output, "Split", "Slice")
    if cut and cut.op_type == "Split":
        is_even = cut.attribute("axis") == 0 and all(each.shape and each.shape[0] == 1 for each in cut.outputs)
        return (cut.input(0), cut.outputs.index(part)) if is_even else None
    if not cut or contents.integers(cut.optional(3)) != [0] or not (starts := contents.integers(cut.input(1))):
        return None
    return cut.input(0), starts[0]


def stacked(parts: Sequence[Heads]) -> Value | None:
    """Q, K and V side by side, if they were unbound from [batch, sequence, 3, heads, size]."""
    found = [_unstacked(part.tensor) if part.axes == HEADS_FIRST else None for part in parts]
    if found[0] is None or [each and (origin(each[0]), each[1]) for each in found] != [
        (origin(found[0][0]), i) for i in range(3)
    ]:
        return None
    node = made_by(found[0][0], "Transpose")
    if (
        not node
        or node.attribute("perm") != [2, 0, 3, 1, 4]
        or not (shape := _shape(node.input(0), 5))
        or shape[2] != 3
    ):
        return None
    whole, split = node.input(0), made_by(node.input(0), "Reshape")
    if split and split.input(0).shape == (*shape[:2], dims.product(shape[2:])):
        return split.input(0)
    return whole.reshape(size_of(whole, 0), size_of(whole, 1), size_of(whole, 3) * size_of(whole, 4) * 3)
