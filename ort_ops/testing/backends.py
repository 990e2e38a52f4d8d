"""Compares back ends, value by value."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir

from ort_ops.errors import BackendError, Error
from ort_ops.ir import Node, dtypes, live_nodes
from ort_ops.onnx_io import files
from ort_ops.passes.program import import_model
from ort_ops.runtime.backends import BACKENDS, problem
from ort_ops.runtime.session import open_session
from ort_ops.testing.running import MASKED, Feeds, Mismatch, as_declared, quiet_options, run

_TOLERANCE = {"float64": 1e-7, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_COMPARED = (*dtypes.FLOATS, dtypes.BOOL, dtypes.INT64, dtypes.DataType.INT32)


def _difference(actual: np.ndarray, expected: np.ndarray, tolerance: float, floor: float) -> str | None:
    if actual.shape != expected.shape:
        return f"its shape is {list(actual.shape)} against {list(expected.shape)}"
    wide, reference = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(reference[np.abs(reference) < MASKED]).max(initial=floor)
    close = np.isclose(wide, reference, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    for index in np.argwhere(~close)[:1].tolist():
        return f"at {index} it is {wide[tuple(index)]:g} against {reference[tuple(index)]:g}"
    return None


def _results(model: onnx_ir.Model, backend: str, feeds: Feeds) -> dict[str, Any]:
    session = open_session(model, backend, quiet_options())
    try:
        return run(session, feeds)
    except Error:
        raise
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise BackendError(f"The model does not run on these feeds on the {backend} back end: {error}") from error


def check_backends(
    model: files.ModelSource, feeds: Feeds, *, backends: Sequence[str] | None = None, tolerance: float | None = None
) -> list[str]:
    """Raise Mismatch, naming the first node of the main graph whose result differs between two back ends.

    `backends` defaults to all that work here, and those compared are returned. `tolerance` is relative
    to the largest entry of the result or of the node's inputs; its default depends on the type.
    """
    names = [name for name in reversed(BACKENDS) if problem(name) is None] if backends is None else list(backends)
    if len(set(names)) < 2:
        raise BackendError(f"A comparison needs two back ends, but has only {names}. Run `ort-ops info`.")
    program = import_model(files.load(model))
    g = program.builder
    given = as_declared(g, feeds)
    nodes, read = live_nodes(g.nodes, program.outputs.values())
    watched: dict[str, Node] = {}
    for node in nodes:
        for output in node.outputs:
            if output in read and output.dtype in _COMPARED and output.container is None and output.known is None:
                watched[output.name or str(g.name(output, f"{node.op_type}/watched/{len(watched)}").name)] = node
    probe = program.export({**program.outputs, **{name: g.named[name] for name in watched}})
    expected, *others = (_results(probe, name, given) for name in names)
    coarsest = 0.0
    for name, node in watched.items():
        # Rounding in a coarse type shows in every wider value that is computed from it.
        coarsest = max(coarsest, _TOLERANCE.get(expected[name].dtype.name, 0))
        if node.attribute("stash_type") == dtypes.FLOAT:  # such a node may compute float64 in float32
            coarsest = max(coarsest, _TOLERANCE["float32"])
        allowed = 0 if dtypes.is_exact(g.named[name].dtype) else coarsest if tolerance is None else tolerance
        operands = [
            np.abs(expected[v.name].astype(np.float64))
            for v in node.inputs
            if v is not None and v.name in watched and v.dtype in dtypes.FLOATS
        ]
        floor = max((each[each < MASKED].max(initial=0) for each in operands), default=0)
        for backend, results in zip(names[1:], others, strict=True):
            if found := _difference(results[name], expected[name], allowed, max(floor, 1e-3)):
                raise Mismatch(f"{backend} and {names[0]} first part at {node}, in its output '{name}': {found}.")
    return names
