"""Draws a model, a batch and the options of a step from one seed."""

import math
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx

from tests.random_graphs import layers  # noqa: F401 (adds its moves)
from tests.random_graphs.draft import MOST_ELEMENTS, Draft, Tensor, Unsuitable
from tests.random_graphs.operators import MOVES, SIZES, smaller


@dataclass
class Case:
    draft: Draft
    output: Tensor
    model: onnx.ModelProto
    loss: str
    target: Tensor
    trained: list[Tensor]
    precision: str
    recompute: bool

    @property
    def batch(self):
        inputs = {leaf.name: leaf.stored for leaf in self.draft.leaves if leaf.role == "input"}
        return {**inputs, "target": self.target.stored}

    def __str__(self):
        def show(tensors):
            return ", ".join(f"{each.name}{list(each.shape)}" if each else "_" for each in tensors)

        nodes = (f"{show(n.outputs)} = {n.op_type}({show(n.inputs)}) {n.attributes or ''}" for n in self.draft.nodes)
        return "\n".join(
            [
                f"{self.draft.dtype}, opset {self.draft.opset}, {self.loss}, precision {self.precision}, recompute "
                f"{self.recompute}, live BatchNorm {self.draft.live_batch_norm}, training {show(self.trained)}",
                *(
                    f"{each.name}: {[size.dim_param or size.dim_value for size in each.type.tensor_type.shape.dim]}"
                    for each in self.model.graph.input
                ),
                *nodes,
            ]
        )


def _first_shape(d):
    """Mostly small. One in eight has a huge axis or image, at a power of two or just beside it."""
    rank, is_huge = d.pick([1, 2, 2, 3, 3, 3, 4, 4, 4, 5]), d.chance(1 / 8)
    while True:
        shape = [d.pick(SIZES[: 10 if is_huge else d.pick([14, 22, len(SIZES)])]) for _ in range(rank)]
        if is_huge and rank > 3 and d.chance(0.5):
            shape[-2:] = [d.pick([64, 129, 256, 257])] * 2
        elif is_huge:
            shape[d.between(0, rank - 1)] = 2 ** d.between(8, 17) + d.pick([-1, 0, 1, d.between(2, 99)])
        if math.prod(shape) <= (MOST_ELEMENTS // 2 if is_huge else 20_000):
            return shape


def _first_tensor(d):
    shape = _first_shape(d)
    if len(shape) > 1 and d.chance(0.15):
        rows = max(1, min(d.pick([2, 11, 100, 1030]), MOST_ELEMENTS // shape[-1]))
        return d.Gather(d.normal([rows, shape[-1]]), d.leaf(d.random.integers(0, rows, shape[:-1]), "input"), axis=0)
    x = d.normal(shape, "input")
    # A weight of the input's shape shows its gradient element by element.
    return d.pick([lambda: x, lambda: d.Add(x, d.normal(shape)), lambda: d.Mul(x, d.normal(smaller(d, shape)))])()


def _tamed(d, x):
    """Scaled back if it has grown, so that nothing overflows or saturates."""
    largest = float(x.value.abs().max())
    if not largest < 1e4:
        raise Unsuitable
    return d.Mul(x, 4 / largest) if largest > 30 else x


def _target(d, y):
    choices = ["product", "product", "mse", "smooth_l1", "binary_cross_entropy"]
    loss = d.pick(choices + ["cross_entropy"] * 2 * (y.rank > 1 and y.shape[-1] > 1))
    if loss != "cross_entropy":
        draw = d.random.random if loss == "binary_cross_entropy" else d.random.standard_normal
        return loss, d.leaf(draw(y.shape), "target", np.promote_types(d.dtype, np.float32))
    labels = d.random.integers(0, y.shape[-1], y.shape[:-1])
    labels.reshape(-1)[1 :: d.between(2, 50)] = -100
    return loss, d.leaf(labels, "target")


def draw(seed):
    d = Draft(seed)
    x, moves = _first_tensor(d), d.between(1, 5)
    while True:
        d.earlier.append(x)
        with suppress(Unsuitable):
            x, moves = _tamed(d, d.pick(MOVES)(d, x)), moves - 1
        if moves <= 0 and x.rank and any(leaf.role == "weight" for leaf in d.needed_by(x)):
            break
    d.prune(x)
    model, weights = d.model(x), [leaf for leaf in d.leaves if leaf.role == "weight"]
    trained = weights if d.chance(0.7) else [each for each in weights if d.chance(0.5)] or weights[:1]
    precision = d.pick(["float32"] * 6 + ["bfloat16", "float16"]) if d.dtype == np.float32 else "float32"
    return Case(d, x, model, *_target(d, x), trained, precision, d.chance(0.2))
