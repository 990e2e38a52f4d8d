"""Linear and LinearGrad: the three matrix products of a linear layer."""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Value, define, dims, idioms, made_by, rule
from ort_ops.ir.dims import Dim, Shape
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape
from ort_ops.ir.sizes import is_exact
from ort_ops.ops.index_add import INDEX_ADD

# X ends in `skipped` columns that are not read, and Y in `padding` columns of zeros. They let rows be aligned.
_ATTRIBUTES = {"transposed": 0, "skipped": 0, "padding": 0, "tf32": 0}


def _plus(size: Dim, amount: int) -> Dim:
    return size + amount if is_exact(size) else dims.fresh() if amount else size


def _weight_sizes(weight: Any, transposed: int) -> Shape:
    """The weight's depth and columns."""
    return dims.unknown(2) if weight.shape is None else tuple(weight.shape[:: -1 if transposed else 1])


def _check_margins(skipped: int, padding: int) -> None:
    if skipped < 0 or padding < 0:
        raise InputError(f"skipped is {skipped} and padding is {padding}, but neither may be negative.")


def _check(x: Any, weight: Any, bias: Any, addend: Any, transposed: int, skipped: int, padding: int, tf32: int) -> None:
    _check_margins(skipped, padding)
    check_rank("X", x, 1, or_more=True)
    check_rank("Weight", weight, 2)
    depth, columns = _weight_sizes(weight, transposed)
    if x.shape is not None and dims.differ(x.shape[-1], needed := _plus(depth, skipped)):
        raise InputError(f"X has {x.shape[-1]} columns, but Weight, {dims.show(weight.shape)}, needs {needed}.")
    check_same_shape("Bias", bias, "a row", (columns,))
    if addend is not None and padding:
        raise InputError("Addend and padding cannot be combined.")
    check_same_shape("Addend", addend, "Y", None if x.shape is None else (*x.shape[:-1], columns))


def _shapes(x: Value, weight: Value, *_: Any, transposed: int, padding: int, **__: int) -> list[Shape | None]:
    return [None if x.shape is None else (*x.shape[:-1], _plus(_weight_sizes(weight, transposed)[1], padding))]


def _array_rows(x: np.ndarray, unread: int) -> np.ndarray:
    return x.reshape(int(np.prod(x.shape[:-1])), x.shape[-1])[:, : x.shape[-1] - unread]


def _reference(
    x: np.ndarray, weight: np.ndarray, bias: Any, addend: Any, transposed: int, skipped: int, padding: int, tf32: int
) -> list[np.ndarray]:
    y = x[..., : x.shape[-1] - skipped] @ (weight.T if transposed else weight)
    y = y + (0 if bias is None else bias) + (0 if addend is None else addend)
    return [np.pad(y, [(0, 0)] * (y.ndim - 1) + [(0, padding)])]


def _rows(x: Value, unread: int) -> Value:
    rows = idioms.widen(x) if x.rank == 2 else x.builder.Flatten(idioms.widen(x), axis=-1)
    return rows[:, :-unread] if unread else rows


def _decompose(
    x: Value, weight: Value, bias: Any, addend: Any, transposed: int, skipped: int, padding: int, tf32: int
) -> list[Value]:
    g = x.builder
    y = g.Gemm(_rows(x, skipped), idioms.widen(weight), idioms.widen(bias), transB=int(bool(transposed)))
    y = g.Pad(y, [0, 0, 0, padding]) if padding else y
    y = y.reshape(idioms.shape_of(x, 0, -1), idioms.size_of(y, 1))
    return [y if addend is None else y + idioms.widen(addend)]


LINEAR = define(
    "Linear",
    INTERNAL_DOMAIN,
    inputs=(Port("X"), Port("Weight"), Port("Bias", True), Port("Addend", True)),
    outputs=(Port("Y"),),
    attributes=_ATTRIBUTES,
    check=_check,
    shapes=_shapes,
    reference=_reference,
    decompose=_decompose,
    autocast="always",
)


def _gradient_shapes(
    dy: Any, x: Any, *_: Any, transposed: int, skipped: int, padding: int, tf32: int = 0
) -> list[Shape]:
    depth, columns = (
        dims.fresh() if each.shape is None else _plus(each.shape[-1], -unread)
        for each, unread in ((x, skipped), (dy, padding))
    )
    return [(columns, depth) if transposed else (depth, columns), (columns,)]


def _check_gradient(dy: Any, x: Any, addend: Any, indices: Any, **attributes: int) -> None:
    _check_margins(attributes["skipped"], attributes["padding"])
    for name, tensor, unread in (("dY", dy, attributes["padding"]), ("X", x, attributes["skipped"])):
        check_rank(name, tensor, 1, or_more=True)
        if tensor.shape is not None and isinstance(tensor.shape[-1], int) and tensor.shape[-1] < unread:
            raise InputError(f"{name} has {tensor.shape[-1]} columns, so {unread} cannot be left out.")
    if dy.shape is not None and x.shape is not None and dims.shapes_differ(dy.shape[:-1], x.shape[:-1]):
        raise InputError(f"X has shape {dims.show(x.shape)}, but needs the rows of dY, {dims.show(dy.shape)}.")
    shape = _gradient_shapes(dy, x, **attributes)[0]
    if indices is None:
        return check_same_shape("Addend", addend, "dWeight", shape)
    if addend is None:
        raise InputError("Indices needs an Addend.")
    check_rank("Indices", indices, 1)
    check_same_shape("Addend", addend, "the indexed part", (*(indices.shape or dims.unknown(1)), shape[1]))


def _gradient_reference(
    dy: np.ndarray, x: np.ndarray, addend: Any, indices: Any, transposed: int, skipped: int, padding: int, tf32: int
) -> list[np.ndarray]:
    dy, x = _array_rows(dy, padding), _array_rows(x, skipped)
    d_weight = dy.T @ x if transposed else x.T @ dy
    if indices is not None:
        addend = INDEX_ADD.reference(addend, indices, np.array(len(d_weight)))[0]
    return [d_weight if addend is None else d_weight + addend, dy.sum(axis=0)]


def _decompose_gradient(
    dy: Value, x: Value, addend: Any, indices: Any, transposed: int, skipped: int, padding: int, tf32: int
) -> list[Value]:
    dy, x = _rows(dy, padding), _rows(x, skipped)
    d_weight = dy.builder.Gemm(*((dy, x) if transposed else (x, dy)), transA=1)
    if indices is not None:
        addend = INDEX_ADD.decompose(addend, indices, idioms.scalar(idioms.size_of(d_weight, 0)))[0].astype(d_weight)
    d_bias = dy.astype("float64").sum(axis=0)  # a long float32 ReduceSum drifts
    return [d_weight if addend is None else d_weight + addend, d_bias]


LINEAR_GRAD = define(
    "LinearGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dY"), Port("X"), Port("Addend", True, ("wide",)), Port("Indices", True, ("int64",))),
    outputs=(Port("dWeight", True, ("wide",)), Port("dBias", True, ("wide",))),
    attributes=_ATTRIBUTES,
    check=_check_gradient,
    shapes=_gradient_shapes,
    reference=_gradient_reference,
    decompose=_decompose_gradient,
    sized_by=(),
)


@rule("Linear", INTERNAL_DOMAIN)
def _gradient(node: Node, dy: Value) -> Gradients:
    (x, weight, *_), same = LINEAR.arguments(node)
    d_weight, d_bias = LINEAR_GRAD(dy, x, **same)
    flipped = {"transposed": int(not same["transposed"]), "skipped": same["padding"], "padding": same["skipped"]}
    # The pass `canonicalise` drops the casts where the parameters have float32 masters.
    return [lambda: LINEAR(dy, weight, **same | flipped)[0], lambda: d_weight.astype(dy), d_bias.astype(dy), dy]


def made_by_linear(value: Value | None) -> Node | None:
    return made_by(value, "Linear", domain=INTERNAL_DOMAIN)


def rebuilt(node: Node, **changes: Any) -> Value:
    """A twin of a Linear node, with other inputs (x, weight, bias, addend) or attributes."""
    inputs, attributes = LINEAR.arguments(node)
    inputs = [changes.pop(port.name.lower(), value) for port, value in zip(LINEAR.inputs, inputs, strict=True)]
    return LINEAR(*inputs, name=node.name, **attributes | changes)[0]
