"""`ort_ops.testing.check_gradients` at its strictest, and plain ONNX Runtime to compare with."""

import warnings

import numpy as np
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

import ort_ops
from ort_ops.testing import check_gradients
from ort_ops.testing.oracle import flat, has_floats
from ort_ops.testing.running import quiet_options
from tests.support import open_session

ENTRIES = 48  # of a larger input, this many are checked
# What ONNX Runtime raises for a status of its own; they share no base.
RUNTIME_ERRORS = (
    runtime.EPFail,
    runtime.Fail,
    runtime.InvalidArgument,
    runtime.InvalidGraph,
    runtime.NotImplemented,
    runtime.RuntimeException,
)


def plain_session(model):
    return ort.InferenceSession(model.SerializeToString(), quiet_options(optimise=False), ["CPUExecutionProvider"])


def check(model, feeds, wrt=None, outputs=None):
    """Check every float output against each of `wrt` (default: all float feeds). Returns how many were checked."""
    wrt = [name for name, value in feeds.items() if has_floats(value)] if wrt is None else wrt
    names = [output.name for output in model.graph.output]
    original = dict(zip(names, plain_session(model).run(None, feeds), strict=True))
    checked = [name for name in outputs or names if has_floats(original[name])]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*could not be checked")
        warnings.filterwarnings("ignore", ".*does not depend on")
        check_gradients(model, feeds, of=checked, wrt=wrt, backend="standard", probes=ENTRIES)
        upgraded = open_session(ort_ops.grad(model, checked[0], wrt, suffix="/d")).run(checked, feeds)
    for name, actual in zip(checked, upgraded, strict=True):  # upgrading the opset must change no result
        tolerance = 3e-2 if "float16" in str(getattr(actual, "dtype", "")) else 1e-4
        np.testing.assert_allclose(flat(actual), flat(original[name]), rtol=tolerance, atol=tolerance)
    return len(checked)
