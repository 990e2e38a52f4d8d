"""Mixed precision, against the same step in float32."""

import numpy as np
import pytest

import ort_ops
from tests.helpers import (
    assert_same_bits,
    initializers,
    linear,
    load,
    loss_and_gradients,
    normal,
    plain_session,
    regression,
    stack,
    tokens,
    trainer,
)
from tests.support import assert_close

CE = {"loss": "cross_entropy"}


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 3e-2), ("float16", 4e-3)])
def test_half_gradients_are_near_the_float32_ones(precision, tolerance, backend):
    exact_loss, exact = loss_and_gradients(stack(2), tokens(), backend, **CE)
    loss, found = loss_and_gradients(stack(2), tokens(), backend, precision=precision, **CE)
    assert 1e-7 < abs(loss - exact_loss) < tolerance
    for name, gradient in exact.items():
        assert found[name].dtype == np.float32
        assert_close(found[name], gradient, tolerance, name)


def test_tf32_is_used_only_when_asked_for(device_backend):
    model, batch = stack(1, width=128), tokens(16, 16)
    exact = loss_and_gradients(model, batch, "cpu", **CE)[1]["0.up"]
    errors = [
        np.abs(loss_and_gradients(model, batch, device_backend, precision=precision, **CE)[1]["0.up"] - exact).max()
        for precision in ("float32", "tf32")
    ]
    assert errors[0] < 1e-7 and errors[1] < 1e-4
    assert (errors[1] > 1e-7) == (device_backend == "cuda")


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_it_learns_and_resumes_to_the_same_bits(precision, device_backend, tmp_path):
    one = trainer(stack(2), device_backend, precision=precision, lr=0.02, **CE)
    losses = [float(one.step(tokens(8, seed=seed))) for seed in range(40)]
    assert losses[-1] < 0.05 * losses[0]
    one.save(tmp_path)
    other = load(tmp_path, device_backend)
    for seed in range(6):
        assert one.step(tokens(8, seed=seed)) == other.step(tokens(8, seed=seed))
    assert_same_bits(other.weights(), one.weights())


def test_gradients_too_small_for_float16_are_scaled_into_range(device_backend):
    model, batch, loss = linear(), regression(), 2e-8 * ort_ops.losses.MSE()
    one = trainer(model, device_backend, loss=loss, optimizer="sgd", lr=0.5e8, precision="float16")
    before = one.weights()["w"]
    one.step(batch)
    assert_close(before - one.weights()["w"], loss_and_gradients(model, batch, loss="mse")[1]["w"], 1e-2)


def test_an_overflow_skips_the_update_and_halves_the_scale(device_backend):
    model, batch = linear(), regression()
    batch["target"] += 300  # a gradient of 30 for each row, which fits from the scale 2^11 down
    one = trainer(model, device_backend, loss="mse", optimizer="sgd", lr=1.0, precision="float16")
    start = one.weights()
    for _ in range(5):
        assert float(one.step(batch)) > 300
        assert_same_bits(one.weights(), start)
    one.step(batch)
    assert one.steps == 6
    assert_close(start["b"] - one.weights()["b"], loss_and_gradients(model, batch, loss="mse")[1]["b"], 2e-3)


def test_the_step_file_grows_the_scale_and_reports_what_no_scale_can_mend():
    session = plain_session(ort_ops.training_model(linear(), loss="mse", precision="float16"))
    wanted = ["status", "next/state/loss_scale", "next/state/steps_at_scale"]

    def run(scale, steps, batch):
        return session.run(
            wanted, {**batch, "state/loss_scale": np.array(scale), "state/steps_at_scale": np.array(steps)}
        )

    assert [each.tolist() for each in run(8.0, 5, regression())] == [[0] * 4, 8, 6]
    assert [each.tolist() for each in run(8.0, 1999, regression())] == [[0] * 4, 16, 0]
    far = {**regression(), "target": regression()["target"] + 1e7}
    assert [each.tolist() for each in run(2.0, 5, far)] == [[0] * 4, 1, 0]
    status, scale, _ = run(1.0, 5, far)
    assert status[0] > 0 and scale == 1


def test_a_bfloat16_step_file_runs_without_the_plugin():
    step = ort_ops.training_model(stack(2), precision="bfloat16", **CE)
    (loss,) = plain_session(step).run(["loss"], tokens())
    assert loss == pytest.approx(loss_and_gradients(stack(2), tokens(), **CE)[0], rel=1e-2)


def test_an_unknown_precision_is_refused():
    with pytest.raises(ort_ops.Error, match="precision is 'half', but must be one of 'float32', 'tf32', 'bfloat16'"):
        trainer(linear(), loss="mse", precision="half")


def stored_in(dtype, computed_in=None):
    """Two layers with the same numbers in any type, whose 200,000 outputs make each one's gradient tiny."""
    g = ort_ops.Builder()
    x = g.input("x", computed_in or dtype, ["n", 8])
    first, second = (
        g.weight(name, (normal(*shape) / 100).astype(np.float16).astype(dtype)).astype(x)
        for name, shape in [("w", (8, 8)), ("v", (8, 400))]
    )
    return g.model(y=g.Relu(x @ first) @ second)


@pytest.mark.parametrize("computed_in", ["float16", "float32"])
def test_a_model_stored_in_float16_trains_as_its_float32_twin(computed_in, device_backend):
    batch = {"x": normal(500, 8).astype(np.float16), "target": normal(500, 400, seed=1) / 100}
    moved = []
    for model in (stored_in("float32"), stored_in("float16", computed_in)):
        one = trainer(model, device_backend, loss="mse", optimizer="sgd", lr=1e5)
        one.step(batch)
        moved.append(one.weights()["w"].astype(np.float64) - initializers(model)["w"])
    assert_close(moved[1], moved[0], 2e-2)


def test_a_float16_model_loses_no_batch_to_finding_its_scale(device_backend):
    batch = {**regression(), "target": regression()["target"] + 300}
    batch["x"] = batch["x"].astype(np.float16)
    one, twin = (
        trainer(linear(dtype=dtype), device_backend, loss="mse", optimizer="sgd", lr=0.1)
        for dtype in ("float16", "float32")
    )
    for each in (one, twin) * 5:
        each.step(batch)
    assert (one.steps, one._stepper.scalar("state/step")) == (5, 5)
    assert_close(one.weights()["b"], twin.weights()["b"], 5e-3)


def test_a_fit_that_only_overflows_says_so():
    with pytest.warns(UserWarning, match="No weight changed: every batch overflowed"):
        trainer(linear(), loss="mse", precision="float16").fit({**regression(), "target": regression()["target"] + 300})
