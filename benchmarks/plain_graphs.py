"""The benchmark's cases as one would write them in standard operators for speed.

`ort_ops.lower` checks labels and sums in float64, so it would be too easy a peer.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

import ort_ops
from benchmarks.kernel_cases import Problem


def _smooth_l1(g: ort_ops.Builder, problem: Problem, x: Any, y: Any) -> list[Any]:
    diff = x - y
    clipped = g.Clip(diff, -1, 1)
    return [(clipped * (diff - clipped * 0.5)).sum(1, keepdims=True)]


def _huber(g: ort_ops.Builder, problem: Problem, x: Any, y: Any) -> list[Any]:
    margin = 1 - x * (y.astype(x) * 2 - 1)
    clipped = g.Clip(margin, 0, 2)
    return [clipped * (margin * 2 - clipped)]


def _huber_dx(g: ort_ops.Builder, problem: Problem, d_out: Any, x: Any, y: Any) -> list[Any]:
    sign = y * 2 - 1
    return [d_out * sign * g.Clip(1 - x * sign, 0, 2) * -2]


def _owners(g: ort_ops.Builder, problem: Problem) -> Any:
    """Each row's sequence, for free, as PyTorch gets it."""
    lengths = np.diff(problem.inputs[1].cpu().numpy())
    return g.constant(np.repeat(np.arange(len(lengths)), lengths))


def _expand_dx(g: ort_ops.Builder, problem: Problem, d_out: Any, offsets: Any) -> list[Any]:
    zeros, rows = (
        g.Expand(0.0, [offsets.shape[0] - 1, d_out.shape[1]]),
        d_out.astype("float32"),
    )  # no float16 kernel adds
    return [g.ScatterND(zeros, _owners(g, problem)[:, None], rows, reduction="add").astype(d_out)]


PLAIN: dict[str, Callable[..., list[Any]]] = {
    "SmoothL1Loss": _smooth_l1,
    "SmoothL1LossGrad": lambda g, problem, d_out, x, y: [d_out * g.Clip(x - y, -1, 1)],
    "ModifiedHuberLoss": _huber,
    "ModifiedHuberLossGrad": _huber_dx,
    "ElementwiseMul": lambda g, problem, x, y: [x * y[:, None]],
    "ElementwiseMulGrad": lambda g, problem, d_out, x, y: [d_out * y[:, None], (d_out * x).sum([0, 2])],
    "SumToShape": lambda g, problem, x: [x.sum([0, 2])[:, None]],
    "SequenceExpand": lambda g, problem, x, offsets, y: [x[_owners(g, problem)]],
    "SequenceExpandGrad": _expand_dx,
}


def plain_model(problem: Problem, ours: onnx.ModelProto) -> onnx.ModelProto:
    """A model with the inputs and outputs of `ours`."""
    g = ort_ops.Builder()
    inputs = [
        g.input(entry.name, entry.type.tensor_type.elem_type, list(tensor.shape))
        for entry, tensor in zip(ours.graph.input, problem.inputs, strict=True)
    ]
    results = PLAIN[problem.op](g, problem, *inputs)
    return g.model(**{name: result for name, result in zip(problem.outputs, results, strict=False) if name})
