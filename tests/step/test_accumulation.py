"""Accumulated batches against one batch of all their rows."""

import shutil
import warnings

import numpy as np
import pytest

import ort_ops
from ort_ops import optim
from ort_ops.losses import MSE, BinaryCrossEntropy, CrossEntropy, Custom
from tests.helpers import (
    assert_same_bits,
    classification,
    initializers,
    linear,
    load,
    network,
    normal,
    regression,
    stack,
    trainer,
)
from tests.support import assert_close
from tests.trainer.test_formats import FILES


def two_heads():
    g = ort_ops.Builder()
    hidden = g.Tanh(g.input("x", "float32", ["n", "t", 3]) @ g.weight("w", normal(3, 4)))
    return g.model(tokens=hidden @ g.weight("v", normal(4, 5)), rows=hidden.mean(1) @ g.weight("u", normal(4, 2)))


def with_own_loss():
    g = ort_ops.Builder()
    scores = (g.input("x", "float32", ["n", "t", 3]) @ g.weight("w", normal(3, 5))).transpose(0, 2, 1)
    weights = np.arange(1, 6, dtype=np.float32)
    return g.model(
        loss=g.SoftmaxCrossEntropyLoss(scores, g.input("target", "int64", ["n", "t"]), weights, ignore_index=-100)
    )


LABELS = np.array([[1, -100, -100], [0, 1, 2], [3, 4, 0], [1, 2, 3]])  # 1 token in the first row, and 9 in the others
DATA = {"x": normal(4, 3, 3), "target": LABELS, "size": normal(4, 2), "sample_weight": np.array([9, 1, 0, 2.0])}
DATA["bits"] = np.where(DATA["size"] > 0.5, -1, DATA["size"] > 0)
BY_ROW = MSE(output="rows", target="size")


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    ("make", "loss", "names"),
    [
        (two_heads, CrossEntropy(), ["target"]),
        (two_heads, CrossEntropy(class_weights=[1, 9, 2, 3, 4], sample_weight=True), ["target", "sample_weight"]),
        (two_heads, BY_ROW, ["size"]),
        (two_heads, BinaryCrossEntropy(output="rows", target="bits", ignore_index=-1), ["bits"]),
        (two_heads, CrossEntropy() + 3 * BY_ROW + Custom(lambda v: v * v, output="v", target=None), ["target", "size"]),
        (with_own_loss, None, ["target"]),
    ],
)
def test_unequal_batches_add_up_to_one(make, loss, names, recompute, device_backend):
    data = {name: DATA[name] for name in ["x", *names]}
    rule = optim.ClipByGlobalNorm(0.1), optim.SGD(1.0, momentum=0.5)
    whole = trainer(make(), loss=loss, optimizer=optim.chain(*rule))
    parts = trainer(
        make(), device_backend, loss=loss, optimizer=optim.chain(optim.Accumulate(2), *rule), recompute=recompute
    )
    for _ in range(5):
        whole.step(data)
        for rows in (slice(1), slice(1, None)):
            parts.step({name: array[rows] for name, array in data.items()})
    for name, expected in whole.weights().items():
        assert_close(parts.weights()[name], expected, 1e-5, name)


def test_a_batch_in_which_nothing_counts_dilutes_nothing():
    batch = {"x": np.array([[1, 2]]), "target": np.array([[3, 4]])}
    one, other = (
        trainer(stack(1), loss="cross_entropy", optimizer=optim.chain(optim.Accumulate(n), "sgd"), lr=1) for n in (1, 2)
    )
    one.step(batch)
    other.step({**batch, "target": np.full((1, 2), -100)})
    other.step(batch)
    assert_close(other.weights()["head"], one.weights()["head"], 1e-6)


def test_terms_that_count_alike_share_one_backward_pass():
    loss = BY_ROW + 0.5 * ort_ops.losses.L1(output="rows", target="size")
    step = ort_ops.training_model(two_heads(), loss=loss, optimizer=optim.chain(optim.Accumulate(2), "sgd"))
    assert {each.name for each in step.graph.input if "sum" in each.name} == {"state/sum/w", "state/sum/u"}


@pytest.mark.parametrize(
    "as_data", [lambda data: data, lambda data: iter([{k: v[i : i + 8] for k, v in data.items()} for i in (0, 8, 16)])]
)
def test_fit_applies_what_is_left_when_it_ends(as_data, device_backend):
    data = regression(rows=20)
    whole = trainer(linear(), loss="mse", optimizer="sgd", lr=0.1)
    parts = trainer(linear(), device_backend, loss="mse", optimizer=optim.chain(optim.Accumulate(8), "sgd"), lr=0.1)
    for number in range(1, 4):
        whole.step(data)
        with warnings.catch_warnings(action="error"):
            parts.fit(as_data(data), batch_size=8, progress=False)
        assert parts.steps == 3 * number
        assert_close(parts.weights()["w"], whole.weights()["w"], 1e-6)


def test_the_last_update_comes_before_the_last_validation_and_moves_no_statistics():
    data, options = (
        classification(rows=24),
        {"loss": "cross_entropy", "optimizer": optim.chain(optim.Accumulate(4), "sgd"), "lr": 1},
    )
    fitted, stepped = trainer(network(), **options), trainer(network(), **options)
    history = fitted.fit(data, batch_size=8, shuffle=False, validation=data)
    for start in (0, 8, 16):
        stepped.step({name: array[start : start + 8] for name, array in data.items()})
    assert history["val_loss"] == [fitted.evaluate(data, 8)["loss"]]
    assert not np.array_equal(fitted.weights()["first.weight"], initializers(network())["first.weight"])
    np.testing.assert_array_equal(fitted.weights()["norm.mean"], stepped.weights()["norm.mean"])


def test_a_run_that_stopped_at_its_last_batch_applies_it_when_resumed(tmp_path):
    batches = [regression(rows=5), regression(rows=7)]

    def interrupted():
        yield from batches
        raise KeyboardInterrupt

    unbroken, broken = (
        trainer(linear(), loss="mse", optimizer=optim.chain(optim.Accumulate(3), "adam")) for _ in range(2)
    )
    unbroken.fit(batches)
    with pytest.raises(KeyboardInterrupt):
        broken.fit(lambda epoch: interrupted(), checkpoint=tmp_path)
    resumed = load(tmp_path)
    resumed.fit(lambda epoch: iter(batches))
    assert_same_bits(resumed.weights(), unbroken.weights())


def test_an_older_checkpoint_says_that_it_cannot(tmp_path):
    recorded, resumed = np.load(FILES / "expected.npz"), load(shutil.copytree(FILES / "checkpoint", tmp_path / "run"))
    with pytest.warns(UserWarning, match="accumulated, but not yet applied"):
        resumed.fit((recorded["x"], recorded["target"]), 3, 8, validation=0.2)
