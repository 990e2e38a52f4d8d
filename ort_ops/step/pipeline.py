"""The passes that turn a model into a training step, in order. docs/architecture.md walks through them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir

from ort_ops.ir import dtypes, origin
from ort_ops.ir.inspection import run_passes
from ort_ops.ir.queries import readers
from ort_ops.ir.redundancy import eliminate_common_subexpressions
from ort_ops.passes.adapt import Adaptation, adapt
from ort_ops.passes.canonicalise.gradients import canonicalise_gradients
from ort_ops.passes.canonicalise.variadic import split_variadic
from ort_ops.passes.model.lora import Adapter
from ort_ops.passes.recognise import recognise
from ort_ops.passes.schedule.autocast import allow_tf32, autocast
from ort_ops.passes.schedule.batched_copies import batch_copies
from ort_ops.passes.schedule.recompute import recompute
from ort_ops.passes.schedule.shape_sources import read_shapes_early
from ort_ops.passes.schedule.unpacking import unpack_for_each_use
from ort_ops.step import backward, forward, status, update
from ort_ops.step.draft import Draft
from ort_ops.step.graph import StepGraph
from ort_ops.step.layout import AVERAGE, WEIGHT, Description
from ort_ops.step.options import Options
from ort_ops.step.plan import Plan
from ort_ops.target import TOKENS, Target

Pipeline = Mapping[str, Callable[[Draft], object]]


def _autocast(draft: Draft) -> None:
    g = draft.g
    tokens = {value for name, value in g.inputs.items() if name.endswith(TOKENS) and draft.plan.adaptation.language}
    embeddings = {origin(node.input(0)) for value in tokens for node in readers(value) if node.is_a("Gather")}
    autocast(
        g,
        draft.precision,
        {each for each in embeddings.intersection(g.initializers) if each.dtype in dtypes.FLOATS}
        - {entry.value for entry in draft.plan.trained},
    )


STEP_PASSES: Pipeline = {
    "training-mode": forward.enter_training_mode,
    "loss": forward.add_loss,
    "roots": forward.keep_for_training,
    "recognise": lambda draft: recognise(draft.g),
    "cse": lambda draft: eliminate_common_subexpressions(draft.g),
    "autocast": _autocast,
    "differentiate": backward.differentiate,
    "canonicalise": lambda draft: canonicalise_gradients(draft.g),
    "batch-copies": lambda draft: batch_copies(draft.g),
    # Only `draft.parts` leads from the gradients to the update, so data_parallel.py adds its exchange here.
    "update": update.add_update,
    "early-shapes": lambda draft: read_shapes_early(draft.g),
    "recompute": lambda draft: (
        recompute(draft.g, draft.forward_nodes, draft.gradients) if draft.options.recompute else None
    ),
    "unpack": lambda draft: unpack_for_each_use(draft.g),
    "tf32": lambda draft: allow_tf32(draft.g) if draft.precision != "float32" else None,
    "variadic": lambda draft: split_variadic(draft.g),
}


_AS_IN_THE_STEP = ("recognise", "cse", "autocast", "early-shapes", "unpack", "tf32")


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
    adapters: Sequence[Adapter] = ()
    is_as_in_the_step: bool = False  # with its operators and precision, and so with the plans that its kernels make

    def evaluation(self, options: Options, live_norms: bool = False) -> StepGraph:
        """The loss. `live_norms` leaves BatchNormalization as the step has it."""
        draft = self._draft(options, {"loss": forward.add_loss, "roots": forward.keep_for_evaluation}, live_norms)
        return self._with_status(draft, draft.objective.targets)

    def prediction(self, averaged: bool = True) -> StepGraph:
        """The model's own outputs, as `output/<name>`. `averaged` takes the weights' moving average, if any."""
        return self._with_status(
            self._draft(Options(None), {"roots": forward.keep_for_prediction}, False, averaged), []
        )

    def _draft(self, options: Options, ending: Pipeline, live_norms: bool, averaged: bool = True) -> Draft:
        adaptation = self.adaptation
        if adaptation.language and "loss" not in ending:  # the outputs must line up with the rows that were given
            adaptation = replace(adaptation, language="masked")
        plan = Plan(self.model, adapt(self.model, adaptation), list(self.adapters), [], adaptation=adaptation)
        draft = Draft(plan, options)
        g = draft.g

        def share_weights(draft: Draft) -> None:
            for prefix in (AVERAGE, WEIGHT) if averaged else (WEIGHT,):
                draft.hold_as_state([v for v in g.initializers if f"{prefix}{v.name}" in self.state], prefix)

        passes: Pipeline = {
            "inference-mode": lambda draft: forward.enter_inference_mode(draft, self.state if live_norms else ()),
            **ending,
            "weights": share_weights,
            **{name: STEP_PASSES[name] for name in (_AS_IN_THE_STEP if self._is_fused else ["cse"])},
            "variadic": lambda draft: split_variadic(g),
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # building the step gave them already
            run_passes(passes, draft, g)
        return draft

    @property
    def _is_fused(self) -> bool:
        """A language model always is, and so shares its frozen weights in the form that they have in the step."""
        return self.is_as_in_the_step or self.adaptation.language is not None

    def _with_status(self, draft: Draft, targets: list[Target]) -> StepGraph:
        messages = [check.message for check in draft.checks]
        description = Description(*draft.settle_batch(), targets, [], messages, is_fused=self._is_fused)
        outputs = {"status": status.combine(draft.g, draft.checks), **draft.outputs}
        return StepGraph.of(draft.plan.program, outputs, description)
