"""Dequantise: a matrix from its levels of a few bits, with a scale and a zero point for each block of a row.

Only the type of Like is read.
"""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Shape, Value, define, dims, dtypes, idioms
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape

BITS = (2, 4, 8)
_WIDE, _BYTES = ("wide",), ("uint8",)


def _check(like: Any, levels: Any, scales: Any, zeros: Any, packed_zeros: Any, bits: int, width: int) -> None:
    if bits not in BITS:
        raise InputError(f"bits is {bits}, but must be 2, 4 or 8.")
    check_rank("Levels", levels, 3)
    rows, blocks, size = dims.unknown(3) if levels.shape is None else levels.shape
    if isinstance(blocks, int) and isinstance(size, int) and not 0 <= width <= (room := blocks * size * 8 // bits):
        raise InputError(f"width is {width}, but a row of Levels holds {room} numbers.")
    if zeros is not None and packed_zeros is not None:
        raise InputError("Zeros and PackedZeros cannot be combined.")
    check_same_shape("Scales", scales, "a block table", (rows, blocks))
    check_same_shape("Zeros", zeros, "a block table", (rows, blocks))
    packed = -(-blocks * bits // 8) if isinstance(blocks, int) else dims.fresh()
    check_same_shape("PackedZeros", packed_zeros, "a packed block table", (rows, packed))


def _shapes(like: Value, levels: Value, *_: Any, bits: int, width: int) -> list[Shape]:
    return [((levels.shape or dims.unknown(1))[0], width)]


def _array_fields(packed: np.ndarray, bits: int) -> np.ndarray:
    fields = packed.astype(np.uint8)[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


def _reference(
    like: Any, levels: np.ndarray, scales: np.ndarray, zeros: Any, packed_zeros: Any, bits: int, width: int
) -> list[np.ndarray]:
    (rows, blocks), fields = scales.shape, _array_fields(levels, bits).astype(scales.dtype)
    zeros = zeros if packed_zeros is None else _array_fields(packed_zeros, bits)[:, :blocks]
    values = (fields - (2 ** (bits - 1) if zeros is None else zeros[..., None])) * scales[..., None]
    return [values.reshape(rows, blocks * fields.shape[2])[:, :width]]


def _fields(packed: Value, bits: int) -> Value:
    """The last axis unpacked, lowest bits first."""
    fields = packed.builder.Mod(packed[..., None].astype(dtypes.DataType.INT32) / 2 ** np.arange(0, 8, bits), 2**bits)
    return fields.reshape(idioms.shape_of(packed, 0, -1), idioms.size_of(packed, -1) * (8 // bits))


def _decompose(
    like: Value, levels: Value, scales: Value, zeros: Any, packed_zeros: Any, bits: int, width: int
) -> list[Value]:
    fields, (rows, blocks) = _fields(levels, bits).astype(scales), (idioms.size_of(scales, axis) for axis in (0, 1))
    zeros = zeros if packed_zeros is None else _fields(packed_zeros, bits)[:, :blocks].astype(scales)
    values = (fields - (2 ** (bits - 1) if zeros is None else zeros[..., None])) * scales[..., None]
    return [values.reshape(rows, blocks * idioms.size_of(fields, 2))[:, :width].reshape(rows, width)]


DEQUANTISE = define(
    "Dequantise",
    INTERNAL_DOMAIN,
    inputs=(
        Port("Like"),
        Port("Levels", types=_BYTES),  # [rows, blocks, bytes]
        Port("Scales", types=_WIDE),
        Port("Zeros", True, _WIDE),  # without either, the middle level
        Port("PackedZeros", True, _BYTES),
    ),
    outputs=(Port("Y"),),
    attributes={"bits": 4, "width": 0},
    check=_check,
    shapes=_shapes,
    reference=_reference,
    decompose=_decompose,
    sized_by=(),
    autocast="always",
)
