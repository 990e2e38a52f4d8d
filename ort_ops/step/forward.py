"""The passes that make a model's graph compute a loss."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import reduce
from itertools import count

import numpy as np

from ort_ops.builder import Builder
from ort_ops.errors import ModelError
from ort_ops.ir import Node, Results, Value, dtypes, idioms, live_nodes, rewrite
from ort_ops.ops.batch_norm import BATCH_STATISTICS
from ort_ops.passes.canonicalise import training_mode
from ort_ops.passes.canonicalise.batch_norm import Statistics, batch_norm
from ort_ops.passes.canonicalise.straight_through import straight_through
from ort_ops.step import layout, status
from ort_ops.step.draft import Draft
from ort_ops.step.layout import NEXT, STEP, WEIGHT
from ort_ops.step.objective import Objective, Term, group_by_count


def _switch_modes(g: Builder, rewriter: Callable[[Node], Results]) -> None:
    # The model may use the names of a step's inputs and outputs inside.
    for name in list(g.named):
        if name in ("loss", "status", "means", "counts") or name.startswith((WEIGHT, layout.STATE, NEXT, "output/")):
            g.release(name)
    g.roots.update(g.named.values())  # the loss may read any
    rewrite(g, rewriter)


def _without_dropout(node: Node) -> Results:
    if not node.is_a("Dropout"):
        return None
    return [node.input(0), node.builder.Expand(True, idioms.shape_of(node.input(0)))]


def enter_training_mode(
    draft: Draft,
    step_for: Callable[[Value, Value], Value] = lambda step, dropped: step,
    batch_statistics: Statistics = BATCH_STATISTICS,
) -> None:
    """Make Dropout and BatchNormalization live, and let gradients cross rounding where adapters need that."""
    g, plan, options, statistics, streams = draft.g, draft.plan, draft.options, draft.statistics, count()
    step = Value(g, dtypes.INT64, ())

    def live(node: Node) -> Results:
        if node.is_a("Dropout") and options.dropout:
            return training_mode.dropout(node, step_for(step, node.input(0)), options.seed, next(streams))
        if node in plan.batch_norms:
            held = [node.input(3), node.input(4)]
            latest = [statistics[each] if each in statistics else idioms.widen(each) for each in held]
            output, *moved = batch_norm(node, latest[0], latest[1], batch_statistics)
            statistics.update(zip(held, moved, strict=True))
            g.roots.update(moved)
            return output
        return straight_through(node) if plan.adapters and not node.is_a("Dropout") else _without_dropout(node)

    _switch_modes(g, live)
    g.add_input(STEP, step)
    draft.state[STEP] = np.array(0, np.int64)


def enter_inference_mode(draft: Draft, live_norms: Collection[str]) -> None:
    """A BatchNormalization whose running mean is among these inputs of the step still uses the batch's statistics."""

    def inert(node: Node) -> Results:
        if node.is_a("BatchNormalization") and f"{WEIGHT}{node.input(3).name}" in live_norms:
            return batch_norm(node, node.input(3), node.input(4))[0]
        return _without_dropout(node)

    _switch_modes(draft.g, inert)


def add_loss(draft: Draft) -> None:
    g, program = draft.g, draft.plan.program
    adapted = {name for adapter in draft.plan.adapters for name in adapter.weights}
    trains_the_base = any(entry.name not in adapted for entry in draft.plan.trained)
    objective = draft.objective = Objective(program, draft.options.output, draft.plan.adapters, trains_the_base)
    count_before = len(g.initializers)
    draft.terms = draft.options.loss._terms(objective)
    if added := list(g.initializers)[count_before:]:
        raise ModelError(f"The loss adds the weight {added[0].name!r}, which would not train. Add it to the model.")
    is_double = any(value.dtype == dtypes.DOUBLE for value in program.outputs.values())
    total = reduce(Value.__add__, (term.mean for term in draft.terms))
    draft.loss = total.astype(dtypes.DOUBLE if is_double else dtypes.FLOAT)
    nodes, draft.read_by_loss = live_nodes(g.nodes, [draft.loss])
    draft.checks = [*status.node_checks(nodes), *objective.checks]


def keep_for_training(draft: Draft) -> None:
    """Choose the roots of the forward pass."""
    g, is_accumulated = draft.g, draft.options.optimizer.batches_per_update > 1
    # Accumulation weighs each batch by its count, so terms with unlike counts need gradients of their own.
    draft.terms = group_by_count(draft.terms) if is_accumulated else [Term(draft.loss, g.constant(1, dtypes.DOUBLE))]
    # A layer that the loss does not read keeps its statistics.
    read = [node.input(i) for node in draft.plan.batch_norms if node.output in draft.read_by_loss for i in (3, 4)]
    for value in (*(entry.value for entry in draft.plan.trained), *draft.statistics):
        value.known = None  # no pattern may take a weight for a constant
    draft.statistics = {value: draft.statistics[value] for value in read}
    g.roots = {draft.loss, *draft.statistics.values(), *(each for check in draft.checks for each in check.vectors)}
    g.roots.update(each for term in draft.terms for each in (term.mean, term.count))


def keep_for_evaluation(draft: Draft) -> None:
    """`means` and `counts` hold an entry for each term, and `output/<i>` is what target i is compared with."""
    g = draft.g
    draft.outputs = {
        "means": g.Concat(*(term.mean.reshape(1) for term in draft.terms), axis=0),
        "counts": g.Concat(*(term.count.reshape(1) for term in draft.terms), axis=0),
        **{f"output/{index}": idioms.widen(value) for index, value in enumerate(draft.objective.outputs)},
    }
    g.roots = {*draft.outputs.values(), *(each for check in draft.checks for each in check.vectors)}


def keep_for_prediction(draft: Draft) -> None:
    draft.outputs = {f"output/{name}": value for name, value in draft.plan.program.outputs.items()}
    nodes = live_nodes(draft.g.nodes, draft.outputs.values())[0]
    draft.checks = [*draft.plan.program.checks, *status.node_checks(nodes)]
    draft.g.roots = {*draft.outputs.values(), *(each for check in draft.checks for each in check.vectors)}
