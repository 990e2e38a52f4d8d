"""Optimisers that users write, and the place between the gradients and the update."""

from dataclasses import replace

import numpy as np
import pytest

import ort_ops
from ort_ops import optim
from ort_ops.optim import Transform, lerp, sign, zeros_like
from ort_ops.step.options import Options
from ort_ops.step.pipeline import STEP_PASSES, build_step
from ort_ops.step.plan import make_plan
from tests.helpers import assert_same_bits, bare_weight, initializers, linear, load, normal, plain_session, trainer

BATCHES = [{"x": normal(8, 3, seed=n), "target": normal(8, 2, seed=n + 50) * 3} for n in range(12)]


class Lion(Transform):
    def init(self, weight):
        return {"momentum": zeros_like(weight)}

    def update(self, gradient, state):
        momentum = state["momentum"]
        return sign(lerp(gradient, momentum, 0.9)), {"momentum": lerp(gradient, momentum, 0.99)}


def transform(update, init=lambda weight: {}):
    return type("Mine", (Transform,), {"init": staticmethod(init), "update": staticmethod(update)})()


def gradients(weights, batches):
    x, target = (np.concatenate([batch[name] for batch in batches]).astype(np.float64) for name in ("x", "target"))
    error = 2 * (x @ weights["w"] + weights["b"] - target) / target.size
    return {"w": x.T @ error, "b": error.sum(0)}


def test_lion_in_a_chain_follows_the_paper(device_backend):
    expected = {name: array.astype(np.float64) for name, array in initializers(linear(outputs=2)).items()}
    momenta = dict.fromkeys(expected, 0)
    for update in range(6):
        found = gradients(expected, BATCHES[2 * update : 2 * update + 2])
        clip, rate = min(1, 0.5 / np.sqrt(sum(np.sum(each**2) for each in found.values()))), 0.1 * min(1, update / 2)
        for name, gradient in found.items():
            expected[name] -= rate * (np.sign(0.9 * momenta[name] + 0.1 * clip * gradient) + 0.3 * expected[name])
            momenta[name] = 0.99 * momenta[name] + 0.01 * clip * gradient
    links = optim.Accumulate(2), optim.ClipByGlobalNorm(0.5), Lion(), optim.SGD(0.1, weight_decay=0.3), optim.Warmup(2)
    ours = trainer(linear(outputs=2), device_backend, loss="mse", optimizer=optim.chain(*links))
    for batch in BATCHES:
        ours.step(batch)
    for name, array in ours.weights().items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-5, atol=1e-6)
        np.testing.assert_allclose(
            ours._stepper.read()[f"state/transform2.momentum/{name}"], momenta[name], rtol=1e-4, atol=1e-8
        )


def test_its_state_resumes_without_the_class_and_a_bad_batch_leaves_it_alone(device_backend, tmp_path):
    whole, broken = (trainer(linear(outputs=2), device_backend, loss="mse", optimizer=Lion(), lr=0.1) for _ in range(2))
    for number, batch in enumerate(BATCHES):
        whole.step(batch), broken.step(batch)
        if number == 5:
            with pytest.raises(ort_ops.Error, match="nan"):
                float(broken.step(batch | {"x": batch["x"] * np.nan}))
            broken.save(tmp_path)
            broken = load(tmp_path, device_backend)
    assert_same_bits(broken._stepper.read(), whole._stepper.read())


def test_two_transforms_keep_their_states_apart_and_can_read_the_weight():
    def summing(gradient, state):
        return state["sum"] + gradient, {"sum": state["sum"] + gradient}

    from_zero, from_weight = (
        transform(summing, lambda w: {"sum": zeros_like(w)}),
        transform(summing, lambda w: {"sum": w}),
    )
    scaled = transform(lambda gradient, state: (gradient * state["weight"], {}))
    ours = trainer(
        bare_weight(np.float32([2])),
        loss=lambda y, target: y,
        optimizer=optim.chain(from_zero, from_weight, scaled),
        lr=0.125,
    )
    for _ in range(2):
        ours.step({"x": [0.0], "target": [0.0]})
    assert ours.weights()["w"] == 2 * (1 - 3 / 8) * (1 - 5 / 8)


def test_a_direction_that_is_not_finite_is_held_back(device_backend):
    ours = trainer(linear(outputs=2), device_backend, loss="mse", optimizer=transform(lambda g, state: (g / 0, {})))
    before = ours._stepper.read()
    with pytest.raises(ort_ops.Error, match="Mine gives 'w' an update that is not finite"):
        float(ours.step(BATCHES[0]))
    assert_same_bits(ours._stepper.read(), before)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda: transform(lambda g, state: g), "must return the direction and the next state"),
        (
            lambda: transform(lambda g, state: (g.sum(), {})),
            r"the direction of 'w', but that must be .* float32\[3, 1\]",
        ),
        (lambda: transform(lambda g, state: (g, {"m": g})), r"gives the state \['m'\], but init gave \[\]"),
        (lambda: transform(lambda g, state: (g, state), lambda w: {"m": 0}), "dict of graph values"),
        (lambda: transform(lambda g, state: (g, state), lambda w: {"weight": w}), "Rename it"),
        (lambda: optim.chain(Lion(), optim.Accumulate(2)), "put it before Lion"),
        (lambda: optim.chain("adam", Lion()), "Lion treats gradients, so put it before Adam"),
        (lambda: Lion, "is no optimiser"),
    ],
)
def test_mistakes_are_named(optimizer, message):
    with pytest.raises(ort_ops.Error, match=message):
        trainer(linear(), loss="mse", optimizer=optimizer())


def test_a_pass_before_the_update_decides_the_gradients():
    def triple(draft):
        draft.parts = [replace(part, gradients={k: v * 3 for k, v in part.gradients.items()}) for part in draft.parts]

    passes = list(STEP_PASSES.items())
    passes.insert(list(STEP_PASSES).index("update"), ("exchange", triple))
    options = Options(loss="mse", optimizer="sgd", lr=1)
    plan = make_plan(linear(outputs=2), options)
    step, state = build_step(plan, options, dict(passes))
    model = ort_ops.onnx_io.files.deliver(step.linked(plan.model, state).to_model(), None)
    (after,) = plain_session(model).run(["next/weight/w"], BATCHES[0])
    start = initializers(linear(outputs=2))
    np.testing.assert_allclose(start["w"] - after, 3 * gradients(start, BATCHES[:1])["w"], rtol=1e-4)
