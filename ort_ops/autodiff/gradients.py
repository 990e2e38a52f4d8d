"""Gradients of one value of a whole graph."""

import warnings
from collections.abc import Sequence

from ort_ops.autodiff.containers import unit_gradient, zero_gradient
from ort_ops.autodiff.engine import backward
from ort_ops.errors import ModelError
from ort_ops.graph import dtypes
from ort_ops.graph.value import Value


def gradients(of: Value, wrt: Sequence[Value], seed: Value | None = None) -> list[Value | None]:
    """The gradient of the sum of `of`, or of `of` weighted by `seed`, for each of `wrt`; None for zero."""
    for value in (of, *wrt):
        if dtypes.is_exact(value.dtype):
            raise ModelError(
                f"'{value.name}' has type {dtypes.show(value.dtype)}, but only floats have gradients. Choose another."
            )
    nodes = list(of.builder.nodes)
    return backward(nodes, [(of, unit_gradient(of) if seed is None else seed)], wrt)


def or_zeros(of: Value, wrt: Sequence[Value], found: Sequence[Value | None]) -> list[Value]:
    """Fill in the gradients that are zero, with a warning: that is rarely what was meant."""
    if unreached := [repr(value.name) for value, gradient in zip(wrt, found, strict=True) if gradient is None]:
        warnings.warn(
            f"'{of.name}' does not depend on {', '.join(unreached)}, or only through steps such as Round or a cast "
            "to integers, so the gradient is zero.",
            stacklevel=3,
        )
    return [zero_gradient(value) if each is None else each for value, each in zip(wrt, found, strict=True)]
