"""Runs models for the checks, whatever their float types."""

import ctypes
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort

from ort_ops.errors import Error, InputError, nearest
from ort_ops.ir import Graph

Feeds = Mapping[str, Any]
FLOAT_TYPES = ("bfloat16", "float16", "float32", "float64")  # from the least precise
MASKED = 1e30  # a score beyond this stands for -inf: no difference shows in it, and it must not set a scale


class Mismatch(Error, AssertionError):
    """A check found two answers that should agree and do not."""


def quiet_options(optimise: bool = True) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # failures are raised, and need not be logged as well
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # several sessions take turns
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def as_declared(g: Graph, feeds: Feeds) -> dict[str, Any]:
    """The feeds as arrays of the inputs' types."""
    for name in feeds.keys() - g.inputs.keys():
        raise InputError(f"The model has no input {name!r}. {nearest(name, g.inputs)}")
    if missing := [name for name, value in g.inputs.items() if name not in feeds and value not in g.initializers]:
        raise InputError(f"The feeds lack {', '.join(map(repr, missing))}. Give an array for each input.")

    def converted(name: str) -> Any:
        declared = g.inputs[name]
        is_numeric = declared.container is None and declared.dtype is not None and not declared.dtype.is_string()
        return np.asarray(feeds[name], declared.dtype.numpy()) if is_numeric and declared.dtype else feeds[name]

    return {name: converted(name) for name in feeds}


def _to_ort(array: np.ndarray) -> ort.OrtValue:
    if array.dtype != ml_dtypes.bfloat16:
        return ort.OrtValue.ortvalue_from_numpy(array)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), onnx.TensorProto.BFLOAT16)


def _from_ort(value: ort.OrtValue) -> np.ndarray:
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return value.numpy().copy()
    size = value.tensor_size_in_bytes()
    return np.frombuffer(ctypes.string_at(value.data_ptr(), size) if size else b"", ml_dtypes.bfloat16).reshape(
        value.shape()
    )


def run(session: ort.InferenceSession, feeds: Feeds) -> dict[str, Any]:
    """All outputs by name. Unlike `session.run`, this takes and gives bfloat16."""
    names = [output.name for output in session.get_outputs()]
    if not any("bfloat16" in port.type for port in (*session.get_inputs(), *session.get_outputs())):
        return dict(zip(names, session.run(None, dict(feeds)), strict=True))
    binding, arrays = session.io_binding(), {name: np.array(array, order="C") for name, array in feeds.items()}
    values = {name: _to_ort(array) for name, array in arrays.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for name in names:
        binding.bind_output(name, "cpu")
    session.run_with_iobinding(binding)
    return dict(zip(names, map(_from_ort, binding.get_outputs()), strict=True))
