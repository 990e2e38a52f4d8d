"""Small graph fragments that decompositions and gradient rules share. None needs a static shape."""

from typing import Any

import numpy as np

from ort_ops.errors import GradientError
from ort_ops.ir import contents, dims, dtypes
from ort_ops.ir.value import END, Value


def shape_of(x: Value, start: int | None = None, end: int | None = None) -> Value:
    return x.builder.Shape(x, start=start, end=end)


def size_of(x: Value, axis: int) -> Value:
    """The size of one axis, as a vector of one entry."""
    return shape_of(x, axis, None if axis == -1 else axis + 1)


def rank_of(x: Value) -> Value:
    """The rank, as a vector of one entry."""
    return shape_of(shape_of(x))


def scalar(vector: Value) -> Value:
    """The only entry of a tensor."""
    return vector.reshape()


def static_rank(x: Value) -> int:
    """The rank, for the few rules that cannot do without it."""
    if x.rank is None:
        label = f"'{x.name}'" if x.name else "one of its inputs"
        raise GradientError(f"the rank of {label} is unknown; declare the shapes of the model's inputs")
    return x.rank


def arange(count: Value) -> Value:
    return count.builder.Range(0, scalar(count), 1)


def repeated(number: int, count: Value) -> Value:
    """An int64 vector that holds one number `count` times."""
    return count.builder.ConstantOfShape(count, value=np.array([number], np.int64))


def full(shape: Value, number: Any, like: Value) -> Value:
    """A tensor of this shape and of the type of `like`."""
    g = like.builder
    if like.dtype is None or like.dtype == dtypes.DataType.BFLOAT16:  # ConstantOfShape lacks bfloat16
        return g.ConstantOfShape(shape, value=np.array([number], np.float32)).astype(like)
    return g.ConstantOfShape(shape, value=np.array([number], like.dtype.numpy()))


def zeros_like(x: Value) -> Value:
    return full(shape_of(x), 0, x)


def ones_like(x: Value) -> Value:
    return full(shape_of(x), 1, x)


def reshape_like(x: Value, like: Value) -> Value:
    return x.reshape(shape_of(like))


def expand(x: Value, shape: Value) -> Value:
    """Broadcast to a shape."""
    if x.shape is not None and shape.known is not None and tuple(shape.known) == x.shape:
        return x
    return x.builder.Expand(x, shape)


def product(vector: Value) -> Value:
    """The product of an int64 vector, as a vector of one entry; 1 if it is empty."""
    return vector.builder.ReduceProd(vector.builder.vector(1, vector), keepdims=1)


def count(mask: Value) -> Value:
    """How many entries are true, as an int64 scalar."""
    return mask.astype(dtypes.INT64).sum()


def widen(x: Any) -> Any:
    """Half types as float32; anything else, None included, as it is."""
    return x.astype(dtypes.FLOAT) if x is not None and x.dtype in dtypes.HALVES else x


def masked(x: Value, keep: Value) -> Value:
    """`x` where `keep`, else 0. Unlike a product, this clears infinities and NaN."""
    return x.builder.Where(keep, x, 0)


def require_shape(x: Value, like: Value, message: str) -> Value:
    """`x`, unless its shape differs from that of `like`: the run then fails, in a node named `message`."""
    # ONNX Runtime enforces an input's constant sizes, but not that its named ones are equal.
    g, unverified = x.builder, x.builder.node("Identity", [x]).output
    unverified.shape = x.shape and tuple(size if isinstance(size, int) else dims.fresh() for size in x.shape)
    own, other = shape_of(unverified), shape_of(like)
    # Both joins have the same length whatever the ranks, and are equal only if the shapes are.
    return require(x, ~g.vector(own, -1, other).equal(g.vector(other, -1, own)), message)


def require(x: Value, wrong: Value, message: str) -> Value:
    """`x`, unless an entry of `wrong` is true: the run then fails, in a node named `message`."""
    faults = count(wrong)
    if contents.integers(faults) == 0:
        return x
    zero = x.builder.op("Gather", [0], faults, name=message)
    checked = x.builder.Reshape(x, shape_of(x) + zero, allowzero=1)
    checked.shape = x.shape
    return checked


def positions(x: Value) -> Value:
    """The flat position of each element, as int64 in the shape of `x`."""
    return reshape_like(arange(x.builder.Size(x)), x)


def pad(x: Value, before: Any, after: Any, axes: Any = None) -> Value:
    """Add zeros before and after on these axes (default: all); a negative amount crops."""
    g = x.builder
    before, after = g.vector(before), g.vector(after)
    amounts = contents.integers(g.vector(before, after))
    if amounts is not None and not any(amounts):
        return x
    axes = arange(shape_of(before)) if axes is None else g.vector(axes)
    # ONNX Runtime's Pad goes wrong when it crops more than there is, so growing comes first.
    if amounts is None or max(amounts) > 0:
        # Its optimiser breaks a Pad that has `axes` and follows a Transpose, so every axis is listed.
        every = [g.ScatterElements(repeated(0, rank_of(x)), axes, g.Max(side, 0)) for side in (before, after)]
        x = g.Pad(x, g.vector(*every))
    if amounts is None or min(amounts) < 0:
        x = g.Slice(x, g.Max(-before, 0), g.Where(after < 0, after, END), axes)
    return x


def swap_last_axes(x: Value) -> Value:
    if x.rank is not None:
        return x.transpose(*range(x.rank - 2), x.rank - 1, x.rank - 2)
    stack = x.reshape(product(shape_of(x, 0, -2)), shape_of(x, -2)).transpose(0, 2, 1)
    return stack.reshape(shape_of(x, 0, -2), size_of(x, -1), size_of(x, -2))


def with_rank(x: Any, rank: int) -> Any:
    """`x` (or None), of which an operator's definition says that it has this rank."""
    if x is None or x.rank is not None:
        return x
    return x.reshape(shape_of(x).reshape(rank))
