"""Element types."""

from typing import Any

import numpy as np
import onnx_ir

from ort_ops.errors import InputError

DataType = onnx_ir.DataType
BOOL, INT64, FLOAT, DOUBLE = DataType.BOOL, DataType.INT64, DataType.FLOAT, DataType.DOUBLE
HALVES = (DataType.FLOAT16, DataType.BFLOAT16)
FLOATS = (FLOAT, DOUBLE, *HALVES)


def parse(dtype: Any) -> DataType:
    """The ONNX type for a name such as "float32", a NumPy type or an ONNX type."""
    try:
        if isinstance(dtype, int):
            return DataType(dtype)
        return DataType.from_numpy(np.dtype(dtype))
    except (TypeError, ValueError):
        raise InputError(f"{dtype!r} is not an element type. Use a name such as 'float32' or 'int64'.") from None


def show(dtype: DataType | None) -> str:
    return "unknown" if dtype is None else dtype.numpy().name


def wide(dtype: DataType | None) -> DataType | None:
    """The type that this one computes and accumulates in."""
    return FLOAT if dtype in HALVES else dtype


def is_exact(dtype: DataType | None) -> bool:
    """Whether values of this type are discrete, and so carry no gradient."""
    return dtype is not None and (dtype in (BOOL, DataType.STRING) or dtype.is_integer())
