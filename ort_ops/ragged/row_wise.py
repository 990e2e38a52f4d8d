"""Which nodes keep the rows of a ragged operand, and so hand its levels on. In doubt, a result is plain."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import onnx_ir

from ort_ops.errors import InputError
from ort_ops.ir import DOMAIN, Kind, Node, Value, contents, dims
from ort_ops.ragged.tensor import Ragged, RaggedValue

# From a node, the positions of the operands whose row i goes into row i of each output, and into no other.
Rule = Callable[[Node], Sequence[int]]
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


def _first_if(holds: Callable[[Node], object]) -> Rule:
    return lambda node: [0] if holds(node) else []


def _spare_rows(axes: Any, rank: int | None) -> bool:
    """Whether these axes are known, and the first is not among them."""
    listed = [axes] if isinstance(axes, int) else axes
    return bool(listed) and all(axis > 0 or (rank is not None and -rank < axis < 0) for axis in listed)


def _other_axis(node: Node) -> bool:
    return _spare_rows(node.attribute("axis"), node.input(0).rank)


def _other_axes(position: int) -> Rule:
    return _first_if(lambda node: _spare_rows(contents.integers(node.optional(position)), node.input(0).rank))


def _of_full_rank(node: Node) -> list[int]:
    rank = node.output.rank
    return [index for index, value in enumerate(node.inputs) if rank and value is not None and value.rank == rank]


def _same_row_count(node: Node) -> bool:
    before, after = node.input(0).shape, node.output.shape
    return bool(before and after and before[0] == after[0])


def _matmul(node: Node) -> list[int]:
    left, right = node.input(0).rank, node.input(1).rank
    if left is None or right is None:
        return []
    return [0] * (left >= max(right, 2)) + [1] * (right >= max(left, 3))


def _gemm(node: Node) -> list[int]:
    addend = node.optional(2)
    return [0] * (not node.attribute("transA")) + [2] * (addend is not None and addend.rank == 2)


def _gather(node: Node) -> list[int]:
    axis, rank = node.attribute("axis"), node.input(0).rank
    return [1] if axis == 0 or (rank and axis == -rank) else [0] if _other_axis(node) else []


def _einsum(node: Node) -> list[int]:
    operands, _, result = node.attribute("equation").replace(" ", "").partition("->")
    letter = result[:1]
    terms = enumerate(operands.split(","))
    return [index for index, term in terms if letter.isalpha() and term.startswith(letter) and term.count(letter) == 1]


def _pad(node: Node) -> bool:
    amounts, axes = contents.integers(node.input(1)), node.optional(3)
    if axes is not None:
        return _spare_rows(contents.integers(axes), node.input(0).rank)
    return bool(amounts) and amounts[0] == amounts[len(amounts) // 2] == 0


def _elementwise_mul(node: Node) -> list[int]:
    axis = node.attribute("axis")
    return [0, 1] if axis == 0 else _of_full_rank(node)[: None if axis == -1 else 1]


_STANDARD: dict[str, Rule] = {
    **dict.fromkeys(["CumSum", "Squeeze"], _other_axes(1)),
    **dict.fromkeys(["Reshape", "Flatten"], _first_if(_same_row_count)),
    "Concat": lambda node: range(len(node.inputs) * _other_axis(node)),
    "Einsum": _einsum,
    "Expand": _first_if(lambda node: node.input(0).rank == node.output.rank and _same_row_count(node)),
    "Gather": _gather,
    "GatherElements": lambda node: [0, 1] * (_other_axis(node) and _same_row_count(node)),
    "Gemm": _gemm,
    "MatMul": _matmul,
    "OneHot": _first_if(lambda node: _spare_rows(node.attribute("axis"), (node.input(0).rank or 0) + 1)),
    "Pad": _first_if(_pad),
    "Slice": _other_axes(3),
    "Tile": _first_if(lambda node: (contents.integers(node.input(1)) or [0])[0] == 1),
    "Transpose": _first_if(lambda node: node.attribute("perm", [None])[0] == 0),
    "Unsqueeze": _first_if(lambda node: _spare_rows(contents.integers(node.input(1)), node.output.rank)),
}
_RULES: dict[tuple[str, str], Rule] = {
    **{("", op_type): rule for op_type, rule in _STANDARD.items()},
    (DOMAIN, "ElementwiseMul"): _elementwise_mul,
    (DOMAIN, "ModifiedHuberLoss"): lambda node: [0, 1],
    (DOMAIN, "SmoothL1Loss"): lambda node: [0, 1, 2, 3],
}
_FIRST_OUTPUT_ONLY = ("BatchNormalization", "MaxPool")  # the others are statistics, or positions among all rows
_BY_KIND = {Kind.ALONG_AXIS: _first_if(_other_axis), Kind.REDUCTION: _other_axes(1)}


def _kept(node: Node) -> Sequence[int]:
    traits = node.traits
    if traits.broadcasts:
        return _of_full_rank(node)
    if traits.is_batched or traits.kind is Kind.ELEMENTWISE:
        return [0]
    rule = _RULES.get(node.key) or _BY_KIND.get(traits.kind)
    return [] if rule is None else rule(node)


def with_ragged_outputs(node: Node, operands: Sequence[Any]) -> Node:
    """A twin of the node for the caller, whose outputs are ragged if it keeps the rows of its ragged `operands`."""
    kept = _kept(node)
    ragged = {index: value for index, value in enumerate(operands) if isinstance(value, RaggedValue)}
    carried = [value for index, value in ragged.items() if index in kept]
    if not carried:
        return node
    first = carried[0]
    if len(carried) < len(ragged) and (node.traits.broadcasts or node.op_type == "ElementwiseMul"):
        raise InputError(
            f"{node}: the ragged operands differ in rank, so the rows of one would meet the columns of another. "
            "Add axes after the first, as in x[:, None]."
        )
    if not all(_same_levels(first.offsets, other.offsets) for other in carried[1:]):
        raise InputError(
            f"{node}: the ragged operands have different offsets. Bring one to the other's rows with sequence_expand "
            "or sequence_pool, or pass its `.values` if the rows correspond."
        )

    def keeps_rows(output: Value) -> bool:
        if output is not node.output and node.op_type in _FIRST_OUTPUT_ONLY:
            return False
        return not (output.shape and first.shape and dims.differ(output.shape[0], first.shape[0]))

    outputs: list[Any] = [Ragged(each, first.offsets) if keeps_rows(each) else each for each in node.outputs]
    return replace(node, outputs=outputs)


def _same_levels(these: Sequence[Value], those: Sequence[Value]) -> bool:
    """Whether both are the same values, or are computed alike from the same values."""
    if len(these) != len(those):
        return False
    pending: list[tuple[Value | None, Value | None]] = list(zip(these, those, strict=True))
    seen = set()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if a is None or b is None or (one := a.producer) is None or (other := b.producer) is None:
            return False
        if one.bodies or one.op_type.startswith(_RANDOM) or _recipe(one, a) != _recipe(other, b):
            return False
        ignored = int(one.op_type == "SequenceRepeat" and a is not one.output)  # OutOffsets does not depend on X
        pending += zip(one.inputs[ignored:], other.inputs[ignored:], strict=True)
    return True


def _recipe(node: Node, output: Value) -> tuple[object, ...]:
    attributes = {name: onnx_ir.serde.serialize_attribute(each) for name, each in node.attributes.items()}
    return node.domain, node.op_type, len(node.inputs), len(node.outputs), node.outputs.index(output), attributes
