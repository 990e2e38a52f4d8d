"""What happens to attention's scores between the two products, and the mask that stands for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ort_ops.ir import INTERNAL_DOMAIN, Miss, Node, Value, dtypes, idioms
from ort_ops.ir.formulas import formula, op
from ort_ops.ir.queries import made_by, number, only_reader, readers
from ort_ops.ops.attention_spans import ATTENTION_SPANS
from ort_ops.passes.recognise.attention_heads import scaled

_DEPTH = 8  # of the steps that are followed back
_GUARD = formula(lambda weights: op.Where(op.IsNaN(weights).named("test"), 0, weights))  # for wholly masked rows


@dataclass(frozen=True, eq=False)
class Edit:
    """Multiplies the scores by `operand`, adds it, or puts it where `condition` is `when`."""

    operand: Value | float
    condition: Value | None = None
    when: bool = False
    multiplies: bool = False

    @property
    def tensors(self) -> list[Value]:
        return [each for each in (self.operand, self.condition) if isinstance(each, Value)]


@dataclass(frozen=True)
class Scores:
    product: Node
    edits: tuple[Edit, ...] = ()


@dataclass(frozen=True, eq=False)
class Dropout:
    step: Value
    ratio: float
    keys: list[int]


def uncast(value: Value, dtype: dtypes.DataType | None) -> Value:
    """What this is a cast of, between the operands' type and the one that it computes in."""
    allowed = (dtype, dtypes.wide(dtype))
    while (node := made_by(value, "Cast", "CastLike")) and only_reader(value):
        if value.dtype not in allowed or node.input(0).dtype not in allowed:
            break
        value = node.input(0)
    return value


def _last_edits(value: Value) -> list[tuple[Value, Edit]]:
    """The ways to see the value as earlier scores, edited."""
    if found := scaled(value):
        return [(found[0], Edit(found[1], multiplies=True))]
    if node := made_by(value, "Add"):
        return [(node.input(side), Edit(node.input(1 - side))) for side in (0, 1)]
    if node := made_by(value, "Where"):
        return [(node.input(side), Edit(node.input(3 - side), node.input(0), side == 2)) for side in (1, 2)]
    return []


def trace_scores(value: Value, dtype: dtypes.DataType | None, depth: int = _DEPTH) -> Scores | None:
    """How the softmax's input comes from a product, through values that nothing else reads."""
    value = uncast(value, dtype)
    if depth == 0 or only_reader(value) is None:
        return None
    if product := made_by(value, "MatMul"):
        return Scores(product)
    for earlier, edit in _last_edits(value):
        if earlier.rank == value.rank and (found := trace_scores(earlier, dtype, depth - 1)):
            return replace(found, edits=(*found.edits, edit))
    return None


def undropped(value: Value, dtype: dtypes.DataType | None) -> tuple[Value, Dropout | None]:
    """The value before any dropout whose ratio an attribute can hold, and that dropout."""
    value = uncast(value, dtype)
    if (node := made_by(value, "SeededDropout", domain=INTERNAL_DOMAIN)) and only_reader(value):
        ratio = number(node.input(2))
        if ratio is not None and 0 <= ratio < 1 and float(np.float32(ratio)) == ratio:
            return node.input(0), Dropout(node.input(1), ratio, node.attribute("keys")) if ratio else None
    return value, None


def trace_weights(value: Value, dtype: dtypes.DataType | None) -> tuple[Value, bool] | None:
    """The input of the softmax that gives these weights, and whether its NaN are replaced by zeros."""
    value = uncast(value, dtype)
    guard = _GUARD.find(value)
    weights = value if guard is None else guard["weights"]
    if (softmax := made_by(weights, "Softmax")) is None:
        return None
    is_private = guard is None or (only_reader(value) and only_reader(guard["test"].output))
    if not is_private or len(readers(weights)) != 1 + bool(guard) or value.rank != weights.rank:
        raise Miss("something else reads the weights")
    if weights.rank is None or softmax.attribute("axis") not in (-1, weights.rank - 1):
        raise Miss("the softmax is not known to run along the last axis")
    return softmax.input(0), bool(guard)


def _with_four_axes(x: Value, has_heads: bool) -> Value:
    rank = idioms.static_rank(x)
    if not has_heads and rank == 3:
        return x[:, None]
    return x if rank == 4 else x.builder.Unsqueeze(x, list(range(4 - rank)))


def mask_inputs(edits: Sequence[Edit], like: Value, has_heads: bool) -> list[Value | None]:
    """Bias, Blanks and Spans. Those of layers whose masks are made alike are merged later."""
    g, wide = like.builder, dtypes.wide(like.dtype)
    bias = blanks = None
    for edit in edits:
        operand = edit.operand.astype(wide) if isinstance(edit.operand, Value) else g.constant(edit.operand, wide)
        if edit.multiplies:
            bias = None if bias is None else bias * operand
        elif edit.condition is None:
            bias = operand if bias is None else bias + operand
        else:
            before = 0 if bias is None else bias
            bias = g.Where(edit.condition, *((operand, before) if edit.when else (before, operand)))
            # A score that is replaced by -inf may as well have had it added.
            if number(operand) != float("-inf"):
                replaced = edit.condition if edit.when else ~edit.condition
                blanks = replaced if blanks is None else blanks | replaced
    if bias is None:
        return [None] * 3
    if blanks is not None:
        blanks = _with_four_axes(idioms.expand(blanks, idioms.shape_of(bias)).astype("uint8"), has_heads)
    bias = _with_four_axes(bias, has_heads)
    return [bias, blanks, ATTENTION_SPANS(bias, blanks)[0]]
