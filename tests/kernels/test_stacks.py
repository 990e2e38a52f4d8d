"""BatchProduct and Recurrence at sizes that take several threads, blocks and launches, against the NumPy references."""

import numpy as np
import pytest

from tests.kernels.harness import reference
from tests.kernels.test_images import check, normal, wide
from tests.support import FLOAT_TYPES, RANDOM, TOLERANCE


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    ("count", "rows", "depth", "columns"), [(7, 70, 300, 33), (8, 64, 64, 64), (65529, 2, 3, 2), (2, 3, 0, 4)]
)
def test_products_of_stacks(device_backend, dtype, count, rows, depth, columns):
    for turns_a, turns_b in np.ndindex(2, 2):
        a = normal(dtype, count, *(depth, rows) if turns_a else (rows, depth))
        b = normal(dtype, count, *(columns, depth) if turns_b else (depth, columns))
        check(device_backend, "BatchProduct", [a, b], transposed_a=turns_a, transposed_b=turns_b)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("gru", [0, 1])
@pytest.mark.parametrize(
    ("directions", "batch", "hidden", "reverse"), [(2, 37, 72, 0), (1, 3, 257, 1), (2, 130, 256, 0), (1, 16, 128, 0)]
)
def test_recurrences(device_backend, dtype, gru, directions, batch, hidden, reverse):
    steps, width, lengths = 6, (4 - gru) * hidden, RANDOM.integers(0, 8, batch)
    x, weights = (
        normal(dtype, steps, batch, directions * width),
        normal(dtype, directions, width, hidden) / np.array(hidden**0.5, dtype),
    )
    memory, bias = normal(wide(dtype), directions, batch, hidden), normal(wide(dtype), directions, hidden)
    inputs, settings = [x, weights, memory.astype(dtype), memory, bias, lengths], {"gru": gru, "reverse": reverse}
    check(device_backend, "Recurrence", inputs, tolerance=2 * TOLERANCE[dtype], **settings)
    y, *_, memories, gates = reference("Recurrence", inputs, **settings)
    inputs = [
        normal(dtype, *y.shape),
        weights,
        memory,
        -memory,
        memories.astype(wide(dtype)),
        gates.astype(dtype),
        lengths,
    ]
    check(device_backend, "RecurrenceGrad", inputs, tolerance=2 * TOLERANCE[dtype], **settings)
