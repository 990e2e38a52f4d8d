"""Running one native kernel, for the kernels' tests.

Tensors are bound by address, which allows misaligned ones, and outputs are poisoned and fenced.
"""

import functools
import math
import re

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper

import ort_ops
from ort_ops.ir import dtypes
from ort_ops.ir.table import OPERATORS
from tests.support import is_float

FLOATS = [np.dtype(t) for t in (np.float32, np.float64, np.float16, ml_dtypes.bfloat16)]
SPECS = {operator.name: operator for operator in OPERATORS.values() if operator.has_kernels}
HOST_INPUTS = {
    ("SumToShape", 1),
    ("IndexAdd", 2),
    ("SortIndices", 2),
    ("SequencePoolGrad", 2),
    ("SequenceRepeatGrad", 3),
}
HOST_INPUTS |= {("MaxPool2dGrad", 2)}
PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
POISON, FENCE = 0x7B, 64


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def new_session(device, nodes, inputs, outputs, threads=2, library=None, **provider_options):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, onnx_type(dtype), None) for name, dtype in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    opsets = [helper.make_opsetid(*opset) for opset in [("", 18), ("ai.ort_ops", 1), ("ai.ort_ops.internal", 1)]]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False  # so that AddressSanitizer sees scratch memory
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.register_custom_ops_library(str(library or ort_ops.library_path(device)))
    providers = [(PROVIDERS[device], provider_options)]
    return ort.InferenceSession(model.SerializeToString(), options, providers=providers, enable_fallback=False)


def new_node_session(device, op, input_types, wanted, attributes=(), threads=2, library=None, **provider_options):
    inputs = [f"in{i}" if dtype else "" for i, dtype in enumerate(input_types)]
    outputs = [f"out{i}" if is_wanted else "" for i, is_wanted in enumerate(wanted)]
    node = helper.make_node(op, inputs, outputs, name="node", domain=SPECS[op].domain, **dict(attributes))
    types = {name: dtype for name, dtype in zip(inputs, input_types, strict=True) if name}
    return new_session(device, [node], types, filter(None, outputs), threads, library, **provider_options)


# Each CUDA session holds tens of megabytes.
SESSIONS = {device: functools.lru_cache(count)(new_node_session) for device, count in [("cpu", 64), ("cuda", 32)]}


def node_session(device, *arguments, **provider_options):
    return SESSIONS[device](device, *arguments, **provider_options)


def port_type(ports, index, dtype):
    """The type of an input or output of a node whose float type is `dtype`. Some operators repeat their ports."""
    return ports[index % len(ports)].allowed(dtypes.parse(dtype))[0].numpy()


class Buffer:
    """A tensor on a device, `shift` elements past an aligned address. Without contents it is poisoned and fenced."""

    def __init__(self, device, dtype, shape, shift, contents=None):
        fence = FENCE if contents is None else 0
        self.dtype, self.shape, self.start = dtype, shape, fence + shift * dtype.itemsize
        self.end = self.start + math.prod(shape) * dtype.itemsize
        self.size = max(self.end + fence, 1)
        self.value = ort.OrtValue.ortvalue_from_numpy(self._bytes(contents), device, 0)
        self.binding = (device, 0, onnx_type(dtype), shape, self.value.data_ptr() + self.start)

    def write(self, contents):
        self.value.update_inplace(self._bytes(contents))

    def read(self):
        raw = self.value.numpy()
        assert (raw[: self.start] == POISON).all() and (raw[self.end :] == POISON).all(), "wrote outside the tensor"
        return raw[self.start : self.end].copy().view(self.dtype).reshape(self.shape)

    def _bytes(self, contents):
        raw = np.full(self.size, POISON, np.uint8)
        if contents is not None:
            raw[self.start : self.end] = contents.ravel().view(np.uint8)
        return raw


class BoundKernel:
    """A node with its inputs, and outputs of these shapes. None stands for an omitted input or output.

    `shift` misaligns all tensors by so many elements. The name of one, such as "in0", misaligns that one alone.
    """

    def __init__(
        self, device, op, inputs, shapes, shift=0, threads=2, library=None, provider_options=None, **attributes
    ):
        types = tuple(None if array is None else array.dtype.name for array in inputs)
        wanted = tuple(shape is not None for shape in shapes)
        frozen = tuple((name, tuple(value) if isinstance(value, list) else value) for name, value in attributes.items())
        self.session = node_session(device, op, types, wanted, frozen, threads, library, **(provider_options or {}))
        shift_of = (lambda name: int(name == shift)) if isinstance(shift, str) else (lambda _: shift)
        self.binding, self.inputs, self.outputs = self.session.io_binding(), [None] * len(inputs), [None] * len(shapes)
        for i, array in enumerate(inputs):
            if array is not None:
                place = "cpu" if (op, i) in HOST_INPUTS else device
                self.inputs[i] = Buffer(place, array.dtype, array.shape, shift_of(f"in{i}"), array)
                self.binding.bind_input(f"in{i}", *self.inputs[i].binding)
        for i, shape in enumerate(shapes):
            if shape is not None:
                self.outputs[i] = Buffer(device, port_type(SPECS[op].outputs, i, types[0]), shape, shift_of(f"out{i}"))
                self.binding.bind_output(f"out{i}", *self.outputs[i].binding)
        self.binding.synchronize_inputs()

    def run(self):
        self.session.run_with_iobinding(self.binding)
        return [buffer and buffer.read() for buffer in self.outputs]


def run(device, op, inputs, shapes, *options, **attributes):
    return BoundKernel(device, op, inputs, shapes, *options, **attributes).run()


def typed(op, dtype, inputs):
    """The inputs in the types that their ports have on a node of this float type. Integers stay where they may."""
    ports, arrays = SPECS[op].inputs, [each if each is None else np.asarray(each) for each in inputs]
    return [
        array
        if array is None or array.dtype.name in ports[i % len(ports)].types
        else array.astype(port_type(ports, i, dtype), copy=False)
        for i, array in enumerate(arrays)
    ]


def reference(op, inputs, **attributes):
    """Each output, by NumPy in float64."""
    spec = SPECS[op]
    exact, count = [wide(array) if is_float(array) else array for array in inputs], len(spec.inputs)
    exact += [None] * (-len(exact) % count)
    with np.errstate(all="ignore"):
        return [
            np.asarray(output)
            for first in range(0, len(exact), count)
            for output in spec.reference(*exact[first : first + count], **{**spec.attributes, **attributes})
        ]


def check(device, op, inputs, expected, wanted=None, **options):
    """`expected` has, for each output, its value and the size of the terms that it was computed from."""
    wanted = wanted or [True] * len(expected)
    shapes = [value.shape if is_wanted else None for (value, _), is_wanted in zip(expected, wanted, strict=True)]
    limits = ml_dtypes.finfo(inputs[0].dtype)
    working_error = 1e-14 if limits.bits == 64 else 2e-6
    results = run(device, op, inputs, shapes, **options)
    for i, (result, (value, magnitude)) in enumerate(zip(results, expected, strict=True)):
        if result is not None:
            allowed = float(limits.eps) / 2 * abs(value) + working_error * magnitude + float(limits.smallest_subnormal)
            wrong = ~(abs(wide(result) - value) <= allowed)
            assert not wrong.any(), f"output {i} of {op}, {options}, is wrong at {np.argwhere(wrong)[:5].tolist()}"


def raises(op, message):
    return pytest.raises(Exception, match=re.escape(f"{op} 'node': {message}"))


def wide(array):
    return np.asarray(array, np.float64)


def randoms(dtype, *shapes):
    generator = np.random.default_rng(0)
    return [np.asarray(generator.random(shape) * 4 - 2).astype(dtype) for shape in shapes]


def offsets_of(lengths):
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def lengths_of(kind, rows):
    """About `rows` rows in all."""
    generator = np.random.default_rng(1)
    return {
        "even": lambda: generator.integers(0, 40, rows // 20),
        "ones": lambda: np.ones(rows, np.int64),
        "giant": lambda: np.array([rows]),
        "skewed": lambda: np.array([3, 0, rows // 2, 1, rows // 7, *[2] * (rows // 8), rows // 30, 0]),
        "sparse": lambda: np.bincount(generator.integers(0, 5, rows) ** 4, minlength=300),
        "geometric": lambda: generator.permutation([rows >> shift for shift in range(1, 30)] + [1] * (rows // 50)),
    }[kind]()
