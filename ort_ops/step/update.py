"""The end of a step: judges the batch, and gives the next state."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace

import numpy as np

from ort_ops.ir import Graph, Value, ValueCheck, dtypes, idioms
from ort_ops.ops.sum_of_squares import sums_of_squares
from ort_ops.ops.weight_updates import SGD_UPDATE
from ort_ops.ragged.names import owner
from ort_ops.step import layout, status
from ort_ops.step.draft import Draft
from ort_ops.step.layout import ACCUMULATED, LOSS_SCALE, NEXT, SCHEDULE_STEPS, STEP, STEPS_AT_SCALE, WEIGHT
from ort_ops.step.optimisers.chain import Chain
from ort_ops.step.optimisers.link import Changes, Update, summed

_BAD_LOSS = "The loss is {found:g}. Look for NaN or infinity in the batch, or lower the learning rate."
_BAD_GRADIENT = (
    "The gradient of '{weight}' is not finite ({found:g}), though the loss is. If a later Sqrt, Log or Div meets 0, "
    "as after a fixed table, name the weight in `frozen`. Otherwise check the batch, or lower the learning rate."
)
_BAD_STATISTIC = "A running statistic is {found:g}. Check the batch."
_NO_LENGTH = "The learning-rate schedule has no length. Give it `steps`, or call fit with data of known length."
_LARGEST_SCALE, _STEPS_TO_GROW = 2.0**32, 2000
# The state that keeps float16 gradients from underflowing.
LOSS_SCALING = {LOSS_SCALE: np.array(2.0**16), STEPS_AT_SCALE: np.array(0, np.int64)}


def _rescaled(state: Mapping[str, Value], overflowed: Value) -> Changes:
    g, scale, steps = overflowed.builder, state[LOSS_SCALE], state[STEPS_AT_SCALE] + 1
    grows = steps >= _STEPS_TO_GROW
    return {
        LOSS_SCALE: g.Where(overflowed, scale / 2, g.Where(grows, g.Min(scale * 2, _LARGEST_SCALE), scale)),
        STEPS_AT_SCALE: g.Where(overflowed | grows, 0, steps),
    }


def row_counts(g: Graph, batch: Sequence[str]) -> list[Value]:
    """The first size of each input of the batch that has rows; offsets have none."""
    return [idioms.size_of(g.inputs[name], 0) for name in batch if g.inputs[name].rank and owner(name, batch) is None]


def add_update(draft: Draft) -> None:
    """The weights become state, and the graph gets its outputs: the loss, the status and the next state."""
    g, gradients = draft.g, summed([part.gradients for part in draft.parts])
    chain = draft.options.optimizer.for_weights(draft.plan.initializers)
    statistics = {f"{WEIGHT}{value.name}": moved for value, moved in draft.statistics.items()}
    earlier, draft.state = draft.state, {}  # a step file has its outputs in the order that follows
    draft.hold_as_state([*(entry.value for entry in draft.plan.trained if entry.name in gradients), *draft.statistics])
    draft.state[STEP] = earlier[STEP]
    draft.add_state(chain.initial_state({name: draft.state[WEIGHT + name] for name in gradients}, draft.parts))
    draft.state |= earlier
    batch, unused = draft.settle_batch()
    verdict, changes = _advance(draft, chain, batch, gradients, statistics)
    after = {NEXT + name: changes.get(name, g.inputs[name]) for name in draft.state}
    draft.outputs = {"loss": draft.loss, "status": verdict, **after}
    g.roots = {*draft.outputs.values(), *draft.gradients}
    targets, messages = draft.objective.targets, [check.message for check in draft.checks]
    settings = chain.batches_per_update, draft.precision, chain.ends_at_zero
    notes = asdict(draft.plan.adaptation), chain.schedules, draft.plan.batch_obstacle
    language = draft.plan.program.packing, draft.plan.program.longest
    draft.description = layout.Description(
        batch, unused, targets, list(gradients), messages, *settings, *notes, *language
    )


def _advance(
    draft: Draft, chain: Chain, batch: Sequence[str], gradients: Mapping[str, Value], statistics: Changes
) -> tuple[Value, Changes]:
    """Adds the last checks. Returns the status, and the changes, which a bad status holds back."""
    g, checks, loss = draft.g, draft.checks, draft.loss
    state, is_scaled = {name: g.inputs[name] for name in draft.state}, LOSS_SCALE in draft.state
    if SCHEDULE_STEPS in state:
        length = state[SCHEDULE_STEPS].reshape(1)
        checks.append(ValueCheck(_NO_LENGTH, length < 1, length))
    checks.append(status.finite_check(_BAD_LOSS, loss.reshape(1)))
    squares = sums_of_squares(list(gradients.values()))
    finite = status.finite_check(_BAD_GRADIENT, squares)
    # While the loss is scaled up, an overflow is the scale's fault and not the batch's.
    checks.append(replace(finite, bad=finite.bad & (state[LOSS_SCALE] <= 1)) if is_scaled else finite)
    if statistics:
        checks.append(status.finite_check(_BAD_STATISTIC, sums_of_squares(list(statistics.values()))))
    verdict = status.combine(g, checks, draft.agreed)

    good = verdict[0].equal(0)
    if rows := row_counts(g, batch):
        good = good & (g.vector(*rows).sum() > 0)
    if ACCUMULATED in state:  # a full count asks for the update without another batch
        good = good & (state[ACCUMULATED] < chain.batches_per_update)
    go, scale, rescaled = good, g.constant(1, dtypes.DOUBLE), {}
    if is_scaled:
        overflowed = idioms.count(finite.bad) > 0
        go, scale = good & ~overflowed, 1 / state[LOSS_SCALE]
        rescaled = _rescaled(state, overflowed)
    names = {entry.name: entry.names for entry in draft.plan.initializers}
    update = chain.apply(Update(state, names, gradients, draft.parts, squares, scale, state[layout.LEARNING_RATE], go))
    changes = update.changes
    if update.checks:
        checks += update.checks
        verdict = status.combine(g, checks, draft.agreed)
        good = good & verdict[0].equal(0)
    # old - (old - new): unlike Where, this passes all statistics through the gate in one kernel.
    replacing = replace(update, go=good).scalars(-1, 1, 1)
    changes |= {name: SGD_UPDATE(state[name], value, replacing)[0] for name, value in statistics.items()}
    changes |= {name: g.Where(good, value, state[name]) for name, value in rescaled.items()}
    changes[STEP] = state[STEP] + good.astype(dtypes.INT64)
    return verdict, changes
