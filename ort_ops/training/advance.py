"""The end of a step: judges the batch, and gives the next state."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ort_ops.graph import dtypes, idioms
from ort_ops.graph.builder import Builder
from ort_ops.graph.operator import ValueCheck
from ort_ops.graph.ragged.names import owner
from ort_ops.graph.value import Value
from ort_ops.ops.sum_of_squares import sums_of_squares
from ort_ops.ops.weight_updates import SGD_UPDATE
from ort_ops.training import optim, status
from ort_ops.training.layout import ACCUMULATED, LEARNING_RATE, LOSS_SCALE, SCHEDULE_STEPS, STEP, STEPS_AT_SCALE

_BAD_LOSS = "The loss is {found:g}. Look for NaN or infinity in the batch, or lower the learning rate."
_BAD_GRADIENT = (
    "The gradient of '{weight}' is not finite ({found:g}), though the loss is. If a later Sqrt, Log or Div meets 0, "
    "as after a fixed table, name the weight in `frozen`. Otherwise check the batch, or lower the learning rate."
)
_BAD_STATISTIC = "A running statistic is {found:g}. Check the batch."
_NO_LENGTH = "The learning-rate schedule has no length. Give it `steps`, or call fit with data of known length."
_FIRST_SCALE, _LARGEST_SCALE, _STEPS_TO_GROW = 2.0**16, 2.0**32, 2000


def loss_scaling(g: Builder) -> dict[str, np.ndarray]:
    """Add the state that keeps float16 gradients from underflowing, and return its first values."""
    first = {LOSS_SCALE: np.array(_FIRST_SCALE), STEPS_AT_SCALE: np.array(0, np.int64)}
    for name, array in first.items():
        g.input(name, array.dtype, [])
    return first


def _rescaled(state: Mapping[str, Value], overflowed: Value) -> optim.Changes:
    g, scale, steps = overflowed.builder, state[LOSS_SCALE], state[STEPS_AT_SCALE] + 1
    grows = steps >= _STEPS_TO_GROW
    return {
        LOSS_SCALE: g.Where(overflowed, scale / 2, g.Where(grows, g.Min(scale * 2, _LARGEST_SCALE), scale)),
        STEPS_AT_SCALE: g.Where(overflowed | grows, 0, steps),
    }


def advance(
    state: Mapping[str, Value],
    batch: Sequence[str],
    value_checks: Sequence[ValueCheck],
    loss: Value,
    gradients: Mapping[str, Value],
    parts: Sequence[optim.Part],
    names: Mapping[str, list[str]],
    statistics: optim.Changes,
    chain: optim.Chain,
) -> tuple[Value, list[str], optim.Changes]:
    """The status, the message for each of its codes, and the changes, which a bad status holds back."""
    g, checks, is_scaled = loss.builder, list(value_checks), LOSS_SCALE in state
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
    verdict = status.combine(g, checks)

    good = verdict[0].equal(0)
    if rows := [
        idioms.size_of(g.inputs[name], 0) for name in batch if g.inputs[name].rank and owner(name, batch) is None
    ]:
        good = good & (g.vector(*rows).sum() > 0)
    if ACCUMULATED in state:  # a full count asks for the update without another batch
        good = good & (state[ACCUMULATED] < chain.batches_per_update)
    go, scale, rescaled = good, g.constant(1, dtypes.DOUBLE), {}
    if is_scaled:
        overflowed = idioms.count(finite.bad) > 0
        go, scale = good & ~overflowed, 1 / state[LOSS_SCALE]
        rescaled = _rescaled(state, overflowed)
    update = optim.Update(state, names, gradients, parts, squares, scale, state[LEARNING_RATE], go)
    changes = chain.changes(update)
    # old - (old - new): unlike Where, this passes all statistics through the gate in one kernel.
    replacing = replace(update, go=good).scalars(-1, 1, 1)
    changes |= {name: SGD_UPDATE(state[name], value, replacing)[0] for name, value in statistics.items()}
    changes |= {name: g.Where(good, value, state[name]) for name, value in rescaled.items()}
    changes[STEP] = state[STEP] + good.astype(dtypes.INT64)
    return verdict, [check.message for check in checks], changes
