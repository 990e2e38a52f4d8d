"""A model under construction, written with ONNX's own helpers. Every tensor has its float64 value at hand."""

import math
from dataclasses import dataclass

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from tests.random_graphs.float64 import OPERATORS

MOST_ELEMENTS = 600_000
OURS = {"ElementwiseMul", "SequenceExpand", "SequencePool", "SequenceSoftmax"}
# ONNX Runtime has no float64 kernel for these, or one that computes in float32.
_NOT_IN_FLOAT64 = set(
    """AveragePool Celu Conv ConvTranspose Elu Erf Gelu GlobalAveragePool GlobalMaxPool GroupNormalization HardSigmoid
    HardSwish InstanceNormalization LeakyRelu Mish PRelu Resize Selu Softplus Softsign""".split()
)
_FIRST_OPSET = {"Gelu": 20, "GroupNormalization": 21, "RMSNormalization": 23}


class Unsuitable(Exception):
    """A move does not fit the tensor, the type or the opset. Another is drawn."""


def need(condition):
    if not condition:
        raise Unsuitable


@dataclass(eq=False)
class Tensor:
    name: str
    value: torch.Tensor
    role: str  # "input", "weight", "constant" or "result"
    stored: np.ndarray | None = None  # in the model's type

    @property
    def shape(self):
        return tuple(self.value.shape)

    @property
    def rank(self):
        return self.value.ndim


@dataclass
class Node:
    op_type: str
    inputs: list[Tensor | None]
    attributes: dict
    outputs: list[Tensor]


class Draft:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.dtype = np.dtype(self.pick(["float32"] * 6 + ["float64", "float16"]))
        self.opset = self.pick([18, 20, 21, 23])
        self.live_batch_norm = self.chance(0.7)
        self.nodes, self.leaves, self.earlier = [], [], []
        self._count = 0

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, share):
        return bool(self.random.random() < share)

    def between(self, least, most):
        return int(self.random.integers(least, most + 1))

    def _tensor(self, value, role, stored=None):
        self._count += 1
        return Tensor(f"{role}{self._count}", value, role, stored)

    def leaf(self, array, role="constant", dtype=None):
        """Floats are rounded to the model's type first, so that both sides start from the same numbers."""
        array = np.asarray(array)
        stored = array.astype(dtype or self.dtype) if array.dtype.kind == "f" else array
        value = torch.tensor(stored.astype(np.float64) if array.dtype.kind == "f" else stored)
        self.leaves.append(self._tensor(value, role, stored))
        return self.leaves[-1]

    def normal(self, shape, role="weight", scale=1.0, mean=0.0):
        need(math.prod(shape) <= MOST_ELEMENTS)
        return self.leaf(self.random.standard_normal(shape) * scale + mean, role)

    def evaluate(self, node, values):
        live = {"live": self.live_batch_norm} if node.op_type == "BatchNormalization" else {}
        results = OPERATORS[node.op_type](*values, **node.attributes, **live)
        return results if isinstance(results, tuple) else (results,)

    def node(self, op_type, *inputs, **attributes):
        """Add a node. Numbers and lists become constants."""
        need(self.opset >= _FIRST_OPSET.get(op_type, 0))
        need(op_type not in {"float64": _NOT_IN_FLOAT64, "float16": {"Celu"}}.get(self.dtype.name, ()))
        operands = [each if each is None or isinstance(each, Tensor) else self.leaf(each) for each in inputs]
        attributes = {key: float(np.float32(v)) if isinstance(v, float) else v for key, v in attributes.items()}
        node = Node(op_type, operands, attributes, [])
        results = self.evaluate(node, [each and each.value for each in operands])
        need(all(0 < result.numel() <= MOST_ELEMENTS and result.ndim <= 6 for result in results))
        node.outputs = [self._tensor(result, "result") for result in results]
        self.nodes.append(node)
        return node.outputs

    def __getattr__(self, op_type):
        if op_type not in OPERATORS:
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, *inputs, **attributes)[0]

    def reshape(self, x, kept, *sizes):
        """The first `kept` axes stay. Exporters say so with numbers, zeros, -1 or arithmetic on the shape."""
        sizes, spelling = list(sizes), self.pick(["numbers", "zeros", "inferred", "computed"])
        if spelling == "computed" and kept and sizes:
            return self.Reshape(x, self.Concat(self.Shape(x, start=0, end=kept), sizes, axis=0))
        shape = [0 if spelling == "zeros" else size for size in x.shape[:kept]] + sizes
        if spelling == "inferred":
            shape[self.between(0, len(shape) - 1)] = -1
        return self.Reshape(x, shape)

    def needed_by(self, output):
        needed = {output}
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(filter(None, node.inputs))
        return needed

    def prune(self, output):
        """Drop what the output does not need, such as the start of a move that did not fit."""
        needed = self.needed_by(output)
        self.nodes = [node for node in self.nodes if not needed.isdisjoint(node.outputs)]
        self.leaves = [leaf for leaf in self.leaves if leaf in needed]

    def model(self, output):
        """Some of the inputs' sizes are left open, 1 included, which may then broadcast."""
        open_share, shared_names = self.pick([0, 0, 0.4, 1]), self.chance(0.6)

        def declared(tensor, share):
            names = [
                f"size{size}" if shared_names else f"{tensor.name}_{axis}" for axis, size in enumerate(tensor.shape)
            ]
            sizes = [name if self.chance(share) else size for name, size in zip(names, tensor.shape, strict=True)]
            return helper.make_tensor_value_info(
                tensor.name, helper.np_dtype_to_tensor_dtype(tensor.stored.dtype), sizes
            )

        def written(node):
            names = [[each.name if each else "" for each in side] for side in (node.inputs, node.outputs)]
            domain = "ai.ort_ops" if node.op_type in OURS else ""
            return helper.make_node(node.op_type, *names, domain=domain, **node.attributes)

        graph = helper.make_graph(
            list(map(written, self.nodes)),
            "random",
            [declared(leaf, open_share) for leaf in self.leaves if leaf.role == "input"],
            [
                helper.make_tensor_value_info(
                    output.name, helper.np_dtype_to_tensor_dtype(self.dtype), [None] * output.rank
                )
            ],
            [numpy_helper.from_array(leaf.stored, leaf.name) for leaf in self.leaves if leaf.role != "input"],
        )
        opsets = [onnx.helper.make_opsetid("", self.opset), onnx.helper.make_opsetid("ai.ort_ops", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)
