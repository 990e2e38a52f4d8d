"""The passes that turn a model into a training step, in order. docs/architecture.md walks through them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir

from ort_ops.ir.inspection import run_passes
from ort_ops.ir.redundancy import eliminate_common_subexpressions
from ort_ops.passes.adapt import Adaptation, adapt
from ort_ops.passes.canonicalise.gradients import canonicalise_gradients
from ort_ops.passes.canonicalise.variadic import split_variadic
from ort_ops.passes.recognise import recognise
from ort_ops.passes.schedule.autocast import allow_tf32, autocast
from ort_ops.passes.schedule.batched_copies import batch_copies
from ort_ops.passes.schedule.recompute import recompute
from ort_ops.passes.schedule.shape_sources import read_shapes_early
from ort_ops.step import backward, forward, status, update
from ort_ops.step.draft import Draft
from ort_ops.step.graph import StepGraph
from ort_ops.step.layout import AVERAGE, WEIGHT, Description
from ort_ops.step.options import Options
from ort_ops.step.plan import Plan
from ort_ops.target import Target

Pipeline = Mapping[str, Callable[[Draft], object]]

STEP_PASSES: Pipeline = {
    "training-mode": forward.enter_training_mode,
    "loss": forward.add_loss,
    "roots": forward.keep_for_training,
    "recognise": lambda draft: recognise(draft.g),
    "cse": lambda draft: eliminate_common_subexpressions(draft.g),
    "autocast": lambda draft: autocast(draft.g, draft.options.precision),
    "differentiate": backward.differentiate,
    "canonicalise": lambda draft: canonicalise_gradients(draft.g),
    "batch-copies": lambda draft: batch_copies(draft.g),
    # Only `draft.parts` leads from the gradients to the update, so data_parallel.py adds its exchange here.
    "update": update.add_update,
    "early-shapes": lambda draft: read_shapes_early(draft.g),
    "recompute": lambda draft: (
        recompute(draft.g, draft.forward_nodes, draft.gradients) if draft.options.recompute else None
    ),
    "tf32": lambda draft: allow_tf32(draft.g) if draft.options.precision != "float32" else None,
    "variadic": lambda draft: split_variadic(draft.g),
}


def build_step(plan: Plan, options: Options, passes: Pipeline = STEP_PASSES) -> tuple[StepGraph, dict[str, np.ndarray]]:
    """The step and its initial state. This uses up the plan's program."""
    backward.require_weights(plan)
    draft = Draft(plan, options)
    run_passes(passes, draft, draft.g)
    return StepGraph.of(plan.program, draft.outputs, draft.description), draft.state


@dataclass(frozen=True)
class Inference:
    """Builds the graphs that run a model in inference mode, on the weights of a step with these inputs."""

    model: onnx_ir.Model
    adaptation: Adaptation
    state: Collection[str]

    def evaluation(self, options: Options, live_norms: bool = False) -> StepGraph:
        """The loss. `live_norms` leaves BatchNormalization as the step has it."""
        draft = self._draft(options, {"loss": forward.add_loss, "roots": forward.keep_for_evaluation}, live_norms)
        return _with_status(draft, draft.objective.targets)

    def prediction(self, averaged: bool = True) -> StepGraph:
        """The model's own outputs, as `output/<name>`. `averaged` takes the weights' moving average, if any."""
        return _with_status(self._draft(Options(None), {"roots": forward.keep_for_prediction}, False, averaged), [])

    def _draft(self, options: Options, ending: Pipeline, live_norms: bool, averaged: bool = True) -> Draft:
        draft = Draft(Plan(self.model, adapt(self.model, self.adaptation), [], []), options)
        g = draft.g

        def share_weights(draft: Draft) -> None:
            for prefix in (AVERAGE, WEIGHT) if averaged else (WEIGHT,):
                draft.hold_as_state([v for v in g.initializers if f"{prefix}{v.name}" in self.state], prefix)

        passes: Pipeline = {
            "inference-mode": lambda draft: forward.enter_inference_mode(draft, self.state if live_norms else ()),
            **ending,
            "weights": share_weights,
            "cse": lambda draft: eliminate_common_subexpressions(g),
            "variadic": lambda draft: split_variadic(g),
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # building the step gave them already
            run_passes(passes, draft, g)
        return draft


def _with_status(draft: Draft, targets: list[Target]) -> StepGraph:
    description = Description(*draft.settle_batch(), targets, [], [c.message for c in draft.checks])
    outputs = {"status": status.combine(draft.g, draft.checks), **draft.outputs}
    return StepGraph.of(draft.plan.program, outputs, description)
