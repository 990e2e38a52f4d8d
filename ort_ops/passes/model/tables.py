"""Tells tables that come from a formula by their contents: neither training nor a random start leaves such order."""

import numpy as np
import onnx_ir

_ROUNDING = 1e-2  # wide enough for bfloat16
_FEWEST_LINES, _MOST_LINES = 8, 256
_LARGEST_FILTER_BANK = 2**21


def fixed_transform(tensor: onnx_ir.TensorProtocol) -> str | None:
    """What the weights of a convolution or a product are, if they are a known transform."""
    array = tensor.numpy()
    if array.size < _FEWEST_LINES:
        return None
    if max(array.shape) == array.size:
        return "a ramp, which turns bins into a number" if _is_ramp(array.reshape(-1)) else None
    matrix = array.reshape(len(array), -1) if np.squeeze(array).ndim > 2 else np.squeeze(array)
    if any(_has_waves_down_its_columns(rows[::stride]) for rows in (matrix, matrix.T) for stride in (1, 2)):
        return "a Fourier basis"
    if _is_filter_bank(matrix) or _is_filter_bank(matrix.T):
        return "a filter bank"
    return "a fixed image filter" if array.ndim == 4 and _is_image_filter(array) else None


def _is_ramp(vector: np.ndarray) -> bool:
    steps = np.diff(vector.astype(np.float64))
    return bool(vector[0] == 0 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=_ROUNDING, atol=0))


def _has_waves_down_its_columns(matrix: np.ndarray) -> bool:
    """A wave obeys x[k-1] + x[k+1] = 2 cos(frequency) x[k], whatever its phase and whatever window scales it."""
    if min(matrix.shape) < _FEWEST_LINES:
        return False
    # The first row is often scaled, and the second half may hold sines after the first's cosines.
    rows = matrix[1 : min(len(matrix) // 2, 16), :: max(1, matrix.shape[1] // _MOST_LINES) | 1].astype(np.float64)
    middle, around = rows[1:-1], rows[:-2] + rows[2:]
    energy = (middle * middle).sum(0)
    if len(middle) < 2 or not np.isfinite(energy).all() or np.count_nonzero(energy) * 2 < len(energy):
        return False
    factor = (middle * around).sum(0)[energy > 0] / energy[energy > 0]
    misfit = np.linalg.norm(around[:, energy > 0] - factor * middle[:, energy > 0])
    return bool(misfit < _ROUNDING * np.sqrt(energy.sum()) and np.ptp(factor) > 1)


def _is_filter_bank(matrix: np.ndarray) -> bool:
    """Whether each row is one hump among zeros, and the humps move along and overlap, as on the mel scale."""
    if min(matrix.shape) < _FEWEST_LINES or matrix.size > _LARGEST_FILTER_BANK or matrix[0].min() != 0:
        return False
    inside = matrix > 0
    humps = np.count_nonzero(np.diff(inside, axis=1, prepend=False, append=False), axis=1) // 2
    peaks = matrix.argmax(1)[humps > 0]
    is_banded = matrix.min() == 0 and humps.max() == 1 and (np.diff(peaks) >= 0).all() and inside.mean() < 0.3
    return bool(is_banded and (inside[1:] & inside[:-1]).any() and len(np.unique(matrix)) > _FEWEST_LINES)


def _is_image_filter(kernels: np.ndarray) -> bool:
    """Whether every channel has the same blur: one that is positive, symmetric, peaked and sums to 1."""
    first = kernels[0, 0].astype(np.float64)
    is_blur = (
        0 < first.min() < first.max() and abs(first.sum() - 1) < _ROUNDING and np.allclose(first, first[::-1, ::-1])
    )
    return bool(is_blur and kernels.shape[1] == 1 and (kernels == kernels[0]).all())


def is_window(vector: np.ndarray) -> bool:
    """Whether it rises to 1 and falls back alike, as Hann's and its kin do. A periodic one lacks its last entry."""
    vector = vector.astype(np.float64)
    if len(vector) < 2 * _FEWEST_LINES or not (vector[0] < 0.5 and abs(vector.max() - 1) < 5 * _ROUNDING):
        return False
    return any(np.allclose(each, each[::-1], rtol=0, atol=_ROUNDING / 10) for each in (vector, vector[1:]))


def is_geometric(sample: np.ndarray) -> bool:
    """Whether the values fall from 1 by a steady ratio."""
    if len(sample) < 4 or sample[0] != 1 or not (sample > 0).all():
        return False
    ratios = sample[1:] / sample[:-1]
    return bool(ratios[0] < 0.99 and np.allclose(ratios, ratios[0], rtol=1e-2))


def is_triangular(array: np.ndarray) -> bool:
    matrix = array[(0,) * (array.ndim - 2)]
    lower = np.tri(*matrix.shape) > 0
    return min(matrix.shape) > 1 and bool(((matrix == matrix[0, 0]) == lower).all())


def is_sinusoidal(table: np.ndarray) -> bool:
    """Whether row 0 holds sin 0 or cos 0, and the rows after it start with sin or cos of 1, 2."""
    if table.ndim != 2 or len(table) < 3 or not np.isin(table[0], (0, 1)).all():
        return False
    column, steps = table[:3, 0].astype(np.float64), np.arange(3)
    return any(np.allclose(column, wave(steps), atol=1e-2) for wave in (np.sin, np.cos))
