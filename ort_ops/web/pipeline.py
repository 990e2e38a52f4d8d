"""The passes that turn a finished graph into one that every runtime can run, in order."""

from collections.abc import Callable
from dataclasses import replace

from ort_ops.ir import Graph, first_of, rewrite
from ort_ops.ir.inspection import run_passes
from ort_ops.ir.redundancy import eliminate_common_subexpressions
from ort_ops.ir.rewriting import Pattern
from ort_ops.passes.schedule.lower import lower
from ort_ops.passes.schedule.shape_sources import read_shapes_early
from ort_ops.step import layout
from ort_ops.step.graph import StepGraph
from ort_ops.web import channels_first, images, substitutes, updates
from ort_ops.web.floats import use_float32
from ort_ops.web.integers import use_int32


def _sweep(*patterns: Pattern, in_bodies: bool = False) -> Callable[[Graph], None]:
    return lambda g: rewrite(g, first_of(*patterns), in_bodies)


def portable(step: StepGraph) -> StepGraph:
    """Takes the step's graph over."""
    g, outputs = step.builder, dict(step.outputs)
    # These steps hold an update back though their status is good.
    needs_gate = layout.ACCUMULATED in g.inputs or layout.LOSS_SCALE in g.inputs
    counters = frozenset(name for name in outputs if name.startswith(layout.NEXT + layout.STATE))
    passes: dict[str, Callable[[Graph], object]] = {
        "web-updates": _sweep(
            updates.sum_of_squares, updates.bias_correction, *[updates.ungated_update] * (not needs_gate)
        ),
        "web-images": _sweep(*images.OPERATORS),
        "lower": lower,
        "float32": use_float32,
        "channels-first": _sweep(*channels_first.PATTERNS),
        "early-shapes": read_shapes_early,
        "cse": eliminate_common_subexpressions,
        "substitutes": _sweep(*substitutes.PATTERNS, in_bodies=True),
        "and": _sweep(substitutes.broadcasting_and, in_bodies=True),  # the sweep before it makes some
        "int32": lambda g: outputs.update(use_int32(g, outputs, counters)),
        "last-cse": eliminate_common_subexpressions,
    }
    run_passes(passes, g, g)
    return replace(step, outputs=outputs)
