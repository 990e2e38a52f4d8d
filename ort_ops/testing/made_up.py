"""Makes up inputs on which a model is likely to run."""

from collections.abc import Collection

import numpy as np

from ort_ops import limits
from ort_ops.errors import InputError, ModelError
from ort_ops.ir import Graph, Node, Value, dtypes
from ort_ops.ir.dims import Dim
from ort_ops.ragged import names

_BATCH, _LENGTH, _IMAGE_SIDE = 2, 5, 32


def _role(node: Node, value: Value) -> str | None:
    """Which input of one of our operators the value is."""
    ports = node.operator.inputs if node.operator else ()
    return next((port.name for port, given in zip(ports, node.inputs, strict=False) if given is value), None)


def _check_size(sizes: list[int]) -> None:
    if limits.extent(sizes) > limits.MOST_MADE_UP or len(sizes) > limits.MOST_AXES:
        raise InputError(f"An input of shape {sizes} is too large to make up; the limit is {limits.MOST_MADE_UP:,}.")


def _even_offsets(count: int, rows: int) -> np.ndarray:
    _check_size([count + 1])
    return np.linspace(0, rows, count + 1).astype(np.int64)


def _stated_count(bounds: Value, guess: int) -> int:
    return bounds.shape[0] - 1 if bounds.shape and isinstance(bounds.shape[0], int) else guess


def made_up_feeds(
    g: Graph,
    seed: int = 0,
    guesses: tuple[int, int, int] = (_BATCH, _LENGTH, _IMAGE_SIDE),
    only: Collection[str] | None = None,
) -> dict[str, np.ndarray]:
    """Random floats; 0s and 1s for integers and labels, which suit masks and tokens too; valid offsets.

    `guesses` are for the open sizes of the batch, of a sequence and of an image.
    """
    batch, length, side = guesses
    random, sizes, feeds = np.random.default_rng(seed), dict[Dim, int](), {}

    def size(dim: Dim, guess: int = batch) -> int:
        return dim if isinstance(dim, int) else sizes.setdefault(dim, guess)

    required = {
        name: value for name, value in g.inputs.items() if value not in g.initializers and name in (only or [name])
    }
    for name, value in required.items():
        if value.shape and (levels := names.of_levels(name, required)):
            end = size(value.shape[0], length)
            for level in reversed(levels):
                feeds[level] = _even_offsets(_stated_count(required[level], batch), end)
                end = len(feeds[level]) - 1
    for name, value in required.items():
        if name in feeds:
            continue
        if value.shape is None or value.dtype is None or value.container is not None or value.dtype.is_string():
            raise ModelError(
                f"No value can be made up for the input {name!r}: it is not a numeric tensor of known rank."
            )
        uses = {(node.op_type, _role(node, value)): node for node in g.nodes if value in node.inputs}
        if expand := uses.get(("SequenceExpand", "Offsets")):
            x, y = expand.input(0), expand.optional(2)
            count = value.shape[0] - 1 if isinstance(value.shape[0], int) else size(x.shape[0] if x.shape else batch)
            if x.shape:
                size(x.shape[0], count)
            rows = size(y.shape[0], length) if y is not None and y.shape else length
            feeds[name] = _even_offsets(count, rows)
            continue
        if node := next((node for (_, role), node in uses.items() if role == "Offsets"), None):
            shape = node.input(0).shape
            feeds[name] = _even_offsets(_stated_count(value, batch), size(shape[0], length) if shape else length)
            continue
        likely = [
            batch,
            *(side if len(value.shape) >= 4 and axis > 1 else length for axis in range(1, len(value.shape))),
        ]
        lengths = [size(dim, guess) for dim, guess in zip(value.shape, likely, strict=False)]
        _check_size(lengths)
        drawn = np.asarray(random.normal(size=lengths))
        if dtypes.is_exact(value.dtype) or ("ModifiedHuberLoss", "Y") in uses:
            drawn = np.asarray(drawn > 0)
            drawn[np.s_[..., :1] if lengths else ()] = True  # no row of a mask is wholly hidden
        feeds[name] = drawn.astype(value.dtype.numpy())
    return feeds
