"""The pass that adds the gradients, and what it says of weights that get none."""

from __future__ import annotations

import warnings
from collections.abc import Collection

from ort_ops.autodiff.engine import Blocked, dependents
from ort_ops.autodiff.gradients import gradients
from ort_ops.errors import GradientError, ModelError, some
from ort_ops.ir import Value, dtypes, idioms, live_nodes
from ort_ops.step import layout
from ort_ops.step.draft import Draft
from ort_ops.step.optimisers.link import Part
from ort_ops.step.plan import Plan
from ort_ops.step.remedies import remedy
from ort_ops.step.update import LOSS_SCALING


def require_weights(plan: Plan) -> None:
    if not plan.trained:
        has_weights = any(entry.why_constant is None for entry in plan.initializers)
        advice = "Check `trainable` and `frozen`." if has_weights else remedy(plan.model)
        raise ModelError(f"Nothing is left to train. {advice} `ort-ops check MODEL` lists the weights.")


def explain_idle_weights(plan: Plan, reached: Collection[str], forward: Collection[Value | None]) -> None:
    idle = [entry for entry in plan.trained if entry.name not in reached]
    if not reached:
        raise ModelError(f"The loss does not depend on {some(e.name for e in idle)}. Check `output` and `trainable`.")
    if cut_off := [entry.name for entry in idle if entry.value in forward]:
        warnings.warn(
            f"No gradient reaches {some(cut_off)}, which will not train: it stops at a step such as Round or ArgMax.",
            stacklevel=6,
        )


def weight_gradients(plan: Plan, loss: Value, seed: Value | None = None) -> dict[str, Value]:
    """The gradient of each chosen weight that the loss depends on."""
    try:
        found = gradients(loss, [entry.value for entry in plan.trained], seed)
    except Blocked as error:
        if plan.adapters or not error.by_quantisation:
            raise
        raise GradientError(
            f"The model rounds its activations to integers, which no gradient crosses. {remedy(plan.model)}"
        ) from error
    return {entry.name: each for entry, each in zip(plan.trained, found, strict=True) if each is not None}


def _passes_float16(plan: Plan, loss: Value) -> bool:
    """Whether the model's own types put a gradient into float16."""
    nodes = live_nodes(loss.builder.nodes, [loss])[0]
    active = dependents(nodes, [entry.value for entry in plan.trained])
    read = (value for node in nodes for value in node.reads if value is not None)
    return any(value.dtype == dtypes.DataType.FLOAT16 and value in active for value in read)


def differentiate(draft: Draft) -> None:
    g, plan = draft.g, draft.plan
    draft.forward_nodes, draft.parts = set(g.nodes), []
    if draft.precision == "float16" or _passes_float16(plan, draft.loss):
        draft.add_state(LOSS_SCALING)
    scale = g.inputs.get(layout.LOSS_SCALE)
    for term in draft.terms:
        found = weight_gradients(plan, term.mean, None if scale is None else scale.astype(term.mean))
        draft.parts.append(Part({name: idioms.widen(each) for name, each in found.items()}, term.count))
    explain_idle_weights(plan, {name for part in draft.parts for name in part.gradients}, draft.read_by_loss)
    g.roots.update(draft.gradients)
