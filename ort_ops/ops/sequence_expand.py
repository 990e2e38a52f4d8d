"""SequenceExpand: repeats each row for as long as its sequence is."""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Shape, Value, define, dims, idioms, rule
from ort_ops.ir.operator import DOMAIN, INTERNAL_DOMAIN, Port, check_rank
from ort_ops.ops.index_add import INDEX_ADD
from ort_ops.ragged import offsets, operands
from ort_ops.ragged.tensor import plain, with_levels

__all__ = ["sequence_expand"]

_OFFSETS = Port("Offsets", types=("int64",))


def sequence_expand(
    x: Value, offsets: Value | None = None, y: Value | None = None, *, level: int = -1, name: str | None = None
) -> Any:
    """Row i of `x`, `offsets[i + 1] - offsets[i]` times.

    `y` is the tensor that the offsets describe. Only its row count is read, which spares a wait for the GPU.
    A Ragged in place of both gives the result its levels. With `level`, `x` has a row for each sequence of
    that level, and the result has the levels down to that one.
    """
    bounds, rows, levels = operands.reference(offsets, y, level)
    return with_levels(SEQUENCE_EXPAND(plain(x), bounds, rows, name=name)[0], levels)


def _check(x: Any, bounds: Any, y: Any) -> None:
    check_rank("X", x, 1, or_more=True)
    check_rank("Offsets", bounds, 1)
    check_rank("Y", y, 1, or_more=True)
    if x.shape and bounds.shape and isinstance(rows := x.shape[0], int) and dims.differ(rows + 1, bounds.shape[0]):
        raise InputError(
            f"X has {rows} rows, so Offsets needs {rows + 1} entries, but has {bounds.shape[0]}. {offsets.LENGTHS_HINT}"
        )


def _check_grad(d_out: Any, bounds: Any) -> None:
    check_rank("dOut", d_out, 1, or_more=True)
    check_rank("Offsets", bounds, 1)
    if bounds.shape == (0,):
        raise InputError("Offsets is empty, but needs at least the entry 0.")


def _shapes(x: Value, bounds: Value, y: Value | None) -> list[Shape | None]:
    rows = y.shape[0] if y is not None and y.shape else dims.fresh()
    return [None if x.shape is None else (rows, *x.shape[1:])]


def _shapes_grad(d_out: Value, bounds: Value) -> list[Shape | None]:
    count = bounds.shape[0] - 1 if bounds.shape and isinstance(bounds.shape[0], int) else dims.fresh()
    return [None if d_out.shape is None else (count, *d_out.shape[1:])]


def _reference(x: np.ndarray, bounds: np.ndarray, y: np.ndarray | None) -> list[np.ndarray]:
    offsets.check_array(bounds, None if y is None else len(y))
    return [np.repeat(x, np.diff(bounds), axis=0)]


def _reference_grad(d_out: np.ndarray, bounds: np.ndarray) -> list[np.ndarray]:
    offsets.check_array(bounds, len(d_out))
    count = len(bounds) - 1
    return list(INDEX_ADD.reference(d_out, np.repeat(np.arange(count), np.diff(bounds)), np.array(count)))


def _stated_rows(y: Value | None) -> Value | None:
    return None if y is None else idioms.size_of(y, 0)


def _decompose(x: Value, bounds: Value, y: Value | None) -> list[Value]:
    g, count, stated = x.builder, idioms.size_of(x, 0), _stated_rows(y)
    wrong = ~idioms.shape_of(bounds).equal(count + 1)
    complaint = f"SequenceExpand: Offsets needs one entry more than X has rows. {offsets.LENGTHS_HINT}"
    bounds = idioms.require(bounds, wrong, complaint)
    sequence = offsets.sequence_of_each_row(bounds, g.Max(bounds[-1:], 0) if stated is None else stated)
    # Bad offsets select an extra row of NaN.
    padded = g.Concat(x, idioms.full(g.vector(1, idioms.shape_of(x, 1)), np.nan, x), axis=0)
    return [padded[g.Where(offsets.are_valid(bounds, stated), sequence, count)]]


def _decompose_grad(d_out: Value, bounds: Value) -> list[Value]:
    rows, with_spare = idioms.size_of(d_out, 0), idioms.size_of(bounds, 0)
    total = INDEX_ADD.decompose(d_out, offsets.sequence_of_each_row(bounds, rows), with_spare)[0][:-1]
    return [d_out.builder.Where(offsets.are_valid(bounds, rows), total, np.nan)]


SEQUENCE_EXPAND = define(
    "SequenceExpand",
    DOMAIN,
    inputs=(Port("X"), _OFFSETS, Port("Y", optional=True, types=("any",))),
    outputs=(Port("Out"),),
    check=_check,
    shapes=_shapes,
    reference=_reference,
    decompose=_decompose,
    value_checks=lambda x, bounds, y: offsets.value_checks(bounds, _stated_rows(y)),
    autocast="follows",
)

SEQUENCE_EXPAND_GRAD = define(
    "SequenceExpandGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dOut"), _OFFSETS),
    outputs=(Port("dX"),),
    check=_check_grad,
    shapes=_shapes_grad,
    reference=_reference_grad,
    decompose=_decompose_grad,
)


@rule("SequenceExpand", DOMAIN)
def _gradient(node: Node, d_out: Value) -> Gradients:
    return [SEQUENCE_EXPAND_GRAD(d_out, node.input(1), name=f"{node.name}_grad")[0], None, None][: len(node.inputs)]


@rule("SequenceExpandGrad", INTERNAL_DOMAIN)
def _second_gradient(node: Node, dd_x: Value) -> Gradients:
    return [sequence_expand(dd_x, node.input(1), node.input(0), name=f"{node.name}_grad"), None]
