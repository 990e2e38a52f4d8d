"""Any order of step, bad batch, save, load and export, against AdamW written out in NumPy."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import ort_ops
from ort_ops.ir.table import RULES

START = {"w": np.array([[0.5], [-1.0], [0.25]]), "b": np.array([0.1])}
SETTINGS = settings(max_examples=12, stateful_step_count=15, derandomize=True, deadline=None, database=None)


class Expected:
    """A tanh unit under the modified Huber loss."""

    def __init__(self):
        self.weights, self.steps = copy.deepcopy(START), 0
        self.moments = {name: [0, 0] for name in START}

    def scores(self, x):
        return np.tanh(x @ self.weights["w"] + self.weights["b"])

    def step(self, x, target):
        scores, sign = self.scores(x), 2 * target - 1
        margin = 1 - scores * sign
        slope = -2 * margin * sign * (1 - scores**2) / len(x)
        self.steps += 1
        for name, gradient in {"w": x.T @ slope, "b": slope.sum(0)}.items():
            mean, square = self.moments[name]
            mean, square = self.moments[name] = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            direction = mean / (1 - 0.9**self.steps) / (np.sqrt(square / (1 - 0.999**self.steps)) + 1e-8)
            self.weights[name] = self.weights[name] * (1 - 0.05 * 0.01) - 0.05 * direction
        return (margin**2).mean()


def batch(seed):
    random = np.random.default_rng(seed)
    return {"x": random.normal(size=(1 + seed % 5, 3)), "target": random.integers(0, 2, (1 + seed % 5, 1))}


SPOILERS = {
    "label": lambda good: {**good, "target": good["target"] + 2},
    "nan": lambda good: {**good, "x": good["x"] * np.nan},
    "width": lambda good: {**good, "x": good["x"][:, :2]},
    "rows": lambda good: {**good, "target": np.tile(good["target"], (2, 1))},
    "missing": lambda good: {"x": good["x"]},
}


class TrainerStates(RuleBasedStateMachine):
    def __init__(self, backend):
        super().__init__()
        g = ort_ops.Builder()
        scores = g.Tanh(g.input("x", "float64", ["n", 3]) @ g.weight("w", START["w"]) + g.weight("b", START["b"]))
        self.trainer = ort_ops.Trainer(g.model(y=scores), loss="modified_huber", lr=0.05, backend=backend)
        self.backend, self.expected, self.saved = backend, Expected(), None
        self.folder = tempfile.TemporaryDirectory()

    def teardown(self):
        self.folder.cleanup()

    @rule(seed=st.integers(0, 99))
    def step(self, seed):
        assert float(self.trainer.step(batch(seed))) == pytest.approx(self.expected.step(**batch(seed)), 1e-9)

    @rule(seed=st.integers(0, 99), fault=st.sampled_from(list(SPOILERS)))
    def bad_batch(self, seed, fault):
        with pytest.raises(ort_ops.Error):
            float(self.trainer.step(SPOILERS[fault](batch(seed))))

    @rule()
    def save(self):
        self.trainer.save(Path(self.folder.name, "run"))
        self.saved = copy.deepcopy(self.expected)

    @precondition(lambda self: self.saved is not None)
    @rule()
    def load(self):
        self.trainer = ort_ops.Trainer.load(Path(self.folder.name, "run"), backend=self.backend)
        self.expected = copy.deepcopy(self.saved)

    @rule()
    def export(self):
        path, x = Path(self.folder.name, "trained.onnx"), batch(4)["x"]
        self.trainer.export(path)
        onnx.checker.check_model(path, full_check=True)
        scores = ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]
        np.testing.assert_allclose(scores, self.expected.scores(x), rtol=1e-9)

    @invariant()
    def weights_agree(self):
        for name, weight in self.expected.weights.items():
            np.testing.assert_allclose(self.trainer.weights()[name], weight, rtol=1e-9)


def test_trainer_follows_the_numpy_model(backend):
    run_state_machine_as_test(lambda: TrainerStates(backend), settings=SETTINGS)


def test_a_planted_wrong_rule_is_caught(monkeypatch):
    monkeypatch.setitem(RULES, ("", "Tanh"), lambda node, dy: [dy * (1 - node.output)])
    with pytest.raises(AssertionError):
        run_state_machine_as_test(lambda: TrainerStates("standard"), settings=settings(SETTINGS, phases=["generate"]))
