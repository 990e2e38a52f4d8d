"""Compares `ort_ops.grad` with finite differences."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import ml_dtypes
import numpy as np

from ort_ops import api
from ort_ops.errors import ModelError
from ort_ops.ir import dtypes
from ort_ops.onnx_io import files
from ort_ops.passes.model.weights import trainable_initializers
from ort_ops.passes.program import import_model
from ort_ops.runtime.session import session
from ort_ops.testing.oracle import Oracle, flat, parts, shaped
from ort_ops.testing.running import FLOAT_TYPES, MASKED, Feeds, Mismatch, as_declared, quiet_options, run

_STEPS = {"float64": (1e-6, 1e-5, 1e-4, 1e-3, 1e-2), "float32": (1e-2, 3e-3, 1e-3, 3e-4, 3e-2, 1e-1)}
# Relative to the gradient's largest entry, by the least precise type involved.
_TOLERANCE = {"float64": 1e-6, "float32": 3e-3, "float16": 3e-2, "bfloat16": 1e-1}
_SUFFIX = "/gradient"


@dataclass
class _Comparison:
    """The slope of `sum(of * seed)`, by differences and by a gradient."""

    oracle: Oracle
    of: str
    seed: np.ndarray
    tolerance: float
    rounding: float  # the error that cancellation in the model's own type can leave in a gradient

    def __post_init__(self) -> None:
        self.centre = flat(self.oracle({})[self.of])
        # A gradient that cancels to nothing is measured against the output instead.
        self.smallest_scale = 0.1 * (min(np.abs(self.centre[self.seed != 0]).max(initial=0), 1) or 1)

    def _one_sided(self, name: str, start: np.ndarray, step: np.ndarray, gradient: np.ndarray) -> list[float] | None:
        """By how much each one-sided difference exceeds the gradient's slope; None if a step leaves the domain."""
        errors = []
        for sign in (1, -1):
            moved = self.oracle.rounded(name, start + sign * step)
            result, taken = flat(self.oracle({name: moved})[self.of]), np.where(step != 0, flat(moved) - start, 0)
            if result.shape != self.centre.shape or not taken.any():
                return None
            change = np.where(self.seed != 0, result - self.centre, 0) @ self.seed
            if not np.isfinite(change):
                return None
            errors.append(sign * (change - gradient[step != 0] @ taken[step != 0]) / np.linalg.norm(taken))
        return errors

    def verdict(self, name: str, start: np.ndarray, direction: np.ndarray, gradient: np.ndarray) -> float | None:
        """0 if the gradient is right along this unit vector, else its error; None if differences cannot tell."""
        allowed = self.tolerance * np.abs(gradient[np.isfinite(gradient)]).max(initial=self.smallest_scale)
        smooth = {}
        for step in _STEPS[self.oracle.precision]:
            if (errors := self._one_sided(name, start, step * direction, gradient)) is not None:
                if not np.isfinite(errors).all():
                    return np.nan
                if abs(np.mean(errors)) <= allowed:
                    return 0
                if abs(errors[0] - errors[1]) <= 4 * allowed:
                    smooth[step] = float(np.mean(errors))
        # Kinks and rounding vary with the step. An error that two steps agree on is the gradient's.
        agreed = (
            a for a, b in pairwise(smooth[step] for step in sorted(smooth)) if abs(a - b) <= max(allowed, abs(a) / 10)
        )
        return next((error for error in agreed if abs(error) > self.rounding), None)


def _directions(
    start: np.ndarray, gradient: np.ndarray, probes: int, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """Single entries, those with the largest gradient first; if they cannot all be tried, also two blends of all."""
    usable = np.flatnonzero(np.isfinite(start))
    largest = usable[np.argsort(-np.abs(gradient[usable]))[: probes // 4]]
    for index in dict.fromkeys(
        [*largest, *random.permutation(usable)[: probes - len(largest) * (len(usable) > probes)]]
    ):
        yield np.eye(1, len(start), index)[0]
    for _ in range(2 * (len(usable) > probes)):
        blend = np.isfinite(start) * random.normal(size=len(start))
        yield blend / np.linalg.norm(blend)


def _check_variable(
    comparison: _Comparison, name: str, gradient: np.ndarray, probes: int, random: np.random.Generator
) -> None:
    original = comparison.oracle.start[name]
    start, verdicts = flat(original), []
    for direction in _directions(start, gradient, probes, random):
        verdicts.append(comparison.verdict(name, start, direction, gradient))
        if verdicts[-1] not in (0, None):
            where, slope = np.flatnonzero(direction), gradient[direction != 0] @ direction[direction != 0]
            shape = original.shape if isinstance(original, np.ndarray) else start.shape
            place = (
                f"at {list(map(int, np.unravel_index(where[0], shape)))}"
                if len(where) == 1
                else "along a random direction"
            )
            raise Mismatch(
                f"The gradient of '{comparison.of}' by '{name}' is {slope:g} {place}, "
                f"but differences give {'a finite slope' if np.isnan(slope) else format(slope + verdicts[-1], 'g')}."
            )
    if (untold := verdicts.count(None)) > len(verdicts) // 2:
        warnings.warn(
            f"The gradient of '{comparison.of}' by '{name}' could not be checked in {untold} of {len(verdicts)} "
            "directions, because of kinks or rounding. Try other feeds, or a float64 model.",
            stacklevel=3,
        )


def _names(given: str | Iterable[str]) -> list[str]:
    return list(dict.fromkeys([given] if isinstance(given, str) else given))


def check_gradients(
    model: files.ModelSource,
    feeds: Feeds,
    *,
    of: str | Iterable[str] | None = None,
    wrt: str | Iterable[str] | None = None,
    backend: str = "auto",
    probes: int = 16,
    seed: int = 0,
) -> list[str]:
    """Raise Mismatch if a gradient on this back end differs from finite differences of the model's outputs.

    `of` defaults to every float output, and `wrt` to every float input and trainable initializer, whose
    names are returned. Each is probed in about `probes` directions. Where kinks or rounding hide the
    answer in most of them, there is a warning.
    """
    program = import_model(files.load(model))
    g, random = program.builder, np.random.default_rng(seed)
    given = as_declared(g, feeds)
    outputs = _names(
        [name for name, value in program.outputs.items() if value.dtype in dtypes.FLOATS] if of is None else of
    )
    defaults = [*(g.inputs[name] for name in given), *trainable_initializers(g, program.source)]
    variables = _names([str(value.name) for value in defaults if value.dtype in dtypes.FLOATS] if wrt is None else wrt)
    if not outputs or not variables or probes < 1:
        raise ModelError(
            "There is no gradient to check. Name float values in `of` and `wrt`, and give `probes` of 1 or more."
        )
    for name in variables:
        if program.find(name, "`wrt`").name not in given and name not in program.source.graph.initializers:
            raise ModelError(f"`wrt` names {name!r}, but differences can only move an input or an initializer.")
    for name in outputs:
        program.find(name, "`of`")
    oracle = Oracle(model, given, variables, outputs)
    for output in outputs:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not depend on")  # the zeros are checked like any gradient
            differentiated = api.grad(model, output, variables, output_grad=True, suffix=_SUFFIX)
        centre, dtype = oracle({})[output], g.named[output].dtype
        weights = random.normal(size=flat(centre).size) * (np.abs(flat(centre)) < MASKED)
        output_grad = shaped(weights, centre, dtype and dtype.numpy())
        found = run(
            session(differentiated, backend, sess_options=quiet_options()), {**given, output + _SUFFIX: output_grad}
        )
        own = min(
            (parts(value)[0].dtype.name for value in (output_grad, *oracle.start.values())), key=FLOAT_TYPES.index
        )
        rounding = float(ml_dtypes.finfo(own).eps) * np.abs(weights).max(initial=0)
        tolerance = _TOLERANCE[min(own, oracle.precision, key=FLOAT_TYPES.index)]
        comparison = _Comparison(oracle, output, flat(output_grad), tolerance, rounding)
        for name in variables:
            gradient, start = found[name + _SUFFIX], oracle.start[name]
            if [(a.shape, a.dtype) for a in parts(gradient)] != [(a.shape, a.dtype) for a in parts(start)]:
                raise Mismatch(f"The gradient of '{output}' by '{name}' has another shape or type than '{name}'.")
            with np.errstate(invalid="ignore", over="ignore"):
                _check_variable(comparison, name, flat(gradient), probes, random)
    return variables
