import warnings

import numpy as np
import onnx
import pytest

import ort_ops
from tests.helpers import (
    classification,
    initializers,
    loss_and_gradients,
    network,
    normal,
    plain_session,
    predict,
    trainer,
)
from tests.support import parse

COUNT = 10_000
ONES = {"x": np.ones(COUNT, np.float32)}


def dropping(ratio=0.5, layers=1):
    """The sum of ones through Dropout. The gradient of `w` is the mask, scaled."""
    g = ort_ops.Builder()
    x = g.input("x", "float32", [COUNT]) * g.weight("w", ONES["x"])
    for _ in range(layers):
        x = g.Dropout(x, np.float32(ratio), True)
    return g.model(y=x.sum())


def masks(steps, backend="standard", ratio=0.5, layers=1, **options):
    one, found = trainer(dropping(ratio, layers), backend, loss=None, optimizer="sgd", lr=1 / 64, **options), []
    for _ in range(steps):
        before = one.weights()["w"]
        one.step(ONES)
        found.append(one.weights()["w"] != before)
    return np.array(found)


def test_10000_ones_through_dropout_under_default_session_options_are_about_half_zeros():
    session = plain_session(ort_ops.training_model(dropping(), loss=None, optimizer="sgd", lr=1))
    loss, weights = session.run(["loss", "next/weight/w"], ONES)
    assert set(weights) == {1, -1}
    assert abs((weights == 1).mean() - 0.5) < 0.02
    assert loss == 2 * (weights == -1).sum()  # one mask both ways


def test_masks_depend_on_seed_step_and_node_alone(device_backend):
    first = masks(3, device_backend)
    np.testing.assert_array_equal(first, masks(3, "standard"))
    for other in (first[1], first[2], masks(1, device_backend, seed=1)[0]):
        assert abs((first[0] == other).mean() - 0.5) < 0.02
    assert abs(masks(1, device_backend, layers=2).mean() - 0.25) < 0.02


def test_masks_look_independent():
    kept = masks(64, ratio=0.2).astype(np.float64)
    assert abs(kept.mean() - 0.8) < 0.002
    assert kept.mean(0).std() == pytest.approx(0.4 / 8, rel=0.03)  # no position is favoured
    centred = (kept - 0.8) / 0.4
    for lag in (1, 2, 3, 64, 384):
        assert abs((centred[:, lag:] * centred[:, :-lag]).mean()) < 0.005
    assert np.abs(np.corrcoef(centred) - np.eye(64)).max() < 0.05


def test_dropout_is_off_in_evaluation_in_the_export_and_on_request():
    one = trainer(dropping(), loss=None, lr=0)
    assert one.evaluate([ONES])["loss"] == COUNT
    assert predict(one.export(), **ONES) == COUNT
    assert masks(1, dropout=False).all()


def test_dropout_of_an_old_opset_or_with_a_fed_switch_is_live():
    old = parse(
        "m (float[n] x) => (float[n] y) <float[1] bias = {0}> { h = Add(x, bias) y = Dropout<ratio = 0.5>(h) }",
        10,
    )
    fed = parse(
        "m (float[n] x, bool on) => (float[n] y) <float[1] bias = {0}> { h = Add(x, bias) y = Dropout(h, , on) }"
    )
    for model in (old, fed):
        loss = trainer(model, loss="l1").step({"x": np.ones(1000), "target": np.ones(1000)})
        assert loss == 1  # each output is 0 or 2


def batch_norm(momentum=0.9, outputs="y", mode=0):
    return parse(f"""
        m (float[n, 1] x) => (float[n, 1] y)
        <float[1] scale = {{1}}, float[1] shift = {{0}}, float[1] mean = {{0}}, float[1] var = {{1}}>
        {{ {outputs} =
            BatchNormalization<momentum = {momentum}, training_mode = {mode}>(x, scale, shift, mean, var) }}""")


AROUND_TEN = {"x": np.array([[8], [12]], np.float32), "target": np.zeros((2, 1), np.float32)}


@pytest.mark.parametrize("model", [batch_norm(), batch_norm(outputs="y, m, v", mode=1)], ids=["inference", "training"])
def test_the_running_mean_goes_to_1_then_1_9_and_the_export_holds_it(model, device_backend):
    one, means = trainer(model, device_backend, loss="mse", lr=0), []
    for _ in range(2):
        one.step(AROUND_TEN)
        means.append(one.weights()["mean"][0])
    assert means == pytest.approx([1.0, 1.9], rel=1e-7)

    exported = one.export()
    onnx.checker.check_model(exported, full_check=True)
    variance = (0.9 + 0.8) * 0.9 + 0.8  # the batch's unbiased variance is 8
    assert [initializers(exported)[name][0] for name in ("mean", "var")] == pytest.approx([1.9, variance])
    expected = (AROUND_TEN["x"] - 1.9) / np.sqrt(variance + 1e-5)
    np.testing.assert_allclose(predict(exported, x=AROUND_TEN["x"]), expected, rtol=1e-6)
    assert one.evaluate(AROUND_TEN)["loss"] == pytest.approx((expected**2).mean())


def test_the_output_does_not_depend_on_momentum(device_backend):
    found = {float(trainer(batch_norm(m), device_backend, loss="mse").step(AROUND_TEN)) for m in (0.0, 0.5, 0.99)}
    assert list(found) == [pytest.approx(4 / (4 + 1e-5))]


@pytest.mark.parametrize(
    ("options", "moves"),
    [
        ({}, True),
        ({"batch_norm": "frozen"}, False),
        ({"frozen": "norm.*"}, False),
        ({"frozen": "norm.mean"}, False),
        ({"trainable": "last.*"}, False),
        ({"trainable": "last.*", "batch_norm": "train"}, True),
    ],
)
def test_batch_norm_stays_frozen_on_request(options, moves):
    one = trainer(network(), loss="cross_entropy", dropout=False, **options)
    inference_loss = one.evaluate(classification())["loss"]
    assert (float(one.step(classification())) != pytest.approx(inference_loss)) == moves
    assert initializers(one.export())["norm.mean"].any() == moves


def test_a_batch_of_one_row_is_normalised_by_the_running_statistics(backend):
    options = {"loss": "cross_entropy", "optimizer": "sgd", "lr": 1, "dropout": False}
    live, frozen = (trainer(network(), backend, batch_norm=mode, **options) for mode in ("train", "frozen"))
    batch = classification(rows=1)
    assert float(live.step(batch)) == pytest.approx(float(frozen.step(batch)))
    expected = initializers(frozen.export())
    assert not np.allclose(expected["first.weight"], initializers(network())["first.weight"])
    for name, found in initializers(live.export()).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-6, err_msg=name)


def test_statistics_that_the_exporter_merged_with_weights_move_apart():
    model = parse("""
        m (float[n, 2] x) => (float[n, 2] y) <float[2] ones = {1, 1}, float[2] zeros = {0, 0}>
        { [norm] y = BatchNormalization(x, ones, zeros, zeros, ones) }""")
    x = normal(6, 2) + 5
    _, change = loss_and_gradients(model, {"x": x, "target": x * 0 + 3}, loss="mse")
    np.testing.assert_allclose(-change["norm.running_mean"], x.mean(0) / 10, rtol=1e-5)
    np.testing.assert_allclose(change["zeros"], [-3, -3], rtol=1e-5)


def test_a_layer_that_is_called_twice_updates_its_statistics_twice():
    model = parse("""
        m (float[n, 2] x) => (float[n, 2] y)
        <float[2] s = {1, 2}, float[2] b = {1, 0}, float[2] mean = {0, 1}, float[2] var = {1, 2}>
        { p = BatchNormalization(x, s, b, mean, var) q = BatchNormalization(x, s, b, mean, var) y = Add(p, q) }""")
    one = trainer(model, loss="mse")
    one.step({"x": [[8, 8], [12, 12]], "target": np.zeros((2, 2))})
    assert one.weights()["mean"] == pytest.approx([1.9, 1.9 + 0.81])


def test_dropout_inside_a_branch_stays_off_with_a_warning():
    model = parse("""m (float[n] x, bool c) => (float[n] y) <float[1] w = {1}, float r = {0.5}, bool on = {1}> {
        y = If(c) <then_branch = a () => (float[n] p) { h = Mul(x, w) [inner] p = Dropout(h, r, on) },
                   else_branch = b () => (float[n] q) { q = Neg(x) }> }""")
    with pytest.warns(UserWarning, match="stay in inference mode: Dropout 'inner'"):
        one = trainer(model, loss="l1")
    assert one.step({**ONES, "c": True, "target": ONES["x"]}) == 0


def pretrained():
    """A classifier of two clusters, whose statistics are those of both together."""
    g = ort_ops.Builder()
    vectors = {"scale": [1.0, 1.1], "shift": [0.0, 0.1], "mean": [0.0, 0.1], "var": [9.0, 10.0]}
    hidden = g.BatchNormalization(g.input("x", "float32", ["n", 2]), *(g.weight(*each) for each in vectors.items()))
    return g.model(y=g.Dropout(hidden, np.float32(0.5)) @ g.weight("w", [[-2.0, 2.0], [-2.0, 2.0]]))


def clusters(labels):
    return {"x": normal(len(labels), 2) / 4 + np.array(labels)[:, None] * 6 - 3, "target": labels}


def test_batch_statistics_that_wreck_a_pretrained_model_are_noticed(device_backend):
    one = trainer(pretrained(), device_backend, loss="cross_entropy")
    with pytest.warns(UserWarning, match='changing this pretrained model.*batch_norm="frozen"') as caught:
        for _ in range(6):
            one.step(clusters([1] * 4))
    assert len(caught) == 1


@pytest.mark.parametrize(("labels", "mode"), [([0, 1] * 8, "auto"), ([1] * 4, "train"), ([1] * 4, "frozen")])
def test_harmless_or_chosen_statistics_get_no_warning_and_the_same_steps(labels, mode, device_backend):
    one, twin = (
        trainer(pretrained(), device_backend, loss="cross_entropy", batch_norm=each)
        for each in (mode, mode.replace("auto", "train"))
    )
    with warnings.catch_warnings(action="error"):
        for _ in range(70):
            assert one.step(clusters(labels)) == twin.step(clusters(labels))
