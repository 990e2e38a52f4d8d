"""One element of a node's output, in terms of its inputs' elements."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from math import nan

from ort_ops.ir import Node, Value, contents, dtypes, exact_shapes
from ort_ops.ir.exact_shapes import has_shape, shape_of
from ort_ops.regions import formulas, terms
from ort_ops.regions.indices import ZERO, Index, Lookup, reshaped
from ort_ops.regions.terms import COMPUTED_IN, Term, branch, cast, constant

Position = Sequence[Index]
Read = Callable[[Value, Position], Term]

RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
REDUCTIONS = {"ReduceMax": "maximum", "ReduceMin": "minimum", "ReduceSum": "add"}


def _broadcast(read: Read, value: Value, at: Position) -> Term:
    shape = shape_of(value)
    return read(
        value, [ZERO if size == 1 else index for size, index in zip(shape, at[len(at) - len(shape) :], strict=True)]
    )


def _only_entry(read: Read, value: Value) -> Term:
    return read(value, [ZERO] * len(shape_of(value)))


def _moved(at: Position, axis: int, *indices: Index) -> list[Index]:
    return [*at[:axis], *indices, *at[axis + 1 :]]


def _axis(node: Node) -> int:
    return node.attribute("axis") % len(shape_of(node.input(0)))


def _transpose(read: Read, node: Node, output: Value, at: Position) -> Term:
    order = node.attribute("perm") or list(reversed(range(len(at))))
    return read(node.input(0), [at[order.index(axis)] for axis in range(len(at))])


def _slice(read: Read, node: Node, output: Value, at: Position) -> Term:
    for axis, (start, _, step) in (exact_shapes.slices(node) or {}).items():
        at = _moved(at, axis, at[axis] * step + start)
    return read(node.input(0), at)


def _split(read: Read, node: Node, output: Value, at: Position) -> Term:
    axis, earlier = _axis(node), node.outputs[: node.outputs.index(output)]
    return read(node.input(0), _moved(at, axis, at[axis] + sum(shape_of(part)[axis] for part in earlier)))


def _tile(read: Read, node: Node, output: Value, at: Position) -> Term:
    pairs = zip(at, shape_of(node.input(0)), strict=True)
    return read(node.input(0), [index - index // size * size for index, size in pairs])


def _concat(read: Read, node: Node, output: Value, at: Position) -> Term:
    axis, parts = _axis(node), operands(node)
    starts = [0, *accumulate(shape_of(part)[axis] for part in parts)]

    def among(begin: int, end: int) -> Term:
        if (middle := (begin + end) // 2) == begin:
            return read(parts[begin], _moved(at, axis, at[axis] - starts[begin]))
        return branch(at[axis] - starts[middle], partial(among, middle, end), partial(among, begin, middle))

    return among(0, len(parts))


def _pad(read: Read, node: Node, output: Value, at: Position) -> Term:
    x, conditions = node.input(0), []
    for axis, (before, after) in (exact_shapes.margins(node) or {}).items():
        at = _moved(at, axis, at[axis] - before)
        conditions += [at[axis]] * (before != 0) + [at[axis] * -1 + (shape_of(x)[axis] - 1)] * (after != 0)

    def fill() -> Term:
        return constant(0, computed_in(x)) if node.optional(2) is None else _only_entry(read, node.input(2))

    def inside(remaining: Sequence[Index]) -> Term:
        return branch(remaining[0], partial(inside, remaining[1:]), fill) if remaining else read(x, at)

    return inside(conditions)


def _trilu(read: Read, node: Node, output: Value, at: Position) -> Term:
    above = at[-1] - at[-2] - (0 if node.optional(1) is None else node.input(1).known.item())  # type: ignore[union-attr]
    zero = partial(constant, 0, computed_in(output))
    return branch(above if node.attribute("upper") else above * -1, partial(read, node.input(0), at), zero)


def _gather(read: Read, node: Node, output: Value, at: Position) -> Term:
    """A bad index gives NaN, or 0 in a tensor of integers."""
    x, axis, rank = node.input(0), _axis(node), len(shape_of(node.input(1)))
    size, chosen = shape_of(x)[axis], read(node.input(1), at[axis : axis + rank])
    if chosen.op == "load":
        index = Index.of(Lookup(chosen, size))
    else:
        number = int(chosen.data) if chosen.index is None else chosen.index.constant
        index = Index(constant=(number + size if number < 0 else number) if -size <= number < size else -1)
    missing = partial(constant, nan if x.dtype in dtypes.FLOATS else 0, computed_in(x))
    return branch(index, partial(read, x, [*at[:axis], index, *at[axis + rank :]]), missing)


def _range(read: Read, node: Node, output: Value, at: Position) -> Term:
    start, _, step = (contents.exact(value) for value in node.inputs)
    return terms.position(at[0] * step + start)


def _filled(read: Read, node: Node, output: Value, at: Position) -> Term:
    return constant(
        0 if node.attribute("value") is None else node.attribute("value").numpy().item(), computed_in(output)
    )


_VIEWS: dict[str, Callable[[Read, Node, Value, Position], Term]] = {
    **dict.fromkeys(
        RESHAPES, lambda read, node, y, at: read(node.input(0), reshaped(at, shape_of(y), shape_of(node.input(0))))
    ),
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "Expand": lambda read, node, y, at: _broadcast(read, node.input(0), at),
    "Gather": _gather,
    "Pad": _pad,
    "Range": _range,
    "Slice": _slice,
    "Split": _split,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
}
_CONDITIONS: dict[str, Callable[[Node], object]] = {
    "Gather": lambda node: not exact_shapes.is_known_to_miss(node),
    "Pad": lambda node: node.attribute("mode") == "constant" and exact_shapes.margins(node) is not None,
    "Range": lambda node: all(contents.exact(value) is not None for value in node.inputs),
    "Slice": lambda node: exact_shapes.slices(node) is not None,
    "Trilu": lambda node: node.optional(1) is None or contents.exact(node.input(1)) is not None,
    **dict.fromkeys(REDUCTIONS, lambda node: node.output.dtype != dtypes.BOOL and reduced_axes(node) is not None),
}


def computed_in(value: Value) -> dtypes.DataType:
    return COMPUTED_IN[value.dtype]  # type: ignore[index]


def is_plain_tensor(value: Value) -> bool:
    """Whether it has an exact shape, some elements, and a type that kernels take."""
    return has_shape(value) and value.dtype in COMPUTED_IN and 0 not in shape_of(value)


def is_view(node: Node) -> bool:
    return not node.domain and node.op_type in _VIEWS


def is_reduction(node: Node) -> bool:
    return not node.domain and node.op_type in REDUCTIONS


def operands(node: Node) -> list[Value]:
    """The inputs whose elements are read."""
    if node.is_a("Concat"):
        return [value for value in node.inputs if value is not None and 0 not in (value.shape or ())]
    settings = set(node.traits.sizing) - ({2} if node.is_a("Pad") else set())
    return [value for index, value in enumerate(node.inputs) if value is not None and index not in settings]


def reduced_axes(node: Node) -> list[int] | None:
    rank, listed = len(shape_of(node.input(0))), [] if node.optional(1) is None else contents.integers(node.input(1))
    if listed is None or isinstance(listed, int):
        return None
    return sorted({axis % rank for axis in listed}) or (
        [] if node.attribute("noop_with_empty_axes") else [*range(rank)]
    )


def obstacle(node: Node) -> str | None:
    """Why no region can take the node."""
    if node.aliased or not (is_view(node) or is_reduction(node) or formulas.has_formula(node)):
        return "regions have no form of this operator"
    if not all(has_shape(value) for value in (*node.inputs, *node.outputs) if value is not None):
        return "a size depends on the data"
    if not all(map(is_plain_tensor, (*operands(node), *node.outputs))):
        return "a tensor is empty, or of a type that regions lack"
    if not node.domain and node.op_type in _CONDITIONS and not _CONDITIONS[node.op_type](node):
        return "regions lack this mode, or its settings depend on the data"
    return None


def can_be_fused(node: Node) -> bool:
    return obstacle(node) is None


def element(read: Read, node: Node, output: Value, at: Position) -> Term:
    """Of any node that can be fused, but for a reduction."""
    assert output.dtype is not None
    if is_view(node):
        return _VIEWS[node.op_type](read, node, output, at)
    given = [None if value is None else _broadcast(read, value, at) for value in node.inputs]
    return cast(formulas.FORMULAS[node.key](node, *given), output.dtype)
