"""The passes that make a step one process's part of a step on a larger batch. It suits any number of processes."""

from dataclasses import replace
from functools import partial, reduce

import numpy as np

from ort_ops.builder import Builder
from ort_ops.ir import Shape, Symbol, Value, dtypes, idioms
from ort_ops.ops.all_reduce import ALL_REDUCE
from ort_ops.ops.batch_norm import update_rate
from ort_ops.ops.first_fault import FIRST_FAULT
from ort_ops.ops.seeded_dropout import shifted
from ort_ops.ragged.names import owner
from ort_ops.step import forward, status
from ort_ops.step.draft import Draft
from ort_ops.step.pipeline import STEP_PASSES, Pipeline

# Further inputs of the step.
PREFIX = "ort_ops.process/"
PLACE = f"{PREFIX}place"  # an entry for each process: 1 for this one, and else 0
COUNTS = f"{PREFIX}counts"  # 1, or 0 for a process without rows, which runs on borrowed ones
BEFORE = f"{PREFIX}before/"  # and an input's name: how many of its rows the earlier processes have

PROCESSES, REPORT_SIZE = Symbol("processes"), 5  # each reports its status and its part of the loss
CODES = 2**20  # a status code is the check's, plus this times the faulty process, counted from 1


def _input(g: Builder, name: str, dtype: dtypes.DataType, shape: Shape = ()) -> Value:
    return g.inputs[name] if name in g.inputs else g.add_input(name, Value(g, dtype, shape))


def _dropout_step(g: Builder, step: Value, x: Value) -> Value:
    """The mask goes on where the last process's ended. That is one process's mask, if the rows are outermost."""
    fed = {name: v for name, v in g.inputs.items() if v.rank and v not in g.initializers and not owner(name, g.inputs)}
    alike = [name for name, value in fed.items() if (value.shape or ())[:1] == (x.shape or ())[:1]]
    if (name := next(iter([*alike, *fed]), None)) is None:
        return step
    per_row = idioms.product(idioms.shape_of(x)) / g.Max(idioms.scalar(idioms.size_of(fed[name], 0)), 1)
    return shifted(step, _input(g, BEFORE + name, dtypes.INT64) * idioms.scalar(per_row))


def _statistics(g: Builder, rows: Value, old_mean: Value, old_variance: Value, momentum: float) -> list[Value]:
    """BatchStatistics of the whole batch. One exchange of float64 sums finds both."""
    wide, axes, channels = idioms.widen(rows), range(idioms.static_rank(rows) - 1), (old_mean.shape or ())[0]
    own_count = idioms.product(idioms.shape_of(rows, 0, -1)).astype(dtypes.DOUBLE).reshape(1)
    centre = wide.sum(axes) / g.Max(own_count, 1).astype(wide)
    own_mean, centred = centre.astype(dtypes.DOUBLE), wide - centre
    squares = (centred * centred).sum(axes).astype(dtypes.DOUBLE) + own_mean * own_mean * own_count
    sums = g.Concat(own_count, own_mean * own_count, squares, axis=0) * _input(g, COUNTS, dtypes.DOUBLE)
    sums = ALL_REDUCE(sums.reshape(1 + 2 * channels))[0]  # type: ignore[operator]
    count, means = sums[:1], sums[1:].reshape(2, channels) / g.Max(sums[:1], 1)
    mean, variance = means[0], g.Relu((means[1] - means[0] * means[0]).astype(wide))
    rate = update_rate(momentum)

    def unless_single(found: Value, old: Value) -> Value:
        return g.Where(count > 1, found.astype(old), old)

    unbiased = variance * (count / g.Max(count - 1, 1)).astype(variance)
    next_mean, next_variance = (
        unless_single(old + (found.astype(old) - old) * rate, old)
        for old, found in ((old_mean, mean), (old_variance, unbiased))
    )
    return [unless_single(mean, old_mean), unless_single(variance, old_variance), next_mean, next_variance]


def _share_loss(draft: Draft) -> None:
    """Each term becomes this process's part of the mean over the whole batch. The gradients then only need adding."""
    g, terms = draft.g, draft.terms
    own = g.Concat(*(term.count.reshape(1) for term in terms), axis=0) * _input(g, COUNTS, dtypes.DOUBLE)
    (counts,) = ALL_REDUCE(own)
    shares = own / g.Where(counts > 0, counts, 1)
    draft.terms = [
        replace(term, mean=term.mean * shares[index].astype(term.mean), count=counts[index])
        for index, term in enumerate(terms)
    ]
    draft.loss = reduce(Value.__add__, (term.mean for term in draft.terms)).astype(draft.loss)


def _exchange(draft: Draft) -> None:
    """Adds up the gradients and the loss, and gives all processes the first one's fault that has any."""
    g = draft.g
    draft.parts = [
        replace(part, gradients={name: ALL_REDUCE(each, can_wait=1)[0] for name, each in part.gradients.items()})
        for part in draft.parts
    ]
    report = g.Concat(status.combine(g, draft.checks), draft.loss.astype(dtypes.DOUBLE).reshape(1), axis=0)
    (reports,) = ALL_REDUCE(g.Where(_input(g, PLACE, dtypes.DOUBLE, (PROCESSES,))[:, None] > 0, report, 0))
    (found,) = FIRST_FAULT(g.constant(np.zeros(4)), reports[:, 0] > 0, reports[:, 0])
    is_faulty, process = found[:1], found[1:2]
    first = reports[process.astype(dtypes.INT64)].reshape(REPORT_SIZE)
    draft.agreed = len(draft.checks), g.Concat(first[:1] + is_faulty * (process + 1) * CODES, first[1:4], axis=0)
    draft.loss = reports[:, 4].sum().astype(draft.loss)
    g.roots.update([draft.loss, draft.agreed[1], *draft.gradients])


def _training_mode(draft: Draft) -> None:
    forward.enter_training_mode(draft, partial(_dropout_step, draft.g), partial(_statistics, draft.g))


_BEFORE_PASS: Pipeline = {"roots": _share_loss, "update": _exchange}
PASSES: Pipeline = {
    name: run
    for usual, run_usual in {**STEP_PASSES, "training-mode": _training_mode}.items()
    for name, run in ((f"before-{usual}", _BEFORE_PASS.get(usual)), (usual, run_usual))
    if run is not None
}
