"""What happens to attention's scores between the two products, and the mask that stands for it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from ort_ops.graph import dtypes, idioms
from ort_ops.graph.operator import INTERNAL_DOMAIN
from ort_ops.graph.value import Node, Value, origin
from ort_ops.ops.attention_spans import ATTENTION_SPANS
from ort_ops.passes.recognise.attention_heads import scaled
from ort_ops.passes.recognise.view import View, made_by, number

_DEPTH = 8  # of the steps that are followed back
# Exporters build the same mask for each layer from these.
_MASK_MAKERS = (
    "Add And Cast ConstantOfShape Equal Expand LessOrEqual Mul Not Range Reshape Slice Sub Trilu Unsqueeze Where"
)
_masks: WeakKeyDictionary[View, dict[Hashable, list[Value | None]]] = WeakKeyDictionary()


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


def uncast(view: View, value: Value, dtype: dtypes.DataType | None) -> Value:
    """What this is a cast of, between the operands' type and the one that it computes in."""
    allowed = (dtype, dtypes.wide(dtype))
    while (node := made_by(value, "Cast", "CastLike")) and view.only_reader(value):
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


def trace_scores(view: View, value: Value, dtype: dtypes.DataType | None, depth: int = _DEPTH) -> Scores | None:
    """How the softmax's input comes from a product, through values that nothing else reads."""
    value = uncast(view, value, dtype)
    if depth == 0 or view.only_reader(value) is None:
        return None
    if product := made_by(value, "MatMul"):
        return Scores(product)
    for earlier, edit in _last_edits(value):
        if earlier.rank == value.rank and (found := trace_scores(view, earlier, dtype, depth - 1)):
            return replace(found, edits=(*found.edits, edit))
    return None


def undropped(view: View, value: Value, dtype: dtypes.DataType | None) -> tuple[Value, Dropout | None]:
    """The value before any dropout whose ratio an attribute can hold, and that dropout."""
    value = uncast(view, value, dtype)
    if (node := made_by(value, "SeededDropout", domain=INTERNAL_DOMAIN)) and view.only_reader(value):
        ratio = number(node.input(2))
        if ratio is not None and 0 <= ratio < 1 and float(np.float32(ratio)) == ratio:
            return node.input(0), Dropout(node.input(1), ratio, node.attribute("keys")) if ratio else None
    return value, None


def trace_weights(view: View, value: Value, dtype: dtypes.DataType | None) -> tuple[Value, bool] | None:
    """The input of the softmax that gives these weights, and whether its NaN are replaced by zeros."""
    value, readers = uncast(view, value, dtype), 1
    if (guard := made_by(value, "Where")) and view.only_reader(value):
        test, zero, value, readers = made_by(guard.input(0), "IsNaN"), guard.input(1), guard.input(2), 2
        if not test or origin(test.input(0)) is not origin(value) or not view.only_reader(test.output):
            return None
        if number(zero) != 0 or guard.output.rank != value.rank:
            return None
    softmax = made_by(value, "Softmax")
    if not softmax or value.rank is None or len(view.readers(value)) != readers:
        return None
    return (softmax.input(0), readers == 2) if softmax.attribute("axis") in (-1, value.rank - 1) else None


def _recipe(value: Value | float | None, depth: int = _DEPTH) -> Hashable:
    """Equal for values that are computed alike."""
    if not isinstance(value, Value):
        return value
    value = origin(value)
    if value.known is not None and None not in (entries := value.known.ravel().tolist()):
        return value.dtype, value.shape, tuple(entries)
    if depth == 0 or (node := made_by(value, *_MASK_MAKERS.split())) is None:
        return value
    attributes = [(name, node.attribute(name)) for name in node.attributes]
    plain = [(name, each.numpy().tolist() if hasattr(each, "numpy") else each) for name, each in attributes]
    return node.op_type, value.dtype, repr(plain), *(_recipe(each, depth - 1) for each in node.inputs)


def _with_four_axes(x: Value, has_heads: bool) -> Value:
    rank = idioms.static_rank(x)
    if not has_heads and rank == 3:
        return x[:, None]
    return x if rank == 4 else x.builder.Unsqueeze(x, list(range(4 - rank)))


def _build_mask(edits: Sequence[Edit], like: Value, has_heads: bool) -> list[Value | None]:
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


def mask_inputs(view: View, edits: Sequence[Edit], like: Value, has_heads: bool) -> list[Value | None]:
    """Bias, Blanks and Spans. Layers whose masks are made alike share them."""
    recipes = [(_recipe(each.operand), _recipe(each.condition), each.when, each.multiplies) for each in edits]
    key, made = (like.dtype, has_heads, *recipes), _masks.setdefault(view, {})
    if key not in made:
        made[key] = _build_mask(edits, like, has_heads)
    return made[key]
