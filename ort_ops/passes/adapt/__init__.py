"""Restates a deployed model as one that can train. The model itself stays as it is, and is what gets exported."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import onnx_ir

from ort_ops.passes.adapt import batch_axis, linear_models, quantised, streams
from ort_ops.passes.language import caches, halves, positions
from ort_ops.passes.model import edits
from ort_ops.passes.program import Program, import_model

Writer = Callable[[onnx_ir.Model, Mapping[str, np.ndarray]], None]  # takes all weights, and writes back its own


@dataclass(frozen=True)
class Adaptation:
    """What to do. It is stored with a step, so that the other graphs of a run can be built alike."""

    qat: bool = False
    adds_batch_axis: bool = False
    carry: Mapping[str, str] = field(default_factory=dict)  # for each input that holds state, its next value's output
    window: int = 0
    # For a language model without its caches: whether a mask is fed, or the positions of examples that may share a row.
    language: Literal["masked", "packed"] | None = None
    precision: str = "float32"  # of such a model, in all of its graphs


def _with_float_weights(model: onnx_ir.Model, adaptation: Adaptation) -> tuple[Program, list[Writer]]:
    if adaptation.language:
        model = caches.without_caches(model)
        if halves.half_type(model) is not None:
            halves.widen(model)
    program, writers = linear_models.spell_out(import_model(model, drops_maps=True))
    if adaptation.qat:
        program, rounding = quantised.simulate(program)
        writers += rounding
    return program, writers


def adapt(
    model: onnx_ir.Model, adaptation: Adaptation, inspect: Callable[[Program], object] = lambda program: None
) -> Program:
    """`inspect` sees the float weights while the model's own nodes still show what each is for."""
    program = _with_float_weights(model, adaptation)[0]
    inspect(program)
    program = positions.restate(program, adaptation.language == "packed") if adaptation.language else program
    program = batch_axis.with_batch_axis(program) if adaptation.adds_batch_axis else program
    return streams.unrolled(program, adaptation.carry, adaptation.window) if adaptation.carry else program


def write_back(model: onnx_ir.Model, adaptation: Adaptation, weights: Mapping[str, np.ndarray]) -> None:
    """Put trained weights into the model, each in the form that it has there."""
    stored = model.graph.initializers
    for write in () if weights.keys() <= stored.keys() else _with_float_weights(model, adaptation)[1]:
        write(model, weights)
    for name in weights.keys() & stored.keys():
        edits.set_contents(stored[name], weights[name])
