"""Running models on any element type, and finite differences."""

import ctypes

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort

import ort_ops

FLOAT_TYPES = ["float32", "float64", "float16", "bfloat16"]
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def is_float(array):
    return array is not None and array.dtype.name in FLOAT_TYPES


def open_session(model, backend="standard"):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort_ops.session(model, backend, sess_options=options)


def _to_ort(array):
    if array.dtype != ml_dtypes.bfloat16:
        return ort.OrtValue.ortvalue_from_numpy(array)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), onnx.TensorProto.BFLOAT16)


def _from_ort(value):
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return value.numpy().copy()
    data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes()) if value.tensor_size_in_bytes() else b""
    return np.frombuffer(data, ml_dtypes.bfloat16).reshape(value.shape())


def run(model, feeds, backend="standard"):
    """All outputs by name. Takes a model or a session, and bfloat16 too, which `run` does not."""
    session = model if isinstance(model, ort.InferenceSession) else open_session(model, backend)
    names = [output.name for output in session.get_outputs()]
    if not any("bfloat16" in port.type for port in (*session.get_inputs(), *session.get_outputs())):
        return dict(zip(names, session.run(None, feeds), strict=True))
    binding, arrays = session.io_binding(), {name: np.array(array, order="C") for name, array in feeds.items()}
    values = {name: _to_ort(array) for name, array in arrays.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in names:
        binding.bind_output(name, "cpu")
    session.run_with_iobinding(binding)
    return dict(zip(names, map(_from_ort, binding.get_outputs()), strict=True))


def assert_close(actual, expected, tolerance, label=""):
    expected = np.asarray(expected, np.float64)
    assert actual.shape == expected.shape, label
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    np.testing.assert_allclose(
        actual.astype(np.float64), expected, rtol=tolerance, atol=tolerance * scale, err_msg=label
    )


def finite_differences(function, x, step=1e-6):
    """The gradient of a scalar function, one element at a time."""
    gradient = np.zeros(x.shape)
    for index in np.ndindex(x.shape):
        shift = np.zeros(x.shape)
        shift[index] = step
        gradient[index] = (function(np.asarray(x + shift)) - function(np.asarray(x - shift))) / (2 * step)
    return gradient


def parse(text, opset=18, **domains):
    """A model from ONNX's text format."""
    imports = "".join(f', "{name.replace("_", ".")}": {version}' for name, version in domains.items())
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}{imports}]>\n{text}')
