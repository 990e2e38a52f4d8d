"""Checks `ort_ops.grad` against finite differences of what ONNX Runtime itself computes."""

import warnings

import numpy as np
import onnx
import onnxruntime as ort

import ort_ops
from tests.support import open_session

FLOAT16, FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
# Steps to try, and the tolerance relative to the gradient's largest entry.
PRECISION = {
    "float64": ((1e-6, 1e-4), 1e-6),
    "float32": ((1e-2, 2e-3, 1e-1, 3e-4), 3e-3),
    "float16": ((1e-2, 2e-3), 3e-2),
}
ENTRIES = 48  # of a larger input, this many are checked


def parts(value):
    """A tensor, or a sequence of them, as a list of arrays."""
    return value if isinstance(value, list) else [value]


def has_floats(value):
    return bool(parts(value)) and all(isinstance(a, np.ndarray) and a.dtype.name in PRECISION for a in parts(value))


def flat(value):
    return np.concatenate([array.astype(np.float64).ravel() for array in parts(value)])


def shaped(vector, like):
    pieces = np.split(vector, np.cumsum([array.size for array in parts(like)])[:-1])
    arrays = [piece.reshape(array.shape).astype(array.dtype) for piece, array in zip(pieces, parts(like), strict=True)]
    return arrays if isinstance(like, list) else arrays[0]


def is_unmasked(values):
    """Masked scores are -inf, or the lowest float; no difference shows in either."""
    return np.abs(values) < 1e30


def _promote(message):
    """Turn float16 into float32 throughout a model; differences in float16 would be noise."""
    if isinstance(message, onnx.TensorProto):
        if message.data_type == FLOAT16:
            array = onnx.numpy_helper.to_array(message).astype(np.float32)
            message.CopyFrom(onnx.numpy_helper.from_array(array, message.name))
    elif isinstance(message, onnx.TypeProto.Tensor) and message.elem_type == FLOAT16:
        message.elem_type = FLOAT
    elif (
        isinstance(message, onnx.AttributeProto)
        and message.name in ("to", "softmax_precision")
        and message.i == FLOAT16
    ):
        message.i = FLOAT
    else:
        for field, value in message.ListFields():
            for child in (value if field.is_repeated else [value]) if field.message_type else ():
                _promote(child)


def plain_session(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


class Forward:
    """The model's outputs, from plain ONNX Runtime."""

    def __init__(self, model):
        self.model = onnx.ModelProto.FromString(model.SerializeToString())
        _promote(self.model)
        self.session = plain_session(self.model)
        self.is_random = any(node.op_type == "Dropout" for node in model.graph.node)

    def __call__(self, feeds):
        session = plain_session(self.model) if self.is_random else self.session  # a new session repeats its mask
        return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def _slopes(forward, feeds, name, index, step, of, seed, centre):
    """The one-sided differences of one entry; None if the step changes the output's shape or leaves its domain."""
    start, slopes = flat(feeds[name]), []
    for sign in (1, -1):
        moved = start.copy()
        moved[index] += sign * step
        given = shaped(moved, feeds[name])
        result, distance = flat(forward({**feeds, name: given})[of]), flat(given)[index] - start[index]
        if result.shape != centre.shape or distance == 0:
            return None
        slopes.append(np.where(is_unmasked(centre), result - centre, 0) @ seed / distance)
    return slopes if np.isfinite(slopes).all() else None


def _compare(forward, feeds, name, gradient, of, seed, precision, random):
    steps, tolerance = PRECISION[precision]
    start, centre = flat(feeds[name]), flat(forward(feeds)[of])
    allowed = tolerance * max(np.abs(gradient).max(initial=0), 0.1)
    candidates = np.flatnonzero(np.isfinite(start))
    chosen = random.permutation(candidates)[:ENTRIES]
    kinks = 0
    for index in chosen:
        tried = []
        for step in steps:
            if (slopes := _slopes(forward, feeds, name, index, step, of, seed, centre)) is not None:
                tried.append(slopes)
                if abs(np.mean(slopes) - gradient[index]) <= allowed:
                    break
        else:
            is_smooth = any(abs(right - left) <= 4 * allowed for right, left in tried)
            assert not is_smooth, f"d {of} / d {name}[{index}] is {gradient[index]}, but differences give {tried}"
            kinks += 1
    assert kinks <= len(chosen) // 4, f"d {of} / d {name}: {kinks} of {len(chosen)} entries could not be checked"


def check(model, feeds, wrt=None, backend="standard", outputs=None):
    """Check every float output against each of `wrt` (default: all float feeds). Returns how many were checked."""
    random, forward = np.random.default_rng(0), Forward(model)
    wrt = [name for name, value in feeds.items() if has_floats(value)] if wrt is None else wrt
    wide = {
        name: value.astype(np.float32) if getattr(value, "dtype", None) == np.float16 else value
        for name, value in feeds.items()
    }
    original = dict(
        zip((output.name for output in model.graph.output), plain_session(model).run(None, feeds), strict=True)
    )
    checked = [name for name in outputs or original if has_floats(original[name])]
    for of in checked:
        seed = shaped(random.normal(size=flat(original[of]).size) * is_unmasked(flat(original[of])), original[of])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*does not depend on")
            differentiated = ort_ops.grad(model, of, wrt, output_grad=True, suffix="/d")
        session = open_session(differentiated, backend)
        found = session.run([of, *(f"{name}/d" for name in wrt)], {**feeds, f"{of}/d": seed})
        precisions = [parts(value)[0].dtype.name for value in (original[of], *(feeds[name] for name in wrt))]
        precision = min(precisions)
        np.testing.assert_allclose(
            flat(found[0]), flat(original[of]), rtol=PRECISION[precision][1], atol=PRECISION[precision][1]
        )
        for name, gradient in zip(wrt, found[1:], strict=True):
            assert [(a.shape, a.dtype) for a in parts(gradient)] == [(a.shape, a.dtype) for a in parts(feeds[name])]
            assert np.isfinite(flat(gradient)).all() or np.isnan(flat(found[0])).any(), (
                f"d {of} / d {name} is not finite"
            )
            with np.errstate(invalid="ignore"):
                _compare(forward, wide, name, flat(gradient), of, flat(seed), precision, random)
    return len(checked)
