"""Classifiers that end in probabilities."""

import warnings

import numpy as np
import pytest

import ort_ops
from tests.helpers import assert_same_bits, initializers, loss_and_gradients, normal, predict, trainer


def spelled_softmax(g, z):
    powers = g.Exp(z - z.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


ENDINGS = {
    "plain": lambda g, z: g.Softmax(z),
    "reshaped": lambda g, z: g.Softmax(z)[:, None].reshape(-1, 4),
    "cast": lambda g, z: g.Sigmoid(z).astype("float16").astype("float32"),
    "mean": lambda g, z: g.Sigmoid(z).reshape(-1, 2, 2).mean(2),
    "scaled by 1": lambda g, z: g.Softmax(z) * 1 + 0,
    "averaged with its mirror": lambda g, z: ((p := g.Softmax(z)) + p[:, ::-1]) / 2,
    "two classes from one": lambda g, z: g.Concat(1 - (p := g.Sigmoid(z)), p, axis=1),
    "clipped": lambda g, z: g.Clip(g.Softmax(z), 1e-7, 1.0),
    "exp and div": lambda g, z: (powers := g.Exp(z)) / powers.sum(1, keepdims=True),
    "exp and div with a floor": lambda g, z: (powers := g.Exp(z)) / (powers.sum(1)[:, None] + 1e-9),
    "shifted exp and div": spelled_softmax,
    "logistic": lambda g, z: 1 / (1 + g.Exp(-z)),
    "odds": lambda g, z: (odds := g.Exp(z)) / (odds + 1),
    "exp of logarithms": lambda g, z: g.Exp(g.LogSoftmax(z)),
}


def classifier(ending):
    g = ort_ops.Builder()
    features = g.name(g.Relu(g.input("x", "float32", ["n", 3]) @ g.weight("w", normal(3, 6))), "features")
    return g.model(
        p=ending(g, g.name(g.Gemm(features, g.weight("v", normal(4, 6)), g.weight("b", normal(4)), transB=1), "z"))
    )


@pytest.mark.parametrize("ending", ENDINGS)
def test_cross_entropy_takes_their_logarithm(ending):
    model, x, target = classifier(ENDINGS[ending]), normal(5, 3) / 3, np.array([0, 1, 1, 0, 1])
    p = predict(model, x=x).astype(np.float64)
    expected = -np.log(p[np.arange(5), target] / p.sum(1)).mean()
    assert float(trainer(model, loss="cross_entropy").step((x, target))) == pytest.approx(expected, rel=1e-3)


def test_probabilities_from_the_branches_of_an_if_are_noticed():
    def ending(g, z):
        return g.If(z.sum() > 0, then_branch=lambda: [g.Sigmoid(z)], else_branch=lambda: [g.Sigmoid(-z)])

    model, x, target = classifier(ending), normal(5, 3) / 3, np.float32(normal(5, 4) > 0)
    p = predict(model, x=x)
    expected = -np.log(np.where(target, p, 1 - p)).mean()
    assert float(trainer(model, loss="binary_cross_entropy").step((x, target))) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("ending", "loss"), [("Softmax", "cross_entropy"), ("Sigmoid", "binary_cross_entropy")])
def test_a_confident_mistake_still_has_a_gradient(ending, loss):
    batch = {"x": normal(5, 3) * 300, "target": np.arange(5) % 4 if ending == "Softmax" else np.eye(5, 4)}
    model = classifier(lambda g, z: g.op(ending, z))
    found, expected = (loss_and_gradients(model, batch, loss=loss, output=output) for output in ("p", "z"))
    assert found[0] == expected[0] > 100
    assert_same_bits(found[1], expected[1])


@pytest.mark.parametrize(
    "ending",
    [
        lambda g, z: z * g.Sigmoid(z),
        lambda g, z: g.LogSoftmax(z),
        lambda g, z: g.Log(g.Softmax(z)),
        lambda g, z: g.Tanh(z / 30) * 30,
        lambda g, z: g.Sigmoid(z) * 20 - 10,
        lambda g, z: g.Softmax(z) @ normal(4, 4),
        lambda g, z: g.Exp(z) / g.Exp(z[:, ::-1]).sum(1, keepdims=True),
    ],
)
def test_logits_that_have_been_through_a_squashing_step_are_left_alone(ending):
    model, x = classifier(ending), normal(5, 3) / 3
    z = predict(model, x=x).astype(np.float64)
    expected = (np.logaddexp.reduce(z, 1) - z[:, 0]).mean()
    assert float(trainer(model, loss="cross_entropy").step((x, [0] * 5))) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_new_head_replaces_the_last_layer(ending):
    with pytest.warns(UserWarning, match="the head replaces Gemm.*on 'features'"):
        model = ort_ops.add_head(classifier(ENDINGS[ending]), 2)
    x, weights = normal(5, 3), initializers(model)
    expected = np.maximum(x @ weights["w"], 0) @ weights["head.weight"] + weights["head.bias"]
    np.testing.assert_allclose(predict(model, x=x), expected, atol=1e-6)
    assert "v" not in weights


def test_a_convolutional_classifier_gives_up_its_last_convolution():
    g = ort_ops.Builder()
    features = g.Conv(g.input("x", "float32", ["n", 3, 9]), g.weight("w", normal(7, 3, 3)))
    model = g.model(
        p=g.Softmax(g.Flatten(g.GlobalAveragePool(g.Relu(g.Conv(features, g.weight("v", normal(4, 7, 1)))))))
    )
    with pytest.warns(UserWarning, match="the head replaces Conv"):
        assert initializers(ort_ops.add_head(model, 2))["head.weight"].shape == (7, 2)


def test_probabilities_that_are_asked_for_by_name_are_taken():
    with warnings.catch_warnings(action="error"):
        assert initializers(ort_ops.add_head(classifier(ENDINGS["plain"]), 2, output="p"))["head.weight"].shape == (
            4,
            2,
        )
