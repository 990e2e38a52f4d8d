"""Gradients of one value of a whole graph."""

import warnings
from collections.abc import Sequence

from ort_ops.autodiff.containers import flatten, is_sequence, unit_gradient, zero_gradient
from ort_ops.autodiff.engine import backward
from ort_ops.errors import ModelError
from ort_ops.ir import Value, dtypes, idioms


def check_differentiable(value: Value) -> None:
    if value.container is not None and not is_sequence(value):
        raise ModelError(f"'{value.name}' is an optional or a map. Choose the tensor or sequence inside it.")
    if dtypes.is_exact(value.dtype):
        raise ModelError(
            f"'{value.name}' has type {dtypes.show(value.dtype)}, but only floats have gradients. Choose another."
        )


def seed_input(of: Value, name: str) -> Value:
    """Add an input for the gradient of `of`. Feeding it another shape fails, rather than broadcasts."""
    check_differentiable(of)
    given = of.builder.add_input(name, of.like())
    return (
        flatten(given) if is_sequence(of) else idioms.require_shape(given, of, f"{name} needs the shape of {of.name}")
    )


def gradients(of: Value, wrt: Sequence[Value], seed: Value | None = None) -> list[Value | None]:
    """The gradient of the sum of `of`, or of `of` weighted by `seed`, for each of `wrt`; None for zero."""
    for value in (of, *wrt):
        check_differentiable(value)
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
