"""The linear models and scalers of `ai.onnx.ml`, whose numbers are attributes, as standard operators with weights."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir

from ort_ops.builder import Builder
from ort_ops.ir import Node, Value, dtypes, idioms, origin
from ort_ops.passes.adapt.replay import Replay
from ort_ops.passes.model.probabilities import are_probabilities
from ort_ops.passes.program import Program

ML = "ai.onnx.ml"
Attributes = Callable[[Callable[[str], np.ndarray]], Mapping[str, np.ndarray]]  # from a way to get each weight
_ENDINGS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}


class _Layer:
    def __init__(self, node: Node, g: Builder, x: Value) -> None:
        self.node, self.g, self._first = node, g, dict[str, np.ndarray]()
        self._stem, self._output = node.name or node.op_type, node.output.name
        self.x = x[None] if x.rank == 1 and not node.is_a("Scaler", domain=ML) else x
        while any(name.startswith(f"{self._stem}.") for name in self.g.named):
            self._stem += "_"

    def numbers(self, name: str, default: Any) -> np.ndarray:
        return np.array(self.node.attribute(name) or default, np.float32)

    def weight(self, role: str, first: np.ndarray) -> Value:
        self._first[role] = first
        return self.g.weight(f"{self._stem}.{role}", first)

    def scores(self, coefficients: np.ndarray, intercepts: np.ndarray) -> Value:
        product = self.g.MatMul(self.x, self.weight("coefficients", coefficients.T), name=f"{self._stem}/MatMul")
        return self.g.name(product + self.weight("intercepts", intercepts), f"{self._stem}.scores")

    def write(self, attributes: Attributes, model: onnx_ir.Model, weights: Mapping[str, np.ndarray]) -> None:
        if any(f"{self._stem}.{role}" in weights for role in self._first):
            node = next(node for node in model.graph if node.outputs[0].name == self._output)
            for name, array in attributes(lambda role: weights.get(f"{self._stem}.{role}", self._first[role])).items():
                node.attributes[name] = onnx_ir.AttrFloat32s(name, array.ravel().tolist())


def _plain(get: Callable[[str], np.ndarray]) -> Mapping[str, np.ndarray]:
    return {"coefficients": get("coefficients").T, "intercepts": get("intercepts")}


def _regressor(layer: _Layer) -> tuple[list[Value], Attributes] | None:
    targets = layer.node.attribute("targets")
    if layer.node.attribute("post_transform") != "NONE":
        return None
    coefficients = layer.numbers("coefficients", []).reshape(targets, -1)
    return [layer.scores(coefficients, layer.numbers("intercepts", [0] * targets))], _plain


def _classifier(layer: _Layer) -> tuple[list[Value], Attributes] | None:
    g, node = layer.g, layer.node
    names = node.attribute("classlabels_strings") or node.attribute("classlabels_ints")
    intercepts, ending = layer.numbers("intercepts", []), _ENDINGS.get(node.attribute("post_transform"))
    if ending is None or not names or len(intercepts) != len(names):
        return None
    coefficients, attributes = layer.numbers("coefficients", []).reshape(len(names), -1), _plain
    if len(names) == 2 and (coefficients[0] == -coefficients[1]).all() and intercepts[0] == -intercepts[1]:
        margin = layer.scores(coefficients[1:], intercepts[1:])  # one line, which the file states from both sides
        scores = g.Concat(-margin, margin, axis=1)

        def attributes(get: Callable[[str], np.ndarray]) -> Mapping[str, np.ndarray]:
            return {name: np.concatenate([-array, array]) for name, array in _plain(get).items()}

    else:
        scores = layer.scores(coefficients, intercepts)
    table = g.Constant(**{"value_strings" if isinstance(names[0], str) else "value_ints": names})
    return [table[g.ArgMax(scores, axis=1, keepdims=0)], g.op(ending, scores)], attributes


def _scaler(layer: _Layer) -> tuple[list[Value], Attributes] | None:
    """It trains in the units of its output. One rate could not suit scales that differ as raw features do."""
    offset, scale = np.broadcast_arrays(layer.numbers("offset", [0]), layer.numbers("scale", [1]))
    gain, shift = layer.weight("gain", np.ones_like(scale)), layer.weight("shift", np.zeros_like(scale))

    def attributes(get: Callable[[str], np.ndarray]) -> Mapping[str, np.ndarray]:
        return {"offset": offset - get("shift") / np.where(scale, scale, np.inf), "scale": scale * get("gain")}

    return [((layer.x - offset) * scale + shift * (scale != 0)) * gain], attributes


def _normalised(x: Value, norm: str) -> Value:
    g = x.builder
    if norm == "L1" and are_probabilities(x):  # spelled so that a loss can see that they still are
        return x if origin(x).producer.is_a("Softmax") else x / (x.sum(-1, True) + 1e-30)  # type: ignore[union-attr]
    size = x.max(-1, keepdims=True) if norm == "MAX" else g.op(f"Reduce{norm}", x, [-1])
    return x / g.Where(size.equal(0), idioms.ones_like(size), size)


_LAYERS = {"LinearRegressor": _regressor, "LinearClassifier": _classifier, "Scaler": _scaler}


def spell_out(program: Program) -> tuple[Program, list[Callable[[onnx_ir.Model, Mapping[str, np.ndarray]], None]]]:
    """The new program, and what writes its weights back as attributes."""
    if not any(node.domain == ML for node in program.builder.nodes):
        return program, []
    replay, writers = Replay(program), list[Any]()
    g, twins = replay.g, replay.twins
    twins.update({old: replay.add_input(name) for name, old in replay.fed.items()})

    def spelled(node: Node) -> Sequence[Value]:
        if node.is_a("Normalizer", *_LAYERS, domain=ML):
            g.layer, x = node.layer, twins[node.input(0)].astype(dtypes.FLOAT)
            if node.op_type == "Normalizer":
                return [_normalised(x, node.attribute("norm"))]
            if node.output.name is not None and (found := _LAYERS[node.op_type](layer := _Layer(node, g, x))):
                writers.append(partial(layer.write, found[1]))
                return found[0]
        copied = replay.copy(node, [twins[value] for value in node.reads])
        if node.is_a("Binarizer", "Imputer", domain=ML):  # ONNX infers no shape for these
            copied[0].dtype, copied[0].shape = twins[node.input(0)].dtype, twins[node.input(0)].shape
        return copied

    for node in program.builder.nodes:
        for old, new in zip(node.outputs, spelled(node), strict=False):
            twins[old] = new
            replay.keep_name(old, new)
    return replay.finish({name: twins[value] for name, value in program.outputs.items()}), writers


def class_names(model: onnx_ir.Model) -> list[str] | None:
    """What a classifier from scikit-learn calls its classes, unless they are 0, 1 and so on."""
    for node in (node for node in model.graph if node.domain == ML):
        listed = [each.value for name, each in node.attributes.items() if name.startswith("classlabels_")]
        if node.op_type == "ArrayFeatureExtractor" and (table := node.inputs[0]) and table.const_value is not None:
            listed = [table.const_value.numpy().tolist()]
        for names in filter(None, listed):
            texts = [name.decode() if isinstance(name, bytes) else str(name) for name in names]
            return None if texts == list(map(str, range(len(texts)))) else texts
    return None
