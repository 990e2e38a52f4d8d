"""Shares the updates out: each weight has one process that keeps its optimiser's state, and sends it to the others."""

from collections.abc import Mapping

import numpy as np

from ort_ops.ir import eliminate_dead_code, live_nodes
from ort_ops.step.graph import StepGraph
from ort_ops.step.layout import AVERAGE, NEXT, STATE, WEIGHT


def owners(trained: list[str], state: Mapping[str, np.ndarray], processes: int) -> dict[str, int]:
    """For each trained weight and each tensor of its state, by their names in the state."""
    loads, of_weights = [0] * processes, {}
    for name in sorted(trained, key=lambda name: -state[WEIGHT + name].size):
        of_weights[name] = loads.index(min(loads))
        loads[of_weights[name]] += state[WEIGHT + name].size
    weights = {name: name.removeprefix(STATE).partition("/")[2] for name in state}
    return {name: of_weights[weight] for name, weight in weights.items() if weight in of_weights}


def is_sent(name: str) -> bool:
    """Whether all processes hold this tensor, though only its owner works it out."""
    return name.startswith((WEIGHT, AVERAGE))


def leave_to_others(step: StepGraph, foreign: set[str]) -> set[str]:
    """Take the updates of these tensors out of the step. Returns those that are no longer inputs, either."""
    g, unneeded = step.builder, {name for name in foreign if not is_sent(name)}
    while True:  # accumulated gradients, for one, are all needed for their norm
        dropped = {NEXT + name for name in foreign if is_sent(name) or name in unneeded}
        kept = {name: value for name, value in step.outputs.items() if name not in dropped}
        read = live_nodes(g.nodes, kept.values())[1]
        if not (needed := {name for name in unneeded if g.inputs[name] in read}):
            break
        unneeded -= needed
    step.outputs, g.roots = kept, set(kept.values())
    eliminate_dead_code(g)
    g.inputs = {name: value for name, value in g.inputs.items() if name not in unneeded}
    return unneeded
