"""Runs one node in ONNX Runtime on PyTorch's tensors, with no copies."""

import ctypes
from functools import partial
from typing import Any, ClassVar

import onnx
import onnxruntime as ort
import torch
from onnx import helper, numpy_helper

import ort_ops
from benchmarks.kernel_cases import Problem
from benchmarks.plain_graphs import plain_model
from benchmarks.timing import Action
from ort_ops.ir import dtypes
from ort_ops.ir.operator import DOMAIN, INTERNAL_DOMAIN
from ort_ops.ir.table import OPERATORS


def _type(tensor: torch.Tensor) -> dtypes.DataType:
    return dtypes.parse(str(tensor.dtype).removeprefix("torch."))


class CountingAllocator:
    """A GPU allocator for ONNX Runtime that counts the bytes asked for. With outputs bound, they are all scratch."""

    requested: ClassVar[int] = 0

    @staticmethod
    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
    def allocate(size: int) -> int:
        CountingAllocator.requested += size
        return torch.cuda.caching_allocator_alloc(size)

    @staticmethod
    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def free(address: int | None) -> None:
        if address:
            torch.cuda.caching_allocator_delete(address)

    @classmethod
    def provider_options(cls) -> dict[str, str]:
        functions = {"gpu_external_alloc": cls.allocate, "gpu_external_free": cls.free}
        return {name: str(ctypes.cast(function, ctypes.c_void_p).value) for name, function in functions.items()}


def model_of(problem: Problem, inputs: dict[str, torch.Tensor], outputs: dict[str, torch.Tensor]) -> onnx.ModelProto:
    def described(tensors: dict[str, torch.Tensor]) -> list[onnx.ValueInfoProto]:
        return [helper.make_tensor_value_info(name, int(_type(t)), list(t.shape)) for name, t in tensors.items()]

    constants = [] if problem.host_input is None else [numpy_helper.from_array(problem.host_input, "constant")]
    domain = DOMAIN if (DOMAIN, problem.op) in OPERATORS else INTERNAL_DOMAIN
    node = helper.make_node(problem.op, [*inputs, *(c.name for c in constants)], problem.outputs, domain=domain)
    node.attribute.extend(helper.make_attribute(*item) for item in problem.attributes.items())
    graph = helper.make_graph([node], problem.op, described(inputs), described(outputs), constants)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(domain, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def bind(
    session: ort.InferenceSession, inputs: dict[str, torch.Tensor], outputs: dict[str, torch.Tensor]
) -> ort.IOBinding:
    binding = session.io_binding()
    for bind_one, tensors in [(binding.bind_input, inputs), (binding.bind_output, outputs)]:
        for name, tensor in tensors.items():
            bind_one(name, tensor.device.type, 0, int(_type(tensor)), list(tensor.shape), tensor.data_ptr())
            if tensor.is_cuda:
                torch.cuda.synchronize()  # ONNX Runtime has a stream of its own
    return binding


class BoundNode:
    """Calling it fills `outputs`: by our "kernel", or by standard operators, "lowered" or "plain"."""

    def __init__(self, problem: Problem, outputs: list[torch.Tensor], threads: int, form: str) -> None:
        device = outputs[0].device.type
        named_inputs = {f"in{i}": tensor for i, tensor in enumerate(problem.inputs)}
        named_outputs = dict(zip(filter(None, problem.outputs), outputs, strict=True))
        model = model_of(problem, named_inputs, named_outputs)
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        if form == "kernel":
            ort_ops.register(options, device)
        else:
            model = ort_ops.lower(model) if form == "lowered" else plain_model(problem, model)
        providers: list[Any] = ["CPUExecutionProvider"]
        if device == "cuda":
            providers.insert(
                0, ("CUDAExecutionProvider", CountingAllocator.provider_options() if form == "kernel" else {})
            )
        self._session = ort.InferenceSession(model.SerializeToString(), options, providers, enable_fallback=False)
        if len(self._session.get_providers()) != len(providers):
            raise RuntimeError("ONNX Runtime could not start its CUDA provider.")
        self._binding = bind(self._session, named_inputs, named_outputs)

    def __call__(self) -> None:
        self._session.run_with_iobinding(self._binding)

    def gpu_scratch_bytes(self) -> int:
        before = CountingAllocator.requested
        self()
        return CountingAllocator.requested - before


def bound_operator(operator: Any, inputs: list[Any], outputs: list[torch.Tensor], **attributes: Any) -> Action:
    """Runs one node of an operator on these tensors."""
    g, device = ort_ops.Builder(), outputs[0].device.type
    values = [None if x is None else g.input(f"in{i}", _type(x), list(x.shape)) for i, x in enumerate(inputs)]
    results = {f"out{i}": y for i, y in enumerate(operator(*values, **attributes)[: len(outputs)])}
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = ort_ops.session(g.model(None, **results), device, sess_options=options)
    given = {f"in{i}": x for i, x in enumerate(inputs) if x is not None}
    binding = bind(session, given, dict(zip(results, outputs, strict=True)))
    binding.tensors = inputs, outputs  # it holds only their addresses
    return partial(session.run_with_iobinding, binding)
