"""Conv2d: convolution of channels-last images, with weights in ONNX's layout."""

from dataclasses import asdict
from types import SimpleNamespace
from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Shape, Value, contents, define, dims, dtypes, idioms, rule
from ort_ops.ir.idioms import shape_of, size_of
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape
from ort_ops.ir.windows import Windows
from ort_ops.ops.image_windows import SPACING, TO_FIRST, TO_LAST, Spacing, as_planes
from ort_ops.ops.index_add import INDEX_ADD

_ATTRIBUTES = {**SPACING, "group": 1, "channels_first": 0, "tf32": 0}


def _output_shape(x: Any, w: Any, group: int, channels_first: int, tf32: int, **spacing: Any) -> Shape:
    check_rank("X", x, 4)
    check_rank("W", w, 4)
    image, weights = x.shape or dims.unknown(4), w.shape or dims.unknown(4)
    image = tuple(image[axis] for axis in TO_LAST) if channels_first else image
    filters, channels = weights[0], image[3]
    if (
        group < 1
        or dims.differ(channels, dims.product([weights[1], group]))
        or (isinstance(filters, int) and filters % group)
    ):
        raise InputError(
            f"W has shape {dims.show(weights)}, which does not fit {channels} channels with group {group}."
        )
    return Spacing(**spacing).output_shape(image, weights[2:], filters)


def _check_grad(dy: Any, x: Any, w: Any, **attributes: Any) -> None:
    check_same_shape("dY", dy, "the output", _output_shape(x, w, **attributes))


def _grouped(x: np.ndarray, group: int) -> np.ndarray:
    return x.reshape(*x.shape[:-1], group, x.shape[-1] // group)


def _by_tap(w: np.ndarray, group: int) -> np.ndarray:
    """As [taps, groups, filters, channels]."""
    return np.moveaxis(w.reshape(group, len(w) // group, w.shape[1], w.shape[2] * w.shape[3]), -1, 0)


def _reference(x: np.ndarray, w: np.ndarray, group: int, channels_first: int, tf32: int, **spacing: Any) -> list[Any]:
    slide = Spacing(**spacing)
    seen = slide.views(slide.pad(x.transpose(TO_LAST) if channels_first else x), w.shape[2:])
    y: Any = sum(
        np.einsum("nhwgc,gkc->nhwgk", _grouped(view, group), tap)
        for view, tap in zip(seen, _by_tap(w, group), strict=True)
    )
    return [y.reshape(*y.shape[:3], len(w))]


def _reference_grad(
    dy: np.ndarray, x: np.ndarray, w: np.ndarray, group: int, channels_first: int, tf32: int, **spacing: Any
) -> list[Any]:
    slide, dy = Spacing(**spacing), _grouped(dy, group)
    padded = slide.pad(x.transpose(TO_LAST) if channels_first else x)
    d_x = np.zeros_like(padded)
    for view, tap in zip(slide.views(d_x, w.shape[2:]), _by_tap(w, group), strict=True):
        view += np.einsum("nhwgk,gkc->nhwgc", dy, tap).reshape(view.shape)
    d_w = [np.einsum("nhwgk,nhwgc->gkc", dy, _grouped(view, group)) for view in slide.views(padded, w.shape[2:])]
    return [slide.crop(d_x).transpose(TO_FIRST if channels_first else range(4)), np.stack(d_w, -1).reshape(w.shape)]


def _prepared(x: Value, w: Value, channels_first: int, slide: Spacing) -> tuple[Value, Value, Windows]:
    planes = idioms.with_rank(idioms.widen(x), 4) if channels_first else as_planes(x)
    return planes, idioms.with_rank(w, 4), slide.windows(shape_of(planes, 2), shape_of(w, 2))


def _as_matrices(w: Value, group: int) -> Value:
    return w.reshape(group, size_of(w, 0) / group, idioms.product(shape_of(w, 1)))


def _decompose(x: Value, w: Value, group: int, channels_first: int, tf32: int, **spacing: Any) -> list[Value]:
    slide = Spacing(**spacing)
    planes, w, geometry = _prepared(x, w, channels_first, slide)
    if x.dtype != dtypes.DOUBLE:  # for which ONNX Runtime has neither Conv nor ConvTranspose
        return [x.builder.Conv(planes, w, group=group, **asdict(slide)).transpose(*TO_LAST)]
    patches, matrices = geometry.patches(planes), _as_matrices(w, group)
    rows = idioms.product(shape_of(patches, 1, 3))
    seen = patches.reshape(size_of(patches, 0), rows, group, size_of(w, 1)).transpose(2, 3, 0, 1)
    y = matrices @ seen.reshape(group, size_of(matrices, 2), rows)
    return [y.reshape(size_of(w, 0), geometry.count, size_of(planes, 0)).transpose(3, 1, 2, 0)]


def _spread_by_products(geometry: Windows, dy: Value, w: Value, group: int) -> Value:
    matrices, places = _as_matrices(w, group), geometry.positions()
    images, channels = size_of(dy, 0), size_of(w, 1) * group
    rows = dy.transpose(1, 2, 3, 0).reshape(shape_of(matrices, 0, 2), size_of(places, 1) * images)
    terms = (matrices.transpose(0, 2, 1) @ rows).reshape(channels, idioms.product(shape_of(places)), images)
    padded_size = idioms.scalar(idioms.product(geometry.image) + 1)
    sums = INDEX_ADD.decompose(terms.transpose(1, 2, 0), places.reshape(-1), padded_size)[0]
    return sums[:-1].reshape(geometry.image, images, channels).transpose(2, 3, 0, 1)


def _decompose_grad(
    dy: Value, x: Value, w: Value, group: int, channels_first: int, tf32: int, **spacing: Any
) -> list[Value]:
    (planes, w, geometry), dy = _prepared(x, w, channels_first, Spacing(**spacing)), as_planes(dy)
    d_x = (_spread_by_products if x.dtype == dtypes.DOUBLE else Windows.spread)(geometry, dy, w, group)
    return [d_x if channels_first else d_x.transpose(*TO_LAST), geometry.kernel_gradient(planes, dy, w, group)]


CONV_2D = define(
    "Conv2d",
    INTERNAL_DOMAIN,
    inputs=(Port("X"), Port("W", types=("wide",))),
    outputs=(Port("Y"),),
    attributes=_ATTRIBUTES,
    check=_output_shape,
    shapes=lambda x, w, **attributes: [_output_shape(x, w, **attributes)],
    reference=_reference,
    decompose=_decompose,
    autocast="always",
)

CONV_2D_GRAD = define(
    "Conv2dGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dY"), *CONV_2D.inputs),
    outputs=(Port("dX", optional=True), Port("dW", optional=True, types=("wide",))),
    attributes=_ATTRIBUTES,
    check=_check_grad,
    shapes=lambda dy, x, w, **attributes: [x.shape, w.shape],
    reference=_reference_grad,
    decompose=_decompose_grad,
    autocast="always",
)


@rule("Conv2d", INTERNAL_DOMAIN)
def _gradient(node: Node, dy: Value) -> Gradients:
    inputs, attributes = CONV_2D.arguments(node)
    return CONV_2D_GRAD(dy, *inputs, name=f"{node.name}_grad", **attributes)


def _image_shape(y: Any, w: Any, sizes: Any, **attributes: Any) -> list[Shape]:
    check_same_shape("Shape", sizes, "an image shape", (4,))
    known = contents.entries(sizes) if isinstance(sizes, Value) else sizes.tolist()
    shape = tuple(dims.fresh() if size is None else size for size in ([None] * 4 if known is None else known))
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise InputError(f"Shape is {dims.show(shape)}, but no size may be negative.")
    check_same_shape("Y", y, "the output", _output_shape(SimpleNamespace(shape=shape), w, **attributes))
    return [shape]


# Conv2dGrad's dX, for an image of which only the shape is given.
CONV_2D_TRANSPOSED = define(
    "Conv2dTransposed",
    INTERNAL_DOMAIN,
    inputs=(Port("Y"), Port("W", types=("wide",)), Port("Shape", types=("int64",))),
    outputs=(Port("X"),),
    attributes=_ATTRIBUTES,
    check=_image_shape,
    shapes=_image_shape,
    reference=lambda y, w, sizes, **attributes: _reference_grad(y, np.zeros(sizes), w, **attributes)[:1],
    decompose=lambda y, w, sizes, **attributes: _decompose_grad(
        y, idioms.full(sizes.reshape(4), 0, y), w, **attributes
    )[:1],
    autocast="always",
)


@rule("Conv2dTransposed", INTERNAL_DOMAIN)
def _transposed_gradient(node: Node, d_x: Value) -> Gradients:
    (y, w, _), attributes = CONV_2D_TRANSPOSED.arguments(node)
    attributes["name"] = f"{node.name}_grad"
    return [lambda: CONV_2D(d_x, w, **attributes)[0], lambda: CONV_2D_GRAD(y, d_x, w, **attributes)[1]]
